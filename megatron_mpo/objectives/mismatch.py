"""How far a sampler's log-probs are from the trainer's, for the same tokens under what should be the same weights."""

from torch import Tensor

from megatron_mpo.records import PackedRollouts

GAP = "sampling/sampling_logp_difference/mean"  # the keys are TRL's
RATIO = "sampling/importance_sampling_ratio/mean"


def old_logprobs(logprobs: Tensor, rollouts: PackedRollouts) -> Tensor:
    """The log-probs under the policy that sampled: those recorded, or else the present `logprobs`."""
    return logprobs.detach().where(rollouts.logprobs.isnan(), rollouts.logprobs)


def log_weights(logprobs: Tensor, rollouts: PackedRollouts) -> Tensor:
    """Each token's old log-prob less the sampler's, and 0 where the sampler has given none."""
    difference = old_logprobs(logprobs, rollouts) - rollouts.sampler_logprobs
    return difference.where(~rollouts.sampler_logprobs.isnan(), 0)


def metrics(logprobs: Tensor, rollouts: PackedRollouts) -> dict[str, Tensor]:
    """Sums over each unit's tokens."""
    difference = log_weights(logprobs, rollouts)
    ratio = difference.exp() * ~rollouts.sampler_logprobs.isnan()
    return {GAP: difference.abs().sum((1, 2)), RATIO: ratio.sum((1, 2))}
