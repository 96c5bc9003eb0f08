"""The whole config of a run. Its options are declared in `sections/`, each under a name that is unique in all."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from pydantic import (
    Field,
    PrivateAttr,
)

from megatron_mpo.config.section import Section, flag
from megatron_mpo.config.sections.data import DatasetConfig
from megatron_mpo.config.sections.files import CheckpointConfig, LoggerConfig, ProfilingConfig
from megatron_mpo.config.sections.generation import GenerationConfig, OnlineConfig, PairsConfig, WeightSyncConfig
from megatron_mpo.config.sections.model import DraftConfig, ModelConfig, PeftConfig, PerformanceConfig
from megatron_mpo.config.sections.training import (
    ObjectiveConfig,
    OptimizerConfig,
    SchedulerConfig,
    TrainConfig,
)
from megatron_mpo.config.sections.types import RESERVED_TEMPLATE_ARGUMENTS as RESERVED_TEMPLATE_ARGUMENTS
from megatron_mpo.config.sections.validation import ValidationConfig


@dataclass
class CommandLine:
    """What messages need to know of how the options were typed."""

    spellings: dict[str, str] = field(default_factory=dict)  # by option, where another trainer's flag has set it
    harmless: list[str] = field(default_factory=list)  # the flags that were accepted, and have no effect


class Config(Section):
    """A whole run."""

    model: ModelConfig = Field(default_factory=ModelConfig)
    performance: PerformanceConfig = Field(default_factory=PerformanceConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
    dataset: DatasetConfig = Field(default_factory=DatasetConfig)
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    peft: PeftConfig = Field(default_factory=PeftConfig)
    draft: DraftConfig = Field(default_factory=DraftConfig)
    generation: GenerationConfig = Field(default_factory=GenerationConfig)
    online: OnlineConfig = Field(default_factory=OnlineConfig)
    weight_sync: WeightSyncConfig = Field(default_factory=WeightSyncConfig)
    pairs: PairsConfig = Field(default_factory=PairsConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    logger: LoggerConfig = Field(default_factory=LoggerConfig)
    profiling: ProfilingConfig = Field(default_factory=ProfilingConfig)

    _command_line: CommandLine = PrivateAttr(default_factory=CommandLine)

    @property
    def command_line(self) -> CommandLine:
        return self._command_line

    def sections(self) -> Iterator[tuple[str, Section]]:
        return ((name, getattr(self, name)) for name in type(self).model_fields)

    def section_of(self, option: str) -> Section:
        return getattr(self, SECTION_OF[option])

    def flag_of(self, option: str) -> str:
        """An option's flag for a message, with the user's own spelling if that is another."""
        typed = self.command_line.spellings.get(option)
        return f"{typed} (here {flag(option)})" if typed else flag(option)

    def reset(self, option: str) -> None:
        """Give an option the schema's default."""
        section = self.section_of(option)
        section.set_default(option, section.default(option))

    def editable_copy(self) -> Self:
        """A deep copy that is not frozen. It is validated again, because a list can be changed in place unchecked."""
        copy = self.model_copy(deep=True)
        copy._frozen = False
        for _, section in copy.sections():
            section._frozen = False
            given = set(section.model_fields_set)
            for name, value in vars(section).copy().items():
                type(section).__pydantic_validator__.validate_assignment(section, name, value)
            section.model_fields_set.intersection_update(given)
        return copy

    def freeze(self) -> Self:
        """Refuse any later change to an option, and return this config."""
        self._frozen = True
        for _, section in self.sections():
            section._frozen = True
        return self

    def as_defaults(self) -> Self:
        """Count every present value as a default, as a recipe's are, and return this config."""
        for _, section in self.sections():
            section.model_fields_set.clear()
        return self


SECTION_OF = {option: name for name, section in Config().sections() for option in type(section).model_fields}
FIELDS = {option: each for _, section in Config().sections() for option, each in type(section).model_fields.items()}
