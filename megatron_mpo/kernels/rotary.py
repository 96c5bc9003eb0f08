"""Rotary position embedding (RoPE). The backward pass is the inverse rotation, so it saves no activations."""

from typing import Any

import torch
from torch import Tensor

from megatron_mpo.kernels import cpp, gpu
from megatron_mpo.kernels.norm import rms_norm


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `heads` [tokens, heads, size], rotating coordinate j with coordinate j + pairs.

    `cos` and `sin` are [tokens, pairs] in float32. Any coordinates after the first 2 x pairs are left as they are.
    """
    if (rest := heads.shape[2] - 2 * cos.shape[1]) > 0:
        rotated, plain = heads.split([2 * cos.shape[1], rest], dim=2)
        return torch.cat([_Rotate.apply(rotated, cos, sin), plain], dim=2)
    return _Rotate.apply(heads, cos, sin)


def split_heads(
    mixed: Tensor, cos: Tensor, sin: Tensor, *, gains: tuple[Tensor, Tensor] | None = None, eps: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries, the rotated keys and the values of a fused projection, each [tokens, heads, size].

    `mixed` is [tokens, key heads, heads of a group + 2, size]: each group's queries, then its key and its value.
    With `gains`, each query and each key first passes through an RMSNorm.
    """
    if gpu.uses_triton(mixed) and mixed.shape[3] == 2 * cos.shape[1]:
        from megatron_mpo.kernels.rotary_triton import SplitHeads

        return SplitHeads.apply(mixed, cos, sin, eps, *(gains or (None, None)))
    query, key, value = (each.flatten(1, 2) for each in mixed.split([mixed.shape[2] - 2, 1, 1], dim=2))
    if gains:
        query, key = rms_norm(query, gains[0], eps), rms_norm(key, gains[1], eps)
    # A view of the values would keep the whole projection alive.
    return rotate(query, cos, sin), rotate(key, cos, sin), value.contiguous()


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _apply_rope(heads, cos, sin, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _apply_rope(grad, cos, sin, -1), None, None


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if gpu.uses_triton(heads):
        from megatron_mpo.kernels.rotary_triton import apply_rope

        return apply_rope(heads, cos, sin, direction)
    if not cpp.supports(heads.device):
        return torch_rope(heads, cos, sin, direction)
    source = heads.float() if heads.stride(2) == 1 else heads.float().contiguous()
    out = source.new_empty(heads.shape)
    cpp.run("rope", source, cos.contiguous(), sin.contiguous(), out, direction)
    return out.to(heads.dtype)


def torch_rope(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    (x, y), cos, sin = heads.chunk(2, dim=2), cos[:, None], direction * sin[:, None]
    return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=2).to(heads.dtype)
