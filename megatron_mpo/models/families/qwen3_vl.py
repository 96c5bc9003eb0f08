"""Qwen3-VL, dense or MoE: Qwen3 with a vision encoder, DeepStack and interleaved M-RoPE."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from megatron_mpo.checkpoint.native import MegatronKey
from megatron_mpo.checkpoint.weight_mapping import WeightMapping
from megatron_mpo.data.media.decoding import Frames
from megatron_mpo.data.media.grids import GridProcessor
from megatron_mpo.data.media.processor import MediaLayout
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import llama, qwen3
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.native_keys import NativeForm, in_list, in_module
from megatron_mpo.models.vision.encoder import VisionSpec
from megatron_mpo.models.vision.qwen_vl import Qwen3Vision, vision_fields
from megatron_mpo.records import Grid


def describe(config: Any) -> Architecture:
    deepstack = tuple(config.vision_config.deepstack_visual_indexes)
    text = qwen3.describe(config.text_config)
    if text.experts:
        text = dataclasses.replace(text, experts=dataclasses.replace(text.experts, released_transposed=True))
    return with_vision(text, config, sections=(24, 20, 20), deepstack=deepstack)


def with_vision(
    text: Architecture, config: Any, *, sections: tuple[int, ...], deepstack: tuple[int, ...]
) -> Architecture:
    """Add the vision encoder and M-RoPE to a decoder. `sections` is the default of the config's `mrope_section`."""
    sections = config.text_config.rope_parameters.get("mrope_section", sections)
    # Time, height and width alternate, until height and width have had their share. Megatron's own M-RoPE gives
    # each a contiguous section.
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(len(text.rotary.axes)))
    return dataclasses.replace(
        text,
        name=config.model_type,
        prefix="model.language_model",
        tied=config.tie_word_embeddings,
        rotary=dataclasses.replace(text.rotary, axes=axes),
        vision=_vision(config.vision_config, text, deepstack),
        vllm_adapts=("decoder", "experts", "vision"),
    )


def _vision(config: Any, text: Architecture, deepstack: tuple[int, ...]) -> Qwen3Vision:
    if config.hidden_act != "gelu_pytorch_tanh":
        raise UserError(
            f"the vision encoder's hidden_act {config.hidden_act} is not supported, only gelu_pytorch_tanh."
        )
    if list(deepstack) != sorted(set(deepstack) & set(range(config.depth))) or len(deepstack) > text.layers:
        raise UserError(
            "deepstack_visual_indexes must list blocks of the vision encoder in order, at most one for a decoder layer."
        )
    return Qwen3Vision(
        **vision_fields(config, output_size=text.hidden),
        backbone_prefix="model.visual",
        projector_prefix="model.visual",
        position_side=math.isqrt(config.num_position_embeddings),
        deepstack_blocks=deepstack,
    )


