"""The kernels between a layer's GEMMs: norms with the residual connection, rotary embedding (RoPE), SwiGLU and GELU.

Each is one pass over memory, and keeps at most its input for the backward pass.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import backends
from megatron_mpo.kernels.backends import float32_rows, run_cpp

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
    if backends.uses_triton(weight):
        from megatron_mpo.kernels.elementwise_triton import AddAndNorm

        # A view of some attention heads would keep the whole projection alive.
        hidden, update = (None if each is None else each.contiguous() for each in stream)
        return AddAndNorm.apply(hidden, update, weight, bias, eps, zero_centered)
    hidden, gain = stream.total().contiguous(), 1 + weight.float() if zero_centered else weight
    if bias is not None:  # in bf16, torch would sum the gain's gradient in bf16 too
        return hidden, F.layer_norm(hidden.float(), weight.shape, gain.float(), bias.float(), eps).to(hidden.dtype)
    if backends.uses_cpp(hidden.device):  # torch's is a chain of operations there, which each save their input
        return hidden, _RMSNorm.apply(hidden, gain, eps)
    return hidden, F.rms_norm(hidden.to(gain.dtype), weight.shape, gain, eps).to(hidden.dtype)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False) -> Tensor:
    return add_and_norm(Residual(hidden), weight, eps, zero_centered=zero_centered)[1]


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = float32_rows(hidden)
        out, scales = rows.new_empty(hidden.shape), rows.new_empty(len(rows))
        run_cpp("norm", rows, weight.float(), float32_rows(out), scales, eps)
        ctx.save_for_backward(hidden, weight, scales)
        return out.to(hidden.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scales = ctx.saved_tensors
        grad_hidden, parts = scales.new_empty(hidden.shape), scales.new_zeros(_PARTS, len(weight))
        run_cpp(
            "norm_backward",
            float32_rows(grad),
            float32_rows(hidden),
            weight.float(),
            scales,
            float32_rows(grad_hidden),
            parts,
        )
        return grad_hidden.to(hidden.dtype), parts.sum(0).to(weight.dtype), None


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
    if backends.uses_triton(mixed) and mixed.shape[3] == 2 * cos.shape[1]:
        from megatron_mpo.kernels.elementwise_triton import SplitHeads

        return SplitHeads.apply(mixed, cos, sin, eps, *(gains or (None, None)))
    query, key, value = (each.flatten(1, 2) for each in mixed.split([mixed.shape[2] - 2, 1, 1], dim=2))
    if gains:
        query, key = rms_norm(query, gains[0], eps), rms_norm(key, gains[1], eps)
    # A view of the values would keep the whole projection alive.
    return rotate(query, cos, sin), rotate(key, cos, sin), value.contiguous()


class _Rotate(torch.autograd.Function):
    """The backward pass is the inverse rotation, so it saves no activations."""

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
    if backends.uses_triton(heads):
        from megatron_mpo.kernels.elementwise_triton import apply_rope

        return apply_rope(heads, cos, sin, direction)
    if not backends.uses_cpp(heads.device):
        return torch_rope(heads, cos, sin, direction)
    source = heads.float() if heads.stride(2) == 1 else heads.float().contiguous()
    out = source.new_empty(heads.shape)
    run_cpp("rope", source, cos.contiguous(), sin.contiguous(), out, direction)
    return out.to(heads.dtype)


def torch_rope(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    (x, y), cos, sin = heads.chunk(2, dim=2), cos[:, None], direction * sin[:, None]
    return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=2).to(heads.dtype)


def swiglu(gate_and_up: Tensor) -> Tensor:
    """`silu(gate) * up`, without autograd: Megatron's own function calls this and `swiglu_backward`."""
    return _activate("swiglu", gate_and_up, None, columns=gate_and_up.shape[-1] // 2)


def swiglu_backward(grad: Tensor, gate_and_up: Tensor) -> Tensor:
    return _activate("swiglu", gate_and_up, grad, columns=gate_and_up.shape[-1])


def gelu_tanh(hidden: Tensor) -> Tensor:
    """GELU's tanh approximation. torch's spends much of its time in an exact tanh."""
    is_fused = backends.uses_triton(hidden) or backends.uses_cpp(hidden.device)
    return _Gelu.apply(hidden) if is_fused else F.gelu(hidden, approximate="tanh")


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        ctx.save_for_backward(hidden)
        return _activate("gelu", hidden, None, columns=hidden.shape[-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (hidden,) = ctx.saved_tensors
        return _activate("gelu", hidden, grad, columns=hidden.shape[-1])


def _activate(kernel: str, inputs: Tensor, grad: Tensor | None, *, columns: int) -> Tensor:
    """The activation of `inputs`, or given `grad` their gradient."""
    if backends.uses_triton(inputs):
        from megatron_mpo.kernels.elementwise_triton import activate

        activate(inputs, grad, out := inputs.new_empty(*inputs.shape[:-1], columns), gated=kernel == "swiglu")
        return out
    out = inputs.new_empty(*inputs.shape[:-1], columns, dtype=torch.float32)
    run_cpp(kernel, float32_rows(inputs), None if grad is None else float32_rows(grad), float32_rows(out))
    return out.to(inputs.dtype if grad is None else grad.dtype)
