"""The gated delta net's convolution and recurrence on a CPU, by the kernels of csrc/delta_net.h."""

from typing import Any

import torch
from torch import Tensor

from megatron_mpo.kernels import cpp


class Convolution(torch.autograd.Function):
    """Takes inputs [tokens, channels], float32 weight [width, channels], and `Forks.windows`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, windows)
        cpp.run("convolution", inputs.float(), weight, windows, None, out := weight.new_empty(inputs.shape), None)
        return out.to(inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight, windows = ctx.saved_tensors
        grad_inputs, grad_weight = weight.new_zeros(inputs.shape), torch.zeros_like(weight)
        cpp.run("convolution", inputs.float(), weight, windows, cpp.rows(grad), grad_inputs, grad_weight)
        return grad_inputs.to(inputs.dtype), grad_weight, None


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
