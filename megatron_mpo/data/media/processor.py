"""The seam between a family's image and video preprocessing and the rest of the data pipeline."""

import functools
import importlib.util
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np
import transformers
from PIL import Image
from torch import Tensor

from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.compat.pillow import allow_images_up_to
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data import limits
from megatron_mpo.data.chat.template import load_tokenizer
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import name_of
from megatron_mpo.errors import UserError
from megatron_mpo.records import EncodedSample, Grid, Media

_IMAGE_FILE = "preprocessor_config.json"
_VIDEO_FILE = "video_preprocessor_config.json"
_BOTH_FILE = "processor_config.json"


@dataclass(frozen=True)
class MediaLayout:
    """What an image or a video becomes in a prompt.

    It is text and not token ids, because a newline between two tiles may merge with its neighbours into one token.
    In `text`, one feature token stands for a whole frame or tile. Packing repeats it, so the cache stays small.
    """

    placeholder: str  # what the chat template writes for the image or video
    text: str  # what takes the placeholder's place
    grid: Grid
    checksum: int  # of its content
    time_step: float = 0.0  # as in `EncodedSample.time_steps`


@dataclass(frozen=True)
class BoxFormat:
    """How a model writes a box: as whole numbers from 0 to `scale`, across the upright image at any size."""

    scale: int
    has_markers: bool  # whether its tokenizer has <|box_start|> and its kin


class MediaProcessor(ABC):
    """Turns media into tokens, positions and pixels, as a family's own processor does. It needs no weights."""

    options: ClassVar[tuple[str, ...]]
    """The pixel and video options that it reads. A run refuses the others."""

    position_axes: ClassVar[int] = 1
    """Positions that transformers' model takes for each token: 3 for M-RoPE."""

    box_units: ClassVar[str] = "each from 0 to 1000 across the image"
    """How the model gives a tool the corners of a box. `box_size` has the numbers."""

    takes_whole_images: ClassVar[bool] = False
    """Whether `pixels` is only the decoded image, which the model's own processor gets with the rest of its batch."""

    stop_ids: Sequence[int] = ()  # that end a response, since the model could not read them as text
    merge: int  # a square of merge x merge patches becomes one token
    feature_ids: Sequence[int]  # the tokens whose embeddings the vision encoder replaces
    marker_ids: Sequence[int]  # those, and any other tokens around media that an example's own text must not produce
    dynamic_tile_pixels: int | None = None  # a tile's area, if its tiles are those that MMPR's max_dynamic_patch counts

    def __init__(self, folder: Path, config: Any, dataset: DatasetConfig) -> None:
        """`folder` holds the model's tokenizer and processor files, and `config` is transformers' config of it."""
        self.folder, self.config, self.dataset = folder, config, dataset
        allow_images_up_to(limits.IMAGE_PIXELS)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder, template=self.dataset.chat_template)

    @functools.cached_property
    def videos(self) -> Any:
        """The folder's video processor."""
        return self._load_video_processor()

    @property
    def box_format(self) -> BoxFormat | None:
        """None for a family that has no convention for boxes."""
        return None

    def box_size(self, grid: Grid) -> tuple[int, int]:
        """The coordinates of an image's right and bottom edges."""
        return 1000, 1000

    def known_layout(self, media: Media, grid: Grid) -> MediaLayout | None:
        """The layout of an image whose grid is known, if that takes no decoding. Its checksum is that of its name."""
        return None

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The `options` as they take effect. A processor that is given these values behaves the same."""

    @property
    def cache_key(self) -> object:
        """What shapes tokens or pixels, apart from the files in `folder`. Its repr is hashed."""
        return self.settings

    @property
    def sampling_settings(self) -> dict[str, Any]:
        """What a rollouts file records in place of the options as they were given."""
        return {}

    @property
    def edited_files(self) -> dict[str, dict[str, Any]]:
        """The processor files that an export must change in order to be served as it was trained, by name.

        transformers reads a processor's entry in processor_config.json if it has one, and otherwise its own file.
        """
        changes = {"image_processor": self.image_settings, "video_processor": self.video_settings}
        if not any(changes.values()):
            return {}
        paths = (self.folder / name for name in (_BOTH_FILE, _IMAGE_FILE, _VIDEO_FILE))
        stored = {path.name: read_json(path) for path in paths if path.is_file()}
        files, both = dict(stored), stored.get(_BOTH_FILE, {})
        if "video_fps" in self.options and "video_processor" not in both and _IMAGE_FILE in stored:
            files.setdefault(_VIDEO_FILE, stored[_IMAGE_FILE])  # or video would take on the limits of images
        for name, (entry, settings) in zip((_IMAGE_FILE, _VIDEO_FILE), changes.items(), strict=True):
            if name in files:
                files[name] = files[name] | settings
            if entry in both:
                files[_BOTH_FILE] = files[_BOTH_FILE] | {entry: both[entry] | settings}
        return {name: content for name, content in files.items() if content != stored.get(name)}

    @property
    def image_settings(self) -> dict[str, Any]:
        """The image processor's settings that the options change."""
        return {}

    @property
    def video_settings(self) -> dict[str, Any]:
        """The video processor's settings that the options change."""
        return {}

    @property
    @abstractmethod
    def pixel_format(self) -> object:
        """Equal for two models if one's tokens and pixels suit the other, as a teacher's must."""

    @abstractmethod
    def describe(self) -> str:
        """The size of images, for the run's summary."""

    @abstractmethod
    def layout(self, media: Media) -> MediaLayout:
        """Lay out an image or a video. This decodes it in full, so that a broken file is found before training."""

    @abstractmethod
    def pixels(self, media: Media, grid: Grid) -> Tensor:
        """The vision encoder's input in float32, with the frames in order along the first dimension."""

    @abstractmethod
    def model_inputs(self, media: Sequence[Media], grids: Sequence[Grid]) -> dict[str, Tensor]:
        """One prompt's media as keyword arguments of transformers' model."""

    @abstractmethod
    def image_for_server(self, media: Media, grid: Grid) -> Image.Image:
        """The image in a size that makes a server's processor arrive at `grid` too."""

    def together(self, media: Sequence[Media], layouts: list[MediaLayout]) -> list[MediaLayout]:
        """The layouts of the media of one prompt, given those that each has alone."""
        return layouts

    def image_inputs(self, images: Sequence[Sequence[Image.Image]]) -> dict[str, Tensor]:
        """With `takes_whole_images`, the model's arguments for the images of each of some sequences."""
        return {}

    def token_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        """With `takes_whole_images`, the model's arguments that follow from its token ids."""
        return {}

    def feature_tokens(self, grid: Grid) -> int:
        return math.prod(grid) // self.merge**2

    def frame_positions(self, grid: Grid) -> np.ndarray:
        """[3, tokens of one frame]: RoPE positions, relative to the frame's first token. By default they are text's."""
        return np.tile(np.arange(self.feature_tokens((1, *grid[1:]))), (3, 1))

    def _load_image_processor(self) -> Any:
        # Without torchvision, transformers 5.17 hides this class at its top level, though it works on Pillow alone.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._load(AutoImageProcessor, "image")

    def _load_video_processor(self) -> Any:
        if not all(map(importlib.util.find_spec, ("av", "torchvision"))):
            raise UserError("The data has video, which needs PyAV and torchvision. Install the package's video extra.")
        return self._load(transformers.AutoVideoProcessor, "video")

    def _load(self, auto_class: Any, kind: str) -> Any:
        """The folder's image or video processor."""
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"{self.folder} has no {kind} processor that transformers can load: {error}") from None


