"""Rank an evaluation's examples, worst first."""

import heapq
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_mpo.jobs.report_page.results import read_lines

SHOWN = 50
MARGIN, REWARD = "rewards/margins", "generated/reward"
_SIGNS = {MARGIN: 1, REWARD: 1, "loss": -1}  # the first of these that an example has ranks it, lowest first


@dataclass(frozen=True)
class Ranked:
    key: str  # the metric that ranks it
    score: float
    file: str
    line: int
    fields: dict[str, Any]  # its line of examples.jsonl


@dataclass(frozen=True)
class Worst:
    total: int
    wrong: int  # pairs whose rejected response has the higher reward
    examples: list[Ranked]


def worst_examples(folder: Path) -> Worst:
    """An example that is repeated in the data comes once. Pairs come only if the model gets them wrong."""
    found = [each for each in read_lines(folder / "examples.jsonl", _ranked) if each]
    candidates = [each for each in found if each.key != MARGIN or each.score < 0]
    distinct = {(each.file, each.line): each for each in candidates}.values()
    wrong = sum(each.key == MARGIN for each in candidates)
    return Worst(len(found), wrong, heapq.nsmallest(SHOWN, distinct, key=lambda each: each.score))


def _ranked(fields: dict[str, Any]) -> Ranked | None:
    if not (key := next((key for key in _SIGNS if key in fields), None)):
        return None
    score = -math.inf if fields[key] is None else _SIGNS[key] * float(fields[key])  # JSON has no NaN
    return Ranked(key, score, str(fields["file"]), int(fields["line"]), fields)
