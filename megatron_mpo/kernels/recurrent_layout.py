"""A packed micro-batch as a recurrence sees it: sequences, each of which starts afresh or continues another."""

import bisect
import collections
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
    """A micro-batch's segments, cut wherever a later one branches off. Those of one depth can be scanned together."""

    def __init__(self, segments: Segments) -> None:
        self._device = segments.own.cu_seqlens_q.device
        self.lengths: list[int] = []  # of the sequences, in the order of their tokens
        self.parents: list[int | None] = []  # for each sequence, the one that it continues
        by_depth, depths = collections.defaultdict(list), dict[int | None, int]({None: -1})
        ending_at: dict[int, int] = {}
        forks = sorted({prefix.stop for prefix in segments.prefixes if prefix})
        start = 0
        for length, prefix in zip(segments.query_lengths, segments.prefixes, strict=True):
            parent = ending_at[prefix.stop] if prefix else None
            inside = forks[bisect.bisect_right(forks, start) : bisect.bisect_left(forks, start + length)]
            for stop in (*inside, start + length) if length else ():
                seq = ending_at[stop] = len(self.lengths)
                self.lengths.append(stop - start)
                self.parents.append(parent)
                depths[seq] = depths[parent] + 1
                by_depth[depths[seq]].append(seq)
                start, parent = stop, seq
        self.levels: list[list[int]] = list(by_depth.values())  # the sequences of each depth
        self._edges: dict[int, Edges] = {}

    @functools.cached_property
    def level_seqs(self) -> list[VarlenSeqs]:
        return [VarlenSeqs.of([self.lengths[seq] for seq in level], self._device) for level in self.levels]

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
