"""The media of any model that transformers has a processor for. That processor decides every token and pixel."""

import math
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import decode_image, read_file
from megatron_mpo.data.media.processor import MediaLayout, MediaProcessor
from megatron_mpo.errors import UserError
from megatron_mpo.records import Grid, Media

_BETWEEN = "\N{REPLACEMENT CHARACTER}"  # parts the images of one call
_LIMIT = "megatron_mpo_max_pixels"  # in an export's image processor, which itself ignores it
PROBE = Image.radial_gradient("L").convert("RGB")


class OwnProcessor(MediaProcessor):
    """A grid is (runs, tokens in a run, 1): an image's feature tokens come in runs, which other tokens may part."""

    options, merge, takes_whole_images = ("max_pixels",), 1, True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.processor = self._load(transformers.AutoProcessor, "image")
        inherited = vars(self.processor.image_processor).pop(_LIMIT, None)
        # A recipe's limit does not apply, since a server would not follow it.
        self._max_pixels = self.dataset.max_pixels if self.dataset.given("max_pixels") else inherited
        self.placeholder = str(getattr(self.processor, "image_token", None) or "")
        if not self.placeholder or (own := getattr(self.config, "image_token_id", None)) is None:
            raise UserError(f"{self.folder}: its processor and config name no image token, so images have no place.")
        probe = self.processor(text=[f"a{self.placeholder}b"], images=[[PROBE]], add_special_tokens=False)
        ids, special = np.asarray(probe["input_ids"][0]), self.tokenizer.added_tokens_decoder
        # Such as token types. Each has one value for a token id, and 0 for text.
        self._by_token = {
            name: {
                token: value for token, value in zip(ids.tolist(), np.asarray(each[0]).tolist(), strict=True) if value
            }
            for name, each in probe.items()
            if name not in ("input_ids", "attention_mask", "labels")
            and len(each) == 1
            and np.shape(each[0]) == ids.shape
        }
        others = [
            value for name, value in self.config.to_dict().items() if name.startswith(("video_token", "audio_token"))
        ]
        named = {own, self.tokenizer.convert_tokens_to_ids(self.placeholder), *ids.tolist(), *others}
        self.feature_ids, self.stop_ids = [own], [own, *(each for each in others if each in special)]
        self.marker_ids = sorted(each for each in named if each in special and special[each].special)

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_pixels": self._max_pixels}

    @property
    def cache_key(self) -> object:
        return "its own processor", self.settings

    @property
    def image_settings(self) -> dict[str, Any]:
        return {_LIMIT: self._max_pixels} if self._max_pixels else {}

    @property
    def pixel_format(self) -> object:
        return self.processor.image_processor.to_dict(), self.feature_ids

    def describe(self) -> str:
        first = f", after scaling down to {self._max_pixels:,} pixels" if self._max_pixels else ""
        return f"as the model's processor makes them{first}"

    def layout(self, media: Media) -> MediaLayout:
        return self._layouts([media])[0]

    def together(self, media: Sequence[Media], layouts: list[MediaLayout]) -> list[MediaLayout]:
        return self._layouts(media) if len(media) > 1 else layouts

    def pixels(self, media: Media, grid: Grid) -> Tensor:
        """The image itself, as bytes [height, width, 3]."""
        return torch.from_numpy(np.array(self.image_for_server(media, grid)))

    def image_for_server(self, media: Media, grid: Grid | None = None) -> Image.Image:
        if media.kind != "image":
            raise BadExample("unsupported", "the example has a video, and --engine transformers takes only images")
        image = decode_image(media.files[0])
        scale = math.sqrt((media.max_pixels or self._max_pixels or math.inf) / math.prod(image.size))
        return (
            image if scale >= 1 else image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        )

    def model_inputs(self, media: Sequence[Media], grids: Sequence[Grid]) -> dict[str, Tensor]:
        return self.image_inputs([list(map(self.image_for_server, media))])

    def image_inputs(self, images: Sequence[Sequence[Image.Image]]) -> dict[str, Tensor]:
        """The model's arguments for the images of each of some sequences."""
        if not (lists := [list(each) for each in images if each]):
            return {}
        texts = [self.placeholder * len(each) for each in lists]
        found = self.processor(text=texts, images=lists, add_special_tokens=False, padding=True, return_tensors="pt")
        return {
            name: each
            for name, each in found.items()
            if name not in ("input_ids", "attention_mask", "labels", *self._by_token)
        }

    def token_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        inputs = {name: torch.zeros_like(tokens) for name in self._by_token}
        for name, values in self._by_token.items():
            for token, value in values.items():
                inputs[name].masked_fill_(tokens == token, value)
        return inputs

    def _layouts(self, media: Sequence[Media]) -> list[MediaLayout]:
        """A processor may treat an image differently beside others."""
        images, text = [list(map(self.image_for_server, media))], _BETWEEN.join([self.placeholder] * len(media))
        try:
            ids = self.processor(text=[text], images=images, add_special_tokens=False)["input_ids"][0]
        except ValueError as error:
            raise BadExample("unreadable media", f"the model's processor refuses an image: {error}") from None
        texts = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False).split(_BETWEEN)
        feature, layouts = self.tokenizer.convert_ids_to_tokens(self.feature_ids[0]), []
        for each, own in zip(media, texts, strict=True):
            runs = [len(run[0]) // len(feature) for run in re.finditer(f"(?:{re.escape(feature)})+", own)]
            grid, checksum = (sum(runs) // math.gcd(*runs), math.gcd(*runs), 1), zlib.crc32(read_file(each.files[0]))
            layouts.append(MediaLayout(self.placeholder, own.replace(feature * grid[1], feature), grid, checksum))
        return layouts
