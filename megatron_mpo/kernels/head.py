"""The fused, vocabulary-parallel head: hidden states in, log-probs out, one tile of logits at a time.

A tile is every row by a run of the vocabulary, so each slice of the weight is read once per product and its
gradient is written once. Logits are float32 whatever the inputs are.
"""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.kernels.head_cpp import CppTiles
from megatron_mpo.kernels.head_torch import TorchTiles

MIB = 2**20
# A CPU's tile stays in its cache between the product and the pass over it. A GPU's keeps the products large.
TILE_BYTES = {"cpu": 8 * MIB, "cuda": 512 * MIB}
KEEP_BYTES = {"cpu": 640 * MIB, "cuda": 4096 * MIB}
COLUMN_MULTIPLE = 256


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
    keep_bytes: int | None = None,
) -> Tensor:
    """`log_softmax(hidden @ weight.T)` at `labels`, as float32 [N], differentiable once in `hidden` and `weight`.

    Args:
        hidden: [N, H] in float32, bfloat16 or float16.
        weight: [V, H] of the same type; with `group`, this rank's equal share of the rows, in rank order.
        labels: [N] indices into the whole vocabulary. There is no ignore index: pass only the rows to score.
        group: The ranks that share the vocabulary. All pass the same `hidden` and `labels`, and all get the
            whole result and the whole gradient of `hidden`.
        vocab_size: Rows of the whole weight from here on are padding: they stay out of the softmax.
        keep_bytes: How much of the logits to keep for the backward pass, which computes the rest again.
            By default 640 MiB on a CPU and 4 GiB on a GPU.
    """
    if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1] or labels.shape != hidden.shape[:1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, weight, labels))
        raise ValueError(f"hidden, weight and labels must be [N, H], [V, H] and [N], not {shapes}")
    if hidden.dtype != weight.dtype or hidden.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"hidden and weight must both be fp32, bf16 or fp16, not {hidden.dtype} and {weight.dtype}")
    if labels.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"labels must be int32 or int64, not {labels.dtype}")
    if not hidden.device == weight.device == labels.device:
        raise ValueError("hidden, weight and labels must be on one device")
    columns = len(weight) * (1 if group is None else group.size())
    vocab_size = columns if vocab_size is None else vocab_size
    if not 0 < vocab_size <= columns:
        raise ValueError(f"vocab_size must be from 1 to the weight's {columns} rows, not {vocab_size}")
    if (outside := (labels < 0) | (labels >= vocab_size)).any():
        raise ValueError(f"labels must be from 0 to {vocab_size - 1}, but one is {int(labels[outside][0])}")
    return score_rows(hidden, weight, labels, group=group, vocab_size=vocab_size, keep_bytes=keep_bytes)[0]


