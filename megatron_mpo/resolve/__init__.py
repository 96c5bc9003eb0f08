"""Judge and settle every option of a job, against the model and the platform, before any weights or data are read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from megatron_mpo.config import Config
from megatron_mpo.config.schema import SECTION_OF

if TYPE_CHECKING:  # the quickest checks run before torch is imported
    from megatron_mpo.compat import Platform
    from megatron_mpo.models.families import ModelFiles
    from megatron_mpo.objectives.objective import Objective


@dataclass(frozen=True)
class OptionContext:
    """What the rules may know of a job. `job["name"]` is the value of an option. What is not known yet is None."""

    command: str  # its key in `rules.RULES`
    cfg: Config = field(default_factory=Config)
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the command's own flags, and other facts of the job
    objective: "Objective | None" = None
    model: "ModelFiles | None" = None
    teachers: "Collection[ModelFiles]" = ()
    platform: "Platform | None" = None

    def __getitem__(self, name: str) -> Any:
        return self.cfg.value_of(name) if name in SECTION_OF else self.arguments.get(name)

    @property
    def media_options(self) -> Collection[str]:
        """The names of the options that the model's media processor reads."""
        return self.model.family.media_processor.options if self.model else ()

    @property
    def is_generic(self) -> bool:
        return bool(self.model and self.model.arch.generic)

    @property
    def has_experts(self) -> bool:
        return bool(self.model and self.model.arch.experts)

    @property
    def any_experts(self) -> bool:
        return self.has_experts or any(each.arch.experts for each in self.teachers)

    @property
    def on_gpu(self) -> bool:
        return bool(self.platform and self.platform.is_gpu)

    @property
    def loss_uses(self) -> Collection[str]:
        return self.objective.uses if self.objective else ()

    @property
    def reads_rollouts(self) -> bool:
        return bool(self.objective and self.objective.example_kind.is_rollouts)

    @property
    def takes_pairs(self) -> bool:
        return bool(self.objective and self.objective.example_kind.completions == 2)

    @property
    def trains_draft(self) -> bool:
        return bool(self.objective and self.objective.trains_draft)

    @property
    def reward_names(self) -> list[str]:
        return [each.partition("=")[0] for each in self["rewards"]]
