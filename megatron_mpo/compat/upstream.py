"""Import megatron-core, patch its known bugs, and add the extension points that it lacks in some or all versions."""

import contextlib
import functools
import importlib
import logging
import math
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.compat import cpu
from megatron_mpo.compat.platform import Platform

# cpu.install() patches only the modules that have already been imported.
_MODULES = (
    "megatron.core.distributed",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",  # 0.21 imports it as it makes a config
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "megatron.core.optimizer_param_scheduler",
    "megatron.core.pipeline_parallel",
    "megatron.core.transformer.moe.moe_layer",
)


def prepare_megatron(platform: Platform) -> None:
    """Import megatron-core and patch it for `platform`. Call this before importing anything that imports Megatron."""
    _prepare(on_cpu=not platform.is_gpu)


@functools.cache
def _prepare(*, on_cpu: bool) -> None:
    _quieten(on_cpu=on_cpu)
    with cpu.importing() if on_cpu else contextlib.nullcontext():
        for name in _MODULES:
            importlib.import_module(name)
    _reduce_strided_tensors()
    _do_without_transformer_engine()
    _clip_without_waiting()
    if on_cpu:
        cpu.install()


def _quieten(*, on_cpu: bool) -> None:
    """Hide the warnings that a user cannot act on. On a CPU that is all of Megatron's, which expect a GPU."""
    # The run's summary says whose layers are in use.
    missing = r"(?s).*(Transformer ?Engine|Apex).*(not installed|not found|Falling back)"
    warnings.filterwarnings("ignore", message=missing)
    warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+` is deprecated")  # Megatron's calls
    warnings.filterwarnings("ignore", message="full scope is deprecated")  # megatron-core 0.16's own default
    if on_cpu:
        warnings.filterwarnings("ignore", module=r"megatron\.")
        warnings.filterwarnings("ignore", message=r".*(Transformer ?Engine|Apex|CUDA_DEVICE_MAX_CONNECTIONS)")
        for name in ("megatron", "torch.utils.cpp_extension"):
            logging.getLogger(name).setLevel(logging.ERROR)


def _clip_without_waiting() -> None:
    """Without Transformer Engine or apex, Megatron's gradient norm waits for the GPU once for each parameter."""
    from megatron.core import utils
    from megatron.core.optimizer import clip_grads

    def norm(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
        return torch.stack(torch._foreach_norm(lists[0])).norm().float().reshape(1), None

    def scale(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], factor: Any) -> None:
        if lists[0]:  # Megatron passes the same list as source and destination
            torch._foreach_mul_(lists[0], float(factor))

    if clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = norm, scale


def _reduce_strided_tensors() -> None:
    """Fix the all-reduce of strided tensors: megatron-core 0.16 reduces a contiguous copy, but returns the original."""
    from megatron.core.tensor_parallel import mappings

    reduce = mappings._reduce

    def reduce_contiguous(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return reduce(tensor.contiguous(), *args, **kwargs)

    mappings._reduce = reduce_contiguous


def _do_without_transformer_engine() -> None:
    """Fix the parts of megatron-core that assume Transformer Engine is installed.

    In 0.16, the router reads a name that only importing it defines, and the offloading optimizer compares its version.
    In 0.16 and 0.21, latent attention mistakes the placeholders for its classes for the real ones.
    """
    from megatron.core import utils
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)
    if utils.get_te_version() is None:
        utils._te_version = utils.PkgVersion("0")
    if not isinstance(multi_latent_attention.TELinear, type):
        multi_latent_attention.HAVE_TE = False
    if not isinstance(getattr(multi_latent_attention, "QuantizedTensor", type), type):
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})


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
