"""Time a run's steps, and find where the device's time goes in some of them, by kind of kernel."""

import collections
import re
from dataclasses import dataclass
from typing import Any, Self

import torch

from benchmarks import harness

KINDS = {  # a kernel is of the first kind whose pattern its name has
    "attention": r"flash|fmha|sdpa|merge_kernel",
    "GEMM": r"gemm|nvjet|cutlass|xmma|splitK|grouped_gradient",
    "optimizer": r"multi_tensor|[aA]dam|lpnorm",
    "head": r"fold_kernel|gradient_kernel|logprob|[sS]oft[mM]ax",
    "norm": r"[nN]orm|GammaBeta",
    "RoPE": r"rope",
    "activation": r"activation_kernel|silu|[gG]elu|swiglu",
    "copy": r"[cC]opy|Cat|[iI]ndex|gather|scatter|Memcpy|Memset|Fill|spread|collect",
    "other": "",
}


@dataclass(frozen=True)
class Profile:
    """The device's seconds and launches in one step, by kernel."""

    seconds: dict[str, float]
    launches: dict[str, int]

    @classmethod
    def of(cls, profiler: Any) -> Self:
        """It reads the raw events, because torch's own tables of them take longer to build than the steps take."""
        seconds, launches = collections.defaultdict(float), collections.Counter()
        for event in profiler.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
                name = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event.name())
                seconds[name] += event.duration_ns() / 1e9
                launches[name] += 1
        return cls(dict(seconds), dict(launches))

    def by_kind(self) -> dict[str, float]:
        totals = dict.fromkeys(KINDS, 0.0)
        for name, seconds in self.seconds.items():
            totals[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += seconds
        return totals

    def costliest(self, count: int) -> list[list[str]]:
        """Rows of a table: the kernel, its milliseconds and its launches."""
        names = sorted(self.seconds, key=lambda name: -self.seconds[name])[:count]
        return [[f"`{name[:110]}`", f"{self.seconds[name] * 1e3:.1f}", str(self.launches[name])] for name in names]


class StepClock:
    """Call `tick` as training begins and after each step. The last `profiled` of the steps are profiled, not timed."""

    def __init__(self, *, steps: int, profiled: int) -> None:
        self.seconds: list[float] = []
        self.profiles: list[Profile] = []
        self._timed, self._profiled = steps - profiled, profiled
        self._start: float | None = None
        self._profiler: Any = None

    def tick(self) -> None:
        now = harness.now()
        if self._profiler:
            self._profiler.stop()
            self.profiles.append(Profile.of(self._profiler))
        elif self._start is not None:
            self.seconds.append(now - self._start)
        self._start, self._profiler = now, None
        if len(self.seconds) == self._timed and len(self.profiles) < self._profiled:
            kinds = torch.profiler.ProfilerActivity
            self._profiler = torch.profiler.profile(activities=[getattr(kinds, harness.DEVICE.type.upper())])
            self._profiler.start()
