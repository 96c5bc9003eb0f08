"""A recipe whose layout is tuned to one job, and which has a roomier layout for any other."""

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

    _gpus: int = PrivateAttr(default=0)
    _general: Mapping[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def of(cls, general: Config, tuned: Mapping[str, Any], *, gpus: int) -> Self:
        """`general`, with the options `tuned` as its defaults for a job of `gpus` GPUs."""
        cfg = cls(**dict(general.sections()))
        cfg._gpus, cfg._general = gpus, {name: getattr(general.section_of(name), name) for name in tuned}
        for name, value in tuned.items():
            cfg.section_of(name).set_default(name, value)
        return cfg

    def as_defaults(self) -> Self:
        """A recipe that builds on this one keeps the tuned layout only if it has changed nothing that decides it."""
        if self._is_changed:
            self._settle(keeps_tuned=False)
        return super().as_defaults()

    @property
    def _is_changed(self) -> bool:
        return any(name in self.section_of(name).model_fields_set for name in _DECIDE_THE_FIT)

    def _settle(self, *, keeps_tuned: bool) -> None:
        for name, value in () if keeps_tuned else self._general.items():
            if name not in (section := self.section_of(name)).model_fields_set:
                section.set_default(name, value)
        self._general = {}


def for_job(cfg: Config, *, gpus: int, gpu_gib: float) -> Config:
    """An editable copy of `cfg`. It has the recipe's general layout, unless the job is the one that was tuned for."""
    cfg = cfg.editable_copy()
    if isinstance(cfg, TunedConfig):
        cfg._settle(keeps_tuned=gpus == cfg._gpus and gpu_gib >= _LEAST_GIB and not cfg._is_changed)
    return cfg
