"""Write ms-swift's `objects` into the text, in the coordinates that the model expects."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import upright_fractions
from megatron_mpo.data.media.processor import BoxFormat
from megatron_mpo.records import Media, Message

_TAG = re.compile(r"<bbox>|<ref-object>")
_IN_JSON = re.compile(r'"\s*:\s*\[?\s*<bbox>')
_FULL_SCALES = {"real": None, "norm1": 1, "norm1000": 1000}


@dataclass(frozen=True)
class Objects:
    names: list[str]
    boxes: list[list[int]]  # each a point, or left, top, right, bottom
    has_markers: bool

    @classmethod
    def read(cls, column: Any, media: Sequence[Media], form: BoxFormat | None) -> "Objects":
        """The column's coordinates are those of the stored image, before any EXIF rotation."""
        if form is None:
            advice = "Write the boxes and their names into the text"
            raise BadExample("unsupported", f"the example has objects, and this model has no form for boxes. {advice}")
        fields = {key: item for key, item in column.items() if item is not None} if isinstance(column, dict) else {}
        names, boxes, kind = fields.get("ref", []), fields.get("bbox", []), fields.get("bbox_type", "real")
        if not (isinstance(names, list) and isinstance(boxes, list) and fields and kind in list(_FULL_SCALES)):
            raise BadExample("wrong type", "objects must have the lists ref and bbox, and bbox_type real or norm1")
        images, owners = [each for each in media if each.kind == "image"], fields.get("image_id") or [0] * len(boxes)
        has_owners = isinstance(owners, list) and len(owners) == len(boxes)
        if not has_owners or any(n not in range(len(images)) for n in owners):
            raise BadExample("media do not match the prompt", "each of the objects' boxes needs an image, by image_id")
        scaled = [_scaled(box, images[int(n)], kind, form.scale) for box, n in zip(boxes, owners, strict=True)]
        return cls(list(map(str, names)), scaled, form.has_markers)

    def fill(self, turns: Sequence[Message], *, uses_all: bool) -> list[Message]:
        """Replace each <ref-object> and <bbox> in order. Inside JSON they are plain values, and elsewhere marked."""
        left: dict[str, list[Any]] = {"<ref-object>": self.names[::-1], "<bbox>": self.boxes[::-1]}

        def filled(text: str) -> str:
            is_json = bool(_IN_JSON.search(text))

            def replace(tag: re.Match[str]) -> str:
                if not left[tag[0]]:
                    raise BadExample("missing field", f"the text has more {tag[0]} tags than objects lists")
                if isinstance(value := left[tag[0]].pop(), str) and is_json:
                    return json.dumps(value, ensure_ascii=False)[1:-1]
                return _written(value, is_marked=self.has_markers and not is_json)

            return _TAG.sub(replace, text)

        def part(each: dict[str, Any]) -> dict[str, Any]:
            return each | {"text": filled(each["text"])} if each["type"] == "text" else each

        turns = [turn | {"content": list(map(part, turn["content"]))} for turn in turns]
        if uses_all and (unused := [tag for tag, values in left.items() if values]):
            raise BadExample("ambiguous", f"objects lists more than the text has {unused[0]} tags for")
        return turns


def _scaled(box: Any, image: Media, kind: str, scale: int) -> list[int]:
    is_numbers = isinstance(box, list) and all(isinstance(x, int | float) and math.isfinite(x) for x in box)
    if not is_numbers or len(box) not in (2, 4):
        raise BadExample("wrong type", f"a bbox must be [x1, y1, x2, y2] or [x, y], not {box!r:.60}")
    if kind == "real" and 0 < max(box) <= 1 and any(x % 1 for x in box):
        raise BadExample("ambiguous", f"the bbox {box} is read as pixels. For fractions, set bbox_type to norm1")
    points = list(zip(box[::2], box[1::2], strict=True))
    xs, ys = zip(*upright_fractions(image.files[0], points, full_scale=_FULL_SCALES[kind]), strict=True)
    if box[:2] > box[-2:] or box[1] > box[-1] or min(*xs, *ys) < -0.02 or max(*xs, *ys) > 1.02:
        raise BadExample("ambiguous", f"the bbox {box} is not [left, top, right, bottom] inside its image ({kind})")
    corners = min(xs), min(ys), max(xs), max(ys)
    return [round(min(max(each, 0), 1) * scale) for each in corners[: len(box)]]


def _written(value: str | list[int], *, is_marked: bool) -> str:
    if not is_marked:
        return str(value)
    if isinstance(value, str):
        return f"<|object_ref_start|>{value}<|object_ref_end|>"
    points = ",".join(f"({x},{y})" for x, y in zip(value[::2], value[1::2], strict=True))
    return f"<|box_start|>{points}<|box_end|>"
