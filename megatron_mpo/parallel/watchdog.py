"""Say what a rank was doing when it hangs, or when it loses the other ranks."""

import contextlib
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from megatron_mpo.errors import RankError

STACKS = "stacks"
_EARLY = 0.9  # of the time-out. At the time-out itself NCCL ends the process, and no Python code runs.
_TIMED_OUT = re.compile(r"(?i)timed out|time ?out")
_GLOO_FAILED = re.compile(r"gloo/transport|Connection (?:closed|reset) by peer|Timed out waiting|caused pair closure")


def is_lost_connection(error: BaseException) -> bool:
    """Whether a collective has failed, because another rank has died or hangs. gloo says so only in its message."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and bool(_GLOO_FAILED.search(str(error))))


class Watchdog:
    """Watches one rank. Its stack goes under `folder`, or without one to the standard error."""

    def __init__(self, rank: int, timeout: timedelta) -> None:
        self.folder: Path | None = None
        self._rank, self._seconds = rank, timeout.total_seconds()
        self._activity, self._since = "the start, while the ranks join", time.monotonic()

    def note(self, activity: str | None = None) -> None:
        """Record progress. `activity` is what comes next, as it would follow the word "in"."""
        self._activity, self._since = activity or self._activity, time.monotonic()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        is_over = threading.Event()
        threading.Thread(target=self._watch, args=(is_over,), name="watchdog", daemon=True).start()
        try:
            yield
        except RuntimeError as error:
            if not is_lost_connection(error):
                raise
            if _TIMED_OUT.search(str(error)):
                what = f"waited for the other ranks for --distributed-timeout-minutes {self._seconds / 60:g}"
                advice = "The rank whose stack is elsewhere, or missing, is the cause"
            else:
                what, advice = "lost the other ranks", "Look for the first error in their logs"
            cause = str(error).strip().partition("\n")[0][-200:]
            raise RankError(f"Rank {self._rank} {what}, in {self._activity}. {advice}. ({cause})") from error
        finally:
            is_over.set()

    def _watch(self, is_over: threading.Event) -> None:
        reported = None
        while not is_over.wait(self._seconds * (1 - _EARLY) / 2):
            if (since := self._since) != reported and time.monotonic() - since > _EARLY * self._seconds:
                reported = since
                print(self._report(time.monotonic() - since), file=sys.stderr, flush=True)

    def _report(self, seconds: float) -> str:
        said = f"Rank {self._rank} has made no progress for {seconds:.0f} seconds, in {self._activity}."
        frames = sys._current_frames()
        stacks = "\n".join(
            f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
            for thread in threading.enumerate()
            if thread.ident in frames and thread is not threading.current_thread()
        )
        if not self.folder:
            return f"{said}\n{stacks}"
        path = self.folder / STACKS / f"rank-{self._rank}.txt"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{said}\n\n{stacks}", encoding="utf-8")
        except OSError as error:
            return f"{said} Writing {path} failed: {error}\n{stacks}"
        return f"{said} Its stack is in {path}."
