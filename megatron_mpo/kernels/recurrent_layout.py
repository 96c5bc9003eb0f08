"""A packed micro-batch as a recurrence sees it: sequences, each of which starts afresh or continues a trunk."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.segments import Segments
from megatron_mpo.uploads import upload

CHUNK = 64  # the tokens that a chunked recurrence takes at once


@dataclass(frozen=True)
class VarlenSeqs:
    """Sequences laid end to end, none of them empty."""

    lengths: tuple[int, ...]
    cu_seqlens_cpu: Tensor  # [sequences + 1]
    cu_seqlens: Tensor  # the same, on the device
    chunk_indices: Tensor  # [chunks, 2] each chunk's sequence, and its number in that sequence

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        bounds = torch.tensor([0, *itertools.accumulate(lengths)])
        chunks = [(seq, start // CHUNK) for seq, length in enumerate(lengths) for start in range(0, length, CHUNK)]
        on_device = (upload(each, device) for each in (bounds, torch.tensor(chunks)))
        return cls(tuple(lengths), bounds, *on_device)


@dataclass(frozen=True)
class Edges:
    """The first tokens of every sequence, whose window of a causal convolution is not the rows just before them."""

    rows: Tensor  # [edges]
    windows: Tensor  # [edges, width] the rows in each one's window, oldest first
    is_inside: Tensor  # [edges, width, 1] false before the start of its sample


class RecurrentLayout:
    """The trunks and branches of a micro-batch. A segment's prefix is a trunk, and what follows that is a branch.

    Padding, and a prompt with one response, are trunks without branches.
    """

    def __init__(self, segments: Segments) -> None:
        assert len(segments.levels) <= 1, "a branch has no branches of its own here"
        self._device = segments.own.cu_seqlens_q.device
        self.lengths: list[int] = []  # of the sequences, in the order of their tokens
        self.parents: list[int | None] = []  # for each sequence, the one that it continues
        trunk_lengths = {prefix.start: len(prefix) for prefix in segments.prefixes if prefix}
        trunk_at: dict[int, int] = {}
        start = 0
        for length, prefix in zip(segments.query_lengths, segments.prefixes, strict=True):
            if prefix:
                self._add(length, trunk_at[prefix.start])
            else:  # a trunk shares its segment with its first branch
                trunk_at[start], trunk = len(self.lengths), trunk_lengths.get(start, length)
                self._add(trunk, None)
                self._add(length - trunk, trunk_at[start])
            start += length
        self.trunks = [seq for seq, parent in enumerate(self.parents) if parent is None]
        self.branches = {seq: parent for seq, parent in enumerate(self.parents) if parent is not None}
        self._edges: dict[int, Edges] = {}

    def _add(self, length: int, parent: int | None) -> None:
        if length:
            self.lengths.append(length)
            self.parents.append(parent)

    @functools.cached_property
    def trunk_seqs(self) -> VarlenSeqs:
        return VarlenSeqs.of([self.lengths[seq] for seq in self.trunks], self._device)

    @functools.cached_property
    def branch_seqs(self) -> VarlenSeqs:
        return VarlenSeqs.of([self.lengths[seq] for seq in self.branches], self._device)

    def windows(self, width: int) -> np.ndarray:
        """[tokens, width] each token's row and those before it on its path, oldest first. -1 is before its sample."""
        ends = np.cumsum(self.lengths)
        before = np.append(np.arange(-1, ends[-1] - 1), -1)
        before[ends - self.lengths] = [-1 if parent is None else ends[parent] - 1 for parent in self.parents]
        columns = [np.arange(ends[-1])]
        for _ in range(width - 1):
            columns.insert(0, before[columns[0]])
        return np.stack(columns, axis=1)

    def edges(self, width: int) -> Edges:
        if width not in self._edges:
            windows = self.windows(width)
            rows = np.flatnonzero((windows[:, 0] < 0) | (np.diff(windows) != 1).any(1))
            arrays = rows, windows[rows].clip(min=0), windows[rows, :, None] >= 0
            self._edges[width] = Edges(*(upload(torch.from_numpy(each), self._device) for each in arrays))
        return self._edges[width]
