"""The tiling that the fused heads share: logits are computed, reduced and differentiated one tile at a time.

A tile is some rows by a slice of the vocabulary, so each slice of the weight is read once per GEMM and its gradient
is written once. Logits are float32 whatever the inputs' dtype.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.kernels import backends, memory
from megatron_mpo.kernels.gemm import gemm, operand
from megatron_mpo.kernels.head_tiles import CppTiles, TorchTiles

Cap = Tensor | float | None
"""Logits become cap x tanh(logits / cap). A tensor has one for each row, as [rows, 1]."""

MIB = 2**20
# On a CPU, a tile stays in cache between its GEMM and the kernel that reads it. On a GPU, large tiles keep GEMMs large.
TILE_BYTES = {"cpu": 8 * MIB, "cuda": 512 * MIB}
# A tile that is kept for the backward pass leaves the cache anyway, and a wider one makes each GEMM more efficient.
KEPT_TILE_BYTES = {"cpu": memory.SLAB_BYTES, "cuda": 512 * MIB}
KEEP_BYTES = {"cpu": 640 * MIB, "cuda": 4096 * MIB}
COLUMN_MULTIPLE = 256

Factors = Sequence[tuple[Tensor, Tensor]]
"""Logits as a sum of GEMMs, each of hidden states [rows, width] and this rank's weight [columns, width]."""


@functools.cache
def tiles_for(device_type: str) -> TorchTiles:
    """The fastest backend for the device. Warns if it has to fall back to plain torch."""
    if device_type == "cpu":
        return CppTiles() if backends.extension() else TorchTiles()
    reason = f"there is no kernel for {device_type}"
    if device_type == "cuda":
        try:
            from megatron_mpo.kernels.head_triton import TritonTiles

            return TritonTiles()
        except ImportError as error:
            reason = f"its kernel did not load ({error}). Install Triton"
    warnings.warn(f"The fused LM head runs on plain torch, which is slower, because {reason}.", stacklevel=2)
    return TorchTiles()


def default_keep_bytes(like: Tensor) -> int:
    return KEEP_BYTES["cuda" if like.is_cuda else "cpu"]


@dataclass(frozen=True)
class Tiling:
    """How this rank's shard of the vocabulary is split into tiles."""

    spans: list[slice]  # each tile's rows of this rank's weight
    kept_end: int  # tiles up to this column are kept for the gradient, and the rest are recomputed
    end: int  # rows of the weight from here on are not used
    offset: int  # where this rank's weight starts in the vocabulary
    group: dist.ProcessGroup | None
    tiles: TorchTiles

    @classmethod
    def of(
        cls,
        weight: Tensor,
        *,
        rows: int,
        kept_columns: int,
        vocab_size: int,
        group: dist.ProcessGroup | None,
        tiles: TorchTiles | None,
    ) -> Self:
        def split(start: int, stop: int, tile_bytes: dict[str, int]) -> list[slice]:
            column_bytes = 4 * max(rows, weight.shape[1])  # a slice of the weight may be copied to float32 too
            columns = tile_bytes["cuda" if weight.is_cuda else "cpu"] // column_bytes
            width = max(1, columns // COLUMN_MULTIPLE) * COLUMN_MULTIPLE
            return [slice(first, min(first + width, stop)) for first in range(start, stop, width)]

        offset = 0 if group is None else group.rank() * len(weight)
        end = max(0, min(len(weight), vocab_size - offset)) if rows else 0
        kept_end = end if kept_columns >= end else kept_columns - kept_columns % COLUMN_MULTIPLE
        return cls(
            spans=split(0, kept_end, KEPT_TILE_BYTES) + split(kept_end, end, TILE_BYTES),
            kept_end=kept_end,
            end=end,
            offset=offset,
            group=group if group is not None and group.size() > 1 else None,
            tiles=tiles or tiles_for(weight.device.type),
        )

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, operation, group=self.group)
        return tensor