def score_rows(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    vocab_size: int,
    group: dist.ProcessGroup | None = None,
    keep_bytes: int | None = None,
    tiles: TorchTiles | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_logprobs`, and each row's log sum p^2 without gradient. It checks nothing, so never waits for a GPU."""
    kind = "cuda" if hidden.is_cuda else "cpu"
    if not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
        keep_bytes = 0
    elif keep_bytes is None:
        keep_bytes = KEEP_BYTES[kind]
    column_bytes = 4 * max(len(hidden), hidden.shape[1])  # a slice of the weight may be copied to float32 too
    width = max(1, TILE_BYTES[kind] // column_bytes // COLUMN_MULTIPLE) * COLUMN_MULTIPLE
    offset = 0 if group is None else group.rank() * len(weight)
    end = max(0, min(len(weight), vocab_size - offset)) if len(hidden) else 0
    plan = _Plan(
        spans=[slice(start, min(start + width, end)) for start in range(0, end, width)],
        end=end,
        kept_columns=keep_bytes // max(1, 4 * len(hidden)),
        offset=offset,
        group=group if group is not None and group.size() > 1 else None,
        tiles=tiles or tiles_for(hidden.device.type),
    )
    return _Head.apply(hidden, weight, labels.long().contiguous(), plan)


@functools.cache
def tiles_for(device_type: str) -> TorchTiles:
    """The fastest back end for the device. Having to fall back to plain torch is a warning."""
    try:
        if device_type == "cpu":
            return CppTiles()
        if device_type == "cuda":
            from megatron_mpo.kernels.head_triton import TritonTiles

            return TritonTiles()
        reason = f"there is no kernel for {device_type}"
    except ImportError as error:
        remedy = "Install Triton" if device_type == "cuda" else "Reinstall megatron_mpo with a C++ compiler present"
        reason = f"its kernel did not load ({error}). {remedy}"
    warnings.warn(f"The head runs on plain torch, which is slower, because {reason}.", stacklevel=2)
    return TorchTiles()


@dataclass(frozen=True)
class _Plan:
    spans: list[slice]  # each tile's rows of this rank's weight
    end: int  # rows of the weight from here on are not used
    kept_columns: int  # tiles that end by here are kept for the backward pass
    offset: int  # where this rank's weight starts in the vocabulary
    group: dist.ProcessGroup | None
    tiles: TorchTiles


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, plan: _Plan) -> tuple[Tensor, Tensor]:
        stats = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        stats[0] = torch.finfo(torch.float32).min
        rows = _operand(hidden)
        ctx.kept = {}
        for span in plan.spans:
            logits = _logits(rows, _operand(weight[span]))
            plan.tiles.fold(logits, labels, stats, plan.offset + span.start)
            if span.stop <= plan.kept_columns:
                ctx.kept[span.start] = logits
            del logits
        if plan.group is not None:
            _merge_over_ranks(stats, plan.group)

        peak, mass, squares, picked = stats
        log_collision = squares.log() - 2 * mass.log()
        ctx.plan = plan
        ctx.save_for_backward(hidden, weight, labels, stats)
        ctx.mark_non_differentiable(log_collision)
        return picked - peak - mass.log(), log_collision

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        hidden, weight, labels, stats = ctx.saved_tensors
        plan: _Plan = ctx.plan
        rows, upstream = _operand(hidden), upstream.contiguous()
        grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        grad_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        for span in plan.spans:
            columns = _operand(weight[span])
            # A kept tile is overwritten, so a second backward pass must not find it.
            tile = ctx.kept.pop(span.start) if span.start in ctx.kept else _logits(rows, columns)
            tile = plan.tiles.gradient(tile, labels, stats, upstream, plan.offset + span.start, rows.dtype)
            if grad_hidden is not None:
                torch.addmm(grad_hidden, tile, columns, out=grad_hidden, **_in_float32(tile))
            if grad_weight is not None and grad_weight.dtype == rows.dtype:
                torch.mm(tile.T, rows, out=grad_weight[span])
            elif grad_weight is not None:
                grad_weight[span] = tile.T @ rows
            del tile
        if grad_weight is not None:
            grad_weight[plan.end :] = 0
        if grad_hidden is not None and plan.group is not None:
            dist.all_reduce(grad_hidden, group=plan.group)
        return None if grad_hidden is None else grad_hidden.to(hidden.dtype), grad_weight, None, None


def _operand(tensor: Tensor) -> Tensor:
    """Only on a GPU does torch multiply half-precision matrices into float32."""
    return tensor if tensor.is_cuda else tensor.float()


def _in_float32(operand: Tensor) -> dict[str, Any]:
    return {} if operand.dtype == torch.float32 else {"out_dtype": torch.float32}


def _logits(rows: Tensor, columns: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), len(columns), dtype=torch.float32)  # autocast leaves a product with `out` alone
    return torch.mm(rows, columns.T, out=out, **_in_float32(rows))


def _merge_over_ranks(stats: Tensor, group: dist.ProcessGroup) -> None:
    peak = stats[0].clone()
    dist.all_reduce(peak, dist.ReduceOp.MAX, group=group)
    shrink = (stats[0] - peak).exp()
    stats[0] = peak
    stats[1] *= shrink
    stats[2] *= shrink.square()
    dist.all_reduce(stats[1:], group=group)
