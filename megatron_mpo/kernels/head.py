"""The fused, vocabulary-parallel LM head, which computes one tile of logits at a time.

`score_tokens` gives log-probs. `compare_tokens` gives a student's divergence from a teacher, to distill or to draft.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.kernels.head_tiles import Divergence, TorchTiles, locate
from megatron_mpo.kernels.tiling import Cap, Factors, Gradients, Logits, Tiling, default_keep_bytes, label_logprobs
from megatron_mpo.records import Comparison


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
        weight: [V, H] of the same dtype. With `group`, this rank's shard: the rows are split equally, in rank order.
        labels: [N] indices into the whole vocabulary. There is no ignore index: pass only the tokens to score.
        group: The ranks that the vocabulary is sharded over. All pass the same `hidden` and `labels`, and all get the
            whole result and the whole gradient of `hidden`.
        vocab_size: The vocabulary size without padding. Later rows of the whole weight stay out of the softmax.
        keep_bytes: How many bytes of logits to keep for the backward pass, which recomputes the rest.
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
    return score_tokens(hidden, weight, labels, group=group, vocab_size=vocab_size, keep_bytes=keep_bytes)[0]


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    vocab_size: int,
    group: dist.ProcessGroup | None = None,
    keep_bytes: int | None = None,
    tiles: TorchTiles | None = None,
    among: tuple[Tensor, Tensor] | None = None,
    cap: Cap = None,
) -> tuple[Tensor, Tensor]:
    """Like `linear_logprobs`, but also returns each token's log sum p^2, which has no gradient.

    The arguments are not validated, so this never synchronizes with the GPU. With `labels` of [N, k], the log-probs
    are [N, k] too. `among` normalises each log-prob over a set of tokens that holds its label. It is the sets' ids end
    to end, and their sizes [N].
    """
    if not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
        keep_bytes = 0
    elif keep_bytes is None:
        keep_bytes = default_keep_bytes(hidden)
    kept_columns = keep_bytes // max(1, 4 * len(hidden))
    tiling = Tiling.of(
        weight, rows=len(hidden), kept_columns=kept_columns, vocab_size=vocab_size, group=group, tiles=tiles
    )
    first = (labels[:, 0] if labels.ndim == 2 else labels).long().contiguous()
    others = among or (first[:0], first[:0])
    if labels.ndim == 2:
        others = labels[:, 1:].flatten().long(), torch.full_like(first, labels.shape[1] - 1)
    logprobs, of_others, log_sum_p2 = _Score.apply(hidden, weight, first, *others, tiling, cap)
    if labels.ndim == 2:
        logprobs = torch.cat([logprobs[:, None], of_others.view(len(labels), labels.shape[1] - 1)], dim=1)
    elif of_others.numel():
        peaks = torch.segment_reduce(of_others.detach(), "max", lengths=others[1], unsafe=True)
        shifted = of_others - peaks.repeat_interleave(others[1], output_size=len(of_others))
        logprobs = logprobs - peaks - _sum_by_row(shifted.exp(), others[1]).log()
    return logprobs, log_sum_p2


def _sum_by_row(values: Tensor, counts: Tensor) -> Tensor:
    return torch.segment_reduce(values, "sum", lengths=counts, unsafe=True)


class _Score(torch.autograd.Function):
    """The autograd function behind `score_tokens`.

    The kernels handle one label per row. A row has `counts` further ones among `others`, whose logits plain torch
    gathers from each tile, and whose gradients it scatters back.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        others: Tensor,
        counts: Tensor,
        tiling: Tiling,
        cap: Cap,
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, picked = Logits([(hidden, weight)], tiling, cap=cap), torch.zeros_like(others, dtype=torch.float32)
        rows = torch.repeat_interleave(counts, output_size=len(others)) if others.numel() else others

        def pick(tile: Tensor, first_column: int) -> None:
            column, inside = locate(others - first_column, tile.shape[1])
            picked.copy_(tile[rows, column[:, 0]].where(inside, picked))

        stats = logits.softmax_stats(labels, visit=pick if others.numel() else None)
        row_max, sum_exp, sum_exp_sq, _ = stats
        log_sum_p2 = sum_exp_sq.log() - 2 * sum_exp.log()
        if others.numel():
            picked = tiling.all_reduce(picked) - row_max[rows] - sum_exp.log()[rows]
        ctx.tiling, ctx.kept, ctx.cap = tiling, logits.kept, cap
        ctx.save_for_backward(hidden, weight, labels, others, counts, rows, stats)
        ctx.mark_non_differentiable(log_sum_p2)
        return label_logprobs(stats), picked, log_sum_p2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, of_others: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, others, counts, rows, stats = ctx.saved_tensors
        tiling, logits = ctx.tiling, Logits([(hidden, weight)], ctx.tiling, ctx.kept, cap=ctx.cap)
        gradients = Gradients([(hidden, weight)], ctx.needs_input_grad[:2], tiling)
        total, dtype = upstream.contiguous(), logits.dtype
        if others.numel():  # the kernel will put the gradient of all a row's labels on its first one
            total, dtype = upstream + _sum_by_row(of_others, counts), torch.float32
            rows = torch.cat([torch.arange(len(labels), device=rows.device), rows])
            others, corrections = torch.cat([labels, others]), torch.cat([upstream - total, of_others])
        for span in tiling.spans:
            first_column = tiling.offset + span.start
            tile = tiling.tiles.gradient(logits.take(span), labels, stats, total, first_column, dtype)
            if others.numel():
                column, inside = locate(others - first_column, tile.shape[1])
                tile.view(-1).scatter_add_(0, rows * tile.shape[1] + column[:, 0], corrections.where(inside, 0))
                tile = tile.to(logits.dtype)
            gradients.add(logits, tile, span)
            del tile
        return *gradients.finish(), None, None, None, None, None


