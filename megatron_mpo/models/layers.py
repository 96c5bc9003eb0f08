"""Configure, build and run Megatron's transformer layers, with our attention in them."""

import contextlib
import functools
import re
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, TransformerLayer, build_module
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from megatron_mpo.compat.upstream import set_router, set_swiglu, set_weight_gradient_gemm
from megatron_mpo.kernels import backends, elementwise
from megatron_mpo.kernels.elementwise import Residual
from megatron_mpo.kernels.gemm import add_weight_gradient
from megatron_mpo.models.experts import GroupedMoE, MaskRouter
from megatron_mpo.models.mixers.layers import AttentionInputs
from megatron_mpo.models.modules import ResidualNorm
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.replay import Settle

# Transformer Engine folds a norm into the linear layer after it, and keeps all experts' matrices in one module.
_RENAMES = (
    (r"self_attention\.linear_qkv\.layer_norm_(\w+)$", r"input_layernorm.\1"),
    (r"mlp\.linear_fc1\.layer_norm_(\w+)$", r"pre_mlp_layernorm.\1"),
    (r"experts\.(linear_fc\d)\.weight(\d+)$", r"experts.\2.\1.weight"),
)


def decoder_config(spec: ModelSpec) -> TransformerConfig:
    arch, layout = spec.arch, spec.layout
    mixer_options: dict[str, Any] = {}
    for mixer in dict.fromkeys(arch.mixers):
        mixer_options |= mixer.config_options(arch)
    if is_mla := mixer_options.get("multi_latent_attention"):
        mixer_options["transformer_impl"] = "transformer_engine" if spec.transformer_engine else "local"
    # Current scaling keeps no amax history, so a checkpoint has none to lose.
    fp8_options = {"fp8": "hybrid", "fp8_recipe": "tensorwise"} if spec.precision == "fp8" else {}
    return (MLATransformerConfig if is_mla else TransformerConfig)(
        num_layers=arch.layers,
        hidden_size=arch.hidden,
        ffn_hidden_size=arch.ffn,
        num_attention_heads=arch.heads,
        num_query_groups=arch.kv_heads,
        kv_channels=arch.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_epsilon,
        layernorm_zero_centered_gamma=arch.zero_centered_norms,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,  # SwiGLU keeps only its input, and on a GPU is one kernel
        sequence_parallel=layout.sequence_parallel,
        context_parallel_size=layout.context,
        tensor_model_parallel_size=layout.tensor,
        params_dtype=spec.dtype,
        bf16=spec.dtype == torch.bfloat16,
        perform_initialization=False,  # every weight is loaded
        hidden_dropout=0.0,
        attention_dropout=0.0,
        recompute_granularity="selective" if spec.recompute == "selective" else None,  # `run_layer` does "full"
        gradient_accumulation_fusion=spec.tuning.gradient_accumulation_fusion,
        tp_comm_overlap=spec.tuning.tp_comm_overlap_tokens is not None,
        **mixer_options,
        **_pipeline_options(spec),
        **_expert_options(spec),
        **fp8_options,
    )


def _pipeline_options(spec: ModelSpec) -> dict[str, Any]:
    if spec.layout.pipeline == 1:
        return {}
    stages = [["decoder"] * len(layers) for layers in spec.stages]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {
        "pipeline_model_parallel_size": spec.layout.pipeline,
        "virtual_pipeline_model_parallel_size": spec.layout.virtual if spec.layout.virtual > 1 else None,
        "pipeline_model_parallel_layout": stages,
        "pipeline_dtype": spec.dtype,
        # With two ranks the next is also the previous, and a batch of sends can swap activations with gradients.
        "batch_p2p_comm": False,
        "overlap_p2p_comm": spec.tuning.overlap_p2p_comm,
    }


def _expert_options(spec: ModelSpec) -> dict[str, Any]:
    if (experts := spec.arch.experts) is None:
        return {}
    return {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.ffn,
        "moe_router_topk": experts.top_k,
        "moe_router_pre_softmax": not experts.renormalise,
        # The default needs micro-batches of equal length on all ranks. The flex dispatcher's default is DeepEP.
        "moe_token_dispatcher_type": "flex" if spec.tuning.moe_enable_deepep else "alltoall",
        "moe_permute_fusion": spec.transformer_engine,  # without it, a token's experts are summed with atomics
        "moe_router_fusion": spec.tuning.moe_router_fusion,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",  # `LoadBalancer` adds that loss
        "moe_shared_expert_intermediate_size": experts.shared_ffn or None,
        "moe_shared_expert_gate": experts.gates_shared,
        "moe_grouped_gemm": spec.transformer_engine,
        "expert_model_parallel_size": spec.layout.expert,
        "expert_tensor_parallel_size": spec.layout.expert_tensor,
    }


