"""How far a sampler's log-probs are from the trainer's, for the same tokens under what should be the same weights."""

import torch
from torch import Tensor

from megatron_mpo.records import PackedBatch, PackedRollouts

GAP = "sampling/sampling_logp_difference/mean"  # the keys are TRL's
RATIO = "sampling/importance_sampling_ratio/mean"


def old_logprobs(logprobs: Tensor, rollouts: PackedRollouts) -> Tensor:
    """The log-probs under the policy that sampled. Rollouts have none while that is still the present policy."""
    return logprobs.detach().where(rollouts.logprobs.isnan(), rollouts.logprobs)


def log_weights(logprobs: Tensor, micro_batch: PackedBatch) -> Tensor:
    """Each token's old log-prob less the sampler's, and 0 past a response's end. A sampler's NaN stays NaN."""
    rollouts = micro_batch.rollouts
    assert rollouts is not None
    return (old_logprobs(logprobs, rollouts) - rollouts.sampler_logprobs).where(_is_token(micro_batch), 0)


def metrics(logprobs: Tensor, micro_batch: PackedBatch) -> dict[str, Tensor]:
    """Sums over each item's tokens."""
    difference = log_weights(logprobs, micro_batch)
    return {GAP: difference.abs().sum((1, 2)), RATIO: (difference.exp() * _is_token(micro_batch)).sum((1, 2))}


def _is_token(micro_batch: PackedBatch) -> Tensor:
    return torch.arange(micro_batch.longest, device=micro_batch.lengths.device) < micro_batch.lengths[..., None]
