"""Qwen2.5-VL: Qwen2 with a windowed vision encoder and contiguous M-RoPE, in which a video's frames have real times."""

import dataclasses
import math
import re
from typing import Any

import numpy as np
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from megatron_mpo.data.media.decoding import Frames
from megatron_mpo.data.media.grids import GridProcessor
from megatron_mpo.data.media.processor import MediaLayout
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import llama, qwen2
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.vision.qwen_vl import WindowedVision, vision_fields
from megatron_mpo.records import Grid

VIDEO_FPS = 2.0  # qwen-vl-utils samples at this rate, and the released processor files give none
VIDEO_SHARE = 0.9  # of its max_video_tokens, which transformers' video processor gives to the frames


def describe(config: Any) -> Architecture:
    text = qwen2.describe(config.text_config)
    sections = config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
    if len(sections) != 3 or sum(sections) != text.head_size // 2:
        raise UserError(f"mrope_section must be three numbers that add up to half a head, {text.head_size // 2}.")
    axes = tuple(axis for axis, pairs in enumerate(sections) for _ in range(pairs))
    return dataclasses.replace(
        text,
        name=config.model_type,
        prefix="model.language_model",
        saved_prefixes=(("model.language_model", "model"), ("model.visual", "visual")),
        tied=config.tie_word_embeddings or text.tied,  # releases of transformers differ in where they write it
        rotary=dataclasses.replace(text.rotary, axes=axes),
        vision=_vision(config.vision_config, text),
        vllm_adapts=("decoder", "vision"),
    )


def _vision(config: Any, text: Architecture) -> WindowedVision:
    if config.hidden_act not in ("silu", "swish"):
        raise UserError(f"the vision encoder's hidden_act {config.hidden_act} is not supported, only silu.")
    if not (window := config.window_size // config.spatial_merge_size // config.patch_size):
        raise UserError(f"the vision encoder's window_size {config.window_size} is less than one token's pixels.")
    return WindowedVision(
        **vision_fields(config, output_size=text.hidden),
        backbone_prefix="model.visual",
        projector_prefix="model.visual.merger",
        window=window,
        full_blocks=tuple(number for number in range(config.depth) if number in config.fullatt_block_indexes),
    )


class TimedGrids(GridProcessor):
    """A video is one run of tokens, whose time is in their positions. The checkpoint's cap on pixels is a frame's."""

    box_format = None  # its boxes are in pixels of the resized image, and so on no fixed scale
    box_units = "in pixels"

    def box_size(self, grid: Grid) -> tuple[int, int]:
        return grid[2] * self._patch, grid[1] * self._patch

    @property
    def cache_key(self) -> object:
        return self.settings, self.config.vision_config.tokens_per_second

    @property
    def video_max_pixels(self) -> int | None:
        return self.dataset.video_max_pixels

    def video_size_settings(self) -> dict[str, Any]:
        if not self.video_max_pixels:
            return {}
        processor = self.videos
        tokens = math.ceil(self.video_max_pixels / (processor.temporal_patch_size * self.token_side**2 * VIDEO_SHARE))
        if getattr(processor, "cap_pixels_per_frame", False) and processor.max_video_tokens <= tokens:
            return {}
        return {"cap_pixels_per_frame": True, "max_video_tokens": tokens}

    def frame_size(self, *, count: int, height: int, width: int) -> tuple[int, int]:
        processor, factor = self.videos, self.token_side
        least, most = processor.size["shortest_edge"], processor.size["longest_edge"]
        if getattr(processor, "cap_pixels_per_frame", False):
            in_all = int(processor.max_video_tokens * factor**2 * VIDEO_SHARE) * processor.temporal_patch_size
            most = max(min(most, in_all // count), int(least * 1.05))
        if self.video_max_pixels:
            most = min(most, max(1, self.video_max_pixels // count))
        return smart_resize(height, width, factor, min(least, most), most)

    def video_layout(self, grid: Grid, frames: Frames, checksum: int) -> MediaLayout:
        vision, token = self.config.vision_config, self.tokenizer.convert_ids_to_tokens(self.config.video_token_id)
        seconds = np.float32(vision.temporal_patch_size / frames.rate)  # transformers rounds in float32
        return MediaLayout(token, token * grid[0], grid, checksum, time_step=float(seconds * vision.tokens_per_second))

    def _load_video_processor(self) -> Any:
        processor = super()._load_video_processor()
        processor.fps = processor.fps or VIDEO_FPS
        if self.dataset.video_fps or self.dataset.video_max_frames:
            processor.num_frames = None  # it would override both
        return processor


_SIZES = {  # the decoder, and the width of the vision encoder's MLP
    "3B": ((36, 2048, 16, 2, 11008), 3420),
    "7B": ((28, 3584, 28, 4, 18944), 3420),
    "32B": ((64, 5120, 40, 8, 27648), 3456),
    "72B": ((80, 8192, 64, 8, 29568), 3456),
}


def released_config(name: str) -> dict[str, Any] | None:
    found = re.fullmatch(r"Qwen/Qwen2\.5-VL-(.+)-Instruct", name)
    if not found or found[1] not in _SIZES:
        return None
    (numbers, ffn), is_tied = _SIZES[found[1]], found[1] == "3B"
    text = llama.decoder_config(numbers, vocab=151_936 if is_tied else 152_064, rope_theta=1e6)
    text["rope_parameters"]["mrope_section"] = [16, 24, 24]
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": ffn, "num_heads": 16, "tokens_per_second": 2}
    return {
        "model_type": "qwen2_5_vl",
        "tie_word_embeddings": is_tied,
        "text_config": text,
        "vision_config": vision | {"out_hidden_size": text["hidden_size"]},
    }


FAMILY = Family(("qwen2_5_vl",), describe, TimedGrids, converts_to_mla=True, released_config=released_config)
