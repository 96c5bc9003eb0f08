"""Merge the parts of attention on a GPU. One program handles some heads of one token, in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # values for each program


@triton.jit(do_not_specialize=["lse_stride", "part_lse_stride"], do_not_specialize_on_alignment=["lse"])
def merge_kernel(
    total: tl.tensor,
    part: tl.tensor,
    rows: tl.tensor,
    lse: tl.tensor,
    part_lse: tl.tensor,
    lse_stride: tl.tensor,
    part_lse_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    column = tl.arange(0, SIZE_BLOCK)[None, :]
    place, inside = (row * HEADS + head[:, None]) * SIZE + column, (head[:, None] < HEADS) & (column < SIZE)
    values = tl.load(total + place, mask=inside).to(tl.float32)
    added = tl.load(part + place, mask=inside).to(tl.float32)
    if lse is None:
        values += added
    else:
        lse += head * lse_stride + row
        own = tl.load(lse, mask=head < HEADS, other=0.0)
        other = tl.load(part_lse + head * part_lse_stride + row, mask=head < HEADS, other=0.0)
        values += tl.sigmoid(other - own)[:, None] * (added - values)
        tl.debug_barrier()  # several warps read each log-sum-exp, and one of them overwrites it
        tl.store(lse, tl.maximum(own, other) + tl.log(1 + tl.exp(-tl.abs(own - other))), mask=head < HEADS)
    tl.store(total + place, values, mask=inside)


def merge(total: Tensor, part: Tensor, rows: Tensor, lse: Tensor | None, part_lse: Tensor | None) -> None:
    """As `attention._merge`."""
    assert total.is_contiguous()
    _, heads, size = total.shape
    size_block = triton.next_power_of_2(size)
    head_block = min(triton.next_power_of_2(heads), max(1, TILE // size_block))
    strides = (0 if each is None else each.stride(0) for each in (lse, part_lse))
    with torch.cuda.device_of(total):
        merge_kernel[(len(rows), triton.cdiv(heads, head_block))](
            total, part.contiguous(), rows, lse, part_lse, *strides, heads, size, head_block, size_block
        )
