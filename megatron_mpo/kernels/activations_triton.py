"""SwiGLU and GELU on a GPU, each in one pass over memory. Both are x times the sigmoid of a function of x."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
WARPS = 4


@triton.jit
def activation_kernel(
    inputs: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), (WIDTH + BLOCK - 1) // BLOCK
    row, column = (program // blocks).to(tl.int64), program % blocks * BLOCK + tl.arange(0, BLOCK)
    wide, narrow, inside = row * (1 + GATED) * WIDTH + column, row * WIDTH + column, column < WIDTH
    x = tl.load(inputs + wide, mask=inside).to(tl.float32)
    if GATED:
        up = tl.load(inputs + wide + WIDTH, mask=inside).to(tl.float32)
        gate, slope = tl.sigmoid(x), 1.0
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 sqrt(2 / pi)
        up = 1.0
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    if grad is None:
        tl.store(out + narrow, x * gate * up, mask=inside)
    else:
        upstream = tl.load(grad + narrow, mask=inside).to(tl.float32)
        tl.store(out + wide, upstream * up * gate * (1 + x * (1 - gate) * slope), mask=inside)
        if GATED:
            tl.store(out + wide + WIDTH, upstream * x * gate, mask=inside)


def activate(inputs: Tensor, grad: Tensor | None, out: Tensor, *, gated: bool) -> None:
    """Write the activation of `inputs` to `out`, or given `grad` their gradient."""
    width = inputs.shape[-1] // (1 + gated)
    programs = inputs.shape[:-1].numel() * triton.cdiv(width, BLOCK)
    tensors = (None if each is None else each.contiguous() for each in (inputs, grad))
    with torch.cuda.device_of(inputs):
        activation_kernel[(programs,)](*tensors, out, gated, width, BLOCK, num_warps=WARPS)
