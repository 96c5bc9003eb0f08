"""The gated delta net's convolution and recurrence on a CPU, by the kernels of csrc/delta_net.h."""

from typing import Any

import torch
from torch import Tensor

from megatron_mpo.kernels import cpp


class Convolution(torch.autograd.Function):
    """Takes rows [tokens, channels], float32 taps [width, channels], and `Forks.windows`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor, windows: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps, windows)
        cpp.run("convolution", rows.float(), taps, windows, None, out := taps.new_empty(rows.shape), None)
        return out.to(rows.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, taps, windows = ctx.saved_tensors
        grad_rows, grad_taps = taps.new_zeros(rows.shape), torch.zeros_like(taps)
        cpp.run("convolution", rows.float(), taps, windows, cpp.rows(grad), grad_rows, grad_taps)
        return grad_rows.to(rows.dtype), grad_taps, None


class DeltaRule(torch.autograd.Function):
    """Takes the runs' bounds, then in float32 the scaled queries and keys, the values, g, beta and initial states."""

    @staticmethod
    def forward(ctx: Any, bounds: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta, initial = (each.contiguous() for each in inputs)
        out, errors, final = map(torch.empty_like, (value, value, initial))
        arguments = query, key, value, g.exp(), beta, initial, bounds, errors
        cpp.run("delta_rule", *arguments, out, final)
        ctx.save_for_backward(*arguments)
        return out, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_final: Tensor) -> tuple[Tensor | None, ...]:
        _, key, value, *others = arguments = ctx.saved_tensors
        by_head = [key.new_empty(*value.shape[:2], key.shape[2]) for _ in range(2)]
        grads = [torch.empty_like(each) for each in (value, *others[:3])]
        cpp.run("delta_rule_backward", *arguments, grad.contiguous(), grad_final.contiguous(), *by_head, *grads)
        if value.shape[1] > key.shape[1]:
            by_head = [each.unflatten(1, (key.shape[1], -1)).sum(2) for each in by_head]
        return None, *by_head, *grads
