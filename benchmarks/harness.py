"""Time and memory, measured the same way for every contender."""

import collections
import gc
import importlib.util
import math
import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MB = 2**20
ISOLATE = True  # a rehearsal turns it off, to save each new process's import time


def machine() -> str:
    if DEVICE.type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else platform.machine()}, torch {torch.__version__}"


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = now()
        work()
        times.append(now() - start)
    return statistics.median(times)


def queued_seconds(work: Callable[[], object], repeats: int) -> float:
    """The time of `work` when it is queued behind other work, as in a step, so that the host's share is hidden."""
    work()
    return median_seconds(lambda: collections.deque((work() for _ in range(repeats)), maxlen=0), 3) / repeats


def reset_peak() -> float:
    """Reset the peak, and return the megabytes in use now: tensors on a GPU, or resident memory on a CPU."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / MB
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def isolated(contender: Callable[..., T], *arguments: Any) -> T:
    """Run `contender` without memory left over from others. On a CPU that takes a new process: memory is not freed."""
    if DEVICE.type == "cuda" or not ISOLATE:
        gc.collect()
        torch.cuda.empty_cache()
        return contender(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(contender, *arguments).result()


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = (torch.as_tensor(each).detach().double().cpu() for each in (actual, expected))
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(math.inf))


def check(what: str, actual: Any, expected: Any, tolerance: float) -> float:
    """Return the relative error, or end the benchmark if it is above `tolerance`."""
    if not (error := relative_error(actual, expected)) <= tolerance:
        raise SystemExit(f"{what} is off by {error:.1e}, and {tolerance:.0e} is allowed.")
    return error


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Print a Markdown table, and return it."""
    lines = [header, ["---"] * len(header), *rows]
    text = f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    print(text, flush=True)
    return text
