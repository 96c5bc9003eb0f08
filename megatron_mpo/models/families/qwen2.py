"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import llama
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.mixers.gqa import GroupedQuery


def describe(config: Any) -> Architecture:
    return llama.describe(config, GroupedQuery(qkv_bias=True))


FAMILY = Family(("qwen2",), describe, converts_to_mla=True, native=llama.native)
