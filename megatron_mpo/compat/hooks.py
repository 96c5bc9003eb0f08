"""Extension points that megatron-core lacks, or that differ between its versions."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor


class NonFiniteGradient(ArithmeticError):
    """The gradient norm is NaN or infinite. Raised on every rank, before any weight or optimizer state changes."""


def refuse_non_finite_grad_norm(optimizer: Any) -> None:
    """Make `optimizer.step` raise `NonFiniteGradient` if the gradient norm is NaN or infinite.

    Without a loss scaler, Megatron would update the weights whatever the norm is.
    """
    get_norm = optimizer.get_grad_norm

    def get_finite_norm() -> Any:
        if not math.isfinite(norm := get_norm()):
            raise NonFiniteGradient
        return norm

    optimizer.get_grad_norm = get_finite_norm


def transform_operands(linear: Any, transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    """Make a parallel linear layer pass its input and its weight through `transform` before the GEMM.

    A forward pre-hook would not work: it would run before DDP's, which waits for the weight to be gathered.
    """
    forward, weight = linear.forward, linear.weight

    def transformed_forward(inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs, vars(linear)["weight"] = transform(inputs, weight)  # shadows the parameter for this call
        try:
            return forward(inputs, *args, **kwargs)
        finally:
            del vars(linear)["weight"]

    linear.forward = transformed_forward


def set_router(layer_spec: Any, router: Callable[..., Any]) -> None:
    """Set the router in an MoE layer's spec. Its `mlp` is a `ModuleSpec` in megatron-core 0.16, a partial in 0.21."""
    mlp = layer_spec.submodules.mlp
    submodules = mlp.keywords["submodules"] if isinstance(mlp, functools.partial) else mlp.submodules
    submodules.router = router


def set_swiglu(forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Replace Megatron's SwiGLU kernels. They compile again for a new length, and are a dozen passes uncompiled."""
    from megatron.core.fusions import fused_bias_swiglu

    fused_bias_swiglu.swiglu, fused_bias_swiglu.swiglu_back = forward, backward
    fused_bias_swiglu._use_triton_swiglu = lambda *_: False  # 0.21's own


def set_weight_gradient_gemm(add_gradient: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Give Megatron's own linear layers the GEMM for `gradient_accumulation_fusion`, for which they would need apex."""
    from megatron.core.tensor_parallel import layers

    layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(wgrad_gemm_accum_fp32=add_gradient)
    layers._grad_accum_fusion_available = True
