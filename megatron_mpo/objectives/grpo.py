"""Group Relative Policy Optimization (arXiv:2402.03300), its variants, and a sampler's mismatch with the trainer."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from megatron_mpo.config.schema import CORRECTION_OPTIONS, ObjectiveConfig
from megatron_mpo.config.user_code import import_function
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.objective import Input, LogprobObjective, ObjectiveContext, StepTotals
from megatron_mpo.objectives.users import checked
from megatron_mpo.records import ExampleKind, LossOutput, PackedBatch, PackedRollouts, TokenLogprobs

STD_FLOOR = 1e-4
LOGPROB_DIFFERENCE = "sampling/sampling_logp_difference/mean"  # the keys are TRL's
IMPORTANCE_RATIO = "sampling/importance_sampling_ratio/mean"
OUT_OF_BOUNDS = "sampling/importance_sampling_ratio/out_of_bounds"
_USES = frozenset(
    {
        *("beta", "mask_truncated", "scale_rewards", "multi_objective_aggregation", "importance_sampling_level"),
        *(*CORRECTION_OPTIONS, "off_policy_mask_threshold", "sampling_temperature"),
        *("teacher_advantage", "advantage_function"),
    }
)
_CLIPPED_USES = _USES | {"clip_low", "clip_high", "delta", "policy_loss"}
_BY_ROLLOUT = ("grpo_per_sequence", "sapo")


@dataclass(frozen=True)
class ScoredGroup:
    """What --advantage-function gets: those of a prompt's rollouts that have a reward. Tensors are [rollouts]."""

    rewards: Tensor  # float64
    lengths: Tensor  # in tokens
    options: ObjectiveConfig


@dataclass(frozen=True)
class Tokens:
    """What --policy-loss gets. Tensors are [rollouts, longest], and the log-probs are at the sampling temperature."""

    logprobs: Tensor
    old_logprobs: Tensor
    reference_logprobs: Tensor | None  # with a --beta above 0
    ratio: Tensor  # the policy's probability over the old policy's, at --importance-sampling-level
    advantages: Tensor
    mask: Tensor  # false for padding, and for a rollout that --mask-truncated leaves out
    options: ObjectiveConfig


def clipped(tokens: Tokens) -> tuple[Tensor, Tensor | None]:
    """PPO's surrogate. Like the two below, it gives each token's loss, and whether that was clipped."""
    options, ratio = tokens.options, tokens.ratio
    unclipped = (ratio.clamp(max=options.delta) if options.delta else ratio) * tokens.advantages
    within = ratio.clamp(1 - options.clip_low, 1 + options.clip_high) * tokens.advantages
    return -torch.minimum(unclipped, within), within < unclipped


def cispo(tokens: Tokens) -> tuple[Tensor, Tensor | None]:
    """MiniMax-M1, arXiv:2506.13585."""
    ratio, cap = tokens.ratio.detach(), tokens.options.clip_high
    return -ratio.clamp(max=cap) * tokens.advantages * tokens.logprobs, ratio > cap


def sapo(tokens: Tokens) -> tuple[Tensor, Tensor | None]:
    """Soft Adaptive Policy Optimization, arXiv:2511.20347."""
    options = tokens.options
    temperature = torch.where(tokens.advantages > 0, options.sapo_temperature_pos, options.sapo_temperature_neg)
    return -4 / temperature * torch.sigmoid(temperature * (tokens.ratio - 1)) * tokens.advantages, None


