"""The `iou` reward, for grounding."""

import re
from collections.abc import Mapping
from typing import Any

from megatron_mpo.rollout.rewards.extraction import after_thought

Box = tuple[float, ...]
"""Left, top, right, bottom."""

_N = r"\s*(-?\d{1,9}(?:\.\d+)?(?:e-?\d{1,2})?)\s*"
_BOX = re.compile(rf"[\[(]{_N},{_N}(?:[\])]\s*,\s*[\[(]|,){_N},{_N}[\])]")


def iou_reward(text: str, truth: Any) -> float:
    """The mean intersection over union of the response's boxes and the true ones, matched one to one, best first.

    A box that has no match counts 0, so naming many does not pay.
    """
    given, right = _boxes_in(text), true_boxes(truth)
    overlaps = sorted(((_iou(a, b), i, j) for i, a in enumerate(given) for j, b in enumerate(right)), reverse=True)
    matched: dict[int, tuple[int, float]] = {}
    for overlap, i, j in overlaps:
        if j not in matched and all(i != taken for taken, _ in matched.values()):
            matched[j] = i, overlap
    return sum(overlap for _, overlap in matched.values()) / max(len(given), len(right))


def true_boxes(truth: Any) -> list[Box]:
    """The boxes in four numbers, in lists or objects of those, or in a text. Raises ValueError if there is none."""
    for key in ("ground_truth", "bbox", "bbox_2d"):
        if isinstance(truth, Mapping) and key in truth:
            truth = truth[key]
    boxes = _boxes_in(str(truth))
    if not boxes or not all(map(_area, boxes)):
        raise ValueError(f"a ground truth must hold boxes as [left, top, right, bottom], not {truth!r:.60}")
    return boxes


def _boxes_in(text: str) -> list[Box]:
    text = after_thought(text)
    if "<answer>" in text:
        answer, closing, _ = text.rpartition("<answer>")[2].partition("</answer>")
        text = answer if closing else ""
    return [tuple(map(float, found)) for found in _BOX.findall(text)]


def _area(box: Box) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def _iou(a: Box, b: Box) -> float:
    common = _area((*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])))
    return common / (_area(a) + _area(b) - common)
