"""Decode an image to RGB as a person would see it."""

import contextlib
import io
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from megatron_mpo.data import limits
from megatron_mpo.data.limits import BadExample, UnreadFile
from megatron_mpo.errors import UserError, is_out_of_memory

MAX_ASPECT_RATIO = 200  # image processors refuse more, or scale the short side to nothing
# Only a subset of Pillow's formats, because some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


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
