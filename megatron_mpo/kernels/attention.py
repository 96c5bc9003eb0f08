"""Attention over the prefix trees of a packed micro-batch, in parts that read each key and value where it lies.

One causal call covers each segment against itself. Then one call for each depth covers the nodes of that depth against
their descendants in later segments. The parts' outputs are merged by their log-sum-exps. In the backward pass each
part's kernel is given the merged output and log-sum-exp, which makes its gradients that part's share of the whole.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import backends
from megatron_mpo.kernels.flash import FlashKernel, kernel_for
from megatron_mpo.segments import Segments


def segment_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, *, scale: float) -> Tensor:
    """Attention within `segments`. `query` and the result are [tokens, heads, size].

    The number of key and value heads must divide the number of query heads.
    """
    # The fast kernels need one head size for all three, and padding with zeros changes no score.
    size, padded = value.shape[2], max(value.shape[2], query.shape[2])
    kernel = kernel_for(query.device, query.dtype, padded)
    padded += -padded % kernel.head_multiple
    if size != padded or query.shape[2] != padded:
        query, key, value = (F.pad(heads, (0, padded - heads.shape[2])) for heads in (query, key, value))
        return _InParts.apply(query, key, value, segments, scale, kernel)[..., :size]
    return _InParts.apply(query, key, value, segments, scale, kernel)


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, kernel: FlashKernel
    ) -> Tensor:
        out, lse = kernel.forward((query, key, value), segments.own, scale)
        for part in segments.levels:
            rows, keys = part.queries, part.keys
            part_out, part_lse = kernel.forward((query[rows], key[keys], value[keys]), part, scale)
            _merge(out[rows], part_out, part.query_rows, lse[:, rows], part_lse)
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.segments, ctx.scale, ctx.kernel = segments, scale, kernel
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, out, lse), grad = ctx.saved_tensors, grad.contiguous()
        grad_query, grad_key, grad_value = ctx.kernel.backward(
            grad, (query, key, value), out, lse, ctx.segments.own, ctx.scale
        )
        for part in ctx.segments.levels:
            rows, keys = part.queries, part.keys
            qkv = query[rows], key[keys], value[keys]
            shares = ctx.kernel.backward(grad[rows], qkv, out[rows], lse[:, rows].contiguous(), part, ctx.scale)
            _merge(grad_query[rows], shares[0], part.query_rows)
            _merge(grad_key[keys], shares[1], part.key_rows)
            _merge(grad_value[keys], shares[2], part.key_rows)
            del shares  # before the next part's are allocated
        return grad_query, grad_key, grad_value, None, None, None


def _merge(
    total: Tensor, part: Tensor, rows: Tensor, lse: Tensor | None = None, part_lse: Tensor | None = None
) -> None:
    """Add `rows` of `part` to those of `total`, which are both [tokens, heads, size].

    Given their log-sum-exps [heads, tokens], weight each by its share of the softmax, and update `lse` too.
    """
    if backends.uses_triton(total):
        from megatron_mpo.kernels.attention_triton import merge

        merge(total, part, rows, lse, part_lse)
        return
    if len(rows) == len(part):
        _merge_every_row(total, part, lse, part_lse)
        return
    merged = total.index_select(0, rows)
    merged_lse, added_lse = (None if each is None else each.index_select(1, rows) for each in (lse, part_lse))
    _merge_every_row(merged, part.index_select(0, rows), merged_lse, added_lse)
    total.index_copy_(0, rows, merged)
    if lse is not None and merged_lse is not None:
        lse.index_copy_(1, rows, merged_lse)


def _merge_every_row(total: Tensor, part: Tensor, lse: Tensor | None, part_lse: Tensor | None) -> None:
    if lse is None or part_lse is None:
        total += part
    else:
        share = (part_lse - lse).sigmoid().T[..., None]
        lse.copy_(torch.logaddexp(lse, part_lse))
        total.copy_(total.to(share).lerp_(part.to(share), share))
