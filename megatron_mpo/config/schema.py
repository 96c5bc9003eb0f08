"""Every option, with its type, default and help text. An option's name is unique across the sections."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
)

from megatron_mpo.config.section import Section, flag

RESERVED_TEMPLATE_ARGUMENTS = frozenset(
    {"messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"}
    | {"padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"}
)
"""The arguments of `apply_chat_template` that are not the template's own."""


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _template_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    if reserved := arguments.keys() & RESERVED_TEMPLATE_ARGUMENTS:
        raise ValueError(f"{min(reserved)} is not an argument of the template")
    return arguments


def _as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def _as_none(value: Any) -> Any:
    return None if value == "none" else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
TemplateArguments = Annotated[dict[str, Any], BeforeValidator(_from_json), AfterValidator(_template_arguments)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Section):
    """Precision, which parts of the model train, and model parallelism."""

    precision: Literal["fp32", "bf16", "fp8"] | None = None
    """Training precision. By default bf16 on a GPU and fp32 on a CPU. fp8 is bf16 with the decoder's GEMMs in FP8."""
    quantize: Literal["fp8", "int8", "int8-static"] | None = None
    """Quantization-aware training: fake-quantize the decoder's weights and inputs to this. It needs ModelOpt."""
    transformer_impl: Literal["local", "transformer_engine"] | None = None
    """Megatron's own layers (local), or Transformer Engine's: the default where it is installed, except in fp32."""
    freeze_vision_model: bool = False
    """Do not train the vision encoder."""
    freeze_vision_projection: bool = False
    """Do not train the projector between the vision encoder and the decoder."""
    freeze_language_model: bool = False
    """Do not train the decoder, its embedding or its output layer."""
    train_only_attention: bool = False
    """Train only the decoder's query, key and value projections and their norms, as after a conversion to MLA."""
    tensor_model_parallel_size: PositiveInt = 1
    """Tensor parallelism (TP): ranks that split each decoder layer's matrices, and divide the images among them."""
    sequence_parallel: bool = False
    """Also split the activations between layers over the tensor-parallel ranks, along the sequence."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Pipeline parallelism (PP): ranks that split the decoder's layers. The layers need not divide evenly."""
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    """Virtual pipeline stages (model chunks) on each pipeline rank, for the interleaved schedule."""
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    """Decoder layers in the first pipeline stage, which also holds the vision encoder and the embedding."""
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    """Decoder layers in the last pipeline stage, which also holds the output layer."""
    context_parallel_size: PositiveInt = 1
    """Context parallelism (CP): ranks that split each micro-batch's tokens, and divide its images among them."""
    expert_model_parallel_size: PositiveInt = 1
    """Expert parallelism (EP): ranks that split each MoE layer's experts."""
    expert_tensor_parallel_size: PositiveInt | None = None
    """Ranks that split each expert's matrices. By default 1 with expert parallelism, and otherwise the TP size."""
    moe_aux_loss_coeff: NonNegativeFloat = 0.0
    """Weight of each MoE router's load-balancing loss. It counts a shared prompt or response once in a micro-batch."""
    recompute_granularity: Annotated[Literal["selective", "full"] | None, BeforeValidator(_as_none)] = None
    """Activation recomputation: of attention only (selective) or of whole layers (full). none turns it off."""
    recompute_method: Literal["uniform", "block"] = "uniform"
    """Which decoder layers full recomputation covers: all (uniform), or the first --recompute-num-layers of each
    pipeline stage (block)."""
    recompute_num_layers: PositiveInt | None = None
    """Decoder layers to recompute in each pipeline stage, under --recompute-method block."""


