"""Qwen3, dense or MoE: Llama with a norm on each head's queries and keys."""

import dataclasses
from typing import Any

from megatron_mpo.models.architecture import Architecture, Experts
from megatron_mpo.models.families import llama
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.mixers.gqa import GroupedQuery


def describe(config: Any) -> Architecture:
    return dataclasses.replace(llama.describe(config, GroupedQuery(qk_norm=True)), experts=_experts(config))


def _experts(config: Any) -> Experts | None:
    if not getattr(config, "num_experts", 0):
        return None
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    # Qwen3-VL's decoder always renormalises, whatever its config says.
    renormalise = not config.model_type.startswith("qwen3_moe") or config.norm_topk_prob
    experts = Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, renormalise, layers)
    return experts if layers else None


FAMILY = Family(("qwen3", "qwen3_moe"), describe, converts_to_mla=True, native=llama.native)
