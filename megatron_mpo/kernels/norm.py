"""RMSNorm and LayerNorm, with the residual connection before them. They keep only their input for the backward pass."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import cpp, gpu

_PARTS = 64  # of the weight's gradient, each summed by one thread. A fixed number gives one result on any CPU count.


class Residual(NamedTuple):
    """The residual stream, and a sublayer's output that is still to be added to it. The next norm does that."""

    hidden: Tensor
    update: Tensor | None = None

    def total(self) -> Tensor:
        return self.hidden if self.update is None else self.hidden + self.update


def add_and_norm(
    stream: Residual, weight: Tensor, eps: float, *, bias: Tensor | None = None, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """The stream's total and its norm: LayerNorm if there is a `bias`, and otherwise RMSNorm. One kernel on a GPU.

    With `zero_centered` the gain is 1 + `weight`. That sum is never rounded to bf16, which would lose most of `weight`.
    """
    if gpu.uses_triton(weight):
        from megatron_mpo.kernels.norm_triton import AddAndNorm

        # A view of some attention heads would keep the whole projection alive.
        hidden, update = (None if each is None else each.contiguous() for each in stream)
        return AddAndNorm.apply(hidden, update, weight, bias, eps, zero_centered)
    hidden, gain = stream.total().contiguous(), 1 + weight.float() if zero_centered else weight
    if bias is not None:  # in bf16, torch would sum the gain's gradient in bf16 too
        return hidden, F.layer_norm(hidden.float(), weight.shape, gain.float(), bias.float(), eps).to(hidden.dtype)
    if cpp.supports(hidden.device):  # torch's is a chain of operations there, which each save their input
        return hidden, _RMSNorm.apply(hidden, gain, eps)
    return hidden, F.rms_norm(hidden.to(gain.dtype), weight.shape, gain, eps).to(hidden.dtype)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False) -> Tensor:
    return add_and_norm(Residual(hidden), weight, eps, zero_centered=zero_centered)[1]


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
