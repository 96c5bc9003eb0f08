"""DeepSeek-V3 and its relatives: latent attention, dense first layers, shared experts and sigmoid routing."""

import dataclasses
import math
from typing import Any

from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture, Experts, SigmoidRouting
from megatron_mpo.models.families import llama
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.mixers.mla import Latent
from megatron_mpo.models.native_keys import NativeForm


def describe(config: Any) -> Architecture:
    for name, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        if getattr(config, name, only) != only:  # transformers silently ignores these
            raise UserError(f"{name} {getattr(config, name)} is not supported, only {only}.")
    if config.num_key_value_heads != config.num_attention_heads:
        raise UserError("num_key_value_heads must equal num_attention_heads in latent attention.")
    head_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    attention = Latent(
        query_rank=config.q_lora_rank,
        rank=config.kv_lora_rank,
        rotary_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        scale=head_size**-0.5 * _yarn_sharpening(config.rope_parameters) ** 2,
        pairs_adjacent=bool(config.rope_interleave),
    )
    arch = llama.describe(config, attention)
    mtp_layers = range(arch.layers, arch.layers + (getattr(config, "num_nextn_predict_layers", 0) or 0))
    unused_prefixes = tuple(f"model.layers.{layer}." for layer in mtp_layers)
    return dataclasses.replace(arch, head_size=head_size, experts=_experts(config), unused_prefixes=unused_prefixes)


def _yarn_sharpening(rope: dict[str, Any]) -> float:
    if rope.get("rope_type", "default") == "default" or rope["factor"] <= 1:
        return 1.0
    return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])


def _experts(config: Any) -> Experts | None:
    if not (layers := frozenset(range(config.first_k_dense_replace, config.num_hidden_layers))):
        return None
    return Experts(
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        ffn=config.moe_intermediate_size,
        renormalise=bool(config.norm_topk_prob),
        layers=layers,
        shared_ffn=config.moe_intermediate_size * config.n_shared_experts,
        sigmoid=SigmoidRouting(config.n_group or 1, config.topk_group or 1, config.routed_scaling_factor),
    )


def native(arch: Architecture) -> NativeForm:
    if not all(isinstance(mixer, Latent) and mixer.pairs_adjacent for mixer in arch.mixers):
        raise UserError(
            f"Megatron's MLA always interleaves RoPE, and this {arch.name} has rope_interleave false. "
            "Use the Hugging Face format."
        )
    return NativeForm(numbers_layers=True)


FAMILY = Family(("deepseek_v3",), describe, native=native)
