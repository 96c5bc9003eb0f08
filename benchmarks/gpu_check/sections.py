"""Run the check's sections. On a GPU each has a process, because one CUDA error spoils all that follows it there."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks import harness
from benchmarks.gpu_check.checks import FAILED, Setting
from megatron_mpo.compat import Platform, prepare_megatron

Section = Callable[[Setting], Iterable[str]]
UNFINISHED = "Not finished"
STAGE_SHARE = 0.45  # of the whole time: the most for any stage but the last, so that one that hangs spares the others
_SPAWN = multiprocessing.get_context("spawn")


class Job:
    """A section, and the file to which it writes each table as it comes, so that a later failure loses none."""

    def __init__(self, name: str, section: Section, setting: Setting) -> None:
        self.name, self.section, self.setting = name, section, setting
        self._path, self._is_over = setting.scratch / f"{name}.md", setting.scratch / f"{name}.over"
        self._path.write_text(f"## {name}\n\n")

    @property
    def is_over(self) -> bool:
        return self._is_over.exists()

    @property
    def text(self) -> str:
        return self._path.read_text() + ("" if self.is_over else f"{UNFINISHED}.\n")

    def write(self, text: str) -> None:
        with self._path.open("a") as file:
            file.write(f"{text}\n")

    def run(self) -> None:
        prepare_megatron(Platform.detect())
        harness.ISOLATE, began = False, time.monotonic()
        try:
            for table in self.section(self.setting):
                self.write(table)
        except (Exception, SystemExit):
            self.write(f"{FAILED}:\n```\n{traceback.format_exc()}```")
        self.write(f"This section took {time.monotonic() - began:.0f} s.")
        self._is_over.touch()


def run_stages(stages: Sequence[Sequence[Job]], *, deadline: float, on_progress: Callable[[], None]) -> None:
    """Run the stages in turn until `deadline`. All processes start at once, to get their imports done early."""
    jobs = [job for stage in stages for job in stage]
    if jobs[0].setting.is_rehearsal and harness.DEVICE.type == "cpu":
        for job in jobs:
            job.run()
            on_progress()
        return
    turns = {job: _SPAWN.Event() for job in jobs}
    processes = {job: _SPAWN.Process(target=_when_its_turn_comes, args=(job, turns[job])) for job in jobs}
    for process in processes.values():
        process.start()
    allowance = STAGE_SHARE * (deadline - time.monotonic())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # or the sections would be left running
    try:
        for stage in filter(None, stages):
            end = deadline if jobs[-1] in stage else min(deadline, time.monotonic() + allowance)
            for job in stage if time.monotonic() < end else ():
                turns[job].set()
            while any(processes[job].is_alive() and not job.is_over for job in stage) and time.monotonic() < end:
                on_progress()
                time.sleep(0.5)
            for job in stage:
                if processes[job].exitcode and not job.is_over:
                    job.write(f"{FAILED}: its process ended with {processes[job].exitcode}.")
                _stop(processes.pop(job))
    finally:
        for process in processes.values():
            _stop(process)
        on_progress()


def _stop(process: Any) -> None:
    with contextlib.suppress(ProcessLookupError):  # its group has ended, or has not been made yet
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _when_its_turn_comes(job: Job, turn: Any) -> None:
    os.setpgrp()  # so that the ranks which it starts can be stopped with it
    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which TRL's data loaders expect
    prepare_megatron(Platform.detect())
    importlib.import_module("megatron_mpo.engine.megatron")
    turn.wait()
    job.run()
