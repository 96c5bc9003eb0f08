"""An all-to-all of rows that runs beside other work, in the forward pass and in the backward pass."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Exchange:
    """An all-to-all that starts when it is made. Autograd runs the steps in reverse, and so overlaps the same work."""

    def __init__(self, rows: Tensor, group: dist.ProcessGroup, leaving: list[int], arriving: list[int]) -> None:
        self.splits = leaving, arriving
        self._transfer = _Transfer(group, leaving, arriving)
        self._in_flight = [_Start.apply(rows, self._transfer)]

    def wait(self) -> Tensor:
        return _Finish.apply(self._in_flight.pop(), self._transfer)


class _Transfer:
    """What the two ends of an exchange share. Each hands the next a placeholder, until the rows have arrived."""

    def __init__(self, group: dist.ProcessGroup, leaving: list[int], arriving: list[int]) -> None:
        self._group, self._splits = group, (leaving, arriving)
        self._pending: list[tuple[Any, Tensor, Tensor]] = []

    def start(self, rows: Tensor, *, is_backward: bool) -> Tensor:
        leaving, arriving = self._splits[::-1] if is_backward else self._splits
        rows, out = rows.contiguous(), rows.new_empty(sum(arriving), rows.shape[1])
        work = dist.all_to_all_single(out, rows, arriving, leaving, group=self._group, async_op=True)
        self._pending.append((work, rows, out))
        return rows.new_empty(0)

    def finish(self) -> Tensor:
        work, _, out = self._pending.pop()
        work.wait()
        return out


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.start(rows, is_backward=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.finish(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.start(grad, is_backward=True), None