class PerformanceConfig(Section):
    """Kernels, and the overlap of communication with computation. They change a result only by rounding."""

    gradient_accumulation_fusion: bool = True
    """Have the decoder's GEMMs add each weight's gradient straight to its float32 buffer. It is tested at start-up."""
    flash_attention_impl: Literal["FA2", "FA3", "FA4"] | None = None
    """The flash attention that torch runs on a GPU. By default FA3 on a Hopper GPU that has it installed, and otherwise
    torch's own FA2. It is tested at start-up."""
    overlap_p2p_comm: bool = False
    """Overlap the transfers between pipeline stages with computation. It needs virtual pipeline stages."""
    tp_comm_overlap: bool = False
    """Overlap tensor-parallel collectives with GEMMs. It needs Transformer Engine and --sequence-parallel, and pads
    every micro-batch to --seq-length."""
    moe_router_fusion: bool = False
    """Choose each token's experts with Transformer Engine's fused kernel."""
    moe_enable_deepep: bool = False
    """Send tokens to their experts with DeepEP. It needs that package, Transformer Engine and expert parallelism."""
    prefetch_gb: PositiveFloat = 4
    """Most GiB of decoded images and videos that a rank holds for the next step while this one runs."""


class TrainConfig(Section):
    """The batch size, the length of the run, and what stops it."""

    displaces: ClassVar = {"train_iters": "epochs", "epochs": "train_iters"}

    global_batch_size: PositiveInt = 32
    """Examples in one optimizer step, over all ranks. An example is a pair, a chat, or a prompt with its rollouts."""
    micro_batch_size: PositiveInt | None = None
    """Maximum number of examples to pack into one micro-batch. By default only --seq-length limits a micro-batch."""
    train_iters: PositiveInt | None = None
    """Optimizer steps to train for, in place of --epochs."""
    epochs: PositiveFloat | None = 1
    """Passes over the data, in place of --train-iters."""
    exit_interval: PositiveInt | None = None
    """Save a checkpoint and exit when the step number reaches a multiple of this."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save a checkpoint and exit after the first step that ends this many minutes after the start."""
    seed: NonNegativeInt = 1234
    """Random seed for shuffling, subsampling and holding out examples, for new weights, and for generation."""
    distributed_timeout_minutes: PositiveFloat = 30
    """Minutes that a rank waits for the others before the run fails."""
    max_lost_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Under --on-bad-row skip, save and stop if the media of over this share of recent examples go bad in mid-run."""
    max_skipped_steps: NonNegativeInt = 0
    """Steps of the whole run to skip when their loss or gradient is not finite, or spikes. One more stops the run."""
    loss_spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Treat a loss over this many times the highest of the last 100 steps like one that is not finite."""


class ValidationConfig(Section):
    """When to evaluate on held-out examples. There is always an evaluation after the last step."""

    eval_interval: PositiveInt | None = None
    """Evaluate on the held-out examples every this many steps."""
    eval_at_start: bool = False
    """Evaluate on the held-out examples before the first step."""
    eval_iters: PositiveInt | None = None
    """Evaluate on only the first this many global batches of the held-out examples. By default on all of them."""


class OptimizerConfig(Section):
    """AdamW, as Megatron's distributed optimizer."""

    lr: NonNegativeFloat = 5e-6
    """Peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """Learning rate at the end of the decay."""
    vision_lr: NonNegativeFloat | None = None
    """Peak learning rate of the vision encoder, whose schedule is that of --lr, scaled. 0 holds the encoder still."""
    projector_lr: NonNegativeFloat | None = None
    """Peak learning rate of the projector, whose schedule is that of --lr, scaled. 0 holds the projector still."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. Norms and biases have none."""
    clip_grad: NonNegativeFloat = 1.0
    """Clip the global gradient norm to this value. 0 turns clipping off."""
    adam_beta1: Fraction = 0.9
    """Decay of Adam's first moment."""
    adam_beta2: Fraction = 0.999
    """Decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon, which is added to its denominator."""
    overlap_grad_reduce: bool = False
    """Overlap the data-parallel reduction of gradients with the backward pass."""
    overlap_param_gather: bool = False
    """Overlap the all-gather of updated weights with the next forward pass. It turns on --overlap-grad-reduce."""
    optimizer_cpu_offload: bool = False
    """Keep the optimizer's state in CPU memory, and run its update there."""
    optimizer_offload_fraction: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Fraction of the optimizer's state that --optimizer-cpu-offload keeps in CPU memory. The rest stays on the GPU."""
    use_precision_aware_optimizer: bool = False
    """Store Adam's moments as --exp-avg-dtype and --exp-avg-sq-dtype. Each update is still computed in fp32."""
    exp_avg_dtype: Literal["fp32", "bf16"] = "fp32"
    """Type of Adam's stored first moment, under --use-precision-aware-optimizer."""
    exp_avg_sq_dtype: Literal["fp32", "bf16"] = "fp32"
    """Type of Adam's stored second moment, under --use-precision-aware-optimizer. bf16 rounds away a slow decay, so
    use it with an --adam-beta2 of at most 0.99."""


