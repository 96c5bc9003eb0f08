"""The experts' weight gradients on a GPU, added to their float32 buffer. torch's grouped GEMM rounds them to bf16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"OUTPUT_BLOCK": 128, "INPUT_BLOCK": 128, "ROW_BLOCK": 64, "num_warps": 8, "num_stages": 3}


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
    """As `gemm.torch_grouped_gradient`."""
    experts, outputs, width = main_grad.shape
    tile = TILE if inputs.itemsize == 2 else TILE | {"ROW_BLOCK": 16}
    grid = triton.cdiv(width, tile["INPUT_BLOCK"]), triton.cdiv(outputs, tile["OUTPUT_BLOCK"]), experts
    with torch.cuda.device_of(inputs):
        grouped_gradient_kernel[grid](inputs.contiguous(), grad.contiguous(), ends, main_grad, outputs, width, **tile)
