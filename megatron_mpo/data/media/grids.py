"""Images and video at their own aspect ratio, as grids of patches with M-RoPE positions."""

import contextlib
import functools
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from megatron_mpo.config.schema import MEDIA_OPTIONS, DatasetConfig
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import (
    Frames,
    decode_image,
    decode_video,
    preprocess_frames,
    read_file,
    resize_frame,
)
from megatron_mpo.data.media.processor import BoxFormat, MediaLayout, MediaProcessor, changed_since_checked
from megatron_mpo.errors import UserError
from megatron_mpo.records import Grid, Media


class GridProcessor(MediaProcessor):
    """Its pixels are [patches, values], listed in the squares that the projector merges."""

    options = MEDIA_OPTIONS
    position_axes = 3

    def __init__(self, folder: Path, config: Any, dataset: DatasetConfig) -> None:
        super().__init__(folder, config, dataset)
        self.merge, self._patch = config.vision_config.spatial_merge_size, config.vision_config.patch_size
        self.token_side = self._patch * self.merge  # in pixels
        self.feature_ids = [config.image_token_id, config.video_token_id]
        self.marker_ids = [config.vision_start_token_id, *self.feature_ids, config.vision_end_token_id]
        self._images = self._load_image_processor()
        self._max_pixels = self._cap("max_pixels", self._images.size["longest_edge"])
        self._min_pixels = dataset.min_pixels or min(self._images.size["shortest_edge"], self._max_pixels)
        if self._min_pixels > self._max_pixels:
            raise UserError(f"--min-pixels {self._min_pixels} is above the largest area allowed, {self._max_pixels}.")

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        found = self.dataset.model_dump(include=set(self.options))
        with contextlib.suppress(UserError):  # it is raised again if an example has a video
            found["video_max_pixels"] = self.video_max_pixels
        return found | {"min_pixels": self._min_pixels, "max_pixels": self._max_pixels}

    @property
    def image_settings(self) -> dict[str, Any]:
        size = {"shortest_edge": self._min_pixels, "longest_edge": self._max_pixels}
        if all(self._images.size[name] == pixels for name, pixels in size.items()):
            return {}
        return {"size": size, "min_pixels": self._min_pixels, "max_pixels": self._max_pixels}  # these override `size`

    @property
    def video_settings(self) -> dict[str, Any]:
        given = {"fps": self.dataset.video_fps, "max_frames": self.dataset.video_max_frames}
        settings: dict[str, Any] = {name: value for name, value in given.items() if value}
        if settings:
            settings["num_frames"] = None  # it would override both
        with contextlib.suppress(UserError):  # without a video processor, the run has had no video
            settings |= self.video_size_settings()
        return settings

    @property
    def pixel_format(self) -> object:
        normalisation = list(self._images.image_mean), list(self._images.image_std)
        return "grids", self._patch, self._images.temporal_patch_size, self.merge, normalisation

    def describe(self) -> str:
        return f"{self._min_pixels:,} to {self._max_pixels:,} pixels"

    def layout(self, media: Media) -> MediaLayout:
        if media.kind != "image":
            patches, grid, frames = self._video(media)
            return self.video_layout(grid, frames, zlib.crc32(patches.numpy().data))
        image, content = self._markers[1], read_file(media.files[0])
        width, height = decode_image(media.files[0], content).size
        height, width = smart_resize(height, width, self.token_side, *self._limits(media))
        return MediaLayout(image, image, (1, height // self._patch, width // self._patch), zlib.crc32(content))

    @property
    @abstractmethod
    def video_max_pixels(self) -> int | None:
        """The most pixels of a video's sampled frames together."""

    @abstractmethod
    def video_size_settings(self) -> dict[str, Any]:
        """The video processor's settings that hold it to `video_max_pixels`, if its own do not."""

    @abstractmethod
    def frame_size(self, *, count: int, height: int, width: int) -> tuple[int, int]:
        """The height and the width that the video processor gives each of `count` frames."""

    @abstractmethod
    def video_layout(self, grid: Grid, frames: Frames, checksum: int) -> MediaLayout:
        """The text and the positions that a video's frames become."""

    def known_layout(self, media: Media, grid: Grid) -> MediaLayout | None:
        image = self._markers[1]
        return MediaLayout(image, image, grid, hash(media)) if media.kind == "image" else None

    @functools.cached_property
    def box_format(self) -> BoxFormat | None:
        return BoxFormat(1000, has_markers="<|box_start|>" in self.tokenizer.get_added_vocab())

    def frame_positions(self, grid: Grid) -> np.ndarray:
        """Time stands still within a frame, and the other two axes are the token's row and column."""
        return np.indices((1, grid[1] // self.merge, grid[2] // self.merge)).reshape(3, -1)

    def pixels(self, media: Media, grid: Grid) -> Tensor:
        if media.kind == "image":
            size = dict(zip(("shortest_edge", "longest_edge"), self._limits(media), strict=True))
            out = self._images(images=[decode_image(media.files[0])], size=size, return_tensors="pt")
            patches, found = out["pixel_values"], tuple(out["image_grid_thw"][0].tolist())
        else:
            patches, found, _ = self._video(media)
        if found != grid:
            raise changed_since_checked(media)
        return patches

    def model_inputs(self, media: Sequence[Media], grids: Sequence[Grid]) -> dict[str, Tensor]:
        inputs = {}
        for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            is_image = kind == "image"
            of_kind = [pair for pair in zip(media, grids, strict=True) if (pair[0].kind == "image") == is_image]
            if of_kind:
                inputs[name] = torch.cat([self.pixels(*pair) for pair in of_kind])
                inputs[f"{kind}_grid_thw"] = torch.tensor([grid for _, grid in of_kind])
        return inputs

    def image_for_server(self, media: Media, grid: Grid) -> Image.Image:
        size = grid[2] * self._patch, grid[1] * self._patch
        return decode_image(media.files[0]).resize(size, Image.Resampling.BICUBIC)

    def _limits(self, image: Media) -> tuple[int, int]:
        """The least and the most pixels. An image's own limits hold, but the run's cap holds too."""
        most = min(image.max_pixels or self._max_pixels, self._max_pixels)
        if (image.min_pixels or 0) > most:
            raise BadExample("unsupported", f"an image's own min_pixels is above the {most} pixels that it may have")
        return image.min_pixels or min(self._min_pixels, most), most

    def _video(self, media: Media) -> tuple[Tensor, Grid, Frames]:
        processor = self.videos

        def sample(count: int, fps: float) -> Any:
            metadata = transformers.video_utils.VideoMetadata(total_num_frames=count, fps=fps)
            indices = processor.sample_frames(metadata, fps=self.dataset.video_fps) if count > 1 else [0]
            return [*indices] * 2 if len(indices) == 1 else indices  # a patch spans two frames

        def resize(frame: np.ndarray, count: int) -> np.ndarray:
            height, width = self.frame_size(count=count, height=frame.shape[0], width=frame.shape[1])
            return resize_frame(processor, frame, height=height, width=width)

        frames = decode_video(media, sample, default_fps=processor.fps, resize=resize)
        out = preprocess_frames(processor, media, frames.pixels)
        return out["pixel_values_videos"], tuple(out["video_grid_thw"][0].tolist()), frames

    @functools.cached_property
    def _markers(self) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(self.marker_ids)

    def _load_video_processor(self) -> Any:
        processor = super()._load_video_processor()
        processor.max_frames = self.dataset.video_max_frames or processor.max_frames
        if getattr(processor, "cap_pixels_per_frame", False) is None:  # which means False, with a warning
            processor.cap_pixels_per_frame = False
        return processor

    def _cap(self, name: str, of_checkpoint: int) -> int:
        """The limit in effect. What the user gives holds, and a recipe only ever lowers the checkpoint's own."""
        asked = getattr(self.dataset, name) or of_checkpoint
        return asked if self.dataset.given(name) else min(asked, of_checkpoint)

    def _load(self, auto_class: Any, kind: str) -> Any:
        processor, vision = super()._load(auto_class, kind), self.config.vision_config
        sizes = processor.patch_size, processor.temporal_patch_size, processor.merge_size
        if sizes != (vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size):
            raise UserError(f"{self.folder}: the {kind} processor's patch and merge sizes are not the model's.")
        return processor
