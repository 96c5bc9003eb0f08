"""Mappings from Megatron parameters to slices of Hugging Face tensors.

A mapping yields `Chunk`s: views of a parameter, each with its offsets in a stored tensor. Loading fills the views
and saving reads them, so one table serves both directions, for weights and optimizer state, on any parallel layout.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorInfo:
    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorInfo":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Chunk:
    """A box (a rectangular slice) of the stored tensor `name`. It starts at `offsets`, and `data` holds its values."""

    name: str
    offsets: Shape
    data: Tensor

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.data.shape, strict=True))

    def renamed(self, name: str) -> "Chunk":
        return dataclasses.replace(self, name=name)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a Hugging Face checkpoint, or one expert's matrix in a stack of them."""

    name: str
    shape: Shape  # in the parameter's orientation, and for a single expert
    parts: int | Shape = 1  # how many equal row ranges it fuses, such as 3 for q, k and v; or each range's length
    expert: tuple[int, int] | None = None  # the expert's index, and the number of experts in the stack
    transposed: bool = False

    @property
    def stored_shape(self) -> Shape:
        shape = self.shape[::-1] if self.transposed else self.shape
        return shape if self.expert is None else (self.expert[1], *shape)

    def part_lengths(self, dim: int) -> Shape:
        return (self.shape[dim] // self.parts,) * self.parts if isinstance(self.parts, int) else self.parts

    def chunk(self, offsets: Shape, data: Tensor) -> Chunk:
        if self.transposed:
            offsets, data = offsets[::-1], data.T
        if self.expert is not None:
            offsets, data = (self.expert[0], *offsets), data[None]
        return Chunk(self.name, offsets, data)


@dataclass(frozen=True)
class WeightMapping:
    """How one parameter is assembled from stored tensors and sharded over ranks.

    Each part of each source is split into `groups` blocks, the blocks are interleaved, and each rank gets an equal
    slice. If the ranks do not divide the result, as with a vocabulary, the last slices end in padding.
    """

    sources: tuple[StoredTensor, ...]
    dim: int | None = None  # the sharded dimension; None if the parameter is replicated
    groups: int | None = None  # by default one for each rank

    def chunks(self, data: Tensor, *, rank: int, ranks: int, offsets: Shape | None = None) -> Iterator[Chunk]:
        """The chunks of a rank's parameter `data`, or of the box of that parameter that starts at `offsets`."""
        offsets = offsets or (0,) * data.ndim
        if self.dim is None:
            yield self.sources[0].chunk(offsets, data)
            return
        dim = self.dim
        first = rank * self.local_shape(ranks)[dim] + offsets[dim]
        for source, source_start, start, length in self.blocks(dim, ranks):
            low, high = max(start, first), min(start + length, first + data.shape[dim])
            if low < high:
                source_offsets = (*offsets[:dim], source_start + low - start, *offsets[dim + 1 :])
                yield source.chunk(source_offsets, data.narrow(dim, low - first, high - low))

    def renamed(self, names: Mapping[str, str]) -> "WeightMapping":
        """The same mapping, with each source that `names` lists under its new name."""
        sources = (dataclasses.replace(each, name=names.get(each.name, each.name)) for each in self.sources)
        return dataclasses.replace(self, sources=tuple(sources))

    def local_shape(self, ranks: int) -> Shape:
        shape = list(self.sources[0].shape)
        if self.dim is not None:
            shape[self.dim] = math.ceil(sum(source.shape[self.dim] for source in self.sources) / ranks)
        return tuple(shape)

    def blocks(self, dim: int, ranks: int) -> Iterator[tuple[StoredTensor, int, int, int]]:
        """Yield each block's source, its offset there, its offset in the interleaved tensor, and its length."""
        parts = [
            (source, sum(source.part_lengths(dim)[:number]), length)
            for source in self.sources
            for number, length in enumerate(source.part_lengths(dim))
        ]
        groups = 1 if len(parts) == 1 else self.groups or ranks
        start = 0
        for group in range(groups):
            for source, part_start, part_length in parts:
                length = part_length // groups
                yield source, part_start + group * length, start, length
                start += length


WeightMappings = dict[str, WeightMapping]
"""A model's weight rules: the mapping of each parameter, by the parameter's name."""


def whole(name: str, *shape: int) -> WeightMapping:
    """A mapping that replicates the stored tensor `name` on every tensor-parallel rank."""
    return WeightMapping((StoredTensor(name, shape),))


def split(name: str, *shape: int, dim: int) -> WeightMapping:
    """A mapping that shards the stored tensor `name` along `dim` over the tensor-parallel ranks."""
    return WeightMapping((StoredTensor(name, shape),), dim)


def under(module: str, rules: WeightMappings) -> WeightMappings:
    """Prefix the parameter names in `rules` with the submodule `module`."""
    return {f"{module}.{name}": mapping for name, mapping in rules.items()}


@dataclass(frozen=True)
class Shard:
    """A parameter on this rank, with its mapping. One that stacks several experts' matrices has one for each."""

    parameter: torch.nn.Parameter
    mapping: WeightMapping  # of a stack, the first
    rank: int
    ranks: int
    stacked: tuple[WeightMapping, ...] = ()

    @property
    def is_padded(self) -> bool:
        return sum(chunk.data.numel() for chunk in self.chunks()) < self.parameter.numel()

    def chunks(self, data: Tensor | None = None) -> Iterator[Chunk]:
        """The chunks of the parameter, or of another tensor `data` of its shape."""
        return self._chunks_of_box(self.parameter.data if data is None else data, (0,) * self.parameter.ndim)

    def flat_chunks(self, flat: Tensor, start: int) -> Iterator[Chunk]:
        """The chunks of a slice of the flattened parameter, which is how the distributed optimizer holds its state."""
        for offsets, box in _boxes(flat, start, self.parameter.shape):
            yield from self._chunks_of_box(box, offsets)

    def _chunks_of_box(self, box: Tensor, offsets: Shape) -> Iterator[Chunk]:
        if self.stacked:
            for mapping, matrix in zip(self.stacked[offsets[0] :], box, strict=False):
                yield from mapping.chunks(matrix, rank=self.rank, ranks=self.ranks, offsets=offsets[1:])
        else:
            yield from self.mapping.chunks(box, rank=self.rank, ranks=self.ranks, offsets=offsets)


def _boxes(flat: Tensor, start: int, shape: Sequence[int]) -> Iterator[tuple[Shape, Tensor]]:
    """Split a slice of a flattened tensor into boxes: a partial row, whole rows, and another partial row."""
    stride = math.prod(shape[1:])
    while len(flat):
        row, within = divmod(start, stride)
        if within == 0 and len(flat) >= stride:
            taken = len(flat) - len(flat) % stride
            yield (row, *[0] * (len(shape) - 1)), flat[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(flat), stride - within)
            for offsets, box in _boxes(flat[:taken], within, shape[1:]):
                yield (row, *offsets), box[None]
        flat, start = flat[taken:], start + taken
