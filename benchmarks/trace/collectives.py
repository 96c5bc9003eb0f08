"""Stand-ins for torch.distributed's collectives, which check their arguments as NCCL would and record their traffic."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from benchmarks.trace.device import FakeDevice
from benchmarks.trace.events import Collective, Wait
from benchmarks.trace.operations import require, size_of


class Work:
    def __init__(self, device: FakeDevice, collectives: list[Collective]) -> None:
        self.device, self.collectives = device, collectives

    def wait(self) -> None:
        for each in self.collectives:
            self.device.record(Wait(each))


class Collectives:
    """Each public method replaces the function of its name. Every rank is taken to hold what this one holds."""

    def __init__(self, device: FakeDevice) -> None:
        self._device = device
        self._coalesced: Work | None = None

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        size = dist.get_world_size(group)
        self._fill(tensor, tensor, lambda values: values * size if op == dist.ReduceOp.SUM else values.clone())
        return self._record("all-reduce", group, async_op, 2 * size_of([tensor]) * (size - 1) / size, tensor)

    def reduce(self, tensor: Tensor, dst: Any = None, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
        return self._record("reduce", group, async_op, size_of([tensor]), tensor)

    def all_gather_into_tensor(self, out: Tensor, part: Tensor, group: Any = None, async_op: bool = False) -> Any:
        size = dist.get_world_size(group)
        require(out.numel() == size * part.numel(), f"an all-gather's output is not {size} times its input")
        self._fill(out, part, lambda values: values.flatten().repeat(size).view(out.shape))
        return self._record("all-gather", group, async_op, size_of([part]) * (size - 1), out, part)

    def all_gather(self, parts: list[Tensor], part: Tensor, group: Any = None, async_op: bool = False) -> Any:
        require(len(parts) == dist.get_world_size(group), "an all-gather does not have an output for each rank")
        require(parts[dist.get_rank(group)].shape == part.shape, "an all-gather's output is not the size of its input")
        return self._record("all-gather", group, async_op, size_of([part]) * (len(parts) - 1), *parts, part)

    def reduce_scatter_tensor(
        self, part: Tensor, whole: Tensor, op: Any = None, group: Any = None, async_op: bool = False
    ) -> Any:
        size = dist.get_world_size(group)
        require(whole.numel() == size * part.numel(), f"a reduce-scatter's input is not {size} times its output")
        return self._record("reduce-scatter", group, async_op, size_of([part]) * (size - 1), part, whole)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        size = dist.get_world_size(group)
        for tensor, splits in ((output, output_split_sizes), (input, input_split_sizes)):
            fits = len(tensor) % size == 0 if splits is None else len(splits) == size and sum(splits) == len(tensor)
            require(fits, "an all-to-all's splits do not add up to its tensor")
        kept = 1 / size if input_split_sizes is None else input_split_sizes[dist.get_rank(group)] / max(len(input), 1)
        return self._record("all-to-all", group, async_op, size_of([input]) * (1 - kept), output, input)

    def broadcast(self, tensor: Tensor, src: Any = None, group: Any = None, async_op: bool = False) -> Any:
        return self._record("broadcast", group, async_op, size_of([tensor]), tensor)

    def isend(self, tensor: Tensor, dst: int, group: Any = None) -> Any:
        return self._record("send", (dist.get_rank(), dst), True, size_of([tensor]), tensor)

    def irecv(self, tensor: Tensor, src: int, group: Any = None) -> Any:
        return self._record("receive", (src, dist.get_rank()), True, size_of([tensor]), tensor)

    def barrier(self, *_: Any, **__: Any) -> None:
        self._device.host_sync("a barrier")

    @contextlib.contextmanager
    def _coalescing_manager(self, group: Any = None, device: Any = None, async_ops: bool = False) -> Iterator[Work]:
        work = self._coalesced = Work(self._device, [])
        yield work
        self._coalesced = None
        if not async_ops:
            work.wait()

    def _fill(self, out: Tensor, source: Tensor, result: Callable[[Tensor], Tensor]) -> None:
        if not out.is_floating_point():
            with self._device.on_host():
                self._device.values.write(out, result(self._device.values.read(source)))

    def _record(self, name: str, group: Any, is_async: bool, sent: float, *tensors: Tensor) -> Work | None:
        require(all(isinstance(each, FakeTensor) for each in tensors), f"NCCL's {name} has a tensor on the host")
        require(all(each.is_contiguous() for each in tensors), f"NCCL's {name} has a strided tensor")
        require(len({each.dtype for each in tensors}) == 1, f"NCCL's {name} has tensors of several dtypes")
        ranks = group if isinstance(group, tuple) else tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        work = self._coalesced or Work(self._device, [])
        if len(ranks) > 1:
            work.collectives.append(Collective(name, ranks, sent, is_async or work is self._coalesced))
            self._device.record(work.collectives[-1])
        return work if is_async else None


def install(device: FakeDevice) -> None:
    """Replace the functions. Megatron binds some of them as it is imported, so call this first."""
    stand_ins = dict(inspect.getmembers(Collectives(device), inspect.ismethod))
    stand_ins["all_gather_single"] = stand_ins["all_gather_into_tensor"]  # the names from torch 2.13 on
    stand_ins["reduce_scatter_single"] = stand_ins["reduce_scatter_tensor"]
    for name, method in stand_ins.items():
        if not name.startswith("_") or name == "_coalescing_manager":
            setattr(dist, name, method)
    new_group = dist.new_group
    dist.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")


def join(*, rank: int, world: int) -> None:
    import torch.testing._internal.distributed.fake_pg

    torch.distributed.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world)
