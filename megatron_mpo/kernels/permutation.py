"""Copy tokens to their experts' rows, and sum the results back in a fixed order.

`slots` is [tokens, copies], and gives each copy of a token a row of its own. No sum uses atomics, so a policy and an
identical reference get identical results. Each of the two operations is the other's backward pass.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from megatron_mpo.kernels.experts_triton import TritonRows


def permute(tokens: Tensor, slots: Tensor) -> Tensor:
    """[tokens x copies, width]: the row `slots[t, c]` is a copy of token t."""
    return _Permute.apply(tokens, slots)


def unpermute(rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """[tokens, width]: the sum of each token's rows in float32, times `weights` [tokens, copies] if given."""
    return _Unpermute.apply(rows, slots, weights)


class TorchRows:
    """The two kernels in plain torch. They are what a CPU runs, and what Triton's are tested against."""

    def spread(
        self, tokens: Tensor, slots: Tensor, weights: Tensor | None = None, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The weighted copies of `tokens` and, given `rows`, the dot product of each token with each of its rows."""
        out = tokens.new_empty(slots.numel(), tokens.shape[1])
        for copy, indices in enumerate(slots.long().unbind(1)):
            out.index_copy_(0, indices, tokens if weights is None else (tokens * weights[:, copy, None]).to(out.dtype))
        if rows is None:
            return out, None
        dots = [torch.linalg.vecdot(rows.index_select(0, each).float(), tokens.float()) for each in slots.unbind(1)]
        return out, torch.stack(dots, dim=1)

    def collect(self, rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
        total = rows.new_zeros(len(slots), rows.shape[1], dtype=torch.float32)
        for copy, indices in enumerate(slots.unbind(1)):
            picked = rows.index_select(0, indices)
            total += picked if weights is None else picked * weights[:, copy, None]
        return total.to(rows.dtype)


def _kernels(like: Tensor) -> "TorchRows | TritonRows":
    if like.is_cuda:
        from megatron_mpo.kernels.experts_triton import TritonRows

        return TritonRows()
    return TorchRows()


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return _kernels(tokens).spread(tokens, slots)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _kernels(grad).collect(grad, *ctx.saved_tensors), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(slots, weights, rows if ctx.needs_input_grad[2] else None)
        return _kernels(rows).collect(rows, slots, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        grad_rows, grad_weights = _kernels(grad).spread(grad, *ctx.saved_tensors)
        return grad_rows, None, grad_weights
