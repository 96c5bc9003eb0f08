"""Every option, with its type, default and help text. An option's name is unique across the sections."""

import os
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megatron_mpo.config.section import Section


def _as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def _as_none(value: Any) -> Any:
    return None if value == "none" else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Section):
    """What trains, in what precision, and how it is spread over the ranks."""

    precision: Literal["fp32", "bf16", "fp8"] | None = None
    """By default bf16 on a GPU and fp32 on a CPU. fp8 is bf16 with the decoder's products in FP8."""
    quantize: Literal["fp8", "int8", "int8-static"] | None = None
    """Train aware of this quantization: round the decoder's weights and inputs as it will. It needs ModelOpt."""
    transformer_impl: Literal["local", "transformer_engine"] | None = None
    """Whose layers to build. By default Transformer Engine's where it is installed, except in fp32."""
    freeze_vision_model: bool = False
    """Do not train the vision tower."""
    freeze_vision_projection: bool = False
    """Do not train the mergers between the tower and the decoder."""
    freeze_language_model: bool = False
    """Do not train the decoder, its embedding or its head."""
    train_only_attention: bool = False
    """Train only what makes the decoder's queries, keys and values, as recovery after to-mla does."""
    tensor_model_parallel_size: PositiveInt = 1
    """Ranks that share each layer's matrices."""
    sequence_parallel: bool = False
    """Also split the activations between layers over the tensor-parallel ranks."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Ranks that share the decoder's layers. The layers need not divide evenly."""
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    """Runs of layers on each pipeline rank, for the interleaved schedule."""
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    """Layers in the first run, which also holds the tower and the embedding."""
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    """Layers in the last run, which also holds the head."""
    context_parallel_size: PositiveInt = 1
    """Ranks that share each pack's tokens and images."""
    expert_model_parallel_size: PositiveInt = 1
    """Ranks that share each layer's experts."""
    expert_tensor_parallel_size: PositiveInt | None = None
    """Ranks that share each expert's matrices. By default 1 with expert parallelism, and else the TP size."""
    moe_aux_loss_coeff: NonNegativeFloat = 0.0
    """Weight of each router's load-balancing loss."""
    recompute_granularity: Annotated[Literal["selective", "full"] | None, BeforeValidator(_as_none)] = None
    """Recompute attention, or whole layers, in the backward pass. It applies to the tower too. none turns it off."""


class TrainConfig(Section):
    """The size of a step and the length of the run."""

    displaces: ClassVar = {"train_iters": "epochs", "epochs": "train_iters"}

    global_batch_size: PositiveInt = 32
    """Items (pairs, chat rows, or prompts with their rollouts) in a step, over all ranks."""
    micro_batch_size: PositiveInt | None = None
    """Most items in one pack. By default only --seq-length bounds a pack."""
    train_iters: PositiveInt | None = None
    """Steps to train for, in place of --epochs."""
    epochs: PositiveFloat | None = 1
    """Passes over the data, in place of --train-iters."""
    exit_interval: PositiveInt | None = None
    """Save and stop at each multiple of this many steps."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save and stop after the first step that ends this long after the start."""
    seed: NonNegativeInt = 1234
    """Seeds the order of the rows, and which of them are sampled or held out."""
    distributed_timeout_minutes: PositiveFloat = 30
    """How long a rank waits for the others before the run fails."""


class ValidationConfig(Section):
    """When the held-out rows are scored. They always are after the last step."""

    eval_interval: PositiveInt | None = None
    """Also evaluate after each multiple of this many steps."""
    eval_at_start: bool = False
    """Also evaluate before the first step."""


