"""Interrupt a reward function that runs for too long, or that holds up a run which has been told to stop.

The function runs on the caller's thread, in this process: it may hold a model on the GPU, or use `signal.alarm` as
Math-Verify does. That leaves SIGALRM to it, so the interruption is SIGVTALRM.
"""

import concurrent.futures
import contextlib
import itertools
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from megatron_mpo.errors import UserError

T = TypeVar("T")
GRACE_SECONDS = 5.0  # after a signal to stop. Quick rewards still finish their round, and torchrun waits for 30.
TICK_SECONDS = 0.5
_TICKS_UNTIL_STUCK = 20


class _Interruption(BaseException):
    """It passes through the function's own `except Exception`."""


class TimeLimit:
    """Gives each call `seconds`, and all calls together `GRACE_SECONDS` once `signalled` is set."""

    def __init__(self, seconds: float, signalled: threading.Event | None = None) -> None:
        self._seconds, self._signalled = seconds, signalled or threading.Event()
        self._grace_ends = math.inf

    def call(self, function: Callable[[], T], name: str) -> T:
        """The function's result. If it runs over, a `UserError` that begins with `name`, whatever it then does."""
        deadline = time.monotonic() + self._seconds

        def overrun() -> str | None:
            reason = self._overrun(deadline)
            return reason and f"{name} {reason}."

        try:
            if threading.current_thread() is not threading.main_thread():
                return _call_in_a_thread(function, overrun)
            with _interrupting(overrun):
                return function()
        finally:
            if message := overrun():
                raise UserError(message)

    def _overrun(self, deadline: float) -> str | None:
        now = time.monotonic()
        if self._signalled.is_set():
            self._grace_ends = min(self._grace_ends, now + GRACE_SECONDS)
        if now > self._grace_ends:
            return f"was still running {GRACE_SECONDS:g} s after the signal to stop"
        if now > deadline:
            return f"did not return within {self._seconds:g} s. Fix it, or raise --reward-timeout"
        return None


@contextlib.contextmanager
def _interrupting(overrun: Callable[[], str | None]) -> Iterator[None]:
    """Raise `_Interruption` in the main thread at each tick for which `overrun` gives a message."""
    has_ended, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not has_ended.is_set() and overrun():
            raise _Interruption

    def watch() -> None:
        ticks = itertools.count()
        while not has_ended.wait(TICK_SECONDS):
            if message := overrun():
                signal.pthread_kill(main, signal.SIGVTALRM)
                if next(ticks) == _TICKS_UNTIL_STUCK:
                    print(f"{message} It cannot be interrupted, so end the job with SIGKILL.", file=sys.stderr)

    # The thread wakes a function that waits. The CPU timer reaches one that keeps the GIL from that thread, as a
    # regular expression or a huge power does.
    previous, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
    try:
        yield
    finally:
        has_ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)  # by default a late tick would end the process


def _call_in_a_thread(function: Callable[[], T], overrun: Callable[[], str | None]) -> T:
    """Only the main thread handles signals. Any other leaves a function that runs over behind, in a daemon thread."""
    future = concurrent.futures.Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="reward", daemon=True).start()
    while not concurrent.futures.wait([future], TICK_SECONDS).done:
        if overrun():
            raise _Interruption
    return future.result()
