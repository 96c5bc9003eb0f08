"""What every fused head shares: logits made, folded and differentiated one tile at a time.

A tile is some rows by a run of the vocabulary, so each slice of the weight is read once per product and its
gradient is written once. Logits are float32 whatever the inputs are.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.kernels import memory
from megatron_mpo.kernels.head_cpp import CppTiles
from megatron_mpo.kernels.head_torch import TorchTiles

MIB = 2**20
# A CPU's tile stays in its cache between the product and the pass over it. A GPU's keeps the products large.
TILE_BYTES = {"cpu": 8 * MIB, "cuda": 512 * MIB}
# A tile that is kept leaves the cache anyway, and a wider one wastes less in each product.
KEPT_TILE_BYTES = {"cpu": memory.SLAB_BYTES, "cuda": 512 * MIB}
KEEP_BYTES = {"cpu": 640 * MIB, "cuda": 4096 * MIB}
COLUMN_MULTIPLE = 256

Factors = Sequence[tuple[Tensor, Tensor]]
"""Logits as a sum of products, each of hidden states [rows, width] and this rank's weight [columns, width]."""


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


def default_keep_bytes(like: Tensor) -> int:
    return KEEP_BYTES["cuda" if like.is_cuda else "cpu"]


@dataclass(frozen=True)
class Tiling:
    spans: list[slice]  # each tile's rows of this rank's weight
    kept_end: int  # the tiles up to here are kept once they are made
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
        def cut(start: int, stop: int, tile_bytes: dict[str, int]) -> list[slice]:
            column_bytes = 4 * max(rows, weight.shape[1])  # a slice of the weight may be copied to float32 too
            columns = tile_bytes["cuda" if weight.is_cuda else "cpu"] // column_bytes
            width = max(1, columns // COLUMN_MULTIPLE) * COLUMN_MULTIPLE
            return [slice(first, min(first + width, stop)) for first in range(start, stop, width)]

        offset = 0 if group is None else group.rank() * len(weight)
        end = max(0, min(len(weight), vocab_size - offset)) if rows else 0
        kept_end = end if kept_columns >= end else kept_columns - kept_columns % COLUMN_MULTIPLE
        return cls(
            spans=cut(0, kept_end, KEPT_TILE_BYTES) + cut(kept_end, end, TILE_BYTES),
            kept_end=kept_end,
            end=end,
            offset=offset,
            group=group if group is not None and group.size() > 1 else None,
            tiles=tiles or tiles_for(weight.device.type),
        )

    def sum_over_ranks(self, part: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None:
            dist.all_reduce(part, operation, group=self.group)
        return part


class Logits:
    """`kept` holds tiles that were made already, by their first column."""

    def __init__(self, factors: Factors, tiling: Tiling, kept: dict[int, Tensor] | None = None) -> None:
        self.factors = [(_operand(hidden), weight) for hidden, weight in factors]
        self.tiling, self.kept = tiling, {} if kept is None else kept
        self.dtype = self.factors[0][0].dtype  # in which the products want a tile's gradient

    def fold(self, labels: Tensor, *, visit: Callable[[Tensor, int], None] | None = None) -> Tensor:
        """The whole vocabulary's `stats`. `visit` is shown each tile."""
        tiling = self.tiling
        stats = labels.new_zeros(4, len(labels), dtype=torch.float32)
        stats[0] = torch.finfo(torch.float32).min
        for span in tiling.spans:
            tile = self._make(span)
            tiling.tiles.fold(tile, labels, stats, tiling.offset + span.start)
            if visit:
                visit(tile, tiling.offset + span.start)
            if span.stop <= tiling.kept_end:
                self.kept[span.start] = tile
            del tile
        if tiling.group is not None:
            peak = tiling.sum_over_ranks(stats[0].clone(), dist.ReduceOp.MAX)
            shrink = (stats[0] - peak).exp()
            stats[0] = peak
            stats[1] *= shrink
            stats[2] *= shrink.square()
            tiling.sum_over_ranks(stats[1:])
        return stats

    def take(self, span: slice) -> Tensor:
        """A tile to overwrite, so a kept one is not found a second time."""
        return self.kept.pop(span.start) if span.start in self.kept else self._make(span)

    def _make(self, span: slice) -> Tensor:
        like = self.factors[0][0]
        tile = memory.recycled((len(like), span.stop - span.start), torch.float32, like.device)
        for number, (rows, weight) in enumerate(self.factors):
            _product(rows, _operand(weight[span]).T, out=tile, add=number > 0)
        return tile


def label_logprobs(stats: Tensor) -> Tensor:
    peak, mass, _, picked = stats
    return picked - peak - mass.log()


class Gradients:
    """Of each hidden state and weight in `factors` that is `wanted`. With `in_blocks`, the rows come in several."""

    def __init__(self, factors: Factors, wanted: Sequence[bool], tiling: Tiling, *, in_blocks: bool = False) -> None:
        self._tiling, self._dtypes = tiling, [tensor.dtype for factor in factors for tensor in factor]
        self._of_hidden = [
            hidden.new_zeros(hidden.shape, dtype=torch.float32) if is_wanted else None
            for (hidden, _), is_wanted in zip(factors, wanted[::2], strict=True)
        ]
        self._of_weight = [
            memory.fresh(weight.shape, torch.float32 if in_blocks else weight.dtype, weight.device)
            if is_wanted
            else None
            for (_, weight), is_wanted in zip(factors, wanted[1::2], strict=True)
        ]

    def add(self, logits: Logits, tile: Tensor, span: slice, *, first_row: int = 0) -> None:
        """`tile` is the gradient of that tile of `logits`."""
        for (rows, weight), of_hidden, of_weight in zip(logits.factors, self._of_hidden, self._of_weight, strict=True):
            if of_hidden is not None:
                _product(tile, _operand(weight[span]), out=of_hidden[first_row : first_row + len(rows)], add=True)
            if of_weight is not None and of_weight.dtype in (rows.dtype, torch.float32):
                _product(tile.T, rows, out=of_weight[span], add=first_row > 0)
            elif of_weight is not None:
                of_weight[span] = tile.T @ rows

    def finish(self, scale: Tensor | None = None) -> list[Tensor | None]:
        """In the order of the factors' tensors."""
        found: list[Tensor | None] = []
        for of_hidden, of_weight in zip(self._of_hidden, self._of_weight, strict=True):
            if of_weight is not None:
                of_weight[self._tiling.end :] = 0
            found += [None if of_hidden is None else self._tiling.sum_over_ranks(of_hidden), of_weight]
        return [
            None if each is None else (each if scale is None else each.mul_(scale)).to(dtype)
            for each, dtype in zip(found, self._dtypes, strict=True)
        ]


def _operand(tensor: Tensor) -> Tensor:
    """Only on a GPU does torch multiply half-precision matrices into float32."""
    return tensor if tensor.is_cuda else tensor.float()


def _product(left: Tensor, right: Tensor, *, out: Tensor, add: bool) -> None:
    """Autocast leaves a product with `out` alone."""
    widen: dict[str, Any] = {} if left.dtype == out.dtype else {"out_dtype": out.dtype}
    if add:
        torch.addmm(out, left, right, out=out, **widen)
    else:
        torch.mm(left, right, out=out, **widen)
