"""InternVL3 and 3.5 in transformers' form: InternViT on dynamic tiles, a pixel shuffle, and a Qwen or Llama decoder."""

import copy
import dataclasses
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.media.decoding import decode_video, preprocess_frames, resize_frame
from megatron_mpo.data.media.processor import MediaLayout, changed_since_checked
from megatron_mpo.data.media.tiles import TiledProcessor
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import llama, qwen2, qwen3
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.vision.from_transformers import InternVision, intern_vit_modules
from megatron_mpo.records import Grid, Media

MAX_FRAMES = 16  # the released processor files set no limit, and these fill half of the default --seq-length
LISTED_FPS = 2.0  # of a list of frames that gives no rate
_DECODERS = {name: each.FAMILY.describe for each in (llama, qwen2, qwen3) for name in each.FAMILY.model_types}
_SAVED_PREFIXES = (
    ("model.language_model", "language_model.model"),
    ("lm_head", "language_model.lm_head"),
    ("model.vision_tower", "vision_tower"),
    ("model.multi_modal_projector", "multi_modal_projector"),
)


def describe(config: Any) -> Architecture:
    text, max_positions = copy.deepcopy(config.text_config), None
    if text.model_type not in _DECODERS:
        raise UserError(f"a {text.model_type} decoder is not supported in internvl, only {', '.join(_DECODERS)}.")
    if text.rope_parameters.get("rope_type") == "dynamic":  # as in InternVL3. Within its positions it is plain RoPE
        text.rope_parameters["rope_type"], max_positions = "default", text.max_position_embeddings
    return dataclasses.replace(
        _DECODERS[text.model_type](text),
        name=config.model_type,
        prefix="model.language_model",
        saved_prefixes=_SAVED_PREFIXES,
        max_positions=max_positions,
        tied=config.tie_word_embeddings,
        vision=_vision(config),
    )


def _vision(config: Any) -> InternVision:
    vision = config.vision_config
    for owner, name, supported in (
        (config, "vision_feature_layer", -1),
        (config, "vision_feature_select_strategy", "default"),
        (vision, "use_mask_token", False),
    ):
        if getattr(owner, name) != supported:
            raise UserError(f"{name} {getattr(owner, name)} is not supported, only {supported}.")
    (tile, width), (patch, patch_width) = vision.image_size, vision.patch_size
    merge = round(1 / config.downsample_ratio)
    if (tile, patch) != (width, patch_width) or merge * config.downsample_ratio != 1 or tile % (patch * merge):
        raise UserError("image_size and patch_size must be square, and downsample_ratio must give whole tokens.")
    return InternVision(
        depth=vision.num_hidden_layers,
        hidden=vision.hidden_size,
        ffn=vision.intermediate_size,
        heads=vision.num_attention_heads,
        patch=(vision.num_channels, patch, patch),
        merge=merge,
        output_size=config.text_config.hidden_size,
        backbone_prefix="model.vision_tower",
        projector_prefix="model.multi_modal_projector",
        tile=tile,
        make_modules=intern_vit_modules,
        config=config,
    )


class DynamicTiles(TiledProcessor):
    """An image is stretched to the grid of tiles that is nearest to its shape. A video has one tile for each frame."""

    options = ("max_pixels", "video_fps", "video_max_frames")

    def __init__(self, folder: Path, config: Any, dataset: DatasetConfig) -> None:
        vision = _vision(config)
        super().__init__(folder, config, dataset, tile=vision.tile, patch=vision.patch[1], merge=vision.merge)
        self.dynamic_tile_pixels = self.tile**2

    @property
    def video_settings(self) -> dict[str, Any]:
        given = {"fps": self.dataset.video_fps, "num_frames": self.dataset.video_max_frames}
        return {name: value for name, value in given.items() if value}

    def checkpoint_max_tiles(self) -> int:
        size = self.images.size
        if (size["height"], size["width"]) != (self.tile, self.tile) or not self.images.do_resize:
            raise UserError(
                f"{self.folder}: the image processor's size must be the vision encoder's image_size, {self.tile}, "
                "and do_resize must be on."
            )
        return self.images.max_patches

    def cap_tiles(self, most: int) -> tuple[int, dict[str, Any]]:
        return most, {"min_patches": min(self.images.min_patches, most), "max_patches": most}

    def arrange(self, *, width: int, height: int, settings: dict[str, Any]) -> tuple[int, str]:
        tiles = self.images.get_number_of_image_patches(height, width, dict(settings))
        return tiles, self._run_of(tiles)

    def layout(self, media: Media) -> MediaLayout:
        if media.kind == "image":
            return super().layout(media)
        frames = self._frames(media)
        text = "\n".join(f"Frame{number + 1}: {self._run_of(1)}" for number in range(len(frames)))
        return MediaLayout(self._token("video"), text, self.grid_of(len(frames)), zlib.crc32(frames.data))

    def pixels(self, media: Media, grid: Grid) -> Tensor:
        if media.kind == "image":
            return super().pixels(media, grid)
        if len(frames := self._frames(media)) != grid[0]:
            raise changed_since_checked(media)
        return preprocess_frames(self.videos, media, frames)["pixel_values_videos"][0]

    def _frames(self, media: Media) -> np.ndarray:
        """Each is resized to a tile, which is all that the model takes, whatever size the video processor has."""
        processor, rate = self.videos, self.dataset.video_fps or self.videos.fps
        most = self.dataset.video_max_frames or processor.num_frames or MAX_FRAMES

        def sample(count: int, fps: float) -> Any:
            kept = max(1, min(count, most, int(count / fps * rate) if rate else count))
            metadata = transformers.video_utils.VideoMetadata(total_num_frames=count, fps=fps)
            return processor.sample_frames(metadata, num_frames=kept)[:kept]

        def resize(frame: np.ndarray, _: int) -> np.ndarray:
            return resize_frame(processor, frame, height=self.tile, width=self.tile)

        return np.ascontiguousarray(decode_video(media, sample, default_fps=LISTED_FPS, resize=resize).pixels)

    def _run_of(self, tiles: int) -> str:
        return self._token("start_image") + self._token("context_image") * tiles + self._token("end_image")

    def _token(self, name: str) -> str:
        if not (token := getattr(self.tokenizer, f"{name}_token", None)):
            raise UserError(f"{self.folder}: the tokenizer names no {name}_token. Use that of an -hf release.")
        return token

    def _load_image_processor(self) -> Any:
        processor = super()._load_image_processor()
        processor.crop_to_patches = True  # its file says no, and InternVLProcessor overrides that
        return processor


