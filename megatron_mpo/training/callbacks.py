"""The hook that calls a Python caller's callbacks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from megatron_mpo.config.user_code import describe_error
from megatron_mpo.data.batch_source import Work
from megatron_mpo.errors import UserError
from megatron_mpo.events import Callback, Event, EventKind
from megatron_mpo.parallel.world import World
from megatron_mpo.training.state import BY_CALLBACK, FAILED_CALLBACK, Hook, RunState


class Callbacks(Hook):
    """Shares the callbacks' requests and failures among the ranks, each of which may have other callbacks, or none.

    An exception is held until `raise_if_failed`, so that the ranks stay in step and the run can save first.
    """

    def __init__(self, state: RunState, callbacks: Sequence[Callback], world: World) -> None:
        self._state, self._callbacks, self._world = state, callbacks, world
        self._exist = any(world.all_gather(bool(callbacks)))
        self._has_asked = False  # on this rank
        self._error: BaseException | None = None  # this rank's
        self._failure: str | None = None  # any rank's

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        self.notify("step", work.step, {"step": work.step, **metrics})

    def notify(
        self, kind: EventKind, step: int, metrics: Mapping[str, float] | None = None, checkpoint: Path | None = None
    ) -> None:
        if not self._exist or self._failure:
            return
        failure = None
        try:
            for callback in self._callbacks:
                callback(Event(kind, step, dict(metrics or {}), checkpoint, self._world.rank, self._ask_to_stop))
        except BaseException as error:  # the user's function may raise anything
            self._error = error
            failure = f"A callback failed on rank {self._world.rank}, at step {step}: {describe_error(error)}"
        asked, failures = zip(*self._world.all_gather((self._has_asked, failure)), strict=True)
        self._failure = next(filter(None, failures), None)
        if self._failure or any(asked):
            self._state.request(FAILED_CALLBACK if self._failure else BY_CALLBACK)

    def raise_if_failed(self) -> None:
        """Raise a callback's own exception on its rank, and `UserError` on the others."""
        if self._failure:
            raise self._error or UserError(self._failure)

    def _ask_to_stop(self) -> None:
        self._has_asked = True
