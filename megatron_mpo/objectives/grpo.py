"""Group Relative Policy Optimization (arXiv:2402.03300), its variants, and a sampler's mismatch with the trainer."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.config.user_code import import_function
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.objective import Input, LogprobObjective, ObjectiveContext, StepTotals
from megatron_mpo.objectives.users import checked
from megatron_mpo.records import ExampleKind, LossOutput, PackedBatch, PackedRollouts, TokenLogprobs

STD_FLOOR = 1e-4
LOGPROB_DIFFERENCE = "sampling/sampling_logp_difference/mean"  # the keys are TRL's
IMPORTANCE_RATIO = "sampling/importance_sampling_ratio/mean"
_USES = frozenset(
    {
        *("beta", "clip_low", "clip_high", "mask_truncated", "scale_rewards", "importance_sampling_level"),
        *("vllm_importance_sampling_correction", "vllm_importance_sampling_clip_max"),
        *("sampling_temperature", "teacher_advantage", "advantage_function", "policy_loss"),
    }
)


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


class GrpoObjective(LogprobObjective):
    """The terms have one loss for each token, and differ in how they average it over a step."""

    terms: ClassVar = {
        "grpo": _USES,  # over all tokens
        "dapo": _USES,  # the same, under TRL's name for it, arXiv:2503.14476
        "grpo_per_sequence": _USES,  # over each rollout and then over the rollouts, as the paper and TRL's `grpo` do
        "dr_grpo": _USES | {"max_new_tokens"},  # as if each rollout had the greatest length, arXiv:2503.20783
    }
    example_kind = ExampleKind.REWARDED
    inputs = Input.LOGPROBS | Input.OLD_POLICY

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        super().__init__(options, job)
        if len(self.weights) > 1:
            raise UserError(f"--loss-types cannot mix {' with '.join(self.weights)}: they average one loss. Give one.")
        (self.term,) = self.weights
        if options.beta > 0:
            self.uses |= {"reference", "use_bias_correction_kl"}
            self.inputs |= Input.REFERENCE
        if options.teacher_advantage:
            self.uses |= {"teacher_checkpoint", "teacher_column"}
            self.inputs |= Input.TEACHER_LOGPROBS
        if options.advantage_function:
            self.uses -= {"scale_rewards"}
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
        of_rollouts = ["reward", "reward_std", "frac_reward_zero_std", "clip_ratio"]
        of_lengths = ["completions/mean_length", "completions/clipped_ratio"]
        divergences = ["kl"] * self.needs_reference + ["teacher_kl"] * bool(self.options.teacher_advantage)
        return [*super().metric_names, *divergences, *of_rollouts, *of_lengths]

    def temperatures(self, micro_batch: PackedBatch) -> Tensor:
        assert micro_batch.rollouts is not None
        return micro_batch.rollouts.temperatures.nan_to_num(self.options.sampling_temperature)

    def count(self, micro_batch: PackedBatch) -> Tensor:
        """What each rollout adds to the step's denominator, as [items]."""
        tokens = self._tokens(micro_batch)
        fixed = {"grpo_per_sequence": 1, "dr_grpo": self.job.max_new_tokens}.get(self.term)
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
        if self.job.is_online and self.options.vllm_importance_sampling_correction:
            weights = log_weights(policy.logprobs, micro_batch).exp()
            per_token["loss"] = per_token["loss"] * weights.clamp(max=self.options.vllm_importance_sampling_clip_max)
        if reference is not None:
            per_token["loss"] = per_token["loss"] + self.options.beta * per_token["kl"]
        by_token = {name: (value * loss_mask).sum((1, 2)) for name, value in per_token.items()}
        term = by_token.pop("loss") / (tokens.clamp(min=1) if self.term == "grpo_per_sequence" else 1)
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
        """The clipped surrogate as `loss`, whether it was clipped, and with a reference the estimate of the KL."""
        options = self.options
        old = old_logprobs(policy.logprobs, rollouts)
        log_ratio = (policy.logprobs - old).where(loss_mask, 0)
        ratio = log_ratio.exp()
        if options.importance_sampling_level == "sequence":  # GSPO, arXiv:2507.18071
            ratio = (log_ratio.sum(2, keepdim=True) / loss_mask.sum(2, keepdim=True).clamp(min=1)).exp()
        unclipped, clipped = ratio * advantages, ratio.clamp(1 - options.clip_low, 1 + options.clip_high) * advantages
        values = {"loss": -torch.minimum(unclipped, clipped), "clip_ratio": clipped < unclipped}
        if options.policy_loss and len(loss_mask):
            tokens = Tokens(
                logprobs=policy.logprobs[:, 0],
                old_logprobs=old[:, 0],
                reference_logprobs=None if reference is None else reference.logprobs[:, 0],
                ratio=ratio.expand_as(old)[:, 0],
                advantages=advantages[:, 0],
                mask=loss_mask[:, 0],
                options=options,
            )
            own = functools.partial(self._own["policy loss"], each="token", trains=("logprobs", "ratio"))
            by_user = self.or_nan(lambda: own(tokens, tokens.logprobs), like=tokens.logprobs)
            values["loss"] = by_user[:, None].where(loss_mask, 0)
        if reference is not None:
            to_reference = (reference.logprobs - policy.logprobs).where(loss_mask, 0)
            values["kl"] = to_reference.expm1() - to_reference
            if options.use_bias_correction_kl:
                values["kl"] = values["kl"] * log_ratio.exp()
        return values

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