class StampedGrids(GridProcessor):
    """Each pair of a video's frames follows a time stamp in the text. The checkpoint's cap on pixels is a video's."""

    @property
    def video_max_pixels(self) -> int | None:
        return self._cap("video_max_pixels", self.videos.size["longest_edge"])

    def video_size_settings(self) -> dict[str, Any]:
        size, most = self.videos.size, self.video_max_pixels
        if not most or most == size["longest_edge"]:
            return {}
        return {"size": {"shortest_edge": min(size["shortest_edge"], most), "longest_edge": most}}

    def frame_size(self, *, count: int, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen3_vl import video_processing_qwen3_vl  # it needs torchvision

        processor, factor, most = self.videos, self.token_side, self.video_max_pixels
        assert most
        least = min(processor.size["shortest_edge"], most)
        if getattr(processor, "cap_pixels_per_frame", False):
            most = count * max(min(processor.max_video_tokens * factor**2, most // count), int(least * 1.05))
        return video_processing_qwen3_vl.smart_resize(
            count, height, width, processor.temporal_patch_size, factor, least, most
        )

    def video_layout(self, grid: Grid, frames: Frames, checksum: int) -> MediaLayout:
        """The processor's time stamps and markers, for frames that are one token each."""
        start, _, video, end = self._markers
        metadata = transformers.video_utils.VideoMetadata(
            total_num_frames=len(frames.seconds), fps=1, frames_indices=list(frames.seconds)
        )
        header = {"video_grid_thw": torch.tensor([[grid[0], self.merge, self.merge]]), "video_metadata": [metadata]}
        return MediaLayout(start + video + end, self._processor.replace_video_token(header, 0), grid, checksum)

    @functools.cached_property
    def _processor(self) -> Any:
        return transformers.Qwen3VLProcessor(self._images, self.tokenizer, self.videos)


_MEGATRON_NAMES = {
    "attn.qkv.": "self_attention.linear_qkv.",
    "attn.proj.": "self_attention.linear_proj.",
    "norm1.": "self_attention.linear_qkv.layer_norm_",
    "norm2.": "mlp.linear_fc1.layer_norm_",
    "norm.": "patch_norm.",
}


def native(arch: Architecture) -> NativeForm:
    assert arch.vision
    vision = functools.partial(_vision_keys, arch.vision)
    return NativeForm(prefix="language_model.", vision=vision, stacks_experts=True)


def _vision_keys(vision: VisionSpec, name: str, mapping: WeightMapping) -> Iterator[MegatronKey]:
    """Megatron-Bridge builds the encoder of Megatron's layers. ms-swift, and Bridge before 0.4, use transformers'."""
    renamed = name
    for theirs, megatrons in _MEGATRON_NAMES.items():
        renamed = renamed.replace(theirs, megatrons)
    if listed := re.fullmatch(r"(blocks|deepstack_merger_list)\.(\d+)\.(.+)", renamed):
        modules, count = ("layers", vision.depth) if listed[1] == "blocks" else (listed[1], vision.injections)
        by_head = WeightMapping((dataclasses.replace(mapping.sources[0], parts=3),), dim=0, groups=vision.heads)
        key = in_module(listed[3], by_head if ".qkv." in name else mapping)
        yield from in_list(key, f"vision_model.decoder.{modules}", int(listed[2]), count)
    else:
        yield in_module(f"vision_model.{renamed}", mapping)
    yield MegatronKey(f"visual.visual.{name}", mapping)
    yield MegatronKey(f"vision_model.{name}", mapping, is_written=False)


_SMALL = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
_LARGE = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]}
_SIZES = {
    "2B": ((28, 2048, 16, 8, 6144), _SMALL),
    "4B": ((36, 2560, 32, 8, 9728), _SMALL),
    "8B": ((36, 4096, 32, 8, 12288), _LARGE),
    "32B": ((64, 5120, 64, 8, 25600), _LARGE),
    "30B-A3B": ((48, 2048, 32, 4, 768), _LARGE),  # with experts, the last is the width of one
    "235B-A22B": ((94, 4096, 64, 4, 1536), _LARGE),
}


def released_config(name: str) -> dict[str, Any] | None:
    found = re.fullmatch(r"Qwen/Qwen3-VL-(.+)-(?:Instruct|Thinking)", name)
    if not found or found[1] not in _SIZES:
        return None
    (numbers, vision), is_sparse = _SIZES[found[1]], "-A" in found[1]
    text = llama.decoder_config(numbers, vocab=151_936, rope_theta=5e6)
    text["head_dim"] = 128
    text["rope_parameters"]["mrope_section"] = [24, 20, 20]
    if is_sparse:
        text |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": text["intermediate_size"]}
    return {
        "model_type": "qwen3_vl_moe" if is_sparse else "qwen3_vl",
        "tie_word_embeddings": vision is _SMALL,
        "text_config": text,
        "vision_config": vision | {"num_heads": 16, "out_hidden_size": text["hidden_size"]},
    }


FAMILY = Family(
    ("qwen3_vl", "qwen3_vl_moe"),
    describe,
    StampedGrids,
    converts_to_mla=True,
    released_config=released_config,
    native=native,
)
