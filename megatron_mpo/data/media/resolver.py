"""Resolve an example's references to images and videos (paths, URLs or bytes) to `Media` records."""

import base64
import binascii
import dataclasses
import http.client
import math
import os
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_mpo.data import limits
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import Columns, items_in
from megatron_mpo.data.readers.sources import portable
from megatron_mpo.records import Media

FETCH_SECONDS = 60
PIXEL_LIMITS = ("min_pixels", "max_pixels")
# The options that qwen-vl-utils reads beside an image or a video.
MEDIA_OPTIONS = (
    *("fps", "sample_fps", "video_start", "video_end", "nframes", "min_frames", "max_frames"),
    *(*PIXEL_LIMITS, "total_pixels", "resized_height", "resized_width"),
)
FETCH_FAILED = "failed download"
_LAST_SECOND = 1e9
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True)
class MediaResolver:
    root: Path  # absolute
    allow_remote: bool
    downloads: dict[str, bytes] = field(default_factory=dict)  # by URL; each is fetched once
    max_pixels: int | None = None  # of an image that has no limit of its own
    bounds: tuple[Path, ...] = ()  # if there are any, a path must lie in one of these folders

    def of_example(self, example: Columns) -> "MediaResolver":
        """The resolver for one example.

        An example copied from another file has a `media_root` column, which is relative to this resolver's root.
        """
        if "media_root" not in example:
            return self
        if not isinstance(root := example["media_root"], str) or not root.isprintable():
            raise BadExample("wrong type", "media_root must be a folder's path")
        return dataclasses.replace(self, root=self.root / root)

    def listed(self, example: Columns, kind: str, value: Any) -> list[Media]:
        """Resolve the media in a column, which holds one or a list."""
        values = [each for each in items_in(value) if each is not None and each != ""]
        if kind == "video" and values and all(str(each).lower().endswith(_IMAGE_SUFFIXES) for each in values):
            values = [values]
        check_count(len(values))
        return [self.inline(example, {"type": kind, "source": each, "options": {}}) for each in values]

    def inline(self, example: Columns, part: dict[str, Any]) -> Media:
        """Resolve the image or video in a turn's content part. Its options override the example's columns."""
        source, options = part["source"], dict(part["options"])
        if isinstance(source, dict):  # as in verl's columns
            options |= media_options(source)
            source = source if source.get("bytes") else source.get(part["type"]) or source
        overrides = {name: options.pop(name) for name in PIXEL_LIMITS if name in options}
        if part["type"] == "video":
            for name in ("fps", "sample_fps"):  # the second is qwen-vl-utils' name for a list of frames
                if name in options and isinstance(source, list):
                    overrides["fps"] = options.pop(name)
            if options.keys() & {"video_start", "video_end"}:
                overrides["clip"] = [options.pop("video_start", 0), options.pop("video_end", _LAST_SECOND)]
        if options:
            advice = "The run's pixel and video options apply to every example"
            raise BadExample("unsupported", f"one {part['type']} has its own {min(options)}. {advice}")
        return self.one(example | overrides, part["type"], source)

    def one(self, example: Columns, kind: str, value: Any) -> Media:
        least, most = (int(_number(example[name], name)) if name in example else None for name in PIXEL_LIMITS)
        if kind == "image":
            return Media("image", (self._file(value),), min_pixels=least, max_pixels=most or self.max_pixels)
        if least or most:
            raise BadExample(
                "unsupported", "a video has its own pixel limits. Set --video-max-pixels for the whole run"
            )
        clip = None if "clip" not in example else _clip(example["clip"])
        if not isinstance(value, list):
            return Media("video", (self._file(value),), clip=clip)
        fps = None if "fps" not in example else _number(example["fps"], "fps")
        if fps == 0:
            raise BadExample("wrong type", "fps must be above 0")
        return Media("frames", tuple(map(self._file, value)), fps, clip)

    def _file(self, value: Any) -> str | bytes:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str) or (not value.isprintable() and not value.startswith("data:")):
            raise BadExample("wrong type", f"media must be a path, a URL or bytes, not {value!r:.60}")
        scheme = value[:8].lower()
        if scheme.startswith("data:"):
            return _decode_uri(value)
        if scheme.startswith(("http://", "https://")):
            if value not in self.downloads:
                self.downloads[value] = self._fetch(value)
            return self.downloads[value]
        if scheme.startswith("file://"):
            value = urllib.parse.unquote(value[len("file://") :])
        path = self.root / portable(value.strip())
        return self._within_bounds(path) if self.bounds else str(path)

    def _within_bounds(self, path: Path) -> str:
        # Links are not resolved: the files of the Hub's cache are links, and a dataset cannot bring any of its own.
        plain = os.path.normpath(path)
        if not any(Path(plain).is_relative_to(os.path.normpath(folder)) for folder in self.bounds):
            advice = "To let it read another folder, give that as --media-root"
            raise BadExample(
                "media outside the dataset", f"this Hub dataset names {plain}, outside its folder. {advice}"
            )
        return plain

    def _fetch(self, url: str) -> bytes:
        shown = url.partition("?")[0]  # a query string may hold a signature
        if not self.allow_remote:
            raise BadExample("remote media", f"{shown} is fetched only with --allow-remote-media")
        try:
            with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
                content = response.read(limits.EXAMPLE_BYTES + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BadExample(FETCH_FAILED, f"{shown} could not be fetched: {error}") from None
        if len(content) > limits.EXAMPLE_BYTES:
            raise limits.example_too_large()
        return content


def media_options(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in MEDIA_OPTIONS if fields.get(name) is not None}


def check_count(count: int) -> None:
    if count > limits.MEDIA_PER_EXAMPLE:
        raise BadExample("past a limit", f"the example has {count} media, over the limit of {limits.MEDIA_PER_EXAMPLE}")


def data_uri(content: bytes, kind: str = "application/octet-stream") -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _decode_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    try:
        return base64.b64decode(payload) if header.endswith(";base64") else urllib.parse.unquote_to_bytes(payload)
    except (binascii.Error, ValueError) as error:
        raise BadExample("unreadable media", f"a data URI is broken: {error}") from None


def _number(value: Any, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise BadExample("wrong type", f"{what} must be a number that is 0 or more, not {value!r:.60}")
    return number


def _clip(value: Any) -> tuple[float, float]:
    if not isinstance(value, list) or len(value) != 2:
        raise BadExample("wrong type", "clip must be [start, end] in seconds")
    return _number(value[0], "a clip's start"), _number(value[1], "a clip's end")
