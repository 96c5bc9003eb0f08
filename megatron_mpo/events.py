"""What a Python caller sees of a run: events for its callbacks, and the result. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

EventKind = Literal["step", "evaluation", "save"]


@dataclass(frozen=True)
class Event:
    """A step, an evaluation or a save that has ended. But for `rank` and the timings, it is the same on all ranks."""

    kind: EventKind
    step: int
    metrics: dict[str, float]  # as in metrics.jsonl; empty for a save
    checkpoint: Path | None  # of a save, complete on disk
    rank: int
    stop: Callable[[], None] = field(repr=False)  # ends the run on all ranks, as if this step were its last


Callback = Callable[[Event], object]


@dataclass(frozen=True)
class Result:
    """What a run has come to. It is the same on all ranks."""

    step: int  # the steps taken, those before a resume included
    metrics: dict[str, float]  # of the latest step and the latest evaluation, as in metrics.jsonl
    checkpoint: Path | None  # the latest
    best_checkpoint: Path | None
    export: Path | None  # --export-hf, or else --export-adapter or --export-megatron, once it is written
    stopped_by: str | None  # None if the run took its last step
