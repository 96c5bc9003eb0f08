"""Where the time of an online step goes."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator

ACTIVITIES = ("transfer", "training", "sampling", "tools", "rewards")


class Timeline:
    """Gives each moment to the first of `ACTIVITIES` that any thread is doing, or else to idle.

    So the parts add up to the time that has passed, and work that other work hides, such as a judge's, costs nothing.
    """

    def __init__(self) -> None:
        self._lock, self._doing = threading.Lock(), collections.Counter[str]()
        self._stopped = 0.0
        self._since, self._seconds = time.perf_counter(), dict.fromkeys((*ACTIVITIES, "idle"), 0.0)

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        self._change(activity, 1)
        try:
            yield
        finally:
            self._change(activity, -1)

    def clock(self) -> float:
        """Seconds on a clock that stands still during a transfer, when nothing can be sampled."""
        with self._lock:
            self._settle()
            return self._since - self._stopped

    def take(self) -> dict[str, float]:
        """The seconds of each activity since the last call."""
        with self._lock:
            self._settle()
            seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def _change(self, activity: str, by: int) -> None:
        with self._lock:
            self._settle()
            self._doing[activity] += by

    def _settle(self) -> None:
        now = time.perf_counter()
        self._seconds[next((each for each in ACTIVITIES if self._doing[each]), "idle")] += now - self._since
        self._stopped += now - self._since if self._doing["transfer"] else 0
        self._since = now
