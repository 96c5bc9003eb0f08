"""The built-in crop-and-zoom tool. Its name and its arguments are those that Qwen's models know."""

import math
from typing import Any

from PIL import Image

from megatron_mpo.data.media.decoding import decode_image
from megatron_mpo.data.media.processor import MediaProcessor
from megatron_mpo.errors import UserError
from megatron_mpo.records import EncodedSample

NAME = "image_zoom_in_tool"
LEAST_PIXELS = 448**2  # a smaller crop is enlarged, as far as --max-pixels allows


def zoom_schema(processor: MediaProcessor) -> dict[str, Any]:
    if not processor.options:
        raise UserError("--tools zoom needs a model that sees images.")
    properties = {
        "bbox_2d": {
            **{"type": "array", "items": {"type": "number"}},
            "description": f"The region as [left, top, right, bottom], {processor.box_units}.",
        },
        "label": {"type": "string", "description": "What the region holds."},
        "img_idx": {"type": "integer", "description": "Which image of the conversation, from 0."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["bbox_2d"]}
    function = {"name": NAME, "description": "Look closely at a region of an image.", "parameters": parameters}
    return {"type": "function", "function": function}


def zoom(
    processor: MediaProcessor, seen: EncodedSample, /, bbox_2d: Any, label: str = "", img_idx: Any = 0
) -> list[dict[str, Any]]:
    """Crop the file of an image that the model has `seen`, and not the smaller copy that it saw.

    The label is only for the model to say what it looks for. An error's text is written for the model.
    """
    images = [(media, grid) for media, grid in zip(seen.media, seen.grids, strict=True) if media.kind == "image"]
    if not isinstance(img_idx, int) or not 0 <= img_idx < len(images):
        raise ValueError(f"There is no image {img_idx}. There are {len(images)}, counted from 0.")
    is_numbers = isinstance(bbox_2d, list) and all(isinstance(x, int | float) and math.isfinite(x) for x in bbox_2d)
    if not is_numbers or len(bbox_2d) != 4:
        raise ValueError("bbox_2d must be four numbers: [left, top, right, bottom].")
    media, grid = images[img_idx]
    image, full = decode_image(media.files[0]), processor.box_size(grid)
    left, top, right, bottom = (
        min(max(value, 0), whole) * side / whole
        for value, whole, side in zip(bbox_2d, full * 2, image.size * 2, strict=True)
    )
    if right <= left or bottom <= top:
        raise ValueError(f"The region is empty. The whole image is [0, 0, {full[0]}, {full[1]}].")
    crop = image.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
    area = crop.width * crop.height
    scale = math.sqrt(min(max(area, LEAST_PIXELS), processor.settings["max_pixels"]) / area)
    size = max(1, int(scale * crop.width)), max(1, int(scale * crop.height))
    return [{"type": "image", "image": crop.resize(size, Image.Resampling.BICUBIC)}]
