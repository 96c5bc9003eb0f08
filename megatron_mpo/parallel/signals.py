"""Hold a signal until the run can save, and run work so that a signal or a failure can leave it unfinished."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

SIGNALS = {signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C", signal.SIGHUP: "SIGHUP"}


class Interrupted(BaseException):
    """A signal has cut work short. Like `KeyboardInterrupt`, it passes through an `except Exception`."""


class Signals:
    """The signal that this rank has received, if any."""

    def __init__(self) -> None:
        self.received: str | None = None  # its name in `SIGNALS`
        self.arrived = threading.Event()  # for a thread to wait on
        self._interrupts = False

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Only the main thread can catch a signal. Under nohup, SIGHUP stays ignored."""
        numbers = list(SIGNALS) if threading.current_thread() is threading.main_thread() else []
        if numbers and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
            numbers.remove(signal.SIGHUP)
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Raise `Interrupted` inside the block when a signal arrives, or before it if one has."""
        try:
            self._interrupts = True
            if self.received:
                raise Interrupted
            yield
            if self.received:  # a bare `except` in the block may have caught it, and made up a result
                raise Interrupted
        finally:
            self._interrupts = False

    def _receive(self, number: int, _: Any) -> None:
        is_first, self.received = not self.received, SIGNALS[signal.Signals(number)]
        if is_first:  # handlers can nest, and the event's lock cannot be taken twice
            self.arrived.set()
        # A second Ctrl-C ends the process, even inside a collective. torchrun passes that one on as SIGTERM.
        for each in (signal.SIGINT, signal.SIGTERM) if number == signal.SIGINT else ():
            signal.signal(each, signal.SIG_DFL)
        if self._interrupts and is_first:  # a later one would cut short the cleaning up
            raise Interrupted


def raise_for_signal(name: str | None) -> None:
    """If `name` is a signal's, raise what ends a program with a shell's status for it: 128 plus its number."""
    if name == SIGNALS[signal.SIGINT]:
        raise KeyboardInterrupt
    for number in (number for number, its_name in SIGNALS.items() if its_name == name):
        raise SystemExit(128 + number)


T = TypeVar("T")


def in_thread(work: Callable[[], T], name: str) -> Future[T]:
    """Start `work`. Unlike an executor's threads, this one does not keep a failed run from exiting."""
    future = Future[T]()
    threading.Thread(target=_settle, args=(future, work), name=name, daemon=True).start()
    return future


def in_pool(pool: ThreadPool, work: Callable[[], T]) -> Future[T]:
    """Like `in_thread`, once one of the pool's threads is free."""
    pool.apply_async(_settle, (future := Future[T](), work))
    return future


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
