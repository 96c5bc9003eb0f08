"""Post-training of vision-language models on megatron-core."""

from megatron_mpo.config import Config
from megatron_mpo.errors import UserError
from megatron_mpo.generation.rewards.answers import answer_reward

__version__ = "0.1.0"
__all__ = ["Config", "UserError", "answer_reward", "register_mla", "train"]


def train(cfg: Config) -> None:
    """Run the job that `cfg` describes, on torchrun's or srun's ranks, or else alone. `cfg` is left as it was.

    Raises:
        UserError: an option, a file or the run itself needs the user's attention.
    """
    from megatron_mpo.config.checks import check_config
    from megatron_mpo.data.readers.sources import check_locations
    from megatron_mpo.versions import check_versions

    check_versions()
    check_config(cfg)
    check_locations(cfg.dataset)
    from megatron_mpo.training.launch import launch  # torch takes seconds to import, so it comes after those checks

    launch(cfg)


def register_mla() -> None:
    """Let transformers' Auto classes load the models that `to-mla` makes, without `trust_remote_code`."""
    from megatron_mpo.compat import huggingface

    huggingface.register_mla()
