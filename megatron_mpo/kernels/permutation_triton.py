"""The permutation of tokens on a GPU. One program handles one token, and reads or writes each of its rows once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

WARPS = 8


@triton.jit(do_not_specialize_on_alignment=["slots", "weights"])
def spread_kernel(
    tokens: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    dots: tl.tensor,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    values = tl.load(tokens + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    for copy in range(COPIES):
        place = tl.load(slots + token * COPIES + copy).to(tl.int64) * WIDTH + column
        if weights is None:
            tl.store(out + place, values, mask=inside)
        else:
            tl.store(out + place, values * tl.load(weights + token * COPIES + copy), mask=inside)
        if rows is not None:
            row = tl.load(rows + place, mask=inside, other=0.0).to(tl.float32)
            tl.store(dots + token * COPIES + copy, tl.sum(row * values))


@triton.jit(do_not_specialize_on_alignment=["slots", "weights"])
def collect_kernel(
    rows: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    for copy in range(COPIES):
        place = tl.load(slots + token * COPIES + copy).to(tl.int64) * WIDTH + column
        row = tl.load(rows + place, mask=inside, other=0.0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + token * COPIES + copy)
        total += row
    tl.store(out + token * WIDTH + column, total, mask=inside)


class TritonRows:
    """As `permutation.TorchRows`."""

    def spread(
        self, tokens: Tensor, slots: Tensor, weights: Tensor | None = None, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        out = tokens.new_empty(slots.numel(), tokens.shape[1])
        dots = None if rows is None else tokens.new_empty(slots.shape, dtype=torch.float32)
        _launch(spread_kernel, tokens, slots, weights, rows, out, dots)
        return out, dots

    def collect(self, rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
        out = rows.new_empty(len(slots), rows.shape[1])
        _launch(collect_kernel, rows, slots, weights, out)
        return out


def _launch(kernel: triton.JITFunction, source: Tensor, slots: Tensor, *others: Tensor | None) -> None:
    (tokens, copies), width = slots.shape, source.shape[1]
    tensors = (None if each is None else each.contiguous() for each in (source, slots, *others))
    with torch.cuda.device_of(source):
        kernel[(tokens,)](*tensors, copies, width, triton.next_power_of_2(width), num_warps=WARPS)
