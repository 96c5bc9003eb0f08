"""Images that are cut into square tiles of one size, with the positions of ordinary text."""

import zlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import decode_image, read_file
from megatron_mpo.data.media.processor import MediaLayout, MediaProcessor, changed_since_checked
from megatron_mpo.errors import UserError
from megatron_mpo.records import Grid, Media


class TiledProcessor(MediaProcessor):
    """Its pixels are [tiles, channels, side, side]. A family says how its tiles are counted and written out.

    --max-pixels caps the tiles, not counting a thumbnail. A recipe's value is left aside: it is there to bound the
    tokens of a model that takes images at any size, and a tiled model's own processor bounds them already.
    """

    options: ClassVar[tuple[str, ...]] = ("max_pixels",)

    def __init__(self, folder: Path, config: Any, dataset: DatasetConfig, *, tile: int, patch: int, merge: int) -> None:
        """`tile` and `patch` are sides in pixels."""
        super().__init__(folder, config, dataset)
        self.tile, self.merge, self._patches_a_side = tile, merge, tile // patch
        self.feature_ids, self._name = [config.image_token_id], config.model_type
        self.images = self._load_image_processor()
        self.max_tiles = self.checkpoint_max_tiles()
        _, text = self.arrange(width=tile, height=tile, settings={})  # a square image has the most tiles
        special = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        self.marker_ids = sorted({*self.feature_ids, *special.intersection(self.tokenizer.encode(text))})
        self._capping: dict[str, Any] = {}
        if dataset.max_pixels and dataset.given("max_pixels") and dataset.max_pixels < self.max_tiles * tile**2:
            if dataset.max_pixels < tile**2:
                raise UserError(
                    f"--max-pixels {dataset.max_pixels} is less than one tile of {tile} x {tile}. "
                    f"Give at least {tile**2}."
                )
            self.max_tiles, self._capping = self.cap_tiles(dataset.max_pixels // tile**2)

    @abstractmethod
    def checkpoint_max_tiles(self) -> int:
        """The most tiles that the checkpoint's image processor makes. Refuses settings that are not supported."""

    @abstractmethod
    def cap_tiles(self, most: int) -> tuple[int, dict[str, Any]]:
        """The highest cap that can be had within `most` tiles, and the image processor's settings that set it."""

    @abstractmethod
    def arrange(self, *, width: int, height: int, settings: dict[str, Any]) -> tuple[int, str]:
        """How many tiles an image becomes, thumbnail included, and its text with one feature token for each."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.dataset.model_dump(include=set(self.options)) | {"max_pixels": self.max_tiles * self.tile**2}

    @property
    def cache_key(self) -> object:
        # The torchvision and the Pillow version of an image processor resample slightly differently.
        return self.settings, type(self.images).__name__, self._patches_a_side, self.merge

    @property
    def image_settings(self) -> dict[str, Any]:
        return self._capping

    @property
    def sampling_settings(self) -> dict[str, Any]:
        return self.settings  # the cap that holds, since a recipe's --max-pixels does not

    @property
    def pixel_format(self) -> object:
        normalisation = list(self.images.image_mean), list(self.images.image_std)
        return type(self).__name__, self.tile, self._patches_a_side, self.merge, normalisation

    def describe(self) -> str:
        tokens = self.feature_tokens(self.grid_of(1))
        count = "one tile" if self.max_tiles == 1 else f"a thumbnail and up to {self.max_tiles} tiles"
        return f"{count} of {self.tile} x {self.tile} pixels, at {tokens} tokens a tile"

    def layout(self, media: Media) -> MediaLayout:
        if media.kind != "image":
            raise BadExample("unsupported", f"the example has a video, and video is not supported for {self._name}")
        capping, content = self._capping_of(media), read_file(media.files[0])
        width, height = decode_image(media.files[0], content).size
        tiles, text = self.arrange(width=width, height=height, settings=capping)
        placeholder = self.tokenizer.convert_ids_to_tokens(self.config.image_token_id)
        return MediaLayout(placeholder, text, self.grid_of(tiles), zlib.crc32(content))

    def grid_of(self, tiles: int) -> Grid:
        return tiles, self._patches_a_side, self._patches_a_side

    def pixels(self, media: Media, grid: Grid) -> Tensor:
        out = self.images(images=[decode_image(media.files[0])], **self._capping_of(media), return_tensors="pt")
        tiles = out["pixel_values"].flatten(0, -4)
        if len(tiles) != grid[0]:
            raise changed_since_checked(media)
        return tiles

    def model_inputs(self, media: Sequence[Media], grids: Sequence[Grid]) -> dict[str, Tensor]:
        return {"pixel_values": torch.cat(list(map(self.pixels, media, grids)))} if media else {}

    def image_for_server(self, media: Media, grid: Grid) -> Image.Image:
        if self._capping:
            raise UserError(
                f"--max-pixels cannot cap the tiles that a server makes for {self._name}. Serve an export that was "
                "trained with the cap and give that as --pretrained-checkpoint, or sample without --server."
            )
        if self._capping_of(media):
            raise UserError(
                f"A server cannot cap the tiles of one image for {self._name}, as its max_pixels or its source's "
                "max_dynamic_patch does. Remove that, or sample without --server."
            )
        return decode_image(media.files[0])

    def _capping_of(self, image: Media) -> dict[str, Any]:
        """The image processor's settings for an image. Its own cap holds, but the run's holds too."""
        most = image.max_pixels // self.tile**2 if image.max_pixels else self.max_tiles
        if not image.min_pixels and most >= self.max_tiles:
            return self._capping
        if not self.dynamic_tile_pixels:
            advice = "Cap the tiles of the whole run with --max-pixels"
            raise BadExample("unsupported", f"an image has its own pixel limits, and {self._name} has none. {advice}")
        if image.min_pixels or not most:
            detail = f"{self._name} takes no min_pixels for an image, and no max_pixels below one tile's {self.tile**2}"
            raise BadExample("unsupported", detail)
        return self.cap_tiles(most)[1]
