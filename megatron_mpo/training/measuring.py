"""Measure each step's speed and memory, and profile the steps that --profile asks for."""

import contextlib
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import profiler

from megatron_mpo.config.gpus import GIB, known_gpu
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.resolve.flops import FlopCount
from megatron_mpo.training.context import TrainContext


class StepMeter:
    """Times a step from the moment that its batch is asked for. Every rank must make the same calls."""

    def __init__(self, context: TrainContext) -> None:
        self._world, self._count = context.world, FlopCount(context.config)
        self._device = context.config.platform.device
        self._is_gpu = context.config.platform.is_gpu
        self._gpu = known_gpu(torch.cuda.get_device_name(self._device)) if self._is_gpu else None
        self.begin()

    def begin(self) -> None:
        if self._is_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        self._began = self._got_batch = time.perf_counter()

    def got_batch(self) -> None:
        self._got_batch = time.perf_counter()

    def end(self, batch: Batch, *, sampling_seconds: float = 0.0) -> dict[str, float]:
        if self._is_gpu:
            torch.cuda.synchronize(self._device)
        seconds = time.perf_counter() - self._began
        flops = self._count(batch.load).total / self._world.size / seconds
        return {
            "step_seconds": seconds,
            "data_wait_seconds": self._got_batch - self._began - sampling_seconds,
            "tokens": batch.tokens,
            "tokens_per_second": batch.tokens / seconds,
            "tflops": flops / 1e12,
            **({"mfu": flops / self._gpu.flops} if self._gpu else {}),
            "peak_memory_gb": max(self._world.all_gather(self._peak_bytes())) / GIB,
        }

    def _peak_bytes(self) -> int:
        if self._is_gpu:
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextlib.contextmanager
def profiling(context: TrainContext, *, steps_done: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. A run that stops among the profiled steps keeps those it took."""
    options, world = context.config.cfg.profiling, context.world
    first, last = max(options.profile_step_start, steps_done) + 1, options.profile_step_end
    if options.profile and first > min(last, context.steps):
        context.console.say(f"Warning: nothing is profiled, because the run has no step from {first} to {last}.")
    if not options.profile or world.rank not in options.profile_ranks or first > last:
        yield lambda: None
        return
    folder = Path(context.config.cfg.checkpoint.save or "") / "profile"

    def write(finished: profiler.profile) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        finished.export_chrome_trace(str(path := folder / f"rank-{world.rank}.json.gz"))
        context.console.say(f"Wrote the profile {path}")

    before = first - 1 - steps_done
    warm_up = min(before, 1)
    schedule = profiler.schedule(wait=before - warm_up, warmup=warm_up, active=last - first + 1, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as running:
        yield running.step
