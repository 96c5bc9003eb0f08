"""Decide when to save and stop before the last step: on a signal, after a time limit, or at a step interval."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.parallel.world import World

SIGNALS = {signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}


class StopRequests:
    """Tells all ranks when the run should stop.

    Every rank must make the same calls. `started` is by `time.monotonic`, and a signal sets `signalled`.
    """

    def __init__(self, cfg: Config, world: World, *, started: float, signalled: threading.Event) -> None:
        self._cfg, self._world, self._started, self._signalled = cfg, world, started, signalled
        self._received: str | None = None

    def signal(self) -> str | None:
        """The name of a signal that any rank has received."""
        return next(filter(None, self._world.all_gather(self._received)), None)

    def after_step(self, step: int) -> str | None:
        """The reason to stop, if there is one. A signal comes first."""
        minutes, interval = self._cfg.train.exit_duration_in_mins, self._cfg.train.exit_interval
        is_late = minutes and time.monotonic() - self._started >= 60 * minutes
        signals, lates = zip(*self._world.all_gather((self._received, is_late)), strict=True)
        due = {"--exit-duration-in-mins": any(lates), "--exit-interval": interval and step % interval == 0}
        return next(filter(None, signals), None) or next((name for name, is_due in due.items() if is_due), None)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        # With nowhere to save, a signal may as well end the process at once. Only the main thread can catch one.
        can_catch = self._cfg.checkpoint.save and threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._receive) for number in SIGNALS if can_catch}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, _: Any) -> None:
        self._received = SIGNALS[signal.Signals(number)]
        self._signalled.set()
        # A second Ctrl-C ends the process, even inside a collective. torchrun passes that one on as SIGTERM.
        for each in SIGNALS if number == signal.SIGINT else ():
            signal.signal(each, signal.SIG_DFL)
