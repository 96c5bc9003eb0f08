"""Decode an image to RGB as a person would see it, and the frames of a video that the processor would sample."""

import contextlib
import hashlib
import io
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import ExifTags, Image, ImageOps

from megatron_mpo.data import limits
from megatron_mpo.data.limits import BadExample, UnreadFile
from megatron_mpo.errors import UserError, is_out_of_memory
from megatron_mpo.records import Media

MAX_ASPECT_RATIO = 200  # image processors refuse more, or scale the short side to nothing
# Only a subset of Pillow's formats, because some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
UNEVEN_SECONDS = 0.05  # a frame further than this from its even time would get another time stamp
FrameSampler = Callable[[int, float], Sequence[int]]
"""Takes a video's frame count and frame rate, and returns the indices of the frames to sample."""
Resize = Callable[[np.ndarray, int], np.ndarray]
"""Takes a frame and the number of frames that are sampled, and returns the frame as it is to be kept."""


@contextlib.contextmanager
def media_errors(file: str | bytes) -> Iterator[None]:
    """Convert an error from reading or decoding `file` to a `BadExample`, unless the machine is at fault."""
    try:
        yield
    except (BadExample, UserError):
        raise
    except FileNotFoundError:
        raise UnreadFile("missing media", f"{name_of(file)} does not exist", file) from None
    except Image.DecompressionBombError:
        raise _too_large(file) from None
    except Image.UnidentifiedImageError:
        raise BadExample("unreadable media", f"{name_of(file)} is not an image in {', '.join(_FORMATS)}") from None
    except Exception as error:  # on a broken file, decoders raise exceptions of any type
        if is_out_of_memory(error):
            advice = "Lower --num-workers, --max-pixels or --video-max-pixels, or give the job more"
            raise UserError(f"Decoding {name_of(file)} ran out of memory. {advice}.") from error
        if isinstance(error, OSError) and error.errno:  # the system's, such as a stale handle, and not a decoder's
            raise UnreadFile("unreadable media", f"{name_of(file)} cannot be read: {error.strerror}", file) from None
        raise BadExample("unreadable media", f"{name_of(file)} cannot be decoded: {error}") from None


def name_of(file: str | bytes) -> str:
    return file if isinstance(file, str) else "a file embedded in the example"


def read_file(file: str | bytes) -> bytes:
    if isinstance(file, bytes):
        return file
    with media_errors(file):
        if not Path(file).is_file():
            raise FileNotFoundError
        return Path(file).read_bytes()


def files_checksum(files: Sequence[str | bytes]) -> int:
    """The CRC-32 of those that are paths. The others are inside the example, and cannot change."""
    checksum = 0
    for file in (each for each in files if isinstance(each, str)):
        with media_errors(file), Path(file).open("rb") as stream:
            while block := stream.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def file_digest(file: str | bytes) -> bytes:
    """The SHA-256 of a file's content."""
    if isinstance(file, bytes):
        return hashlib.sha256(file).digest()
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def decode_image(file: str | bytes, content: bytes | None = None) -> Image.Image:
    """Decode an image to RGB: rotated upright, on white where transparent, and padded with white if too thin."""
    content = read_file(file) if content is None else content
    with media_errors(file):
        image = _open(file, content)
        image.load()
        return _pad_thin(file, _to_rgb(ImageOps.exif_transpose(image)))


def upright_fractions(
    file: str | bytes, points: Sequence[tuple[float, float]], *, full_scale: float | None
) -> list[tuple[float, float]]:
    """Where points of the stored image lie in the decoded one, as fractions of its sides.

    `full_scale` is the coordinate of the right and the bottom edge, or None if the points are in pixels.
    """
    with media_errors(file):
        stored = _open(file, read_file(file))
        size, orientation = stored.size, stored.getexif().get(ExifTags.Base.Orientation, 1)
    upright = size[::-1] if orientation in (5, 6, 7, 8) else size
    found = []
    for point in points:
        x, y = (value / (full_scale or side) for value, side in zip(point, size, strict=True))
        x, y = (y, x) if orientation in (5, 6, 7, 8) else (x, y)
        x, y = 1 - x if orientation in (2, 3, 6, 7) else x, 1 - y if orientation in (3, 4, 7, 8) else y
        padded = _padded_size(upright)
        found.append((x * upright[0] / padded[0], y * upright[1] / padded[1]))
    return found


def _open(file: str | bytes, content: bytes) -> Image.Image:
    Image.init()
    image = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
    check_pixels(file, *image.size)
    return image


