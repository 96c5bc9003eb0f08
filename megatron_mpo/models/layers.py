"""Build and run Megatron's transformer layers, with our attention in them."""

import contextlib
import re
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig, TransformerLayer, build_module
from torch import Tensor, nn

from megatron_mpo.kernels.norm import rms_norm
from megatron_mpo.models.attention import PackedAttention, PackIndex
from megatron_mpo.models.blueprint import Blueprint

# Transformer Engine folds a norm into the linear layer after it, and keeps all experts' matrices in one module.
_RENAMES = (
    (r"self_attention\.linear_qkv\.layer_norm_(\w+)$", r"input_layernorm.\1"),
    (r"mlp\.linear_fc1\.layer_norm_(\w+)$", r"pre_mlp_layernorm.\1"),
    (r"experts\.(linear_fc\d)\.weight(\d+)$", r"experts.\2.\1.weight"),
    (r"experts\.local_experts\.", "experts."),
)


class Norm(nn.Module):
    """RMSNorm or LayerNorm, as the config says. Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Each rank then sees only some rows, and Megatron sums the gradients of parameters marked so.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        if self.bias is None:
            return rms_norm(hidden, self.weight, self.eps)
        return F.layer_norm(hidden, self.weight.shape, self.weight, self.bias, self.eps)


def linear_options(config: TransformerConfig, *, bias: bool) -> dict[str, Any]:
    """What Megatron's parallel linear layers must be told."""
    return {"config": config, "init_method": config.init_method, "bias": bias, "skip_bias_add": False}


def build_layer(
    plan: Blueprint, config: TransformerConfig, number: int, *, sparse: bool = False, vp_stage: int | None = None
) -> TransformerLayer:
    """The layer at `number`, from 0, of this pipeline stage."""
    options = {"num_experts": config.num_moe_experts if sparse else None, "qk_layernorm": config.qk_layernorm}
    if plan.transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options, moe_grouped_gemm=sparse)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**options)
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    return build_module(spec, config=config, layer_number=number + 1, vp_stage=vp_stage)


def run_layer(plan: Blueprint, layer: TransformerLayer, hidden: Tensor, index: PackIndex, **options: Any) -> Tensor:
    """One layer is one unit of recomputation, so DeepStack's features never have to pass through one."""
    fp8 = layer.config.fp8 is not None

    def forward(hidden: Tensor) -> Tensor:
        with get_fp8_context(layer.config, layer.layer_number - 1) if fp8 else contextlib.nullcontext():
            return layer(hidden, attention_mask=None, packed_seq_params=index, **options)[0]

    # Recomputing from an input that needs no gradient would give the layer's parameters none either.
    if plan.recompute != "full" or not hidden.requires_grad:
        return forward(hidden)
    if fp8:
        from megatron.core.extensions.transformer_engine import te_checkpoint

        group = parallel_state.get_tensor_model_parallel_group()
        return te_checkpoint(forward, False, tensor_parallel.get_cuda_rng_tracker, group, hidden)
    return tensor_parallel.checkpoint(forward, False, hidden)


def table_name(name: str, *, first_expert: int) -> str:
    """A parameter's name in the weight table, whoever's layers hold it and whichever experts this rank has."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return re.sub(r"(?<=experts\.)\d+", lambda local: str(first_expert + int(local[0])), name)
