"""What a traced step did, and the time that a simple model of an H100 gives it."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

from megatron_mpo.jobs.plan.timing import LAUNCH_SECONDS

FAST_HOST = 10e-6, 10e-6  # seconds to queue a kernel, and for a view, on a host that has no Python to run
SHORTEST_KERNEL = 2e-6
MEMORY_BANDWIDTH = 3e12
WITHIN_NODE, BETWEEN_NODES, GPUS_IN_A_NODE = 350e9, 50e9, 8
VERSIONS = ("FA2", "FA4")  # of flash attention. One trace is timed under each


@dataclass(frozen=True)
class Kernel:
    name: str
    bytes: float  # read and written
    flops: float = 0.0
    kind: str = "other"  # or "GEMM", or "attention"
    arithmetic: Mapping[str, float] = field(default_factory=dict)  # the seconds of its FLOPs, under each of `VERSIONS`

    def seconds(self, version: str) -> float:
        return max(SHORTEST_KERNEL, self.arithmetic.get(version, 0.0), self.bytes / MEMORY_BANDWIDTH)


@dataclass(frozen=True, eq=False)
class Collective:
    name: str
    ranks: tuple[int, ...]
    bytes: float  # that this rank sends, or receives if it only receives
    is_async: bool

    @property
    def seconds(self) -> float:
        is_local = len({rank // GPUS_IN_A_NODE for rank in self.ranks}) == 1
        return max(SHORTEST_KERNEL, self.bytes / (WITHIN_NODE if is_local else BETWEEN_NODES))


@dataclass(frozen=True)
class Wait:
    """The compute stream waits for an asynchronous collective."""

    collective: Collective


@dataclass(frozen=True)
class HostSync:
    """The host waits for all that it has queued."""

    cause: str


@dataclass(frozen=True)
class View:
    """An operation that launches nothing: a view, or an allocation."""


@dataclass(frozen=True)
class MicroBatchStart:
    """A model starts on a micro-batch. The reference and the policy each mark all of theirs."""


Event = Kernel | Collective | Wait | HostSync | View | MicroBatchStart


def with_micro_batches(events: list[Event], count: int) -> list[Event]:
    """The events of a step of `count` micro-batches, from those of three.

    The first waits for the weights and the last reduces the gradients, so it is the second that is repeated.
    """
    starts = [number for number, event in enumerate(events) if isinstance(event, MicroBatchStart)]
    longer, done = [], 0
    for second, third in zip(starts[1::3], starts[2::3], strict=True):
        longer += events[done:second] + events[second:third] * (count - 2)
        done = third
    return longer + events[done:]


@dataclass
class Totals:
    """Sums over events, by name. Two can be subtracted and scaled, to tell a micro-batch from the rest of a step."""

    values: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))

    def __getitem__(self, name: str) -> float:
        return self.values.get(name, 0.0)

    def plus(self, other: "Totals", factor: float) -> "Totals":
        return Totals({name: self[name] + factor * other[name] for name in self.values | other.values})

    def under(self, prefix: str) -> dict[str, float]:
        return {name.removeprefix(prefix): value for name, value in self.values.items() if name.startswith(prefix)}


def add_up(events: list[Event]) -> Totals:
    totals = Totals()
    values = totals.values
    for event in events:
        if isinstance(event, Kernel):
            values["bytes"] += event.bytes
            values[f"flops/{event.kind}"] += event.flops
            for version in VERSIONS:
                values[f"seconds/{version}/{event.kind}"] += event.seconds(version)
            values[f"kernel seconds/{event.name}"] += event.seconds(VERSIONS[0])
        elif isinstance(event, Collective):
            values[f"sent/{event.name} over {len(event.ranks)}"] += event.bytes
        elif isinstance(event, HostSync):
            values["host waits"] += 1
            values[f"waits/{event.cause}"] += 1
        if isinstance(event, Kernel | Collective):
            values["launches"] += 1
            values[f"launches/{event.name}"] += 1
    for version in VERSIONS:
        values[f"time/{version}"], values[f"seconds/{version}/exposed collectives"] = _replay(
            events, version, LAUNCH_SECONDS, 0
        )
        values[f"time/{version}, fast host"], _ = _replay(events, version, *FAST_HOST)
    return totals


def _replay(events: list[Event], version: str, launch_seconds: float, view_seconds: float) -> tuple[float, float]:
    """The seconds until host and device are both done, and those for which collectives hold up the compute stream."""
    host = device = exposed = 0.0
    group_is_free: dict[tuple[int, ...], float] = collections.defaultdict(float)
    ends: dict[Collective, float] = {}
    for event in events:
        match event:
            case View():
                host += view_seconds
            case HostSync():
                host = max(host, device)
            case Kernel():
                host += launch_seconds
                device = max(host, device) + event.seconds(version)
            case Collective(ranks=ranks):
                host += launch_seconds
                ends[event] = group_is_free[ranks] = max(host, device, group_is_free[ranks]) + event.seconds
        awaited = event.collective if isinstance(event, Wait) else event
        if isinstance(awaited, Collective) and (awaited is not event or not awaited.is_async):
            end = ends.get(awaited, 0.0)  # one that began before these events has ended
            exposed += max(0.0, end - max(host, device))
            device = max(device, end)
    return max(host, device), exposed