class FusedLayer(TransformerLayer):
    """Megatron's layer, with each residual connection left to the norm that follows it."""

    def forward(self, stream: Residual, attention_inputs: AttentionInputs, **options: Any) -> Residual:
        hidden, normed = self.input_layernorm(stream)
        attended, _ = self.self_attention(normed, attention_mask=None, packed_seq_params=attention_inputs)
        hidden, normed = self.pre_mlp_layernorm(Residual(hidden, attended))
        return Residual(hidden, self.mlp(normed, **options)[0])


def build_layer(
    spec: ModelSpec, config: TransformerConfig, *, layer: int, local_index: int, vp_stage: int | None
) -> TransformerLayer:
    """Build decoder layer number `layer`, which is at `local_index` in its pipeline stage. Both count from 0."""
    arch = spec.arch
    experts = arch.experts if arch.is_sparse(layer) else None
    options = {"qk_layernorm": config.qk_layernorm, "multi_latent_attention": config.multi_latent_attention}
    if spec.transformer_engine:
        options |= {"num_experts": experts and experts.count, "moe_grouped_gemm": bool(experts)}
        layer_spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
        if experts:
            set_router(layer_spec, functools.partial(MaskRouter, experts=experts))
    else:
        layer_spec = gpt_layer_specs.get_gpt_layer_local_spec(**options)
        layer_spec.module = FusedLayer
        layer_spec.submodules.input_layernorm = layer_spec.submodules.pre_mlp_layernorm = ResidualNorm
        if experts:  # Megatron's versions each pass other arguments to an MLP, so ours is put in afterwards
            layer_spec.submodules.mlp = IdentityOp
    # Transformer Engine's experts call these from compiled functions, which our kernels would break in pieces.
    if backends.uses_cpp(spec.platform.device) or (
        spec.platform.is_gpu and not (spec.transformer_engine and arch.experts)
    ):
        set_swiglu(elementwise.swiglu, elementwise.swiglu_backward)
    set_weight_gradient_gemm(add_weight_gradient)
    arch.mixers[layer].configure(layer_spec.submodules.self_attention)
    built = build_module(layer_spec, config=config, layer_number=local_index + 1, vp_stage=vp_stage)
    if experts and not spec.transformer_engine:
        built.mlp = GroupedMoE(config, experts, built.pg_collection)
    return built


def run_layer(
    layer: TransformerLayer,
    stream: Residual,
    attention_inputs: AttentionInputs,
    *,
    recompute: bool,
    settle: Settle | None = None,
    **options: Any,
) -> Residual:
    """Run one layer, in FP8 if that is on. With `recompute`, only its input is kept for the backward pass.

    Each layer is recomputed on its own, so DeepStack's features never have to pass through a recomputed region.
    `settle` decides its experts, under router replay.
    """
    fp8 = layer.config.fp8 is not None

    def forward(stream: Residual) -> Residual:
        if router := getattr(layer.mlp, "router", None):  # Megatron's own layer passes nothing on to it
            router.settle = settle
        if isinstance(layer, FusedLayer):
            return layer(stream, attention_inputs, **options)
        with get_fp8_context(layer.config, layer.layer_number - 1) if fp8 else contextlib.nullcontext():
            hidden = layer(stream.total(), attention_mask=None, packed_seq_params=attention_inputs, **options)[0]
        return Residual(hidden)

    def recomputed(hidden: Tensor) -> Tensor:
        return forward(Residual(hidden)).total()

    if not (recompute and torch.is_grad_enabled()):
        return forward(stream)
    # Recomputing from an input that needs no gradient would give the layer's parameters none either.
    if not (hidden := stream.total()).requires_grad:
        return forward(Residual(hidden))
    if fp8:
        from megatron.core.extensions.transformer_engine import te_checkpoint

        group = parallel_state.get_tensor_model_parallel_group()
        return Residual(te_checkpoint(recomputed, False, tensor_parallel.get_cuda_rng_tracker, group, hidden))
    return Residual(tensor_parallel.checkpoint(recomputed, False, hidden))


def table_name(name: str, *, first_expert: int) -> str:
    """A parameter's name in the weight table.

    It is the same for Transformer Engine's layers and Megatron's local ones, and numbers the experts globally.
    """
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return re.sub(r"(?<=experts\.)\d+", lambda local: str(first_expert + int(local[0])), name)
