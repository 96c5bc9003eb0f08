"""The fused head's GPU backend. Each Triton kernel reads its tile once, and the GEMMs are left to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_mpo.kernels.head_tiles import Divergence, TorchTiles

BLOCK = 2048
COMPARE_BLOCK = 1024  # smaller, because compare_kernel holds several values for each column
WARPS = 4


# The number of rows changes with every micro-batch, and must not trigger a recompilation.
@triton.jit(do_not_specialize=["rows", "first_column"])
def fold_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first_column: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * columns
    stats += row
    peak = tl.load(stats)
    mass = tl.load(stats + rows)
    squares = tl.load(stats + 2 * rows)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = tl.load(logits + column, mask=column < columns, other=float("-inf"))
        new_peak = tl.maximum(peak, tl.max(z))
        shrink = tl.exp(peak - new_peak)
        terms = tl.exp(z - new_peak)
        mass = mass * shrink + tl.sum(terms)
        squares = squares * shrink * shrink + tl.sum(terms * terms)
        peak = new_peak
    tl.store(stats, peak)
    tl.store(stats + rows, mass)
    tl.store(stats + 2 * rows, squares)
    label = tl.load(labels + row) - first_column
    if (label >= 0) & (label < columns):
        tl.store(stats + 3 * rows, tl.load(logits + label))


@triton.jit(do_not_specialize=["rows", "first_column"])
def gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first_column: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(logits + row * columns + column, mask=column < columns, other=float("-inf"))
    softmax = tl.exp(z - tl.load(stats + row)) / tl.load(stats + rows + row)
    one_hot = tl.where(column == tl.load(labels + row) - first_column, 1.0, 0.0)
    tl.store(out + row * columns + column, tl.load(upstream + row) * (one_hot - softmax), mask=column < columns)


@triton.jit(do_not_specialize=["rows"])
def compare_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    stats: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    share: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student += row * columns
    teacher += row * columns
    stats += row
    q_peak, q_log_mass = tl.load(stats), tl.log(tl.load(stats + rows))
    p_peak, p_log_mass = tl.load(stats + 4 * rows), tl.log(tl.load(stats + 5 * rows))
    values = tl.zeros([BLOCK], tl.float32)
    pulls = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < columns
        # The filler is finite, because its probability of 0 multiplies a difference of logarithms.
        log_q = tl.load(student + column, mask=inside, other=-1e30) - q_peak - q_log_mass
        log_p = tl.load(teacher + column, mask=inside, other=-1e30) - p_peak - p_log_mass
        q, p = tl.exp(log_q), tl.exp(log_p)
        if KIND == 0:
            value, pull = tl.abs(q - p), tl.where(q > p, q, 0.0) - tl.where(q < p, q, 0.0)
        elif KIND == 1:
            value, pull = p * (log_p - log_q), -p
        elif KIND == 2:
            pull = q * (log_q - log_p)
            value = pull
        else:
            larger = tl.maximum(log_q, log_p)
            log_mix = larger + tl.log(share * tl.exp(log_p - larger) + (1 - share) * tl.exp(log_q - larger))
            pull = (1 - share) * q * (log_q - log_mix)
            value = share * p * (log_p - log_mix) + pull
        values += value
        pulls += pull
        tl.store(student + column, q, mask=inside)
        tl.store(teacher + column, pull, mask=inside)
    tl.store(sums + row, tl.load(sums + row) + tl.sum(values))
    tl.store(sums + rows + row, tl.load(sums + rows + row) + tl.sum(pulls))


@triton.jit(do_not_specialize=["rows", "first_column"])
def blend_kernel(
    q: tl.tensor,
    pull: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first_column: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offset, inside = row * columns + column, column < columns
    grad = tl.load(scales + row) * tl.load(q + offset, mask=inside)
    grad += tl.load(scales + rows + row) * tl.load(pull + offset, mask=inside)
    grad += tl.where(column == tl.load(labels + row) - first_column, tl.load(scales + 2 * rows + row), 0.0)
    tl.store(out + offset, grad, mask=inside)


class TritonTiles(TorchTiles):
    name = "Triton"

    def fold(self, logits: Tensor, labels: Tensor, stats: Tensor, first_column: int) -> None:
        rows, columns = logits.shape
        with torch.cuda.device_of(logits):
            fold_kernel[(rows,)](logits, labels, stats, rows, columns, first_column, BLOCK, num_warps=WARPS)

    def gradient(
        self, logits: Tensor, labels: Tensor, stats: Tensor, upstream: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        return _elementwise(gradient_kernel, (logits, labels, stats, upstream), first_column, dtype)

    def compare(self, student: Tensor, teacher: Tensor, stats: Tensor, sums: Tensor, divergence: Divergence) -> None:
        rows, columns = student.shape
        options = divergence.share, int(divergence.kind), COMPARE_BLOCK
        with torch.cuda.device_of(student):
            compare_kernel[(rows,)](student, teacher, stats, sums, rows, columns, *options, num_warps=WARPS)

    def blend(
        self, q: Tensor, pull: Tensor, labels: Tensor, scales: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        return _elementwise(blend_kernel, (q, pull, labels, scales), first_column, dtype)


def _elementwise(
    kernel: triton.JITFunction, inputs: tuple[Tensor, ...], first_column: int, dtype: torch.dtype
) -> Tensor:
    """Launch an elementwise kernel over a tile, `inputs[0]`. The result overwrites the tile if it has `dtype`."""
    tile = inputs[0]
    rows, columns = tile.shape
    out = tile if dtype == tile.dtype else torch.empty_like(tile, dtype=dtype)
    with torch.cuda.device_of(tile):
        kernel[(rows, triton.cdiv(columns, BLOCK))](*inputs, out, rows, columns, first_column, BLOCK, num_warps=WARPS)
    return out
