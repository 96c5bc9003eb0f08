"""Interrupt a reward function that runs for too long.

The function runs in this process, on its main thread: it may hold a model on the GPU, or use `signal.alarm` as
Math-Verify does. That leaves SIGALRM to it, so the interruption is SIGVTALRM.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from megatron_mpo.errors import UserError
from megatron_mpo.parallel.signals import in_thread

T = TypeVar("T")
TIMEOUT_SECONDS = 300.0  # by default
TICK_SECONDS = 0.5  # between attempts, since the function may catch one
STUCK_SECONDS = 10.0


class _TimeIsUp(BaseException):
    """It passes through the function's own `except Exception`."""


def call_within(seconds: float, function: Callable[[], T], *, message: str) -> T:
    """The function's result. If it takes longer, raise `UserError(message)`, whatever it then returns or raises."""
    deadline = time.monotonic() + seconds
    try:
        if threading.current_thread() is threading.main_thread():
            return _call_until(deadline, function, message)
        # Only the main thread handles signals. Any other leaves a function that runs over behind, in its thread.
        return in_thread(function, "reward").result(seconds)
    finally:
        if time.monotonic() >= deadline:
            raise UserError(message)


def _call_until(deadline: float, function: Callable[[], T], message: str) -> T:
    has_ended, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not has_ended.is_set() and time.monotonic() >= deadline:
            raise _TimeIsUp

    def watch() -> None:
        has_ended.wait(deadline - time.monotonic())
        while not has_ended.wait(TICK_SECONDS):
            if time.monotonic() > deadline + STUCK_SECONDS:
                print(f"{message} It cannot be interrupted, so the job must be killed.", file=sys.stderr, flush=True)
                return
            signal.pthread_kill(main, signal.SIGVTALRM)

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        # The thread wakes a function that waits. The CPU timer reaches one that keeps the GIL from that thread, as a
        # regular expression or a huge power does.
        threading.Thread(target=watch, name="reward's time limit", daemon=True).start()
        signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
        return function()
    finally:
        has_ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)  # by default a late tick would end the process