class SchedulerConfig(Section):
    """The learning rate over the run: a linear warm-up from 0, then a decay to --min-lr."""

    displaces: ClassVar = {"lr_warmup_iters": "lr_warmup_fraction", "lr_warmup_fraction": "lr_warmup_iters"}

    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "cosine"
    """Shape of the learning rate's decay. WSD (warm-up, stable, decay) holds the peak until --lr-wsd-decay-iters."""
    lr_decay_iters: PositiveInt | None = None
    """Length of the schedule in steps, warm-up included. Later steps have --min-lr. By default the run's length."""
    lr_wsd_decay_iters: PositiveInt | None = None
    """Steps at the end of a WSD schedule over which the learning rate decays."""
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    """Shape of the decay at the end of a WSD schedule."""
    lr_warmup_iters: NonNegativeInt | None = None
    """Steps of learning-rate warm-up, in place of --lr-warmup-fraction."""
    lr_warmup_fraction: Fraction | None = None
    """Fraction of the schedule spent on learning-rate warm-up, in place of --lr-warmup-iters."""


class DatasetConfig(Section):
    """The examples, and how they are tokenized and packed into micro-batches."""

    data_path: Locations = Field(default_factory=list)
    """The examples: files, folders, globs, data sets on the Hugging Face Hub, or meta files like MMPR's, which list
    data sets in InternVL's JSON format. PATH#N takes a random N of its examples."""
    mock_data: bool = False
    """Train on random examples in place of --data-path, to time a layout. They are about as long as MMPR's."""
    data_weights: Annotated[list[PositiveFloat], BeforeValidator(_as_list)] | None = None
    """Relative weight of each --data-path in an epoch. By default every example is taken once."""
    valid_data_path: Locations = Field(default_factory=list)
    """Held-out examples for evaluation, given in the same ways as --data-path."""
    valid_fraction: Fraction = 0.0
    """Hold out this fraction of the training prompts for evaluation, each with all its examples."""
    rename_columns: Annotated[list[Annotated[str, Field(pattern="^[^=]+=[^=]*$")]], BeforeValidator(_as_list)] = Field(
        default_factory=list
    )
    """Read columns under other names, each as OLD=NEW, such as good=chosen. OLD= drops the column."""
    template_plain_rows: bool = False
    """Apply the chat template to examples whose prompt and responses are plain strings. By default they get none."""
    chat_template: Location | None = None
    """File with a Jinja chat template to use in place of the model's own. Checkpoints and exports carry it."""
    chat_template_kwargs: TemplateArguments | None = None
    """Arguments for the chat template, as a JSON object such as {"enable_thinking": false}. An example's own
    chat_template_kwargs column overrides them. It implies --template-plain-rows."""
    system_prompt: Annotated[str, Field(min_length=1)] | None = None
    """System message for each example that has none of its own. It implies --template-plain-rows."""
    loss_turns: Literal["all", "last"] = "all"
    """Which assistant turns are supervised, in a chat and in a response of several turns."""
    loss_scale: Literal["default", "ignore_empty_think"] = "default"
    """Which of a supervised turn's tokens have a loss: all, or all but an empty <think></think> at its start."""
    media_root: Location | None = None
    """Folder that relative image and video paths start from. By default it is the data file's folder."""
    allow_remote_media: bool = False
    """Download images and videos that examples give as http or https URLs."""
    shuffle: bool = True
    """Shuffle the examples each epoch. Without it, steps take them in file order."""
    pairs_per_prompt: PositiveInt = 1
    """Keep up to this many examples of a prompt together in the shuffle, so that a step computes their prompt, images
    and common responses once. A step then sees fewer distinct prompts. Each example still comes once an epoch."""
    seq_length: PositiveInt = 8192
    """Maximum number of tokens in one packed micro-batch. A pair, a chat, or a prompt with any one of its rollouts
    that is longer is skipped and counted."""
    truncate_responses: bool = False
    """Truncate the responses of an example that exceeds --seq-length, instead of skipping the example."""
    share_prompt: bool = True
    """Compute each distinct prompt, with its images, and each distinct response to it once in a step. Turning it off
    gives the same loss, with more computation."""
    min_pixels: PositiveInt | None = None
    """Scale smaller images up to this many pixels. By default it is the limit of the model's image processor."""
    max_pixels: PositiveInt | None = None
    """Scale larger images down to this many pixels. The default applies only if it is below the image processor's
    limit. A model that cuts images into tiles, like SmolVLM, has no default: a value that you give caps its tiles."""
    video_max_pixels: PositiveInt | None = None
    """Scale a video down until its sampled frames together have at most this many pixels."""
    video_fps: PositiveFloat | None = None
    """Frames to sample from each second of a video. By default it is the rate of the model's video processor."""
    video_max_frames: Annotated[int, Field(ge=2)] | None = None
    """Maximum number of frames to sample from a video. By default it is the limit of the model's video processor."""
    on_bad_row: Literal["error", "skip"] = "error"
    """What to do with an example that cannot be used: stop with an error, or skip it and list it."""
    data_cache_path: Location | None = None
    """Folder for tokenized examples and cached reference log-probs. By default ~/.cache/megatron_mpo."""
    num_workers: PositiveInt | None = None
    """Each rank's processes for tokenizing, and threads for decoding media. By default its share of the cores."""


