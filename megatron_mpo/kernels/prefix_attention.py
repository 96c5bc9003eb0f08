"""Attention for segments that share a prefix, by a kernel that needs each segment's keys end to end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.records import Segments

Attend = Callable[[Tensor, Tensor, Tensor, Segments, float], Tensor]
"""Takes the queries, and each segment's keys and values end to end."""


def with_gathered_keys(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    """Copy the prefix's keys and values for each segment, and make one variable-length call.

    Where the kernel saves a copy, the original is saved in its place, and gathered again in the backward pass.
    """
    indices = segments.key_indices
    assert indices is not None
    both = torch.stack([key, value])
    copies = _Gather.apply(both, indices).unbind()
    originals = {(copy.data_ptr(), copy.shape): each for copy, each in zip(copies, both.detach(), strict=True)}

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        original = originals.get((tensor.data_ptr(), tensor.shape))
        return (tensor.detach(), False) if original is None else (original, True)

    def unpack(saved: tuple[Tensor, bool]) -> Tensor:
        tensor, is_original = saved
        return tensor.index_select(0, indices) if is_original else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return attend(query, copies[0], copies[1], segments, scale)


class _Gather(torch.autograd.Function):
    """`index_select` of tokens, with the gradient summed in float32. A bf16 sum would lose the last branches."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, indices: Tensor) -> Tensor:
        ctx.indices, ctx.shape = indices, source.shape
        return source.index_select(1, indices)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(1, ctx.indices, grad.float())
        return total.to(grad.dtype), None