_SIZES = {
    "InternVL3-1B-hf": (24, 896, 14, 2, 4864),
    "InternVL3-2B-hf": (28, 1536, 12, 2, 8960),
    "InternVL3-8B-hf": (28, 3584, 28, 4, 18944),
    "InternVL3-14B-hf": (48, 5120, 40, 8, 13824),
    "InternVL3-38B-hf": (64, 5120, 40, 8, 27648),
    "InternVL3-78B-hf": (80, 8192, 64, 8, 29568),
    "InternVL3_5-1B-HF": (28, 1024, 16, 8, 3072),
    "InternVL3_5-2B-HF": (28, 2048, 16, 8, 6144),
    "InternVL3_5-4B-HF": (36, 2560, 32, 8, 9728),
    "InternVL3_5-8B-HF": (36, 4096, 32, 8, 12288),
    "InternVL3_5-14B-HF": (40, 5120, 40, 8, 17408),
    "InternVL3_5-38B-HF": (64, 5120, 64, 8, 25600),
    "InternVL3_5-30B-A3B-HF": (48, 2048, 32, 4, 768),  # with experts, the last is the width of one
    "InternVL3_5-241B-A28B-HF": (94, 4096, 64, 4, 1536),
}
_SMALL = {"num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
_LARGE = {"num_hidden_layers": 45, "hidden_size": 3200, "num_attention_heads": 25, "intermediate_size": 12800}


def released_config(name: str) -> dict[str, Any] | None:
    found = re.fullmatch(r"OpenGVLab/(InternVL3(_5)?-(\d+)B.+)", name)
    if not found or found[1] not in _SIZES:
        return None
    text = llama.decoder_config(_SIZES[found[1]], vocab=151_936 if found[2] else 151_674, rope_theta=1e6)
    text |= {"model_type": "qwen3", "head_dim": 128} if found[2] else {"model_type": "qwen2"}
    if "-A" in name:
        text |= {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
        text["moe_intermediate_size"] = text["intermediate_size"]
    large = {**_LARGE, "norm_type": "rms_norm", "use_qk_norm": True}
    return {
        "model_type": "internvl",
        "tie_word_embeddings": False,
        "image_token_id": 151_671 if found[2] else 151_667,
        "text_config": text,
        "vision_config": large if int(found[3]) >= 38 else {**_SMALL, "attention_bias": True},
    }


def _advice_for_the_original_form(config: Mapping[str, Any]) -> str:
    """Name the release that has the same decoder."""
    names, decoder = "such as OpenGVLab/InternVL3-8B-hf or OpenGVLab/InternVL3_5-8B-HF", config.get("llm_config")
    if isinstance(decoder, dict):
        for name in (f"OpenGVLab/{each}" for each in _SIZES):
            theirs = (released_config(name) or {})["text_config"]
            if all(theirs[key] == decoder.get(key) for key in ("model_type", *llama.SIZES[:3])):
                names = f"which for this size is {name}"
    return f"InternVL's original form needs the code in its folder. Use a release in transformers' form, {names}."


FAMILY = Family(
    ("internvl",),
    describe,
    DynamicTiles,
    converts_to_mla=True,
    released_config=released_config,
    ties_unless_stored=True,
    other_forms={"internvl_chat": _advice_for_the_original_form},
)
