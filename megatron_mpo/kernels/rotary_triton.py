"""RoPE on a GPU, with the RMSNorm of each head before it: one read and one write, and float32 in between.

Heads are [tokens, groups, heads of a group, size] with free strides, so they can stay in a fused projection.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # pairs of coordinates for each program
WARPS = 4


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
    """Forward: the norm, then the rotation. Backward: the inverse rotation, then the norm's gradient at `inputs`."""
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


def _launch(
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
    programs = triton.cdiv(rows, per_program := max(1, TILE // block))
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
            num_warps=WARPS,
        )
    return None if sums is None else sums.sum(0)


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """As `rotary.torch_rope`."""
    out = heads.new_empty(heads.shape)
    _launch(heads.unsqueeze(1), out.unsqueeze(1), (cos, sin), direction)
    return out


class SplitHeads(torch.autograd.Function):
    """As `rotary.split_heads`, where RoPE covers the whole head. The three gradients are written into one tensor."""

    @staticmethod
    def forward(
        ctx: Any, mixed: Tensor, cos: Tensor, sin: Tensor, eps: float, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        *sources, value = _split(mixed)
        query, key = (each.new_empty(each.shape) for each in sources)
        for source, out, weight in zip(sources, (query, key), weights, strict=True):
            _launch(source, out, (cos, sin), 1, weight=weight, eps=eps)
        has_norms = weights[0] is not None
        if not has_norms and ctx.needs_input_grad[0]:  # a view of the values would keep the queries and keys alive
            _launch(value, copy := value.new_empty(value.shape), (None, None), 1)
            value = copy
        ctx.save_for_backward(mixed if has_norms else None, cos, sin, *weights)
        ctx.layout, ctx.eps = (mixed.shape, mixed.stride()), eps
        return query.flatten(1, 2), key.squeeze(2), value.squeeze(2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        mixed, cos, sin, *weights = ctx.saved_tensors
        outs = _split(out := grads[0].new_empty_strided(*ctx.layout))
        sources = [grad.view_as(part) for grad, part in zip(map(Tensor.contiguous, grads), outs, strict=True)]
        inputs = (None, None) if mixed is None else _split(mixed)
        grad_weights = [
            _launch(sources[n], outs[n], (cos, sin), -1, weight=weights[n], inputs=inputs[n], eps=ctx.eps)
            for n in range(2)
        ]
        _launch(sources[2], outs[2], (None, None), 1)
        return out, None, None, None, *grad_weights


def _split(mixed: Tensor) -> tuple[Tensor, ...]:
    return mixed.split([mixed.shape[2] - 2, 1, 1], dim=2)
