"""The hooks that measure a run's steps and show them: speed and memory, the profiler, and the progress bar."""

import contextlib
import resource
import statistics
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path

import torch
from rich import progress
from rich.table import Column
from torch import profiler

from megatron_mpo.config.gpus import GIB, known_gpu
from megatron_mpo.config.schema import ProfilingConfig
from megatron_mpo.console import Console
from megatron_mpo.data.batch_source import Work
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.flops import FlopCount
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.rollout.sampler import Sampler
from megatron_mpo.rollout.timeline import Timeline
from megatron_mpo.training.state import Hook, RunState


class StepMeter(Hook):
    """Adds a step's speed and memory to its metrics. It is timed from the moment that its work is asked for."""

    def __init__(self, config: ResolvedConfig, world: World) -> None:
        self._world, self._count = world, None if config.spec.arch.generic else FlopCount(config)
        self._device, self._is_gpu = config.platform.device, config.platform.is_gpu
        self._gpu = known_gpu(torch.cuda.get_device_name(self._device)) if self._is_gpu else None

    def before_step(self) -> None:
        if self._is_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        self._began = time.perf_counter()

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        if self._is_gpu:
            torch.cuda.synchronize(self._device)
        seconds, batch = time.perf_counter() - self._began, work.batch
        metrics |= {"step_seconds": seconds, "data_wait_seconds": work.wait_seconds}
        metrics |= {"tokens": batch.tokens, "tokens_per_second": batch.tokens / seconds}
        if self._count:
            flops = self._count(batch.load).total / self._world.size / seconds
            metrics |= {"tflops": flops / 1e12, **({"mfu": flops / self._gpu.flops} if self._gpu else {})}
        metrics["peak_memory_gb"] = max(self._world.all_gather(self._peak_bytes())) / GIB

    def _peak_bytes(self) -> int:
        if self._is_gpu:
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class TimeSplit(Hook):
    """Adds where an online step's time went, as means over the ranks that sample."""

    def __init__(self, timeline: Timeline, sampler: Sampler, world: World) -> None:
        self._timeline, self._sampler, self._world = timeline, sampler, world

    def before_step(self) -> None:
        self._timeline.take()

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        by_rank = self._world.all_gather(self._timeline.take())
        parts = [by_rank[rank] for rank in self._sampler.ranks] or by_rank
        metrics |= {f"seconds/{name}": statistics.fmean(each[name] for each in parts) for name in parts[0]}


class Profiler(Hook):
    """A run that stops among the profiled steps keeps those that it took."""

    def __init__(self, state: RunState, options: ProfilingConfig, run: Path, world: World) -> None:
        self._state, self._options, self._folder, self._world = state, options, run / "profile", world
        self._profile: profiler.profile | None = None

    def running(self) -> AbstractContextManager[object]:
        options, state = self._options, self._state
        first, last = max(options.profile_step_start, state.step) + 1, options.profile_step_end
        if first > min(last, state.steps):
            self._world.console.say(
                f"Warning: nothing is profiled, because the run has no step from {first} to {last}."
            )
        if self._world.rank not in options.profile_ranks or first > last:
            return contextlib.nullcontext()
        before = first - 1 - state.step
        warm_up = min(before, 1)
        schedule = profiler.schedule(wait=before - warm_up, warmup=warm_up, active=last - first + 1, repeat=1)
        self._profile = profiler.profile(schedule=schedule, on_trace_ready=self._write, record_shapes=True)
        return self._profile

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        if self._profile:
            self._profile.step()

    def _write(self, finished: profiler.profile) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        finished.export_chrome_trace(str(path := self._folder / f"rank-{self._world.rank}.json.gz"))
        self._world.console.say(f"Wrote the profile {path}")


class ProgressBar(Hook):
    """Where the output is a file, it prints a line each `interval` steps."""

    def __init__(self, state: RunState, console: Console, *, interval: int) -> None:
        self._state, self._console, self._interval = state, console, interval

    def before_steps(self) -> None:
        if self._state.is_done:
            self._console.say(f"The checkpoint is at step {self._state.step}, so there is nothing left to train.")

    def running(self) -> AbstractContextManager[object]:
        self._began, self._start = time.monotonic(), self._state.step
        text = progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=4))
        self._bar = self._console.bar(progress.BarColumn(None, table_column=Column(ratio=1)), text, expand=True)
        self._task = self._bar.add_task("", total=self._state.steps, completed=self._start)
        return self._bar

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        step, total = work.step, self._state.steps
        seconds_left = (time.monotonic() - self._began) / (step - self._start) * (total - step)
        speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in metrics:
            speed += f"  MFU {metrics['mfu']:.0%}"
        line = f"step {step}/{total}  {_brief(metrics)}  {speed}  {timedelta(seconds=round(seconds_left))} left"
        self._bar.update(self._task, completed=step, description=line)
        if not self._console.is_terminal and (step % self._interval == 0 or step == total):
            self._console.say(line)


def describe_evaluation(step: int, values: Mapping[str, float]) -> str:
    likelier = f"  chosen likelier {values['logps/accuracies']:.0%}" if "logps/accuracies" in values else ""
    return f"held out, after step {step}:  {_brief(values)}{likelier}"


def _brief(values: Mapping[str, float]) -> str:
    """The loss, its terms and the accuracies."""
    terms = {name.removeprefix("loss/"): value for name, value in values.items() if name.startswith("loss/")}
    generated = {name: values[key] for name in ("reward", "accuracy") if (key := f"generated/{name}") in values}
    parts = [f"loss {values['loss']:.4f}"] if "loss" in values else [] if generated else ["no examples"]
    if len(terms) > 1:
        parts.append("(" + ", ".join(f"{name} {value:.3f}" for name, value in terms.items()) + ")")
    if "rewards/accuracies" in values:
        parts.append(f" reward accuracy {values['rewards/accuracies']:.0%}")
    if "reward" in values:
        parts.append(f" reward {values['reward']:.3f}")
    if "accuracy" in generated:
        parts.append(f" generated accuracy {generated['accuracy']:.1%}")
    elif generated:
        parts.append(f" generated reward {generated['reward']:.3f}")
    if "accept_rate" in values:
        parts.append(f" accept rate {values['accept_rate']:.0%}")
    return " ".join(parts).strip()
