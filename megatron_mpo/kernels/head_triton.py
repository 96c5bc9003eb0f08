"""The head's passes on a GPU. Each reads the tile once; the matrix products stay with cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_mpo.kernels.head_torch import TorchTiles

BLOCK = 2048
WARPS = 4


# Rows change with every pack, and must not cause another compilation.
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


class TritonTiles(TorchTiles):
    name = "Triton"

    def fold(self, logits: Tensor, labels: Tensor, stats: Tensor, first_column: int) -> None:
        rows, columns = logits.shape
        with torch.cuda.device_of(logits):
            fold_kernel[(rows,)](logits, labels, stats, rows, columns, first_column, BLOCK, num_warps=WARPS)

    def gradient(
        self, logits: Tensor, labels: Tensor, stats: Tensor, upstream: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        rows, columns = logits.shape
        out = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
        with torch.cuda.device_of(logits):
            gradient_kernel[(rows, triton.cdiv(columns, BLOCK))](
                logits, labels, stats, upstream, out, rows, columns, first_column, BLOCK, num_warps=WARPS
            )
        return out