class OptimizerConfig(Section):
    """AdamW, with its state spread over the data-parallel ranks."""

    lr: NonNegativeFloat = 5e-6
    """Peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """Learning rate at the end of the decay."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. Norms and biases have none."""
    clip_grad: NonNegativeFloat = 1.0
    """Largest global gradient norm; 0 turns clipping off."""
    adam_beta1: Fraction = 0.9
    """Decay of Adam's first moment."""
    adam_beta2: Fraction = 0.999
    """Decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    overlap_grad_reduce: bool = False
    """Reduce gradients during the backward pass."""
    overlap_param_gather: bool = False
    """Gather updated weights during the next forward pass. It turns on --overlap-grad-reduce."""
    optimizer_cpu_offload: bool = False
    """Keep the optimizer's state, and make its step, in the host's memory."""


class SchedulerConfig(Section):
    """The learning rate over the run: a linear warm-up from 0, then a decay to --min-lr."""

    displaces: ClassVar = {"lr_warmup_iters": "lr_warmup_fraction", "lr_warmup_fraction": "lr_warmup_iters"}

    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "cosine"
    """Shape of the decay."""
    lr_warmup_iters: NonNegativeInt | None = None
    """Steps of warm-up, in place of --lr-warmup-fraction."""
    lr_warmup_fraction: Fraction | None = None
    """Share of the run spent warming up, in place of --lr-warmup-iters."""


class DatasetConfig(Section):
    """The rows, and how they become packs."""

    data_path: Locations = Field(default_factory=list)
    """Rows to train on: files, folders, globs, MMPR meta files or hub data sets."""
    data_weights: Annotated[list[PositiveFloat], BeforeValidator(_as_list)] | None = None
    """Each --data-path's share of an epoch. By default every row is taken once."""
    valid_data_path: Locations = Field(default_factory=list)
    """Held-out rows, in the same forms."""
    valid_fraction: Fraction = 0.0
    """Hold out this share of the training prompts, each with all its rows."""
    rename_columns: Annotated[list[Annotated[str, Field(pattern="^[^=]+=[^=]*$")]], BeforeValidator(_as_list)] = Field(
        default_factory=list
    )
    """Columns to read under another name, each as THEIRS=OURS. THEIRS= drops the column."""
    template_plain_rows: bool = False
    """Put rows of plain strings through the chat template, as a user's turn and its answers."""
    media_root: Location | None = None
    """Folder that relative media paths start from. By default it is the data file's."""
    allow_remote_media: bool = False
    """Fetch media that rows give as http or https URLs."""
    shuffle: bool = True
    """Shuffle the rows each epoch. Unshuffled, step n takes the n-th batch of rows in file order."""
    seq_length: PositiveInt = 8192
    """Tokens in a pack. An item that is longer is left out and counted."""
    truncate_responses: bool = False
    """Cut the responses of an item that is too long, in place of leaving it out."""
    share_prompt: bool = True
    """Compute a pair's prompt and media once for both responses."""
    min_pixels: PositiveInt | None = None
    """Smaller images are scaled up to this area. By default it is the checkpoint's."""
    max_pixels: PositiveInt | None = None
    """Larger images are scaled down to this area. By default it is the lower of the recipe's and the checkpoint's."""
    video_max_pixels: PositiveInt | None = None
    """The same for a video, over all its sampled frames."""
    video_fps: PositiveFloat | None = None
    """Frames to sample from each second of a video. By default it is the checkpoint's."""
    video_max_frames: Annotated[int, Field(ge=2)] | None = None
    """Most frames to sample from a video. By default it is the checkpoint's."""
    on_bad_row: Literal["error", "skip"] = "error"
    """Stop at rows that cannot be used, or leave them out and list them."""
    data_cache_path: Location | None = None
    """Where checked and tokenized rows are kept. By default it is megatron_mpo under the user's cache folder."""
    num_workers: PositiveInt | None = None
    """Each rank's processes for checking rows, and threads for decoding media. By default, its share of the cores."""


class ObjectiveConfig(Section):
    """The loss: a weighted sum of terms, each a mean over all the items of a step."""

    displaces: ClassVar = {"loss_types": "loss_weights"}

    loss_types: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] = ["sigmoid"]  # noqa: RUF012
    """The terms, such as sigmoid, bco_pair and sft. docs/objectives.md has them all."""
    loss_weights: Annotated[list[NonNegativeFloat], BeforeValidator(_as_list)] | None = None
    """A weight for each term. Terms given without weights get 1 each."""
    beta: NonNegativeFloat = 0.1
    """Scale of the rewards. In grpo it weighs the KL to the reference, and with 0 no reference is built."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """Chance that a pair is the wrong way round, for sigmoid, robust, exo_pair and udpo."""
    bco_shift: Literal["running", "none"] = "running"
    """What bco_pair subtracts from rewards: their mean over all earlier steps, or nothing."""
    discopop_tau: PositiveFloat = 0.05
    """Temperature of discopop's blend."""
    simpo_gamma: NonNegativeFloat = 0.5
    """Margin that simpo asks for."""
    use_weighting: bool = False
    """Weigh each pair by how likely the policy is to produce it (WPO)."""
    ld_alpha: Annotated[float, Field(ge=0, le=1)] | None = None
    """Weight of a response's tokens past the length of the pair's shorter one (LD-DPO)."""
    reference: Literal["model", "cache"] = "model"
    """Score each step with the starting weights, or score the rows once and keep no reference in memory."""
    clip_low: Fraction = 0.2
    """grpo clips a token's probability ratio below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """And above at 1 plus this."""
    mask_truncated: bool = False
    """Leave rollouts that were cut off out of grpo's loss. Their rewards still count in their groups."""
    sampling_temperature: PositiveFloat = 1.0
    """That of the rollouts which do not give their own."""
    gkd_lambda: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The teacher's share in gkd's mixture. 0 is KL(teacher || student), and 1 the reverse."""
    loss_decay_gamma: NonNegativeFloat = 4.0
    """A draft's slot k has the weight exp(-k / gamma). With 0, every slot has 1."""


