"""Judge a trace against the planner, and write traces as a table."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from benchmarks.trace.events import VERSIONS, Totals
from benchmarks.trace.step import Trace
from megatron_mpo.config.gpus import GIB, GPUS
from megatron_mpo.jobs.plan.estimate import Estimate
from megatron_mpo.jobs.plan.timing import PEAK_FLOPS
from megatron_mpo.jobs.plan.workload import Workload
from megatron_mpo.resolve.resolved import ResolvedConfig

PLANNER_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class Result:
    """A trace's figures, in a form that can leave its process."""

    layout: str
    tokens: int
    step_tokens: float  # on the mean rank
    micro_batches: float
    micro_batch: Totals
    step: Totals
    model_flops: dict[str, float]  # of a step, on the mean rank
    peak_bytes: float
    planned_bytes: float
    planned_seconds: float  # for which the first rank is busy, at the fast end
    bubble: float  # of the schedule, if all stages were equally long
    idle: float  # the planner's share of a step for which the mean pipeline rank waits, with its uneven stages
    step_over_rank: float  # the planner's step, over the time for which the first rank is busy

    @classmethod
    def of(cls, trace: Trace, *, rank: int) -> Self:
        config, layout, flops = trace.config, trace.config.spec.layout, trace.model_flops
        example = trace.load.times(1 / trace.load.examples)
        estimate = Estimate(_for_micro_batches_of(trace), Workload(example, "the trace"))
        fast, _ = estimate.step_times(GPUS["H100"])
        return cls(
            layout=f"{layout}{', recomputed' if config.spec.recompute else ''}",
            tokens=trace.tokens,
            step_tokens=trace.load.tokens / layout.world,
            micro_batches=trace.micro_batches,
            micro_batch=trace.micro_batch,
            step=trace.step,
            model_flops={"GEMM": flops.gemm / layout.world, "attention": flops.attention / layout.world},
            peak_bytes=trace.peak_bytes,
            planned_bytes=estimate.ranks[rank * layout.pipeline // layout.world].total,
            planned_seconds=fast.first_rank,
            bubble=(layout.pipeline - 1) / (layout.virtual * trace.micro_batches + layout.pipeline - 1),
            idle=fast.bubble,
            step_over_rank=fast.seconds / fast.first_rank,
        )

    @property
    def fault(self) -> str | None:
        if abs(self.planned_bytes / self.peak_bytes - 1) <= PLANNER_TOLERANCE:
            return None
        return f"the planner has {self.planned_bytes / GIB:.1f} GiB, and the trace {self.peak_bytes / GIB:.1f}"

    def seconds(self, version: str) -> float:
        """Of a step. A pipeline's other ranks are not traced, so the wait for them is the planner's."""
        return self.step[f"time/{version}"] * self.step_over_rank

    def mfu(self, version: str) -> float:
        return sum(self.model_flops.values()) / PEAK_FLOPS / self.seconds(version)


def _for_micro_batches_of(trace: Trace) -> ResolvedConfig:
    """The config to plan with. The planner counts a full micro-batch, and the trace's may be shorter."""
    cfg = trace.config.cfg.editable_copy()
    cfg.dataset.seq_length = trace.tokens
    return dataclasses.replace(trace.config, cfg=cfg)


def _milliseconds(result: Result) -> str:
    kinds = ("FA2/GEMM", "FA2/attention", "FA4/attention", "FA2/other", "FA2/exposed collectives")
    return ", ".join(f"{result.micro_batch[f'seconds/{kind}'] * 1e3:.0f}" for kind in kinds)


def _tflop(flops: Mapping[str, float]) -> str:
    return ", ".join(f"{flops.get(kind, 0) / 1e12:,.0f}" for kind in ("GEMM", "attention"))


def _sent(result: Result) -> str:
    sent = sorted(result.step.under("sent/").items(), key=lambda pair: -pair[1])
    return "; ".join(f"{name}: {size / 1e9:.1f}" for name, size in sent if size >= 5e7) or "none"


ROWS: dict[str, Callable[[Result], str]] = {
    "Layout": lambda result: result.layout,
    "Micro-batches a step, and their tokens": lambda result: f"{result.micro_batches:.3g} x {result.tokens:,}",
    "Peak GiB (the planner's)": lambda result: f"{result.peak_bytes / GIB:.1f} ({result.planned_bytes / GIB:.1f})",
    "Launches a micro-batch": lambda result: f"{result.micro_batch['launches']:,.0f}",
    "Host waits a micro-batch": lambda result: f"{result.micro_batch['host waits']:.0f}",
    "GB moved a micro-batch": lambda result: f"{result.micro_batch['bytes'] / 1e9:,.0f}",
    "ms a micro-batch: GEMM, attention on FA2 and on FA4, other, exposed collectives": _milliseconds,
    "TFLOP a step, as run: GEMM, attention": lambda result: _tflop(result.step.under("flops/")),
    "Model TFLOP a step, on the mean rank": lambda result: _tflop(result.model_flops),
    "GB sent a step, by collective and ranks": _sent,
    "Busy seconds a step on FA2 (the planner's)": lambda result: (
        f"{result.step['time/FA2']:.2f} ({result.planned_seconds:.2f})"
    ),
    "Pipeline bubble (with uneven stages)": lambda result: f"{result.bubble:.0%} ({result.idle:.0%})",
    "Tokens a second and GPU on FA2, FA4": lambda result: ", ".join(
        f"{result.step_tokens / result.seconds(each):,.0f}" for each in VERSIONS
    ),
    "MFU on FA2, FA4": lambda result: ", ".join(f"{result.mfu(each):.1%}" for each in VERSIONS),
    "MFU if the host took 10 µs for an operation": lambda result: ", ".join(
        f"{result.mfu(f'{each}, fast host'):.1%}" for each in VERSIONS
    ),
}


def rows(results: Mapping[str, Result]) -> list[list[str]]:
    return [[title, *map(cell, results.values())] for title, cell in ROWS.items()]


def costliest(result: Result, count: int = 12) -> str:
    """The kernels that take the most time in a micro-batch, and those that are launched most often."""
    times, launches = (
        sorted(result.micro_batch.under(prefix).items(), key=lambda pair: -pair[1])[:count]
        for prefix in ("kernel seconds/", "launches/")
    )
    by_time = ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in times)
    return f"ms: {by_time}\nlaunches: " + ", ".join(f"{name} {number:.0f}" for name, number in launches)
