"""Estimate every parallel layout of a run on a number of GPUs, and rank those that fit by their estimated time."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.model_files import write_json
from megatron_mpo.compat.platform import Platform, installed_flash_attentions
from megatron_mpo.config import Config
from megatron_mpo.config.gpus import GPUS_IN_A_NODE, Gpu
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.plan.estimate import Estimate
from megatron_mpo.jobs.plan.workload import Workload
from megatron_mpo.models.families import families
from megatron_mpo.resolve.resolved import ResolvedConfig, resolve

SEARCHED = (
    "tensor_model_parallel_size",
    "context_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "sequence_parallel",
    "recompute_granularity",
    "virtual_pipeline_model_parallel_size",
    "overlap_p2p_comm",
)
VIRTUAL_SIZES, REFINED = (2, 3, 4), 16  # virtual stages are tried on this many of the best layouts


def planned_platform(cfg: Config) -> Platform:
    """The platform to plan for: a GPU, with the libraries that this machine has or the options ask for."""
    asks_for_engine = cfg.model.transformer_impl == "transformer_engine" or cfg.model.precision == "fp8"
    has_engine = asks_for_engine or Platform.detect().has_transformer_engine
    return Platform(torch.device("cuda"), has_engine, installed_flash_attentions(generation=9))


@contextlib.contextmanager
def configs_by_name() -> Iterator[Callable[[str], Path]]:
    """Yields a function from a model's name to a folder with its config.

    It needs no network for a released model that a family knows.
    """
    with tempfile.TemporaryDirectory() as scratch:

        def files(name: str) -> Path:
            config = next(filter(None, (family.released_config(name) for family in families().values())), None)
            if config is None or Path(name).exists():
                return locate.model_files(name)
            (folder := Path(scratch) / name).mkdir(parents=True, exist_ok=True)
            write_json(folder / "config.json", config)
            return folder

        yield files


@dataclass(frozen=True)
class Search:
    """The layouts of `cfg` on `gpus` GPUs. Options that the user gave are kept."""

    cfg: Config
    gpus: int
    find: Callable[[str], Path]

    def allowed(self) -> list[ResolvedConfig]:
        """The layouts without virtual stages that the model allows. There is at least one."""
        sizes = [size for size in range(1, self.gpus + 1) if self.gpus % size == 0]
        in_a_node = [size for size in sizes if size <= GPUS_IN_A_NODE]
        ranges: list[list[Any]] = [in_a_node, in_a_node, sizes, sizes, [True], [None, "full"], [None], [False]]
        choices = [self._choices(name, each) for name, each in zip(SEARCHED, ranges, strict=True)]
        candidates = (
            dict(zip(SEARCHED, values, strict=True))
            for values in itertools.product(*choices)
            if self.gpus % (values[0] * values[1] * values[2]) == self.gpus % (values[3] * values[2]) == 0
        )
        refusals: list[UserError] = []
        if found := list(self._resolved(candidates, refusals)):
            return found
        raise next(iter(refusals), UserError(f"The parallel sizes that were given do not divide {self.gpus} GPUs."))

    def ranked(self, estimates: Iterable[Estimate], workload: Workload, gpu: Gpu, gpu_gib: float) -> list[Estimate]:
        """The estimates that fit, fastest first, with the virtual stages that help the best of them."""

        def fastest_first(estimates: Iterable[Estimate]) -> list[Estimate]:
            fitting = (each for each in estimates if each.fits(gpu_gib))
            return sorted(fitting, key=lambda each: (sum(time.seconds for time in each.step_times(gpu)), each.needed))

        best = fastest_first(estimates)
        pipelined = [each.config for each in best if each.config.spec.layout.pipeline > 1][:REFINED]
        refined = (Estimate(config, workload) for config in self._resolved(self._with_virtual_stages(pipelined), []))
        return fastest_first([*best, *refined])

    def _with_virtual_stages(self, configs: Iterable[ResolvedConfig]) -> Iterator[dict[str, Any]]:
        if "virtual_pipeline_model_parallel_size" not in self.cfg.model.model_fields_set:
            for config, size in itertools.product(configs, VIRTUAL_SIZES):
                chosen = {name: config.cfg.value_of(name) for name in SEARCHED}
                yield chosen | {"virtual_pipeline_model_parallel_size": size, "overlap_p2p_comm": True}

    def _choices(self, name: str, searched: list[Any]) -> list[Any]:
        section = self.cfg.section_of(name)
        return [getattr(section, name)] if name in section.model_fields_set else searched

    def _resolved(self, candidates: Iterable[Mapping[str, Any]], refusals: list[UserError]) -> Iterator[ResolvedConfig]:
        platform = planned_platform(self.cfg)
        for options in candidates:
            candidate = self.cfg.editable_copy()
            for name, value in options.items():
                if name not in (section := candidate.section_of(name)).model_fields_set:
                    section.set_default(name, value)
            try:
                config = resolve(candidate, platform, world_size=self.gpus, find=self.find)
            except UserError as error:
                refusals.append(error)
            else:
                if config.spec.layout.expert == candidate.model.expert_model_parallel_size:  # not so for a dense model
                    yield config