class ObjectiveConfig(Section):
    """The loss: a weighted sum of terms, each a mean over the whole global batch."""

    displaces: ClassVar = {"loss_types": "loss_weights"}

    loss_types: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] = ["sigmoid"]  # noqa: RUF012
    """The loss terms to sum, such as sigmoid (DPO), bco_pair and sft. docs/objectives.md lists them all."""
    loss_weights: Annotated[list[NonNegativeFloat], BeforeValidator(_as_list)] | None = None
    """A weight for each of --loss-types. Terms given without weights get 1 each."""
    calculate_per_token_loss: bool = False
    """Average the sft loss over all the tokens of the global batch. By default each example counts equally."""
    beta: NonNegativeFloat = 0.1
    """DPO's beta, which scales the log-ratios. In grpo it is the KL coefficient, and 0 builds no reference model."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """Assumed probability that a pair's label is flipped, for the losses sigmoid, robust, exo_pair and udpo."""
    bco_shift: Literal["running", "none"] = "running"
    """What the bco_pair and bco losses subtract from each reward: the mean reward of earlier steps, or nothing."""
    desirable_weight: PositiveFloat = 1.0
    """Weight of the examples whose label is true, in the unpaired losses."""
    undesirable_weight: PositiveFloat = 1.0
    """Weight of the examples whose label is false, in the unpaired losses."""
    discopop_tau: PositiveFloat = 0.05
    """Temperature with which the discopop loss blends its logistic and exponential terms."""
    simpo_gamma: NonNegativeFloat = 0.5
    """Target reward margin of the simpo loss."""
    use_weighting: bool = False
    """Weight each pair by how likely the policy is to produce it (WPO)."""
    ld_alpha: Annotated[float, Field(ge=0, le=1)] | None = None
    """Weight of a response's tokens past the length of the pair's shorter one (LD-DPO)."""
    reference: Literal["model", "cache"] = "model"
    """Source of reference log-probs: a frozen model run at each step, or a cache filled once before training."""
    clip_low: Fraction = 0.2
    """GRPO clips the probability ratio below at 1 - this value."""
    clip_high: NonNegativeFloat = 0.2
    """GRPO clips the probability ratio above at 1 + this value."""
    mask_truncated: bool = False
    """Leave rollouts that hit the length limit out of GRPO's loss. Their rewards still count in their groups."""
    sampling_temperature: PositiveFloat = 1.0
    """Sampling temperature to assume for rollouts that do not record one."""
    gkd_lambda: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Interpolates the gkd loss's Jensen-Shannon divergence: 0 is KL(teacher || student), and 1 is the reverse KL.
    It is beta in TRL's GKDConfig, and not lmbda."""
    loss_decay_gamma: NonNegativeFloat = 4.0
    """A draft's loss weights position k of a block by exp(-k / this value). With 0, all positions weigh the same."""


