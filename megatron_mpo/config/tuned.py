"""A recipe whose layout is tuned to some jobs, and which has a roomier layout for any other."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import PrivateAttr

from megatron_mpo.config.schema import Config

_DECIDE_THE_FIT = (
    "seq_length",
    "tensor_model_parallel_size",
    "sequence_parallel",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "precision",
    "quantize",
    "lora_rank",
    "modules_to_save",
    "reference_checkpoint",
    "teacher_checkpoint",
)
_LEAST_GIB = 78  # of a GPU that is sold as 80 GB


class TunedConfig(Config):
    """The fastest layout leaves little memory, and its sizes multiply to the job's ranks. So it is all or nothing."""

    _tuned: Mapping[int, Mapping[str, Any]] = PrivateAttr(default_factory=dict)
    _general: Mapping[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def of(cls, general: Config, tuned: Mapping[int, Mapping[str, Any]]) -> Self:
        """`general`, with the same options for each number of GPUs in `tuned`. The first are its defaults."""
        cfg, first = cls(**dict(general.sections())), next(iter(tuned.values()))
        cfg._tuned, cfg._general = tuned, {name: getattr(general.section_of(name), name) for name in first}
        for name, value in first.items():
            cfg.section_of(name).set_default(name, value)
        return cfg

    def as_defaults(self) -> Self:
        """A recipe that builds on this one keeps the tuned layout only if it has changed nothing that decides it."""
        if self._is_changed:
            self._settle(self._general)
        return super().as_defaults()

    @property
    def _is_changed(self) -> bool:
        return any(name in self.section_of(name).model_fields_set for name in _DECIDE_THE_FIT)

    def _settle(self, layout: Mapping[str, Any]) -> None:
        for name, value in layout.items():
            if name not in (section := self.section_of(name)).model_fields_set:
                section.set_default(name, value)
        self._tuned, self._general = {}, {}


def for_job(cfg: Config, *, gpus: int, gpu_gib: float) -> Config:
    """An editable copy of `cfg`. It has the recipe's general layout, unless the job is one that was tuned for."""
    cfg = cfg.editable_copy()
    if isinstance(cfg, TunedConfig):
        is_tuned = gpus in cfg._tuned and gpu_gib >= _LEAST_GIB and not cfg._is_changed
        cfg._settle(cfg._tuned[gpus] if is_tuned else cfg._general)
    return cfg
