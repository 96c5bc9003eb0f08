"""The residual connection and the norm after it on a GPU, in one pass over memory each way.

The sum is rounded to its dtype before the norm, so a layer gives the same result whether or not the two are fused.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # values that a program holds at once, unless a row is longer
VALUES_A_THREAD = 16
STEPS = 8  # tiles for each program of the backward pass, which writes one partial sum of the weight's gradient


@triton.jit
def _normalize(
    values: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if CENTER:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    return values * scale, scale


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    place, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(hidden + place, mask=inside, other=0.0)
    if update is not None:
        added = tl.load(update + place, mask=inside, other=0.0)
        values = (values.to(tl.float32) + added.to(tl.float32)).to(values.dtype)
        tl.store(total + place, values, mask=inside)
    normed, _ = _normalize(values.to(tl.float32), inside, eps, WIDTH, bias is not None)
    normed *= OFFSET + tl.load(weight + column, mask=column < WIDTH).to(tl.float32)
    if bias is not None:
        normed += tl.load(bias + column, mask=column < WIDTH).to(tl.float32)
    tl.store(out + place, normed, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    grad: tl.tensor,
    grad_total: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    STEPS: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    gain = OFFSET + tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    for_weight, for_bias = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        place, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        values = tl.load(total + place, mask=inside, other=0.0).to(tl.float32)
        upstream = tl.load(grad + place, mask=inside, other=0.0).to(tl.float32)
        if grad_total is not None:
            bypass = tl.load(grad_total + place, mask=inside, other=0.0)
        normed, scale = _normalize(values, inside, eps, WIDTH, CENTER)
        for_weight += upstream * normed
        pull = upstream * gain
        result = pull - normed * (tl.sum(pull * normed, 1, keep_dims=True) / WIDTH)
        if CENTER:
            for_bias += upstream
            result -= tl.sum(pull, 1, keep_dims=True) / WIDTH
        result *= scale
        if grad_total is not None:
            result += bypass.to(tl.float32)
        tl.store(out + place, result, mask=inside)
    sums += program * (1 + CENTER) * WIDTH + column
    tl.store(sums, tl.sum(for_weight, 0, keep_dims=True), mask=column < WIDTH)
    if CENTER:
        tl.store(sums + WIDTH, tl.sum(for_bias, 0, keep_dims=True), mask=column < WIDTH)


class AddAndNorm(torch.autograd.Function):
    """As `norm.add_and_norm`, for contiguous tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        update: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        zero_centered: bool,
    ) -> tuple[Tensor, Tensor]:
        total, out = hidden if update is None else torch.empty_like(hidden), torch.empty_like(hidden)
        rows, options = hidden.numel() // len(weight), _options(len(weight), zero_centered)
        written = None if update is None else total
        with torch.cuda.device_of(hidden):
            norm_kernel[(triton.cdiv(rows, options["ROWS"]),)](
                hidden, update, weight, bias, written, out, rows, eps, **options
            )
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.rows, ctx.eps, ctx.options, ctx.has_bias = rows, eps, options, bias is not None
        return total, out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_total: Tensor | None, grad: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        programs, out = triton.cdiv(ctx.rows, STEPS * ctx.options["ROWS"]), torch.empty_like(total)
        sums = total.new_empty(programs, 1 + ctx.has_bias, len(weight), dtype=torch.float32)
        grads = (None if each is None else each.contiguous() for each in (grad, grad_total))
        with torch.cuda.device_of(total):
            norm_backward_kernel[(programs,)](
                *grads, total, weight, out, sums, ctx.rows, ctx.eps, ctx.has_bias, STEPS, **ctx.options
            )
        for_weight = for_bias = None
        if any(ctx.needs_input_grad[2:4]):
            summed = sums.sum(0).to(weight.dtype)
            for_weight, for_bias = summed[0], summed[1] if ctx.has_bias else None
        return out, out if ctx.needs_input_grad[1] else None, for_weight, for_bias, None, None


@functools.cache
def _options(width: int, zero_centered: bool) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    warps = min(16, max(block, TILE) // (32 * VALUES_A_THREAD))
    return {
        "OFFSET": int(zero_centered),
        "WIDTH": width,
        "ROWS": max(1, TILE // block),
        "BLOCK": block,
        "num_warps": warps,
    }
