"""The options for the length of a run, its optimizer, its schedule, its loss and its evaluations."""

from datetime import timedelta
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
)

from megatron_mpo.config.section import Fraction, Locations, Section, as_list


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
    """With --on-bad-row skip, save and stop if more than this fraction of recent examples have unreadable media."""
    max_skipped_steps: NonNegativeInt = 0
    """Maximum number of steps to skip for a loss spike, or a loss or gradient that is not finite. The next one stops
    the run."""
    loss_spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Treat a loss over this many times the highest of the last 100 steps like one that is not finite."""

    @property
    def ranks_timeout(self) -> timedelta:
        return timedelta(minutes=self.distributed_timeout_minutes)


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
    """Type of Adam's stored first moment, under --use-precision-aware-optimizer. bf16 takes an --adam-beta1 of at
    most 0.99."""
    exp_avg_sq_dtype: Literal["fp32", "bf16"] = "fp32"
    """Type of Adam's stored second moment, under --use-precision-aware-optimizer. bf16 takes an --adam-beta2 of at
    most 0.99."""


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


class ObjectiveConfig(Section):
    """The loss: a weighted sum of terms, each a mean over the whole global batch."""

    displaces: ClassVar = {"loss_types": "loss_weights"}

    loss_types: Annotated[list[str], Field(min_length=1), BeforeValidator(as_list)] = ["sigmoid"]  # noqa: RUF012
    """The loss terms to sum, such as sigmoid (DPO), bco_pair and sft, or your own FILE.py:FUNCTION. A name that is
    not known gets the list of them all."""
    loss_weights: Annotated[list[NonNegativeFloat], BeforeValidator(as_list)] | None = None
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
    pair_columns: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Columns of numbers that a pair loss of your own reads, as pairs.columns[NAME]. Write each in lower case, with
    underscores for spaces and hyphens."""
    center_rewards_coefficient: NonNegativeFloat = 0.0
    """Weight of the term (chosen + rejected)^2, which keeps a reward model's scores around 0."""
    reference: Literal["model", "cache"] = "model"
    """Source of reference log-probs: a frozen model run at each step, or a cache filled once before training."""
    clip_low: Fraction = 0.2
    """GRPO clips the probability ratio below at 1 - this value."""
    clip_high: NonNegativeFloat = 0.2
    """GRPO clips the probability ratio above at 1 + this value. The cispo loss caps it at this value itself."""
    delta: Annotated[float, Field(gt=1)] | None = None
    """Cap the probability ratio in GRPO's unclipped term too, which bounds the loss where the advantage is negative."""
    sapo_temperature_pos: PositiveFloat = 1.0
    """Temperature of the sapo loss's gate, for a positive advantage."""
    sapo_temperature_neg: PositiveFloat = 1.05
    """Temperature of the sapo loss's gate, for an advantage that is not positive."""
    off_policy_mask_threshold: NonNegativeFloat | None = None
    """Leave out the policy term of a rollout with a negative advantage, if the sampler's log-probs of its tokens exceed
    the policy's by more than this on average."""
    mask_truncated: bool = False
    """Leave rollouts that hit the length limit out of GRPO's loss. Their rewards still count in their groups."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide GRPO's advantages by the standard deviation of the group's rewards, of the step's, or by nothing."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """How an online GRPO run combines its rewards. normalize_then_sum standardises each reward within its group, sums
    them by weight, and standardises the sums over the round, in place of --scale-rewards."""
    advantage_function: str | None = None
    """Your own FILE.py:FUNCTION or MODULE:FUNCTION that turns a group's rewards into GRPO's advantages."""
    teacher_advantage: NonNegativeFloat = 0.0
    """In an online GRPO run, add to each token's advantage this much of --teacher-checkpoint's log-prob of it less the
    old policy's."""
    policy_loss: str | None = None
    """Your own FILE.py:FUNCTION or MODULE:FUNCTION that gives each token's loss, in place of GRPO's clipped one."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether GRPO's probability ratio is each token's own, or the geometric mean over its rollout, as in GSPO."""
    use_bias_correction_kl: bool = False
    """Multiply GRPO's KL term by each token's probability ratio, as DeepSeek-V3.2 does and TRL does by default."""
    vllm_importance_sampling_correction: bool = True
    """In an online run, weight each token in GRPO's loss by the trainer's probability of it over the sampler's."""
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    """Whether the correction's weight is each token's own or the product over its rollout, and whether a weight outside
    the bounds is moved to the bound (truncate) or becomes 0 (mask)."""
    vllm_importance_sampling_clip_min: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The lower bound on the weights of --vllm-importance-sampling-correction."""
    vllm_importance_sampling_clip_max: Annotated[float, Field(ge=1)] = 3.0
    """The upper bound on the weights of --vllm-importance-sampling-correction."""
    sampling_temperature: PositiveFloat = 1.0
    """Sampling temperature to assume for rollouts that do not record one."""
    gkd_lambda: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Interpolates the gkd loss's Jensen-Shannon divergence: 0 is KL(teacher || student), and 1 is the reverse KL.
    It is beta in TRL's GKDConfig, and not lmbda."""
    teacher_column: str | None = None
    """Column that names each example's teacher. By default an example's teacher has the name of its data source."""
    teacher_top_k: PositiveInt = 20
    """How many of its likeliest tokens a served teacher gives for gkd. vLLM's --max-logprobs must allow it."""
    loss_decay_gamma: NonNegativeFloat = 4.0
    """A draft's loss weights position k of a block by exp(-k / this value). With 0, all positions weigh the same."""

    _replaced_loss: str | None = PrivateAttr(default=None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_types":
            self._replaced_loss = next((term for term in self.loss_types if ":" not in term), self._replaced_loss)
        super().__setattr__(name, value)

    @property
    def replaced_loss(self) -> str | None:
        """A built-in term that `loss_types` held before, such as the recipe's. The other options were set for it."""
        return self._replaced_loss


class ValidationConfig(Section):
    """When to evaluate on held-out examples. There is always an evaluation after the last step."""

    eval_interval: PositiveInt | None = None
    """Evaluate on the held-out examples every this many steps."""
    eval_prompts_path: Locations = Field(default_factory=list)
    """Held-out prompts with their ground truths, for a run that trains on stored responses. Each evaluation generates
    for these and applies --rewards, in place of the prompts of --valid-data-path."""
    eval_at_start: bool = False
    """Evaluate on the held-out examples before the first step."""
    eval_iters: PositiveInt | None = None
    """Evaluate on only the first this many global batches of the held-out examples. By default on all of them."""
    metric_for_best_model: Annotated[str, Field(min_length=1)] | None = None
    """Save a checkpoint whenever this held-out metric is the best so far, and spare the best from --most-recent-k.
    It is a key of an evaluation, such as rewards/accuracies or generated/accuracy. Where another option needs one, the
    default is comparable between steps: loss/sigmoid under MPO, generated/reward online, and mostly loss."""
    greater_is_better: bool | None = None
    """Whether a higher --metric-for-best-model is better. By default it is, unless the metric is a loss, nll or kl."""
    load_best_model_at_end: bool = False
    """Export the best checkpoint's weights, and not the last step's."""
    early_stopping_patience: PositiveInt | None = None
    """End the run after this many evaluations in a row that do not improve on the best."""
    early_stopping_threshold: NonNegativeFloat = 0.0
    """By how much an evaluation must beat the best, to count as an improvement for --early-stopping-patience."""

    @property
    def best_metric(self) -> str | None:
        """The key that ranks the evaluations, without the prefix that logs and transformers give it.

        Where none is named, resolving the config puts the objective's comparable metric in the place of `loss`.
        """
        if name := self.metric_for_best_model:
            return name[len("eval/") :] if name.startswith(("eval/", "eval_")) else name
        return "loss" if self.load_best_model_at_end or self.early_stopping_patience else None

    @property
    def prefers_greater(self) -> bool:
        if self.greater_is_better is not None:
            return self.greater_is_better
        return not {"loss", "nll", "kl"}.intersection(str(self.best_metric).split("/"))
