"""RMSNorm that keeps only its input for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import cpp

_PARTS = 64  # of the weight's gradient, each summed by one thread. A fixed number gives one result on any CPU count.


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False) -> Tensor:
    """RMSNorm. torch's is one kernel on a GPU, but on a CPU a chain of operations that each save their input.

    With `zero_centered` the gain is 1 + `weight`. That sum is never rounded to bf16, which would lose most of `weight`.
    """
    hidden = hidden.contiguous()  # a view of some attention heads would keep the whole projection alive
    if cpp.supports(hidden.device):
        return _RMSNorm.apply(hidden, 1 + weight.float() if zero_centered else weight, eps)
    if zero_centered:
        normed = F.rms_norm(hidden, weight.shape, None, eps)
        return torch.addcmul(normed, normed, weight)
    return F.rms_norm(hidden, weight.shape, weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = cpp.rows(hidden)
        out, scales = rows.new_empty(hidden.shape), rows.new_empty(len(rows))
        cpp.run("norm", rows, weight.float(), cpp.rows(out), scales, eps)
        ctx.save_for_backward(hidden, weight, scales)
        return out.to(hidden.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scales = ctx.saved_tensors
        grad_hidden, parts = scales.new_empty(hidden.shape), scales.new_zeros(_PARTS, len(weight))
        cpp.run("norm_backward", cpp.rows(grad), cpp.rows(hidden), weight.float(), scales, cpp.rows(grad_hidden), parts)
        return grad_hidden.to(hidden.dtype), parts.sum(0).to(weight.dtype), None