def check_pixels(file: str | bytes, width: int, height: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise _too_large(file)


def _too_large(file: str | bytes) -> BadExample:
    return BadExample("past a limit", f"{name_of(file)} is over the limit of {limits.IMAGE_PIXELS // 10**6} megapixels")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _padded_size(size: tuple[int, int]) -> tuple[int, int]:
    min_side = math.ceil(max(size) / MAX_ASPECT_RATIO)
    return max(size[0], min_side), max(size[1], min_side)


def _pad_thin(file: str | bytes, image: Image.Image) -> Image.Image:
    if (size := _padded_size(image.size)) == image.size:
        return image
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        detail = f"{name_of(file)} is {image.width} x {image.height} pixels, too thin to pad to {MAX_ASPECT_RATIO} to 1"
        raise BadExample("past a limit", detail)
    canvas = Image.new("RGB", size, "white")
    canvas.paste(image)
    return canvas


@dataclass(frozen=True)
class Frames:
    pixels: np.ndarray  # [frames, height, width, 3] uint8
    seconds: list[float]  # each frame's time, from the start of the whole video
    rate: float  # frames for each second of the part that they are sampled from


def decode_video(
    media: Media, sample: FrameSampler, *, default_fps: float, resize: Resize = lambda frame, _: frame
) -> Frames:
    """Decode, sample and resize a video's frames. Only one at a time is held at its own size."""
    if media.kind == "video":
        return _from_file(media, sample, resize)
    fps = media.fps or default_fps
    indices, rate = _sample_frames(media, len(media.files), fps, sample)
    with media_errors(media.files[0]):
        frames = ((number, np.asarray(decode_image(media.files[number]))) for number in dict.fromkeys(indices))
        return Frames(_stacked(frames, indices, resize), [number / fps for number in indices], rate)


def resize_frame(processor: Any, frame: np.ndarray, *, height: int, width: int) -> np.ndarray:
    """Resize one frame, as transformers' video `processor` resizes them all."""
    size = transformers.image_utils.SizeDict(height=height, width=width)
    pixels = torch.from_numpy(np.array(frame, order="C")).permute(2, 0, 1)
    return transformers.BaseVideoProcessor.resize(processor, pixels, size, processor.resample).permute(1, 2, 0).numpy()


def preprocess_frames(processor: Any, media: Media, frames: np.ndarray) -> Any:
    """The output of transformers' video `processor`, for frames that are sampled and resized already."""
    with media_errors(media.files[0]):
        options = {"do_resize": False, "do_sample_frames": False, "input_data_format": "channels_last"}
        return processor(videos=[frames], **options, return_tensors="pt")


def _stacked(frames: Iterable[tuple[int, np.ndarray]], indices: list[int], resize: Resize) -> np.ndarray:
    """`frames` has each of `indices` once."""
    shapes, kept = set(), {}
    for number, frame in frames:
        shapes.add(frame.shape)
        kept[number] = resize(frame, len(indices))
    if len(shapes) > 1:
        raise BadExample("unreadable media", "the frames of a video differ in size")
    return np.stack([kept[number] for number in indices])


def _sample_frames(media: Media, count: int, fps: float, sample: FrameSampler) -> tuple[list[int], float]:
    """The indices of the frames to take from a video whose frames are evenly spaced, and their rate."""
    start, end = media.clip or (0, math.inf)
    first, stop = int(min(start * fps, count)), int(min(end * fps, count))
    if stop <= first:
        raise BadExample(
            "unreadable media", f"a video of {count / fps:g} seconds has no frames from {start:g} to {end:g}"
        )
    indices = [first + int(number) for number in sample(stop - first, fps)]
    return indices, len(indices) / (stop - first) * fps


def _sample_by_time(
    media: Media, times: np.ndarray, rate: float, sample: FrameSampler
) -> tuple[list[int], list[float], float]:
    """The indices, the times and the rate of the frames to take. `times` ascend from 0."""
    if np.abs(times - np.arange(len(times)) / rate).max() <= UNEVEN_SECONDS or not times[-1]:
        indices, sampled_rate = _sample_frames(media, len(times), rate, sample)
        return indices, [number / rate for number in indices], sampled_rate
    # Sample evenly in time, and take the frame that is on the screen at each moment.
    rate = len(times) / (2 * times[-1] - times[-2])
    indices, sampled_rate = _sample_frames(media, len(times), rate, sample)
    shown = np.searchsorted(times, np.array(indices) / rate + 1e-6) - 1
    first, stop = np.searchsorted(times, media.clip or (0, math.inf)).tolist()
    shown = shown.clip(first, stop - 1) if first < stop else shown
    return shown.tolist(), times[shown].tolist(), sampled_rate


def _upright(frame: Any, converter: Any) -> np.ndarray:
    """The frame as a player shows it, turned and mirrored by its display matrix."""
    pixels = converter.reformat(frame, format="rgb24").to_ndarray()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) goes to (ax + cy, bx + dy)
    across, down = (c, b) if abs(b) > abs(a) else (a, d)
    pixels = pixels.swapaxes(0, 1) if abs(b) > abs(a) else pixels
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


def _from_file(media: Media, sample: FrameSampler, resize: Resize) -> Frames:
    import av

    (file,) = media.files
    with media_errors(file):
        if isinstance(file, str) and not Path(file).is_file():
            raise FileNotFoundError
        # Given an open file and no protocols, FFmpeg cannot follow a playlist to other files or hosts.
        stream = io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb")  # noqa: SIM115
        with stream, av.open(stream, "r", container_options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            video = container.streams.video[0]
            check_pixels(file, video.width, video.height)
            if not (rate := video.average_rate or video.guessed_rate):
                raise ValueError("it does not give its frame rate")
            # Some containers give no frame count, and others include frames that an edit list hides, so count them.
            stamps = [packet.pts for packet in container.demux(video) if packet.size > 0 and not packet.is_discard]
            if len(stamps) < max(1, video.frames // 2):
                raise ValueError(f"it is cut short, at {len(stamps)} of {video.frames} frames")
            if None in stamps or video.time_base is None:  # a raw stream, which a player shows at its nominal rate
                times = np.arange(len(stamps)) / float(rate)
            else:
                times = np.sort(np.array(stamps, float)) * float(video.time_base)
            indices, seconds, sampled_rate = _sample_by_time(media, times - times[0], float(rate), sample)
            container.seek(0)
            pixels = _stacked(_decoded(container.decode(video), indices), indices, resize)
            return Frames(pixels, seconds, sampled_rate)


def _decoded(frames: Iterable[Any], indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    from av.video.reformatter import VideoReformatter

    # PyAV's shared converter has threads. A forked worker would inherit it without them, and wait for them forever.
    wanted, converter = set(indices), VideoReformatter()
    for number, frame in enumerate(frames):
        if number in wanted:
            yield number, _upright(frame, converter)
        if number == indices[-1]:
            return
    raise ValueError(f"it is cut short, before frame {indices[-1]}")
