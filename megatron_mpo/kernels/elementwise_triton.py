"""The norms, RoPE and the activations on a GPU. Each kernel is one read and one write, with float32 in between."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

NORM_TILE = 2048  # values that a program holds at once, unless a row is longer
VALUES_A_THREAD = 16
NORM_STEPS = 8  # tiles for each program of the backward pass, which writes one partial sum of the weight's gradient
ROPE_TILE = 1024  # pairs of coordinates for each program
ROPE_WARPS = 4
ACTIVATION_BLOCK = 1024
ACTIVATION_WARPS = 4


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
    """As `elementwise.add_and_norm`, for contiguous tensors.

    The sum is rounded to its dtype before the norm, so a layer gives the same result whether or not the two are fused.
    """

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
        rows, options = hidden.numel() // len(weight), _norm_options(len(weight), zero_centered)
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
        programs, out = triton.cdiv(ctx.rows, NORM_STEPS * ctx.options["ROWS"]), torch.empty_like(total)
        sums = total.new_empty(programs, 1 + ctx.has_bias, len(weight), dtype=torch.float32)
        grads = (None if each is None else each.contiguous() for each in (grad, grad_total))
        with torch.cuda.device_of(total):
            norm_backward_kernel[(programs,)](
                *grads, total, weight, out, sums, ctx.rows, ctx.eps, ctx.has_bias, NORM_STEPS, **ctx.options
            )
        for_weight = for_bias = None
        if any(ctx.needs_input_grad[2:4]):
            summed = sums.sum(0).to(weight.dtype)
            for_weight, for_bias = summed[0], summed[1] if ctx.has_bias else None
        return out, out if ctx.needs_input_grad[1] else None, for_weight, for_bias, None, None


@functools.cache
def _norm_options(width: int, zero_centered: bool) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    warps = min(16, max(block, NORM_TILE) // (32 * VALUES_A_THREAD))
    return {
        "OFFSET": int(zero_centered),
        "WIDTH": width,
        "ROWS": max(1, NORM_TILE // block),
        "BLOCK": block,
        "num_warps": warps,
    }


@triton.jit(do_not_specialize=["rows"])
def rope_kernel(
    source: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    inputs: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    SOURCE_TOKEN: tl.constexpr,
    SOURCE_GROUP: tl.constexpr,
    SOURCE_HEAD: tl.constexpr,
    OUT_TOKEN: tl.constexpr,
    OUT_GROUP: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIRECTION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Forward: the norm, then the rotation. Backward: the inverse rotation, then the norm's gradient at `inputs`.

    Heads are [tokens, groups, heads of a group, size] with free strides, so they can stay in a fused projection.
    """
    row, pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, group, head = (row // (GROUPS * HEADS)).to(tl.int64), row // HEADS % GROUPS, row % HEADS
    inside = (row < rows) & (pair < PAIRS)
    source += token * SOURCE_TOKEN + group * SOURCE_GROUP + head * SOURCE_HEAD + pair
    place = token * OUT_TOKEN + group * OUT_GROUP + head * OUT_HEAD + pair
    x = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    y = tl.load(source + PAIRS, mask=inside, other=0.0).to(tl.float32)
    if weight is not None:
        gain_x = tl.load(weight + pair, mask=pair < PAIRS, other=0.0).to(tl.float32)
        gain_y = tl.load(weight + PAIRS + pair, mask=pair < PAIRS, other=0.0).to(tl.float32)
        if inputs is None:
            u, v = x, y
        else:
            u = tl.load(inputs + place, mask=inside, other=0.0).to(tl.float32)
            v = tl.load(inputs + place + PAIRS, mask=inside, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(u * u + v * v, 1, keep_dims=True) / (2 * PAIRS) + eps)
        u, v = u * scale, v * scale
        if inputs is None:
            x, y = u * gain_x, v * gain_y
    if cos is not None:
        c = tl.load(cos + token * PAIRS + pair, mask=inside, other=0.0)
        s = tl.load(sin + token * PAIRS + pair, mask=inside, other=0.0) * DIRECTION
        x, y = x * c - y * s, y * c + x * s
    if inputs is not None:
        sums += tl.program_id(0).to(tl.int64) * 2 * PAIRS + pair
        tl.store(sums, tl.sum(x * u, 0, keep_dims=True), mask=pair < PAIRS)
        tl.store(sums + PAIRS, tl.sum(y * v, 0, keep_dims=True), mask=pair < PAIRS)
        x, y = x * gain_x, y * gain_y
        mean = tl.sum(x * u + y * v, 1, keep_dims=True) / (2 * PAIRS)
        x, y = (x - u * mean) * scale, (y - v * mean) * scale
    tl.store(out + place, x, mask=inside)
    tl.store(out + place + PAIRS, y, mask=inside)


def _launch_rope(
    source: Tensor,
    out: Tensor,
    angles: tuple[Tensor | None, Tensor | None],
    direction: int,
    *,
    weight: Tensor | None = None,
    inputs: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor | None:
    """Write `source`, rotated, to `out`. Given the norm's `inputs`, laid out as `out`, return the gain's gradient."""
    source = source if source.stride(3) == 1 else source.contiguous()
    tokens, groups, heads, size = source.shape
    rows, block = tokens * groups * heads, triton.next_power_of_2(size // 2)
    programs = triton.cdiv(rows, per_program := max(1, ROPE_TILE // block))
    sums = None if inputs is None else out.new_empty(programs, size, dtype=torch.float32)
    layout = *source.stride()[:3], *out.stride()[:3], groups, heads, size // 2
    with torch.cuda.device_of(source):
        rope_kernel[(programs,)](
            source,
            out,
            *angles,
            weight,
            inputs,
            sums,
            rows,
            eps,
            *layout,
            direction,
            per_program,
            block,
            num_warps=ROPE_WARPS,
        )
    return None if sums is None else sums.sum(0)


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """As `elementwise.torch_rope`."""
    out = heads.new_empty(heads.shape)
    _launch_rope(heads.unsqueeze(1), out.unsqueeze(1), (cos, sin), direction)
    return out


class SplitHeads(torch.autograd.Function):
    """As `elementwise.split_heads`, where RoPE covers the whole head. The three gradients go into one tensor."""

    @staticmethod
    def forward(
        ctx: Any, mixed: Tensor, cos: Tensor, sin: Tensor, eps: float, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        *sources, value = _split_qkv(mixed)
        query, key = (each.new_empty(each.shape) for each in sources)
        for source, out, weight in zip(sources, (query, key), weights, strict=True):
            _launch_rope(source, out, (cos, sin), 1, weight=weight, eps=eps)
        has_norms = weights[0] is not None
        if not has_norms and ctx.needs_input_grad[0]:  # a view of the values would keep the queries and keys alive
            _launch_rope(value, copy := value.new_empty(value.shape), (None, None), 1)
            value = copy
        ctx.save_for_backward(mixed if has_norms else None, cos, sin, *weights)
        ctx.layout, ctx.eps = (mixed.shape, mixed.stride()), eps
        return query.flatten(1, 2), key.squeeze(2), value.squeeze(2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        mixed, cos, sin, *weights = ctx.saved_tensors
        outs = _split_qkv(out := grads[0].new_empty_strided(*ctx.layout))
        sources = [grad.view_as(part) for grad, part in zip(map(Tensor.contiguous, grads), outs, strict=True)]
        inputs = (None, None) if mixed is None else _split_qkv(mixed)
        grad_weights = [
            _launch_rope(sources[n], outs[n], (cos, sin), -1, weight=weights[n], inputs=inputs[n], eps=ctx.eps)
            for n in range(2)
        ]
        _launch_rope(sources[2], outs[2], (None, None), 1)
        return out, None, None, None, *grad_weights


def _split_qkv(mixed: Tensor) -> tuple[Tensor, ...]:
    return mixed.split([mixed.shape[2] - 2, 1, 1], dim=2)


@triton.jit
def activation_kernel(
    inputs: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """SwiGLU and GELU are both x times the sigmoid of a function of x."""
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
    programs = inputs.shape[:-1].numel() * triton.cdiv(width, ACTIVATION_BLOCK)
    tensors = (None if each is None else each.contiguous() for each in (inputs, grad))
    with torch.cuda.device_of(inputs):
        activation_kernel[(programs,)](*tensors, out, gated, width, ACTIVATION_BLOCK, num_warps=ACTIVATION_WARPS)
