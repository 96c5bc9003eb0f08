"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

import dataclasses
from typing import Any

from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import llama


def describe(config: Any) -> Architecture:
    return dataclasses.replace(llama.describe(config), qkv_bias=True)
