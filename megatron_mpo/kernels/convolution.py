"""The delta net's short causal convolution and its SiLU, along each token's path through a prefix tree."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import cpp, delta_net_cpp
from megatron_mpo.kernels.forks import Edges, RecurrentLayout


def causal_convolution(inputs: Tensor, weight: Tensor, forks: RecurrentLayout) -> Tensor:
    """Convolve each channel of `inputs` [tokens, channels] with its `weight` [channels, width], and apply SiLU.

    The last tap is the token's own. Only the inputs are kept for the backward pass.
    """
    weight = weight.T.float().contiguous()
    if cpp.supports(inputs.device):
        return delta_net_cpp.Convolution.apply(inputs, weight, torch.from_numpy(forks.windows(len(weight))))
    return _Convolution.apply(inputs, weight, forks.edges(len(weight)))


class _Convolution(torch.autograd.Function):
    """Convolves the inputs as one sequence, and then corrects those at the edges."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, edges: Edges) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.edges = edges
        return F.silu(_convolve(inputs, weight, edges), inplace=True).to(inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (inputs, weight), edges = ctx.saved_tensors, ctx.edges
        grad = torch.ops.aten.silu_backward(grad.float(), _convolve(inputs, weight, edges))
        at_edges = grad.index_select(0, edges.rows)[:, None] * edges.is_inside
        grad.index_fill_(0, edges.rows, 0)
        grad_inputs, grad_weight = grad * weight[-1], (at_edges * _windows(inputs, edges)).sum(0)
        grad_weight[-1] += (grad * inputs).sum(0)
        for back in range(1, len(weight)):
            grad_inputs[:-back].addcmul_(grad[back:], weight[-1 - back])
            grad_weight[-1 - back] += (grad[back:] * inputs[:-back]).sum(0)
        grad_inputs.index_add_(0, edges.windows.flatten(), (at_edges * weight).flatten(0, 1))
        return grad_inputs.to(inputs.dtype), grad_weight, None


def _convolve(inputs: Tensor, weight: Tensor, edges: Edges) -> Tensor:
    out = inputs * weight[-1]
    for back in range(1, len(weight)):
        out[back:].addcmul_(inputs[:-back], weight[-1 - back])
    return out.index_copy_(0, edges.rows, (_windows(inputs, edges) * edges.is_inside * weight).sum(1))


def _windows(inputs: Tensor, edges: Edges) -> Tensor:
    return inputs.index_select(0, edges.windows.flatten()).view(*edges.windows.shape, inputs.shape[1])