def changed_since_checked(media: Media) -> BadExample:
    detail = f"{name_of(media.files[0])} has changed since it was checked. A run resumes only with the original"
    return BadExample("unreadable media", detail)


class TextOnly(MediaProcessor):
    """Stands in for a model that has no vision encoder."""

    options = ()
    merge, feature_ids, marker_ids = 1, (), ()
    cache_key = pixel_format = None

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    def describe(self) -> str:
        return ""

    def model_inputs(self, media: Sequence[Media], grids: Sequence[Grid]) -> dict[str, Tensor]:
        return {}

    def _refuse(self, *_: object) -> NoReturn:
        raise BadExample("unsupported", "the example has images or video, but the model reads text only")

    layout = pixels = image_for_server = _refuse  # type: ignore[assignment]


def prompt_tokens(sample: EncodedSample, processor: MediaProcessor) -> int:
    """How many tokens the prompt occupies in a micro-batch. Its last token starts each response, and counts there."""
    return len(sample.prompt) - len(sample.frame_indices) + sum(map(processor.feature_tokens, sample.grids)) - 1


@dataclass(frozen=True)
class ExpandedPrompt:
    """A prompt as the model reads it, with its media's placeholders expanded to one token for each feature."""

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [3, tokens]
    is_image: np.ndarray  # [tokens]
    next_position: int  # of a token that follows


def expand_prompt(sample: EncodedSample, processor: MediaProcessor) -> ExpandedPrompt:
    frames, frame_advances = [], []
    for grid, time_step in itertools.zip_longest(sample.grids, sample.time_steps):
        own = [processor.frame_positions(grid)] * grid[0]
        if time_step:  # the frames start from one position, and differ only in time
            times = (np.arange(grid[0], dtype=np.float32) * np.float32(time_step)).astype(np.int64)
            own = [offsets + np.array([[time], [0], [0]]) for offsets, time in zip(own, times, strict=True)]
        past = own[-1].max() + 1  # text resumes past the largest position on any axis
        frames += own
        frame_advances += [0 if time_step else past] * (grid[0] - 1) + [past]
    widths, advances = np.ones((2, len(sample.prompt)), np.int64)
    widths[sample.frame_indices] = [offsets.shape[1] for offsets in frames]
    advances[sample.frame_indices] = frame_advances
    positions = np.tile(np.repeat(advances.cumsum() - advances, widths), (3, 1))
    for start, offsets in zip((widths.cumsum() - widths)[sample.frame_indices], frames, strict=True):
        positions[:, start : start + offsets.shape[1]] += offsets
    is_image = np.zeros(len(sample.prompt), bool)
    is_image[sample.frame_indices] = True
    return ExpandedPrompt(np.repeat(sample.prompt, widths), positions, np.repeat(is_image, widths), int(advances.sum()))
