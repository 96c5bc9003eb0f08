"""The delta net's short causal convolution and its SiLU, along each token's path through a prefix tree."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import cpp, delta_net_cpp
from megatron_mpo.kernels.forks import Edges, Forks


def causal_convolution(rows: Tensor, taps: Tensor, forks: Forks) -> Tensor:
    """Convolve each channel of `rows` [tokens, channels] with its `taps` [channels, width], and apply SiLU.

    The last tap is the token's own. Only the inputs are kept for the backward pass.
    """
    taps = taps.T.float().contiguous()
    if cpp.supports(rows.device):
        return delta_net_cpp.Convolution.apply(rows, taps, torch.from_numpy(forks.windows(len(taps))))
    return _Convolution.apply(rows, taps, forks.edges(len(taps)))


class _Convolution(torch.autograd.Function):
    """Convolves the rows as one sequence, and then corrects those at the edges."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor, edges: Edges) -> Tensor:
        ctx.save_for_backward(rows, taps)
        ctx.edges = edges
        return F.silu(_convolve(rows, taps, edges), inplace=True).to(rows.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, taps), edges = ctx.saved_tensors, ctx.edges
        grad = torch.ops.aten.silu_backward(grad.float(), _convolve(rows, taps, edges))
        at_edges = grad.index_select(0, edges.rows)[:, None] * edges.is_inside
        grad.index_fill_(0, edges.rows, 0)
        grad_rows, grad_taps = grad * taps[-1], (at_edges * _windows(rows, edges)).sum(0)
        grad_taps[-1] += (grad * rows).sum(0)
        for back in range(1, len(taps)):
            grad_rows[:-back].addcmul_(grad[back:], taps[-1 - back])
            grad_taps[-1 - back] += (grad[back:] * rows[:-back]).sum(0)
        grad_rows.index_add_(0, edges.windows.flatten(), (at_edges * taps).flatten(0, 1))
        return grad_rows.to(rows.dtype), grad_taps, None


def _convolve(rows: Tensor, taps: Tensor, edges: Edges) -> Tensor:
    out = rows * taps[-1]
    for back in range(1, len(taps)):
        out[back:].addcmul_(rows[:-back], taps[-1 - back])
    return out.index_copy_(0, edges.rows, (_windows(rows, edges) * edges.is_inside * taps).sum(1))


def _windows(rows: Tensor, edges: Edges) -> Tensor:
    return rows.index_select(0, edges.windows.flatten()).view(*edges.windows.shape, rows.shape[1])