class Logits:
    """This rank's logits, computed one tile at a time. `kept` holds tiles already computed, by their first column."""

    def __init__(
        self, factors: Factors, tiling: Tiling, kept: dict[int, Tensor] | None = None, *, cap: Cap = None
    ) -> None:
        self.factors = [(operand(hidden), weight) for hidden, weight in factors]
        self.tiling, self.kept, self.cap = tiling, {} if kept is None else kept, cap
        self.dtype = self.factors[0][0].dtype  # the dtype that the backward GEMMs need a tile's gradient in

    def softmax_stats(self, labels: Tensor, *, visit: Callable[[Tensor, int], None] | None = None) -> Tensor:
        """Compute the softmax statistics over the whole vocabulary. `visit` gets each tile and its first column."""
        tiling = self.tiling
        stats = labels.new_zeros(4, len(labels), dtype=torch.float32)
        stats[0] = torch.finfo(torch.float32).min
        for span in tiling.spans:
            tile = self._compute(span)
            tiling.tiles.fold(tile, labels, stats, tiling.offset + span.start)
            if visit:
                visit(tile, tiling.offset + span.start)
            if span.stop <= tiling.kept_end:
                self.kept[span.start] = tile
            del tile
        if tiling.group is not None:
            row_max = tiling.all_reduce(stats[0].clone(), dist.ReduceOp.MAX)
            shrink = (stats[0] - row_max).exp()
            stats[0] = row_max
            stats[1] *= shrink
            stats[2] *= shrink.square()
            tiling.all_reduce(stats[1:])
        return stats

    def take(self, span: slice) -> Tensor:
        """A tile that the caller may overwrite. A kept tile is removed from `kept`, so that it is not used again."""
        return self.kept.pop(span.start) if span.start in self.kept else self._compute(span)

    def _compute(self, span: slice) -> Tensor:
        like = self.factors[0][0]
        tile = memory.pooled_empty((len(like), span.stop - span.start), torch.float32, like.device)
        for index, (hidden, weight) in enumerate(self.factors):
            gemm(hidden, operand(weight[span]).T, out=tile, add=index > 0)
        return tile if self.cap is None else tile.div_(self.cap).tanh_().mul_(self.cap)

    def before_cap(self, gradient: Tensor, span: slice) -> Tensor:
        """The gradient of a tile's GEMM, from that of its logits. Under a cap it computes the tile once more."""
        if self.cap is None:
            return gradient
        return gradient.mul_(self._compute(span).div_(self.cap).square_().neg_().add_(1))


def label_logprobs(stats: Tensor) -> Tensor:
    row_max, sum_exp, _, picked = stats
    return picked - row_max - sum_exp.log()


class Gradients:
    """Accumulates, tile by tile, the gradients of the hidden states and weights in `factors`.

    `needs_grad` has a flag for each of those tensors. `in_blocks` says that the rows will come in several blocks.
    """

    def __init__(
        self, factors: Factors, needs_grad: Sequence[bool], tiling: Tiling, *, in_blocks: bool = False
    ) -> None:
        self._tiling, self._dtypes = tiling, [tensor.dtype for factor in factors for tensor in factor]
        self._hidden_grads = [
            hidden.new_zeros(hidden.shape, dtype=torch.float32) if is_needed else None
            for (hidden, _), is_needed in zip(factors, needs_grad[::2], strict=True)
        ]
        self._weight_grads = [
            memory.empty(weight.shape, torch.float32 if in_blocks else weight.dtype, weight.device)
            if is_needed
            else None
            for (_, weight), is_needed in zip(factors, needs_grad[1::2], strict=True)
        ]

    def add(self, logits: Logits, tile: Tensor, span: slice, *, first_row: int = 0) -> None:
        """Backpropagate `tile`, which is the gradient of the columns `span` of `logits`."""
        tile = logits.before_cap(tile, span)
        for (hidden, weight), hidden_grad, weight_grad in zip(
            logits.factors, self._hidden_grads, self._weight_grads, strict=True
        ):
            if hidden_grad is not None:
                gemm(tile, operand(weight[span]), out=hidden_grad[first_row : first_row + len(hidden)], add=True)
            if weight_grad is not None and weight_grad.dtype in (hidden.dtype, torch.float32):
                gemm(tile.T, hidden, out=weight_grad[span], add=first_row > 0)
            elif weight_grad is not None:
                weight_grad[span] = tile.T @ hidden

    def finish(self, scale: Tensor | None = None) -> list[Tensor | None]:
        """The finished gradients, times `scale`, in the order of the factors' tensors."""
        grads: list[Tensor | None] = []
        for hidden_grad, weight_grad in zip(self._hidden_grads, self._weight_grads, strict=True):
            if weight_grad is not None:
                weight_grad[self._tiling.end :] = 0
            grads += [None if hidden_grad is None else self._tiling.all_reduce(hidden_grad), weight_grad]
        return [
            None if grad is None else (grad if scale is None else grad.mul_(scale)).to(dtype)
            for grad, dtype in zip(grads, self._dtypes, strict=True)
        ]
