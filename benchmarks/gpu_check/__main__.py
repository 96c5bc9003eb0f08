"""Check the kernels and whole models on a GPU, time them, and write one report to attach to a bug report.

It downloads nothing, and needs only the package's own requirements. It goes on past a failure, and exits with 1.
"""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

import torch

import megatron_mpo
from benchmarks import harness
from benchmarks.gpu_check import kernels, layouts, models, speed
from benchmarks.gpu_check.checks import FAILED, Setting
from megatron_mpo.compat import Platform

Section = Callable[[Setting], Iterable[str]]
SECTIONS: dict[str, Section] = {
    "Kernels": kernels.check,
    "Models": models.check,
    "Measured beside modelled": speed.measured_and_modelled,
    "Layouts": layouts.check,
    "The output layer's benchmarks": speed.heads,
    "The benchmarks against TRL": speed.against_trl,
}
"""In the order in which they run, so that the time limit cuts short only the least important."""
LAST_IN_THE_REPORT = "Measured beside modelled"
UNFINISHED = "Not finished"
_LIBRARIES = ("torch", "triton", "transformers", "megatron-core", "transformer-engine", "flash-attn-3", "trl")
_VARIABLES = ("NVIDIA_PYTORCH_VERSION", "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def _environment() -> str:
    rows = [["Machine", harness.machine()], ["Python", platform.python_version()]]
    rows.append(["megatron_mpo", megatron_mpo.__version__])
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        rows.append(
            ["GPUs", f"{torch.cuda.device_count()} of sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"]
        )
        rows.append(["CUDA, NCCL", f"{torch.version.cuda}, {'.'.join(map(str, torch.cuda.nccl.version()))}"])
    for name in _LIBRARIES:
        rows.append([name, next((each.version for each in importlib.metadata.distributions(name=name)), "absent")])
    rows += [[name, os.environ[name]] for name in _VARIABLES if name in os.environ]
    return harness.table("Environment", ["", ""], rows)


def _write_section(section: Section, setting: Setting, path: Path) -> None:
    """Each table is written as it comes, so that a later failure loses none."""
    Platform.detect()  # it turns TF32 off
    harness.ISOLATE = False
    with path.open("a", buffering=1) as file:
        try:
            file.writelines(f"{table}\n" for table in section(setting))
        except (Exception, SystemExit):
            file.write(f"{FAILED}:\n```\n{traceback.format_exc()}```\n")


def _in_a_group_of_its_own(section: Section, setting: Setting, path: Path) -> None:
    os.setpgrp()  # so that the ranks which it starts can be stopped with it
    _write_section(section, setting, path)


def run_section(name: str, section: Section, setting: Setting, seconds: float) -> str:
    """On a GPU a section has a process of its own, because one CUDA error spoils all that follows it there."""
    (path := setting.scratch / f"{name}.md").write_text(f"## {name}\n\n")
    if setting.is_rehearsal:
        _write_section(section, setting, path)
        return path.read_text()
    if seconds <= 0:
        return f"{path.read_text()}{UNFINISHED}: the time had run out. --minutes gives it more.\n"
    arguments = section, setting, path
    (process := multiprocessing.get_context("spawn").Process(target=_in_a_group_of_its_own, args=arguments)).start()
    try:
        process.join(seconds)
    finally:
        if is_late := process.is_alive():
            with contextlib.suppress(ProcessLookupError):  # it has not made its group yet
                os.killpg(cast(int, process.pid), signal.SIGKILL)
            process.kill()
            process.join()
    if is_late:
        verdict = UNFINISHED if section in (speed.heads, speed.against_trl) else FAILED
        return f"{path.read_text()}{verdict}: the time ran out. --minutes gives it more.\n"
    return path.read_text() + (f"{FAILED}: its process ended with {process.exitcode}.\n" if process.exitcode else "")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="Test this script at tiny sizes, with no time limit.")
    parser.add_argument("--minutes", type=float, default=7.5, help="The time limit. (default: 7.5)")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    options = parser.parse_args(arguments)
    if harness.DEVICE.type != "cuda" and not options.rehearse:
        parser.error("there is no GPU. --rehearse tries the checks on the CPU")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    began, environment, texts = time.monotonic(), _environment(), {}
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(Path(scratch), options.rehearse)
        for name, section in SECTIONS.items():
            texts[name] = run_section(name, section, setting, began + 60 * options.minutes - time.monotonic())
            failed = [name for name, text in texts.items() if FAILED in text]
            verdict = f"Failures in: {', '.join(failed)}" if failed else "No failure"
            heading = f"{verdict}, after {time.monotonic() - began:.0f} s."
            if unfinished := [name for name, text in texts.items() if UNFINISHED in text]:
                heading += f" {UNFINISHED}: {', '.join(unfinished)}."
            if options.rehearse:
                heading += " This is a rehearsal, and its times mean nothing."
            ordered = (texts[name] for name in sorted(texts, key=lambda name: name == LAST_IN_THE_REPORT))
            options.output.write_text("\n".join(["# GPU check\n", f"{heading}\n", environment, *ordered]))
    print(texts[LAST_IN_THE_REPORT], f"{heading} Wrote {options.output}", sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