class PeftConfig(Section):
    """LoRA. Only the adapter trains, and the reference is the same weights without it."""

    lora_rank: PositiveInt | None = None
    """Train an adapter of this rank."""
    lora_alpha: PositiveFloat | None = None
    """The adapter is scaled by alpha / rank. By default alpha is twice the rank."""
    lora_targets: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    """decoder, experts, tower, or layers' names as in PEFT. By default every linear layer that is not frozen."""
    lora_adapter: Location | None = None
    """Start from this adapter, in PEFT's folder or a run's. It is then part of the reference."""


class DraftConfig(Section):
    """The speculative draft that the draft_ losses train. The starting weights are then its frozen target."""

    draft_num_layers: PositiveInt = 5
    """Depth of the draft. Its width and heads are the target's."""
    draft_ffn_hidden_size: PositiveInt | None = None
    """Feed-forward units. By default the target's or, with experts, as many as one token uses."""
    block_size: PositiveInt = 7
    """Tokens guessed at once."""
    num_anchors: PositiveInt = 512
    """Most blocks drawn from a row at each visit."""
    target_layer_ids: Annotated[list[int], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    """The target's layers whose output the draft reads. By default five, spread over its depth."""
    mask_token_id: NonNegativeInt | None = None
    """The input of every slot but the first. By default a token that the tokenizer never gives."""
    markov_rank: NonNegativeInt = 256
    """Rank of the bias that depends on the token before. With 0 there is none."""
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    """How that bias is made. vLLM builds only vanilla."""
    confidence_head_with_markov: bool = True
    """Give the confidence head the Markov embedding too."""


class CheckpointConfig(Section):
    """Where weights come from and go to."""

    pretrained_checkpoint: Location | None = None
    """The starting weights, and the reference: a Hugging Face folder or hub name, or a Megatron checkpoint."""
    teacher_checkpoint: Location | None = None
    """The frozen model that gkd learns from. Without it, the rollouts must hold a teacher's log-probs."""
    save: Location | None = None
    """The run's folder, for checkpoints, metrics and TensorBoard events."""
    save_interval: PositiveInt | None = None
    """Also save after each multiple of this many steps. The last step is always saved."""
    most_recent_k: PositiveInt | None = None
    """Keep only this many of the latest checkpoints. By default all are kept."""
    load: Location | None = None
    """Resume from the latest checkpoint in this run's folder, or from this one checkpoint."""
    export_hf: Location | None = None
    """Folder for the trained model, in transformers' form. It must be new or empty. An adapter is merged in."""
    export_adapter: Location | None = None
    """Folder to write the adapter alone to, for PEFT. It must be new or empty."""


class LoggerConfig(Section):
    """What the run reports. metrics.jsonl always has every step."""

    log_interval: PositiveInt = 1
    """Steps between progress lines, where the output is not a terminal."""
    tensorboard: bool = True
    """Write TensorBoard events under --save."""
    wandb_project: Annotated[str, Field(min_length=1)] | None = None
    """Also log to this Weights & Biases project. It needs the wandb extra."""
    wandb_exp_name: Annotated[str, Field(min_length=1)] | None = None
    """The run's name there."""


class Config(Section):
    """A whole run."""

    model: ModelConfig = Field(default_factory=ModelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
    dataset: DatasetConfig = Field(default_factory=DatasetConfig)
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    peft: PeftConfig = Field(default_factory=PeftConfig)
    draft: DraftConfig = Field(default_factory=DraftConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    logger: LoggerConfig = Field(default_factory=LoggerConfig)

    def sections(self) -> Iterator[tuple[str, Section]]:
        return ((name, getattr(self, name)) for name in type(self).model_fields)

    def section_of(self, option: str) -> Section:
        return getattr(self, SECTION_OF[option])

    def revalidated(self) -> Self:
        """A deep copy, checked again, because a list can be changed in place without a check."""
        copy = self.model_copy(deep=True)
        for _, section in copy.sections():
            given = set(section.model_fields_set)
            for name, value in vars(section).copy().items():
                type(section).__pydantic_validator__.validate_assignment(section, name, value)
            section.model_fields_set.intersection_update(given)
        return copy

    def as_defaults(self) -> Self:
        """Count every present value as a default, as a recipe's are, and return this config."""
        for _, section in self.sections():
            section.model_fields_set.clear()
        return self


SECTION_OF = {option: name for name, section in Config().sections() for option in type(section).model_fields}
