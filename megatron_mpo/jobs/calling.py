"""Start a job from a process that may run others before and after it, such as a notebook's."""

import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.config.user_code import named_arguments
from megatron_mpo.data.readers.sources import check_locations
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.rendezvous import adopt_slurm_variables
from megatron_mpo.versions import check_versions

_OPTION_OF = {"train_dataset": "data_path", "eval_dataset": "valid_data_path"}
_RUNNING = threading.Lock()


@contextlib.contextmanager
def running_job(cfg: Config, **datasets: Iterable[Any] | None) -> Iterator[Config]:
    """Yield `cfg`, or a copy that names files with the examples of `datasets`. Afterwards, free the job's memory."""
    check_versions()
    check_locations(cfg.dataset)
    given = {name: examples for name, examples in datasets.items() if examples is not None}
    for name in given:
        if getattr(cfg.dataset, _OPTION_OF[name]):
            raise UserError(f"Give {name} or cfg.dataset.{_OPTION_OF[name]}, not both.")
    if not _RUNNING.acquire(blocking=False):
        raise UserError(
            "This process is already training or evaluating, and Megatron has one set of process groups. "
            "Wait for that call to return, or use another process."
        )
    try:
        yield _with_files(cfg, given) if given else cfg
    except UserError as error:
        # A notebook keeps the latest traceback, whose variables would keep the models.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
        raise
    finally:
        _RUNNING.release()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            gc.collect()  # at once, since the caller may want the GPU for something else
            torch.cuda.empty_cache()


@contextlib.contextmanager
def with_functions(cfg: Config, reward_funcs: Any, tools: Any, environment_factory: Any) -> Iterator[Config]:
    """Yield `cfg`, or a copy whose options also name these objects."""
    lists = {"rewards": [reward_funcs] if callable(reward_funcs) else reward_funcs, "tools": tools or ()}
    if not all(isinstance(each, Sequence) and all(map(callable, each)) for each in lists.values()):
        raise UserError("reward_funcs and tools must be lists of functions. The config takes their names.")
    if environment_factory is not None and cfg.episodes.environment:
        raise UserError("Give environment_factory or cfg.episodes.environment, not both.")
    with named_arguments() as name_of:
        given: dict[str, Any] = {name: [*cfg.value_of(name), *map(name_of, own)] for name, own in lists.items() if own}
        if environment_factory is not None:
            given["environment"] = name_of(environment_factory)
        if given:
            override(cfg := cfg.editable_copy(), given)
        yield cfg


def _with_files(cfg: Config, datasets: dict[str, Iterable[Any]]) -> Config:
    from megatron_mpo.compat import Platform
    from megatron_mpo.data.readers.in_memory import store_examples
    from megatron_mpo.parallel.world import join_world

    cfg = cfg.editable_copy()
    adopt_slurm_variables()
    with join_world(Platform.detect(), cfg.train.ranks_timeout) as world:
        for name, examples in datasets.items():
            file = store_examples(examples, name, cache=cfg.dataset.data_cache_path, world=world)
            override(cfg, {_OPTION_OF[name]: file})
    return cfg
