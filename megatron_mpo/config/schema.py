"""The whole config of a run, and the groups of options that several commands treat alike.

The options are declared in `sections/`, each under a name that is unique in all, as its flag is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import (
    Field,
    PrivateAttr,
)

from megatron_mpo.config.section import Section, flag
from megatron_mpo.config.sections.data import DatasetConfig
from megatron_mpo.config.sections.files import CheckpointConfig, LoggerConfig, ProfilingConfig
from megatron_mpo.config.sections.generation import (
    EpisodeConfig,
    GenerationConfig,
    JudgeConfig,
    OnlineConfig,
    PairsConfig,
    WeightSyncConfig,
)
from megatron_mpo.config.sections.model import DraftConfig, ModelConfig, PeftConfig, PerformanceConfig
from megatron_mpo.config.sections.training import (
    ObjectiveConfig,
    OptimizerConfig,
    SchedulerConfig,
    TrainConfig,
    ValidationConfig,
)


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
    judge: JudgeConfig = Field(default_factory=JudgeConfig)
    episodes: EpisodeConfig = Field(default_factory=EpisodeConfig)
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

    def value_of(self, option: str) -> Any:
        return getattr(self.section_of(option), option)

    @property
    def groups_in_flight(self) -> int:
        """Groups that were taken in order would be (N + 1) / 2 rounds old, which leaves a slow one time to finish."""
        size, staleness = self.train.global_batch_size * self.online.steps_per_generation, self.online.max_staleness
        return self.online.groups_in_flight or max(size, (size * (staleness + 1) + 1) // 2)

    @property
    def has_held_out(self) -> bool:
        return bool(self.dataset.valid_data_path or self.dataset.valid_fraction or self.validation.eval_prompts_path)

    @property
    def evaluates_loss(self) -> bool:
        """Whether an evaluation computes the loss, as it does unless it has only prompts."""
        has_only_prompts = self.validation.eval_prompts_path and not (
            self.dataset.valid_data_path or self.dataset.valid_fraction
        )
        return not (self.online.on_policy or has_only_prompts)

    @property
    def generates(self) -> bool:
        """Whether a run or an `eval` generates responses: to train on, or to evaluate."""
        return self.online.on_policy or (self.has_rewards and self.has_held_out)

    @property
    def has_rewards(self) -> bool:
        """Whether anything may reward a response. Only an instance of an environment shows whether it does."""
        return bool(self.generation.rewards or self.episodes.environment)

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


IMAGE_OPTIONS = ("min_pixels", "max_pixels")
VIDEO_OPTIONS = ("video_max_pixels", "video_fps", "video_max_frames")
MEDIA_OPTIONS = (*IMAGE_OPTIONS, *VIDEO_OPTIONS)
LAYOUT_OPTIONS = (
    *(name for name in SECTION_OF if name.endswith(("_parallel_size", "_pipeline_stage"))),
    *("sequence_parallel", "transformer_impl", "micro_batch_size", "prefetch_gb", "flash_attention_impl"),
    *("overlap_p2p_comm", "tp_comm_overlap", "moe_router_fusion", "moe_enable_deepep"),
)
"""The options for how a forward pass is divided and computed. They change its result only by rounding."""
CORRECTION_OPTIONS = tuple(
    f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max")
)
GRPO_FUNCTIONS = ("advantage_function", "policy_loss")
DECODING_OPTIONS = ("temperature", "top_p", "concurrency")
EPISODE_OPTIONS = tuple(name for name in EpisodeConfig.model_fields if "timeout" not in name)
"""Those that shape an episode on any machine."""
EVAL_OPTIONS = frozenset(
    {
        *(*DatasetConfig.model_fields, *ObjectiveConfig.model_fields, *LAYOUT_OPTIONS, *DECODING_OPTIONS),
        *("pretrained_checkpoint", "hf_model", "reference_checkpoint", "teacher_checkpoint", "lora_adapter"),
        *("precision", "global_batch_size", "eval_iters", "seed", "distributed_timeout_minutes", "max_lost_fraction"),
        *("rewards", "answer_column", "format_pattern", "max_new_tokens", "on_policy", "quantize", "reward_timeout"),
        *(*EpisodeConfig.model_fields, *JudgeConfig.model_fields, "threaded_rewards", "timeout", "retries"),
        *(
            "reward_model",
            "soft_punish_cache",
            "engine",
            "num_generations",
            "server",
            "server_api",
            "served_model_name",
        ),
    }
) - {"mock_data", "data_weights", "shuffle", "pairs_per_prompt", "loss_decay_gamma", *CORRECTION_OPTIONS}
EVAL_OPTIONS -= {"teacher_advantage", "multi_objective_aggregation"}
"""The options that `eval` reads."""
PATH_OPTIONS = ("data_path", "valid_data_path", "media_root", "chat_template", "data_cache_path")
RECORDED_OPTIONS = (
    EVAL_OPTIONS.intersection({*DatasetConfig.model_fields, *ObjectiveConfig.model_fields})
    | {"seed", "global_batch_size", "quantize", "on_policy", "rewards", "answer_column", "format_pattern"}
    | {"max_new_tokens", "soft_punish_cache", *EPISODE_OPTIONS}
) - {*PATH_OPTIONS, "reference", "num_workers", "allow_remote_media"}
"""The options that an export records, and that `eval` takes from a model's run. None may be a path or a key."""
ACCEPTING_OPTIONS = ("max_skipped_fraction", "literal_media_tags", "keep_plain_rows", "train_empty_think")
"""The options that let data pass a check, and change no token."""
READING_OPTIONS = (
    "preprocess",
    "rename_columns",
    "on_bad_row",
    *(x for x in ACCEPTING_OPTIONS if x != "train_empty_think"),
)
"""The recorded options that describe the run's own files, and no others."""
SPLIT_OPTIONS = ("valid_fraction", "valid_shares")


REQUEST_OPTIONS = ("system_prompt", "chat_template_kwargs")
"""No file of a model can hold these, so each request to a server must."""
