"""Qwen3-VL, dense or MoE: Qwen3 with a vision tower, DeepStack and interleaved M-RoPE."""

import dataclasses
import math
from typing import Any

from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture, Rotary, Vision
from megatron_mpo.models.families import llama, qwen3


def describe(config: Any) -> Architecture:
    text = qwen3.describe(config.text_config)
    sections = config.text_config.rope_parameters.get("mrope_section", [24, 20, 20])
    # Time, height and width take turns, until height and width have had their share. Megatron's own M-RoPE gives
    # each a contiguous run.
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(text.head_size // 2))
    return dataclasses.replace(
        text,
        name=config.model_type,
        prefix="model.language_model",
        tied=config.tie_word_embeddings,
        rotary=dataclasses.replace(text.rotary, axes=axes),
        vision=_vision(config.vision_config, text),
    )


def _vision(config: Any, text: Architecture) -> Vision:
    taps = tuple(config.deepstack_visual_indexes)
    if config.hidden_act != "gelu_pytorch_tanh":
        raise UserError(f"the tower's hidden_act {config.hidden_act} is not supported, only gelu_pytorch_tanh.")
    if list(taps) != sorted(set(taps) & set(range(config.depth))) or len(taps) > text.layers:
        raise UserError("deepstack_visual_indexes must be blocks of the tower, in order, and at most one a layer.")
    theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
    frequencies = llama.geometric_frequencies(theta, config.hidden_size // config.num_heads // 2)
    return Vision(
        depth=config.depth,
        hidden=config.hidden_size,
        ffn=config.intermediate_size,
        heads=config.num_heads,
        patch=(config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size),
        merge=config.spatial_merge_size,
        table_side=math.isqrt(config.num_position_embeddings),
        taps=taps,
        rotary=Rotary(frequencies * 2, axes=(0,) * len(frequencies) + (1,) * len(frequencies)),
    )
