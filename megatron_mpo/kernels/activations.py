"""SwiGLU and GELU, each in one pass over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import cpp, gpu


def swiglu(gate_and_up: Tensor) -> Tensor:
    """`silu(gate) * up`, without autograd: Megatron's own function calls this and `swiglu_backward`."""
    return _run("swiglu", gate_and_up, None, columns=gate_and_up.shape[-1] // 2)


def swiglu_backward(grad: Tensor, gate_and_up: Tensor) -> Tensor:
    return _run("swiglu", gate_and_up, grad, columns=gate_and_up.shape[-1])


def gelu_tanh(hidden: Tensor) -> Tensor:
    """GELU's tanh approximation. torch's spends much of its time in an exact tanh."""
    is_fused = gpu.uses_triton(hidden) or cpp.supports(hidden.device)
    return _Gelu.apply(hidden) if is_fused else F.gelu(hidden, approximate="tanh")


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        ctx.save_for_backward(hidden)
        return _run("gelu", hidden, None, columns=hidden.shape[-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (hidden,) = ctx.saved_tensors
        return _run("gelu", hidden, grad, columns=hidden.shape[-1])


def _run(kernel: str, inputs: Tensor, grad: Tensor | None, *, columns: int) -> Tensor:
    """The activation of `inputs`, or given `grad` their gradient."""
    if gpu.uses_triton(inputs):
        from megatron_mpo.kernels.activations_triton import activate

        activate(inputs, grad, out := inputs.new_empty(*inputs.shape[:-1], columns), gated=kernel == "swiglu")
        return out
    out = inputs.new_empty(*inputs.shape[:-1], columns, dtype=torch.float32)
    cpp.run(kernel, cpp.rows(inputs), None if grad is None else cpp.rows(grad), cpp.rows(out))
    return out.to(inputs.dtype if grad is None else grad.dtype)