class PeftConfig(Section):
    """LoRA. Only the adapter trains, and the reference is the same weights without it."""

    lora_rank: PositiveInt | None = None
    """Train a LoRA adapter of this rank, and freeze the model's own weights."""
    lora_alpha: PositiveFloat | None = None
    """LoRA's alpha: the adapter is scaled by alpha / rank. By default it is twice the rank."""
    lora_targets: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    """Layers to adapt: decoder, experts, vision (also spelled tower), or module names as in PEFT, such as q_proj. By
    default every linear layer that is not frozen."""
    lora_adapter: Location | None = None
    """Start from this LoRA adapter: a PEFT folder, or a LoRA run's --save folder. The reference then includes it."""


class DraftConfig(Section):
    """The draft model for speculative decoding, which the dspark and dflash recipes train. It proposes a block of
    tokens at once, and --pretrained-checkpoint is its frozen target model."""

    draft_num_layers: PositiveInt = 5
    """Layers in the draft model. Its hidden size and attention heads are the target model's."""
    draft_ffn_hidden_size: PositiveInt | None = None
    """The draft's MLP size. By default the target's or, for an MoE target, that of the experts which one token uses."""
    block_size: PositiveInt = 7
    """Tokens that the draft proposes in one forward pass."""
    num_anchors: PositiveInt = 512
    """Maximum number of anchors to sample from an example on each pass. An anchor is a response token at which a
    training block starts."""
    target_layer_ids: Annotated[list[int], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    """Target layers whose hidden states the draft reads. By default five, spread over the target's depth."""
    mask_token_id: NonNegativeInt | None = None
    """Token that fills the positions of a block after the first. By default one that the tokenizer never produces."""
    markov_rank: NonNegativeInt = 256
    """Rank of the Markov head, a bias on the draft's logits that depends on the previous token. 0 builds none."""
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    """What the Markov head reads: the previous token (vanilla), that gated by the hidden state (gated), or all the
    block's earlier tokens (rnn). vLLM supports only vanilla."""
    confidence_head_with_markov: bool = True
    """Feed the Markov head's token embedding to the confidence head, which predicts if a token will be accepted."""


class GenerationConfig(Section):
    """How sample-rollouts and build-pairs generate responses, and how those are rewarded."""

    num_generations: PositiveInt = 8
    """Responses to sample for each prompt."""
    max_new_tokens: PositiveInt = 1024
    """Maximum number of tokens to generate for one response."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature. 0 decodes greedily."""
    top_p: Annotated[float, Field(ge=1e-6, le=1)] = 1.0
    """Sample only from the likeliest tokens that make up this much probability."""
    rewards: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Reward functions to sum, each as NAME or NAME=WEIGHT. NAME is answer (the final answer matches
    --answer-column), iou (the overlap of its boxes with that column's), format (the response matches
    --format-pattern), or your own MODULE:FUNCTION, which is called with the response's text and the example's columns.
    By default no reward is computed."""
    answer_column: str | None = None
    """Column that holds each prompt's ground truth, or a field inside one, as in reward_model.ground_truth. By default
    it is the column named answer."""
    format_pattern: str | None = None
    """Regular expression that a whole response must match to earn the format reward. By default the response must
    give its final answer in a LaTeX box, in <answer> tags, or after 'Final answer:'."""
    top_logprobs: PositiveInt | None = None
    """How many of --teacher-checkpoint's likeliest tokens to store at each position. By default 20."""
    server: str | None = None
    """Generate on an OpenAI-compatible server, such as http://localhost:8000/v1. OPENAI_API_KEY holds any key."""
    served_model_name: str | None = None
    """The model's name on --server. By default it is --pretrained-checkpoint."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 32
    """Maximum number of requests to have open at once on --server."""
    timeout: Annotated[float, Field(ge=1e-3)] = 600.0
    """Seconds to wait for each reply from --server."""
    retries: NonNegativeInt = 8
    """Times to repeat a failed request to --server, with exponential back-off."""


class PairsConfig(Section):
    """How build-pairs turns rollouts into preference pairs."""

    method: Literal["auto", "correctness", "dropout", "reward"] = "auto"
    """correctness pairs right responses with wrong ones. dropout pairs a response with a copy whose end is generated
    again without the image. reward pairs higher stored rewards with lower. auto is correctness for a prompt that has a
    ground truth, and dropout for the others."""
    max_pairs: PositiveInt = 15
    """Maximum number of pairs to build for one prompt."""
    kept_fraction: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Fraction of a response's tokens that the dropout method keeps before it generates the rest."""


class CheckpointConfig(Section):
    """Where weights come from and go to."""

    pretrained_checkpoint: Location | None = None
    """The starting model: a Hugging Face folder or Hub name, a run's checkpoint, or a native Megatron checkpoint."""
    hf_model: Location | None = None
    """The config, tokenizer and processor for a native Megatron checkpoint: a Hugging Face folder or Hub name. By
    default it is the model that the checkpoint names."""
    reference_checkpoint: Location | None = None
    """The reference model, if it is not the starting model. It must have the same architecture and tokenizer."""
    teacher_checkpoint: Location | None = None
    """The frozen teacher model for distillation. Without it, the gkd loss needs rollouts with a teacher's log-probs."""
    save: Location | None = None
    """The run's folder, for checkpoints, metrics and TensorBoard events."""
    save_interval: PositiveInt | None = None
    """Save a checkpoint every this many steps. The last step is always saved."""
    most_recent_k: PositiveInt | None = None
    """Keep only this many of the latest checkpoints. By default all are kept."""
    async_save: bool = False
    """Write checkpoints in the background. Training waits only for a copy of each rank's state to CPU memory."""
    save_optim: bool = True
    """Save the optimizer's state. A checkpoint without it holds only weights, and cannot resume the run."""
    save_safetensors: bool = False
    """With each checkpoint, also write the model in Hugging Face format, or the adapter of a LoRA run."""
    load: Location | None = None
    """Resume from the latest checkpoint in this run folder, or from this one checkpoint."""
    export_hf: Location | None = None
    """New or empty folder for the trained model in Hugging Face format. A LoRA adapter is merged in."""
    export_shard_gb: PositiveFloat = 2
    """Largest size of a safetensors file of --export-hf. A rank holds one at a time in CPU memory."""
    export_megatron: Location | None = None
    """New or empty folder for the trained model as a native Megatron checkpoint. A LoRA adapter is merged in."""
    export_adapter: Location | None = None
    """New or empty folder for the LoRA adapter alone, in PEFT's format."""


class LoggerConfig(Section):
    """What the run reports. metrics.jsonl always has every step."""

    log_interval: PositiveInt = 1
    """Steps between progress lines, where the output is not a terminal."""
    tensorboard: bool = True
    """Write TensorBoard events under --save."""
    wandb_project: Annotated[str, Field(min_length=1)] | None = None
    """Also log to this Weights & Biases project. It needs the wandb extra."""
    wandb_exp_name: Annotated[str, Field(min_length=1)] | None = None
    """The run's name in Weights & Biases."""


class ProfilingConfig(Section):
    """torch's profiler. It writes a Chrome trace for each profiled rank under --save."""

    profile: bool = False
    """Profile the steps after --profile-step-start, up to and including --profile-step-end."""
    profile_step_start: NonNegativeInt = 10
    """Steps to take before profiling starts."""
    profile_step_end: PositiveInt = 12
    """The last step to profile."""
    profile_ranks: Annotated[list[NonNegativeInt], Field(min_length=1), BeforeValidator(_as_list)] = [0]  # noqa: RUF012
    """The global ranks to profile."""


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
