"""Post-training of vision-language models on megatron-core.

torch takes seconds to import, so each function imports it only after its first checks.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from megatron_mpo.config import Config
from megatron_mpo.errors import UserError
from megatron_mpo.events import Callback, Event, Result
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.rules import judge
from megatron_mpo.rollout.rewards.answers import answer_reward

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Event",
    "Result",
    "UserError",
    "answer_reward",
    "evaluate",
    "export_checkpoint",
    "import_checkpoint",
    "register_mla",
    "train",
]

Examples = Iterable[Mapping[str, Any]]
"""A `datasets.Dataset` or a list of examples, with the columns that a file would have. Images may be PIL's."""
Function = Callable[..., Any]
Folder = str | os.PathLike[str]


def train(
    cfg: Config,
    callbacks: Sequence[Callback] = (),
    *,
    train_dataset: Examples | None = None,
    eval_dataset: Examples | None = None,
    reward_funcs: Function | Sequence[Function] = (),
    tools: Sequence[Function] = (),
    environment_factory: Function | Mapping[str, Function] | None = None,
) -> Result:
    """Run the job that `cfg` describes, on torchrun's or srun's ranks, or else alone. `cfg` is left as it was.

    Each callback is called with an `Event` after every step, evaluation and save. `train_dataset` and `eval_dataset`
    take the place of --data-path and --valid-data-path. `reward_funcs`, `tools` and `environment_factory` are as in
    TRL. The first two add to --rewards and --tools, and the last takes the place of --environment.

    Raises:
        UserError: an option, a file or the run itself needs the user's attention.
        KeyboardInterrupt, SystemExit: Ctrl-C or another signal has stopped the run, which has saved.
    """
    from megatron_mpo.jobs.calling import running_job, with_functions

    judge(OptionContext("train at once", cfg, {"needs_no_data": train_dataset is not None}))
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks must be a list of functions, each of which takes a megatron_mpo.Event.")
    with (
        running_job(cfg, train_dataset=train_dataset, eval_dataset=eval_dataset) as with_data,
        with_functions(with_data, reward_funcs, tools, environment_factory) as whole,
    ):
        from megatron_mpo.jobs.train import launch

        return launch(whole, callbacks)


def evaluate(
    cfg: Config,
    output: Folder,
    *,
    eval_dataset: Examples | None = None,
    reward_funcs: Function | Sequence[Function] = (),
    tools: Sequence[Function] = (),
    environment_factory: Function | Mapping[str, Function] | None = None,
) -> dict[str, Any]:
    """Do what `megatron-mpo eval` does, and return the metrics. The other arguments are as in `train`."""
    from megatron_mpo.jobs.calling import running_job, with_functions

    with (
        running_job(cfg, eval_dataset=eval_dataset) as with_data,
        with_functions(with_data, reward_funcs, tools, environment_factory) as whole,
    ):
        from megatron_mpo.jobs.evaluation.evaluate import evaluate as run

        return run(whole, output)


def import_checkpoint(
    hf_path: Folder, megatron_path: Folder, *, keys: Literal["hf", "megatron"] = "hf", max_shard_gb: float | None = None
) -> Path:
    """Do what `megatron-mpo convert-checkpoint import` does, in one process, and return `megatron_path`."""
    _convert("import", os.fspath(hf_path), megatron_path, keys=keys, max_shard_gb=max_shard_gb)
    return Path(megatron_path).expanduser()


def export_checkpoint(
    megatron_path: Folder,
    hf_path: Folder,
    *,
    merge_into: Folder | None = None,
    merge_in_fp32: bool = False,
    hf_model: Folder | None = None,
    max_shard_gb: float | None = None,
) -> Path:
    """Do what `megatron-mpo convert-checkpoint export` does, in one process, and return `hf_path`."""
    target = Path(hf_path).expanduser()
    base, model = (None if each is None else os.fspath(each) for each in (merge_into, hf_model))
    merging = {"merge_into": base, "merge_in_fp32": merge_in_fp32 or None}
    _convert("export", str(target), megatron_path, hf_model=model, max_shard_gb=max_shard_gb, **merging)
    return target


def _convert(action: str, hf_path: str, megatron_path: Folder, **options: Any) -> None:
    from megatron_mpo.versions import check_versions

    check_versions()
    from megatron_mpo.jobs.convert import Conversion

    print(Conversion(action=action, hf_path=hf_path, megatron_path=Path(megatron_path).expanduser(), **options).run())


def register_mla() -> None:
    """Let transformers' Auto classes load the models that `to-mla` makes, without `trust_remote_code`."""
    from megatron_mpo.compat import huggingface

    huggingface.register_mla()
