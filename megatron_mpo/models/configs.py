"""Megatron's `TransformerConfig` for the decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from megatron_mpo.models.spec import ModelSpec


def decoder_config(spec: ModelSpec) -> TransformerConfig:
    arch, layout = spec.arch, spec.layout
    mixer_options: dict[str, Any] = {}
    for mixer in dict.fromkeys(arch.mixers):
        mixer_options |= mixer.config_options(arch)
    if is_mla := mixer_options.get("multi_latent_attention"):
        mixer_options["transformer_impl"] = "transformer_engine" if spec.transformer_engine else "local"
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
        **_pipeline(spec),
        **_experts(spec),
        **_fp8(spec),
    )


def _pipeline(spec: ModelSpec) -> dict[str, Any]:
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


def _experts(spec: ModelSpec) -> dict[str, Any]:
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


def _fp8(spec: ModelSpec) -> dict[str, Any]:
    # Current scaling keeps no amax history, so a checkpoint has none to lose.
    return {"fp8": "hybrid", "fp8_recipe": "tensorwise"} if spec.precision == "fp8" else {}
