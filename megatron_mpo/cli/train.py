"""Train with MPO, DPO, another preference loss, or SFT. Launch it with torchrun to use several ranks."""

import math
import os
from collections.abc import Sequence

from megatron_mpo.cli.options import ConfigParser
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import to_yaml


def run(arguments: Sequence[str]) -> None:
    parser = ConfigParser("train", __doc__)
    parser.add_argument("--dry-run", action="store_true", help="Print the resolved config and the plan; train nothing.")
    cfg, parsed = parser.parse_config(arguments)
    if parsed.dry_run:
        _dry_run(cfg)
        return
    from megatron_mpo.training import launch

    launch(cfg)


def _dry_run(cfg: Config) -> None:
    """The output is YAML that --config takes, with the plan in comments."""
    if not (cfg.checkpoint.pretrained_checkpoint and cfg.dataset.data_path):
        text, facts = to_yaml(cfg), {"Plan": "none yet: a run needs --pretrained-checkpoint and --data-path"}
    else:
        from megatron_mpo.training.outline import make_outline
        from megatron_mpo.training.summary import outline_facts

        outline = make_outline(cfg, int(os.environ.get("WORLD_SIZE", _fewest_ranks(cfg))))
        text, facts = outline.yaml, outline_facts(outline)
    if os.environ.get("RANK", "0") == "0":
        print(text + "".join(f"\n# {name}: {fact}" for name, fact in facts.items()))


def _fewest_ranks(cfg: Config) -> int:
    model = cfg.model
    experts = model.expert_model_parallel_size * (model.expert_tensor_parallel_size or 1)
    return model.pipeline_model_parallel_size * math.lcm(
        model.tensor_model_parallel_size * model.context_parallel_size, experts
    )