def compare_tokens(
    student: Factors,
    teacher: Factors | None,
    labels: Tensor,
    *,
    nll_weights: Tensor,
    divergence_weights: Tensor,
    divergence: Divergence,
    vocab_size: int,
    group: dist.ProcessGroup | None = None,
    keep_bytes: int | None = None,
    tiles: TorchTiles | None = None,
    caps: tuple[float | None, float | None] = (None, None),
) -> Comparison:
    """Each token's negative log-likelihood and divergence from the teacher, and their weighted sum.

    The sum is differentiable once, with respect to the student's tensors. Without a teacher every divergence is 0.
    `caps` are the student's and the teacher's.

    A divergence needs both softmax normalizers before any of its terms, and its own sum before its gradient. To compute
    each logit only once, rows are processed in blocks whose tiles fit in `keep_bytes`, and each block's gradient is
    computed in the forward pass. That is why the rows' loss weights are arguments.
    """
    weight = student[0][1]
    row_bytes = 4 * len(weight) * (2 if teacher else 1)
    max_rows = max(1, (default_keep_bytes(weight) if keep_bytes is None else keep_bytes) // row_bytes)
    rows = math.ceil(len(labels) / max(1, math.ceil(len(labels) / max_rows)))
    inputs = _CompareInputs(
        teacher=teacher,
        labels=labels.long().contiguous(),
        weights=torch.stack([nll_weights, divergence_weights]).float(),
        divergence=divergence,
        blocks=[slice(start, start + rows) for start in range(0, len(labels), max(1, rows))],
        tiling=Tiling.of(weight, rows=rows, kept_columns=len(weight), vocab_size=vocab_size, group=group, tiles=tiles),
        grad_enabled=torch.is_grad_enabled(),
        caps=caps,
    )
    return Comparison(*_Compare.apply(inputs, *(tensor for factor in student for tensor in factor)))


@dataclass(frozen=True)
class _CompareInputs:
    teacher: Factors | None
    labels: Tensor
    weights: Tensor  # [2, rows]: loss weights of the negative log-likelihood and of the divergence
    divergence: Divergence
    blocks: list[slice]
    tiling: Tiling
    grad_enabled: bool
    caps: tuple[float | None, float | None]


class _Compare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: _CompareInputs, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        student, needs_grad = list(zip(tensors[::2], tensors[1::2], strict=True)), ctx.needs_input_grad[1:]
        ctx.gradients = None
        if inputs.grad_enabled and any(needs_grad):
            ctx.gradients = Gradients(student, needs_grad, inputs.tiling, in_blocks=len(inputs.blocks) > 1)
        values = torch.zeros_like(inputs.weights)
        for block in inputs.blocks:
            values[:, block] = _compare_block(inputs, student, block, ctx.gradients)
        nll, divergences = values[0].clone(), values[1].clone()
        ctx.mark_non_differentiable(nll, divergences)
        return (inputs.weights * values).sum(), nll, divergences

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("compare_tokens supports only one backward pass. Call it again to run another.")
        return None, *gradients.finish(upstream)


def _compare_block(inputs: _CompareInputs, factors: Factors, block: slice, gradients: Gradients | None) -> Tensor:
    """Each row's negative log-likelihood and divergence, as [2, rows]. Accumulates into `gradients`, if given."""
    tiling, labels, (nll_weights, weights) = inputs.tiling, inputs.labels[block], inputs.weights[:, block]
    student = Logits([(hidden[block], weight) for hidden, weight in factors], tiling, cap=inputs.caps[0])
    stats = student.softmax_stats(labels)
    sums, pulls = stats.new_zeros(2, len(labels)), {}
    if inputs.teacher:
        teacher = Logits([(hidden[block], weight) for hidden, weight in inputs.teacher], tiling, cap=inputs.caps[1])
        both_stats = torch.stack([stats, teacher.softmax_stats(labels)])
        pulls = teacher.kept
        for start, tile in student.kept.items():
            tiling.tiles.compare(tile, pulls[start], both_stats, sums, inputs.divergence)
        tiling.all_reduce(sums)

    scales = torch.stack([nll_weights - weights * sums[1], weights, -nll_weights])
    if gradients is not None:
        for span in tiling.spans:
            tile, first_column = student.take(span), tiling.offset + span.start
            if inputs.teacher:
                tile = tiling.tiles.blend(tile, pulls.pop(span.start), labels, scales, first_column, student.dtype)
            else:
                tile = tiling.tiles.gradient(tile, labels, stats, scales[2], first_column, student.dtype)
            gradients.add(student, tile, span, first_row=block.start)
    return torch.stack([-label_logprobs(stats), sums[0]])
