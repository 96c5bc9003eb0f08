"""The decoder of Qwen3.5 and its successors, dense or MoE: gated delta nets, with gated attention between them."""

import dataclasses
from typing import Any

from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture, Experts
from megatron_mpo.models.families import llama
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.mixers.delta_net import DeltaNet
from megatron_mpo.models.mixers.gqa import GatedQuery
from megatron_mpo.models.native_keys import NativeForm


def describe(config: Any) -> Architecture:
    delta_net = DeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        convolution_width=config.linear_conv_kernel_dim,
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise UserError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    mixers = {"linear_attention": delta_net, "full_attention": GatedQuery(qk_norm=True)}
    if unknown := set(config.layer_types) - set(mixers):
        raise UserError(f"layer_types has {min(unknown)}, which is not supported, only {' and '.join(mixers)}.")
    experts = _experts(config) if hasattr(config, "num_experts") else None
    return dataclasses.replace(
        llama.describe(config, ffn=experts.ffn if experts else None, has_partial_rope=True),
        mixers=tuple(mixers[kind] for kind in config.layer_types),
        experts=experts,
        zero_centered_norms=True,
        unused_prefixes=("mtp.",),
    )


def _experts(config: Any) -> Experts:
    return Experts(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        ffn=config.moe_intermediate_size,
        renormalise=True,
        layers=frozenset(range(config.num_hidden_layers)),
        shared_ffn=config.shared_expert_intermediate_size,
        gates_shared=True,
    )


def _describe_alone(config: Any) -> Architecture:
    """A decoder that was saved from a vision-language model may keep the names that it had there."""
    names = tuple((f"model.{part}", f"model.language_model.{part}") for part in ("embed_tokens", "layers", "norm"))
    return dataclasses.replace(describe(config), saved_prefixes=names)


def native(arch: Architecture) -> NativeForm:
    raise UserError(
        f"Megatron's keys for the delta nets of {arch.name} are not supported. Use the Hugging Face format."
    )


FAMILY = Family(("qwen3_5_text", "qwen3_5_moe_text"), _describe_alone, native=native)
