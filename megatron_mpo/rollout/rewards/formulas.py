"""Compare formulas with Math-Verify, in worker processes that have a time limit.

Math-Verify's own limit is a signal handler, which works only in the main thread, and cannot stop one long
multiplication. A worker is simply ended by its timer.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

CPU_SECONDS = 5.0  # for one comparison. CPU time, so that a busy machine gives the same rewards.
MOST_WORKERS = 4
_INTEGER = re.compile(r"-?\d{1,100}")


class _Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._turns = threading.Semaphore(MOST_WORKERS)

    def compare(self, answer: str, truth: str) -> bool:
        request = json.dumps([answer, truth, CPU_SECONDS])
        with self._turns:
            for _ in range(MOST_WORKERS + 1):  # each idle worker may have been killed from outside
                worker = self._take()
                if reply := _ask(worker, request):
                    self._idle.append(worker)
                    return json.loads(reply)
                worker.communicate()
                if worker.returncode == -signal.SIGPROF:
                    reason = f"comparing it took {CPU_SECONDS:g} s"
                    warnings.warn(f"The answer {answer!r:.80} earns 0, because {reason}.", stacklevel=2)
                    return False
                if worker.returncode >= 0:
                    break
        raise ChildProcessError(f"the process that runs Math-Verify ended with status {worker.returncode}")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().communicate()

    def _take(self) -> subprocess.Popen[str]:
        try:
            return self._idle.pop()
        except IndexError:
            command = [sys.executable, "-P", str(Path(__file__).with_name("formula_worker.py"))]
            pipe = subprocess.PIPE
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def _ask(worker: subprocess.Popen[str], request: str) -> str:
    """The worker's reply, which is empty if it has ended."""
    assert worker.stdin and worker.stdout
    try:
        print(request, file=worker.stdin, flush=True)
    except BrokenPipeError:
        return ""
    return worker.stdout.readline()


_workers = _Workers()
atexit.register(_workers.close)
os.register_at_fork(after_in_child=_workers.reset)


def equal(answer: str, truth: str) -> bool:
    """Whether two LaTeX formulas have the same value. Any thread may call it."""
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(truth):
        return int(answer) == int(truth)
    return _workers.compare(answer, truth)
