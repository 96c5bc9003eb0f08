"""An MoE layer's kernels on a GPU: the permutation of its tokens, and its experts' weight gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PERMUTATION_WARPS = 8
GEMM_TILE = {"OUTPUT_BLOCK": 128, "INPUT_BLOCK": 128, "ROW_BLOCK": 64, "num_warps": 8, "num_stages": 3}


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
    """As `permutation.TorchRows`. One program handles one token, and reads or writes each of its rows once."""

    def spread(
        self, tokens: Tensor, slots: Tensor, weights: Tensor | None = None, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        out = tokens.new_empty(slots.numel(), tokens.shape[1])
        dots = None if rows is None else tokens.new_empty(slots.shape, dtype=torch.float32)
        _launch_permutation(spread_kernel, tokens, slots, weights, rows, out, dots)
        return out, dots

    def collect(self, rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
        out = rows.new_empty(len(slots), rows.shape[1])
        _launch_permutation(collect_kernel, rows, slots, weights, out)
        return out


def _launch_permutation(kernel: triton.JITFunction, source: Tensor, slots: Tensor, *others: Tensor | None) -> None:
    (tokens, copies), width = slots.shape, source.shape[1]
    tensors = (None if each is None else each.contiguous() for each in (source, slots, *others))
    with torch.cuda.device_of(source):
        kernel[(tokens,)](*tensors, copies, width, triton.next_power_of_2(width), num_warps=PERMUTATION_WARPS)


@triton.jit(do_not_specialize_on_alignment=["ends"])
def grouped_gradient_kernel(
    inputs: tl.tensor,
    grad: tl.tensor,
    ends: tl.tensor,
    main_grad: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    column = tl.program_id(0) * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK)[None, :]
    output = tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    row = tl.arange(0, ROW_BLOCK)[:, None]
    grad += (start.to(tl.int64) + row) * OUTPUTS + output[None, :]
    inputs += (start.to(tl.int64) + row) * INPUTS + column
    total = tl.zeros([OUTPUT_BLOCK, INPUT_BLOCK], tl.float32)
    for first in range(start, end, ROW_BLOCK):
        left = tl.load(grad, mask=(first + row < end) & (output[None, :] < OUTPUTS), other=0.0)
        right = tl.load(inputs, mask=(first + row < end) & (column < INPUTS), other=0.0)
        total = tl.dot(left.T, right, total, input_precision="ieee")
        grad += ROW_BLOCK * OUTPUTS
        inputs += ROW_BLOCK * INPUTS
    main_grad += (expert.to(tl.int64) * OUTPUTS + output[:, None]) * INPUTS + column
    inside = (output[:, None] < OUTPUTS) & (column < INPUTS)
    tl.store(main_grad, tl.load(main_grad, mask=inside) + total, mask=inside)


def add_grouped_gradient(inputs: Tensor, grad: Tensor, ends: Tensor, main_grad: Tensor) -> None:
    """Add each expert's weight gradient to its float32 buffer. torch's grouped GEMM would round it to bf16."""
    experts, outputs, width = main_grad.shape
    tile = GEMM_TILE if inputs.itemsize == 2 else GEMM_TILE | {"ROW_BLOCK": 16}
    grid = triton.cdiv(width, tile["INPUT_BLOCK"]), triton.cdiv(outputs, tile["OUTPUT_BLOCK"]), experts
    with torch.cuda.device_of(inputs):
        grouped_gradient_kernel[grid](inputs.contiguous(), grad.contiguous(), ends, main_grad, outputs, width, **tile)
