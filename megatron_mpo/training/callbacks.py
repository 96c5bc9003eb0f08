"""What a Python caller sees of a run: events for its callbacks, and the result. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from megatron_mpo.config.user_code import describe_error
from megatron_mpo.errors import UserError

if TYPE_CHECKING:
    from megatron_mpo.parallel.world import World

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


class Callbacks:
    """Calls the user's callbacks, and shares their failures among the ranks.

    Every rank must make the same calls, though each may have other callbacks, or none.

    An exception is held until `raise_if_failed`, so that the ranks stay in step and the run can save first.
    """

    def __init__(self, callbacks: Sequence[Callback], world: "World") -> None:
        self._callbacks, self._world = callbacks, world
        self._exist = any(world.all_gather(bool(callbacks)))
        self._has_asked = self.want_stop = False  # on this rank; on any, as of the latest event
        self._error: BaseException | None = None  # this rank's
        self.failure: str | None = None  # any rank's

    def notify(
        self, kind: EventKind, step: int, metrics: Mapping[str, float] | None = None, checkpoint: Path | None = None
    ) -> None:
        if not self._exist or self.failure:
            return
        failure = None
        try:
            for callback in self._callbacks:
                callback(Event(kind, step, dict(metrics or {}), checkpoint, self._world.rank, self._ask_to_stop))
        except BaseException as error:  # the user's function may raise anything
            self._error = error
            failure = f"A callback failed on rank {self._world.rank}, at step {step}: {describe_error(error)}"
        asked, failures = zip(*self._world.all_gather((self._has_asked, failure)), strict=True)
        self.want_stop, self.failure = any(asked), next(filter(None, failures), None)

    def raise_if_failed(self) -> None:
        """Raise a callback's own exception on its rank, and `UserError` on the others."""
        if self.failure:
            raise self._error or UserError(self.failure)

    def _ask_to_stop(self) -> None:
        self._has_asked = True
