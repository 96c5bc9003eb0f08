"""Qwen3.5 and its successors, dense or MoE: their own decoder, with Qwen3-VL's vision encoder less DeepStack."""

import re
from typing import Any

from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import qwen3_5_text, qwen3_vl
from megatron_mpo.models.families.family import Family


def describe(config: Any) -> Architecture:
    return qwen3_vl.with_vision(qwen3_5_text.describe(config.text_config), config, sections=(11, 11, 10), deepstack=())


_TEXT = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "linear_num_value_heads")
_VISION = ("depth", "hidden_size", "intermediate_size", "num_heads")
_BASE, _SMALL, _LARGE = (12, 768, 3072, 12), (24, 1024, 4096, 16), (27, 1152, 4304, 16)
# The second is the MLP's width, or else the experts, those chosen, and the width of one.
_SIZES = {
    "0.8B": ((24, 1024, 8, 2, 16), (3584,), _BASE),
    "2B": ((24, 2048, 8, 2, 16), (6144,), _SMALL),
    "4B": ((32, 2560, 16, 4, 32), (9216,), _SMALL),
    "9B": ((32, 4096, 16, 4, 32), (12288,), _LARGE),
    "27B": ((64, 5120, 24, 4, 48), (17408,), _LARGE),
    "35B-A3B": ((40, 2048, 16, 2, 32), (256, 8, 512), _LARGE),
    "122B-A10B": ((48, 3072, 32, 2, 64), (256, 8, 1024), _LARGE),
    "397B-A17B": ((60, 4096, 32, 2, 64), (512, 10, 1024), _LARGE),
}


def released_config(name: str) -> dict[str, Any] | None:
    """transformers' defaults give the vocabulary, the head sizes, the 16 key heads and the order of the layers."""
    found = re.fullmatch(r"Qwen/Qwen3\.(?:5-(.+?)(?:-Base)?|6-(27B|35B-A3B))", name)
    if not found or (size := found[1] or found[2]) not in _SIZES:
        return None
    (numbers, mlp, vision), is_sparse = _SIZES[size], "-A" in size
    names = ("num_experts", "num_experts_per_tok", "moe_intermediate_size") if is_sparse else ("intermediate_size",)
    text: dict[str, Any] = dict(zip((*_TEXT, *names), (*numbers, *mlp), strict=True))
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}
    if is_sparse:
        text["shared_expert_intermediate_size"] = mlp[-1]
    return {
        "model_type": "qwen3_5_moe" if is_sparse else "qwen3_5",
        "tie_word_embeddings": vision is not _LARGE,
        "text_config": text,
        "vision_config": dict(zip(_VISION, vision, strict=True), out_hidden_size=text["hidden_size"]),
    }


FAMILY = Family(
    ("qwen3_5", "qwen3_5_moe"),
    describe,
    qwen3_vl.StampedGrids,
    released_config=released_config,
    native=qwen3_5_text.native,
)
