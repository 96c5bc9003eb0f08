"""Decide whether the run stops before its last step, and whether it can still save after an exception."""

import time

from megatron_mpo.config import Config
from megatron_mpo.errors import RankError, StopBetweenSteps
from megatron_mpo.parallel.watchdog import is_lost_connection
from megatron_mpo.parallel.world import World

_SECONDS_FOR_OTHER_RANKS = 10  # to fail too, before an error counts as this rank's alone


class StopRequests:
    """Tells all ranks when the run should stop: on a signal, after a time limit, or at a step interval.

    Every rank must make the same calls. `started` is by `time.monotonic`.
    """

    def __init__(self, cfg: Config, world: World, *, started: float) -> None:
        self._options, self._world, self._started = cfg.train, world, started

    def signal(self) -> str | None:
        """The name of a signal that any rank has received."""
        return next(filter(None, self._world.all_gather(self._world.signals.received)), None)

    def after_step(self, step: int) -> str | None:
        """The reason to stop, if there is one. A signal comes first."""
        minutes, interval = self._options.exit_duration_in_mins, self._options.exit_interval
        is_late = minutes and time.monotonic() - self._started >= 60 * minutes
        signals, lates = zip(*self._world.all_gather((self._world.signals.received, is_late)), strict=True)
        due = {"--exit-duration-in-mins": any(lates), "--exit-interval": interval and step % interval == 0}
        return next(filter(None, signals), None) or next((name for name, is_due in due.items() if is_due), None)


def have_all_failed(error: BaseException, world: World, *, step: int) -> bool:
    """Whether every rank has met an exception after `step`. A save needs them all."""
    if world.size == 1 or isinstance(error, StopBetweenSteps):
        return True
    if isinstance(error, RankError) or is_lost_connection(error):
        return False
    return world.do_all_reach(f"a failure after step {step}", seconds=_SECONDS_FOR_OTHER_RANKS)