class GrpoObjective(LogprobObjective):
    """The terms differ in their loss for each token, and in how they average it over a step."""

    terms: ClassVar = {
        "grpo": _CLIPPED_USES,  # over all tokens
        "dapo": _CLIPPED_USES,  # the same, under TRL's name for it, arXiv:2503.14476
        "grpo_per_sequence": _CLIPPED_USES,  # over each rollout and then over those, as the paper and TRL's `grpo` do
        "dr_grpo": _CLIPPED_USES | {"max_new_tokens"},  # as if each rollout had the greatest length, arXiv:2503.20783
        "cispo": _USES | {"clip_high"},  # over all tokens
        "sapo": _USES | {"sapo_temperature_pos", "sapo_temperature_neg"},  # over each rollout and then over those
    }
    example_kind = ExampleKind.REWARDED
    inputs = Input.LOGPROBS | Input.OLD_POLICY

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        super().__init__(options, job)
        if len(self.weights) > 1:
            raise UserError(f"--loss-types cannot mix {' with '.join(self.weights)}: they average one loss. Give one.")
        (self.term,) = self.weights
        self._surrogate = {"cispo": cispo, "sapo": sapo}.get(self.term, clipped)
        if self.term == "cispo" and options.clip_high < 1:
            raise UserError(
                f"The cispo loss caps the ratio at --clip-high itself, and {options.clip_high:g} would cap every "
                "token's. Give a value of at least 1, such as 5."
            )
        if options.beta > 0:
            self.uses |= {"reference", "use_bias_correction_kl"}
            self.inputs |= Input.REFERENCE
        if options.teacher_advantage:
            self.uses |= {"teacher_checkpoint", "teacher_column"}
            self.inputs |= Input.TEACHER_LOGPROBS
        if options.advantage_function:
            self.uses -= {"scale_rewards", "multi_objective_aggregation"}
        elif options.multi_objective_aggregation == "normalize_then_sum":
            self.uses -= {"scale_rewards"}
        self.needs_reward_std = "scale_rewards" in self.uses and options.scale_rewards == "batch"
        named = {"advantage function": options.advantage_function, "policy loss": options.policy_loss}
        self._own = {
            kind: functools.partial(checked, f"The {kind} {name}", import_function(name, kind=kind))
            for kind, name in named.items()
            if name
        }
        self.can_fail = bool(self._own)

    @property
    def compares_rewards(self) -> bool:
        return not (self.options.teacher_advantage or self.options.advantage_function)

    @property
    def metric_names(self) -> list[str]:
        of_rollouts = ["reward", "reward_std", "frac_reward_zero_std"] + ["clip_ratio"] * (self.term != "sapo")
        of_lengths = ["completions/mean_length", "completions/clipped_ratio"]
        divergences = ["kl"] * self.needs_reference + ["teacher_kl"] * bool(self.options.teacher_advantage)
        masked = ["off_policy_masked_ratio"] * (self.options.off_policy_mask_threshold is not None)
        return [*super().metric_names, *masked, *divergences, *of_rollouts, *of_lengths]

    def temperatures(self, micro_batch: PackedBatch) -> Tensor:
        assert micro_batch.rollouts is not None
        return micro_batch.rollouts.temperatures.nan_to_num(self.options.sampling_temperature)

    def count(self, micro_batch: PackedBatch) -> Tensor:
        """What each rollout adds to the step's denominator, as [items]."""
        tokens = self._tokens(micro_batch)
        fixed = {**dict.fromkeys(_BY_ROLLOUT, 1), "dr_grpo": self.job.max_new_tokens}.get(self.term)
        return torch.full_like(tokens, fixed) if fixed else tokens

    def denominator(self, totals: StepTotals) -> float:
        return totals.count

    def loss(
        self, micro_batch: PackedBatch, policy: TokenLogprobs, reference: TokenLogprobs | None, totals: StepTotals
    ) -> LossOutput:
        assert micro_batch.rollouts is not None
        tokens, rollouts = self._tokens(micro_batch), micro_batch.rollouts
        group, rewards = rollouts.group_rewards.double(), rollouts.rewards.double()
        mean, group_size = group.nanmean(1), (~group.isnan()).sum(1)
        mean += (group - mean[:, None]).nanmean(1)  # so that equal rewards equal their mean, whatever the rounding
        std = ((group - mean[:, None]).square().nansum(1) / (group_size - 1).clamp(min=1)).sqrt()
        advantages = rewards - mean
        if self.options.advantage_function:
            advantages = self.or_nan(lambda: self._own_advantages(rollouts), like=rewards)
        elif self.options.multi_objective_aggregation == "normalize_then_sum":
            advantages = rollouts.advantages
        elif self.options.scale_rewards != "none":
            advantages = advantages / (
                (std if self.options.scale_rewards == "group" else totals.reward_std) + STD_FLOOR
            )
        is_scored = ~rewards.isnan()  # every reward function may have abstained
        rewards, advantages = rewards.where(is_scored, 0), advantages.where(is_scored, 0)

        loss_mask = torch.arange(micro_batch.longest, device=tokens.device) < tokens[:, None, None]
        of_tokens, of_teacher = advantages.float()[:, None, None].expand_as(loss_mask), {}
        if self.options.teacher_advantage:  # arXiv:2601.02780
            assert rollouts.teacher_logprobs is not None
            of_teacher["teacher_kl"] = gap = old_logprobs(policy.logprobs, rollouts) - rollouts.teacher_logprobs
            of_tokens = of_tokens - self.options.teacher_advantage * gap
        per_token = self._per_token(policy, reference, rollouts, of_tokens, loss_mask) | of_teacher
        weights, shares = self._corrections(policy.logprobs, micro_batch, of_tokens, loss_mask)
        per_token |= shares | {"loss": per_token["loss"] * weights}
        if reference is not None:
            per_token["loss"] = per_token["loss"] + self.options.beta * per_token["kl"]
        by_token = {name: (value * loss_mask).sum((1, 2)) for name, value in per_token.items()}
        term = by_token.pop("loss") / (tokens.clamp(min=1) if self.term in _BY_ROLLOUT else 1)
        losses = {"loss": self.weights[self.term] * term, f"loss/{self.term}": term}
        by_rollout = {
            "reward": rewards,
            "completions/mean_length": micro_batch.lengths[:, 0],
            "completions/clipped_ratio": rollouts.truncated,
        }
        is_first = rollouts.places == 0
        by_group = {"reward_std": std * is_first, "frac_reward_zero_std": (std == 0) & is_first}
        return LossOutput(
            losses["loss"].sum(),
            losses | by_token | by_rollout | by_group,
            dict.fromkeys(losses, self.count(micro_batch))
            | dict.fromkeys(by_token, tokens)
            | dict.fromkeys(by_rollout, torch.ones_like(rewards))
            | {"reward": is_scored},
        )

    def _per_token(
        self,
        policy: TokenLogprobs,
        reference: TokenLogprobs | None,
        rollouts: PackedRollouts,
        advantages: Tensor,
        loss_mask: Tensor,
    ) -> dict[str, Tensor]:
        """The surrogate as `loss`, whether it was clipped, and with a reference the estimate of the KL."""
        options = self.options
        old = old_logprobs(policy.logprobs, rollouts)
        log_ratio = (policy.logprobs - old).where(loss_mask, 0)
        ratio = log_ratio.exp()
        if options.importance_sampling_level == "sequence":  # GSPO, arXiv:2507.18071
            ratio = (log_ratio.sum(2, keepdim=True) / loss_mask.sum(2, keepdim=True).clamp(min=1)).exp()
        tokens = Tokens(
            logprobs=policy.logprobs[:, 0],
            old_logprobs=old[:, 0],
            reference_logprobs=None if reference is None else reference.logprobs[:, 0],
            ratio=ratio.expand_as(old)[:, 0],
            advantages=advantages[:, 0],
            mask=loss_mask[:, 0],
            options=options,
        )
        loss, is_clipped = self._surrogate(tokens)
        if options.policy_loss and len(loss_mask):
            own = functools.partial(self._own["policy loss"], each="token", trains=("logprobs", "ratio"))
            loss = self.or_nan(lambda: own(tokens, tokens.logprobs), like=tokens.logprobs).where(tokens.mask, 0)
        values = {"loss": loss[:, None]} | ({} if is_clipped is None else {"clip_ratio": is_clipped[:, None]})
        if reference is not None:
            to_reference = (reference.logprobs - policy.logprobs).where(loss_mask, 0)
            values["kl"] = to_reference.expm1() - to_reference
            if options.use_bias_correction_kl:
                values["kl"] = values["kl"] * log_ratio.exp()
        return values

    def _corrections(
        self, logprobs: Tensor, micro_batch: PackedBatch, advantages: Tensor, loss_mask: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weight of each token's policy term, and for the log, which tokens each correction has cut or masked."""
        options, rollouts, weights, shares = self.options, micro_batch.rollouts, logprobs.new_ones(()), {}
        assert rollouts is not None
        if self.job.is_online and options.vllm_importance_sampling_correction:
            level, _, treatment = options.vllm_importance_sampling_mode.partition("_")
            differences = log_weights(logprobs, micro_batch).where(loss_mask, 0)
            ratio = (differences.sum(2, keepdim=True) if level == "sequence" else differences).exp()
            low, high = options.vllm_importance_sampling_clip_min, options.vllm_importance_sampling_clip_max
            shares[OUT_OF_BOUNDS] = is_outside = (ratio < low) | (ratio > high)
            weights = ratio.masked_fill(is_outside, 0) if treatment == "mask" else ratio.clamp(low, high)
        if (threshold := options.off_policy_mask_threshold) is not None:  # DeepSeek-V3.2, arXiv:2512.02556
            sampled = rollouts.sampler_logprobs if self.job.is_online else old_logprobs(logprobs, rollouts)
            drift = (sampled - logprobs.detach()).where(loss_mask, 0).sum(2, keepdim=True)
            is_far = drift / loss_mask.sum(2, keepdim=True).clamp(min=1) > threshold
            shares["off_policy_masked_ratio"] = is_masked = is_far & (advantages < 0)
            weights = weights * ~is_masked
        return weights, shares

    def _own_advantages(self, rollouts: PackedRollouts) -> Tensor:
        """Each item's advantage by the user's function, which sees its whole group."""
        advantages = torch.zeros_like(rollouts.group_rewards)
        for row, rewards, lengths in zip(advantages, rollouts.group_rewards, rollouts.group_lengths, strict=True):
            if (is_scored := ~rewards.isnan()).any():
                group = ScoredGroup(rewards[is_scored], lengths[is_scored], self.options)
                row[is_scored] = self._own["advantage function"](group, group.rewards, each="rollout")
        if not advantages.isfinite().all():
            raise UserError(
                f"The advantage function {self.options.advantage_function} returned a value that is not finite. A "
                "group may have equal rewards, or only one."
            )
        return advantages.gather(1, rollouts.places[:, None])[:, 0]

    def _tokens(self, micro_batch: PackedBatch) -> Tensor:
        """How many tokens of each rollout count in the loss, as [items]."""
        assert micro_batch.rollouts is not None
        lengths = micro_batch.lengths[:, 0]
        return lengths * ~micro_batch.rollouts.truncated if self.options.mask_truncated else lengths


def normalized_then_summed(
    groups: Sequence[Sequence[Mapping[str, float | None] | None]], weights: Mapping[str, float]
) -> list[list[float]]:
    """The advantages of a round, as in GDPO, arXiv:2601.05242. A rollout is its rewards, or None if it has none."""

    def standardized(values: Sequence[float | None]) -> list[float | None]:
        known = [each for each in values if each is not None]
        mean, std = statistics.fmean(known or [0]), statistics.stdev(known) if len(known) > 1 else 0.0
        return [None if each is None else (each - mean) / (std + STD_FLOOR) for each in values]

    sums: list[float | None] = []
    for group in groups:
        names = sorted({name for rewards in group for name in rewards or ()})
        columns = {name: standardized([(rewards or {}).get(name) for rewards in group]) for name in names}
        for place, rewards in enumerate(group):
            terms = (weights.get(name, 1) * (column[place] or 0) for name, column in columns.items())
            sums.append(None if rewards is None else sum(terms))
    advantages = iter(standardized(sums))
    return [[next(advantages) or 0.0 for _ in group] for group in groups]


def old_logprobs(logprobs: Tensor, rollouts: PackedRollouts) -> Tensor:
    """The log-probs under the policy that sampled. Rollouts have none while that is still the present policy."""
    return logprobs.detach().where(rollouts.logprobs.isnan(), rollouts.logprobs)


def log_weights(logprobs: Tensor, micro_batch: PackedBatch) -> Tensor:
    """Each token's old log-prob less the sampler's, and 0 past a response's end. A sampler's NaN stays NaN."""
    rollouts = micro_batch.rollouts
    assert rollouts is not None
    return (old_logprobs(logprobs, rollouts) - rollouts.sampler_logprobs).where(_is_token(micro_batch), 0)


def mismatch_metrics(logprobs: Tensor, micro_batch: PackedBatch) -> dict[str, Tensor]:
    """How far the sampler's log-probs are from the trainer's, as sums over each item's tokens."""
    difference = log_weights(logprobs, micro_batch)
    return {
        LOGPROB_DIFFERENCE: difference.abs().sum((1, 2)),
        IMPORTANCE_RATIO: (difference.exp() * _is_token(micro_batch)).sum((1, 2)),
    }


def _is_token(micro_batch: PackedBatch) -> Tensor:
    return torch.arange(micro_batch.longest, device=micro_batch.lengths.device) < micro_batch.lengths[..., None]
