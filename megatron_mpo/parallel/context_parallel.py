"""Ulysses-style context parallelism: each rank holds a slice of the tokens, and attends with a subset of the heads."""

import math

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import mappings
from torch import Tensor


def local_tokens(tokens: int) -> slice:
    """This rank's slice of a micro-batch of `tokens` tokens."""
    per_rank = tokens // parallel_state.get_context_parallel_world_size()
    start = per_rank * parallel_state.get_context_parallel_rank()
    return slice(start, start + per_rank)


def sum_for_one_loss(partial: Tensor) -> Tensor:
    """Sum over the CP ranks. Each computes the same loss from the sum, so the backward pass is the identity."""
    return mappings.reduce_from_tensor_model_parallel_region(partial, parallel_state.get_context_parallel_group())


def sum_for_local_use(partial: Tensor) -> Tensor:
    """Sum over the CP ranks. Each uses a different slice of the sum, so the backward pass sums too."""
    group = parallel_state.get_context_parallel_group()
    return mappings.copy_to_tensor_model_parallel_region(sum_for_one_loss(partial), group)


def tokens_to_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """All-to-all from [tokens / ranks, heads, size] to [tokens, heads / ranks, size], for each of the three inputs.

    The backward pass is the reverse exchange. Key and value heads are repeated until they divide among the ranks.
    """
    group = parallel_state.get_context_parallel_group()
    if (copies := group.size() // math.gcd(key.shape[1], group.size())) > 1:
        key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
    return scatter_heads(query, key, value)


def scatter_heads(*tensors: Tensor) -> tuple[Tensor, ...]:
    """One all-to-all from [tokens / ranks, heads, ...] to [tokens, heads / ranks, ...], for tensors of one dtype."""
    group = parallel_state.get_context_parallel_group()
    parts = [tensor.reshape(len(tensor), group.size(), -1).transpose(0, 1) for tensor in tensors]
    received = mappings.all_to_all(group, torch.cat(parts, dim=2).flatten(0, 1))
    splits = received.split([part.shape[2] for part in parts], dim=1)
    return tuple(split.unflatten(1, (-1, *like.shape[2:])) for split, like in zip(splits, tensors, strict=True))


def heads_to_tokens(out: Tensor) -> Tensor:
    """All-to-all from [tokens, heads / ranks, size] to [tokens / ranks, heads, size]. The backward pass reverses it."""
    group = parallel_state.get_context_parallel_group()
    return mappings.all_to_all(group, out).unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)
