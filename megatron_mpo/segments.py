"""The attention pattern of a packed micro-batch, and the calls of a flash kernel that it comes to."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.uploads import upload


@dataclass(frozen=True)
class Part:
    """One variable-length call of a flash kernel, in which the nth run of queries attends to the nth run of keys.

    A call has no way to skip tokens. So the queries between two runs get a run with no keys, and the keys between two
    runs get a run with no queries. What a kernel writes for those is never read.
    """

    queries: slice  # of the micro-batch's tokens, as is `keys`
    keys: slice
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    causal: bool
    cu_seqlens_q: Tensor  # [runs + 1] int32
    cu_seqlens_k: Tensor
    query_rows: Tensor  # the indices within `queries` of those that have keys
    key_rows: Tensor  # the indices within `keys` of those that have queries

    @classmethod
    def of(cls, readers: Mapping[range, range], *, causal: bool) -> Self:
        """`readers` gives each run of keys the queries that attend to it. Both must ascend."""
        (first_keys, first_queries), runs = next(iter(readers.items())), []
        query_end, key_end = first_queries.start, first_keys.start
        for keys, queries in readers.items():
            if queries.start < query_end or keys.start < key_end:
                raise ValueError("the segments are not in depth-first order")
            runs += [(queries.start - query_end, 0), (0, keys.start - key_end), (len(queries), len(keys))]
            query_end, key_end = queries.stop, keys.stop
        query_lengths, key_lengths = zip(*filter(any, runs), strict=True)
        return cls(
            slice(first_queries.start, query_end),
            slice(first_keys.start, key_end),
            query_lengths,
            key_lengths,
            causal,
            _offsets(query_lengths),
            _offsets(key_lengths),
            _rows(list(readers.values())),
            _rows(list(readers)),
        )

    def to(self, device: torch.device) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, **{name: upload(each, device) for name, each in tensors.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Segments:
    """Consecutive spans of tokens, which form prefix trees of any depth.

    A segment attends to itself, to its *prefix*, which is the beginning of an earlier segment, and to all that comes
    before that prefix on its path from the root. So a node shares a segment with its first child, and the other
    children follow in depth-first order.
    """

    query_lengths: tuple[int, ...]
    prefixes: tuple[range, ...]  # empty for a root
    own: Part  # each segment against itself
    levels: tuple[Part, ...]  # for each depth, its nodes against their descendants in later segments

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: Sequence[range] = (), *, causal: bool) -> Self:
        prefixes = tuple(prefixes) or (range(0),) * len(lengths)
        spans = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))
        own = Part.of({span: span for span in spans if span}, causal=causal)
        levels = (Part.of(readers, causal=False) for readers in _readers_by_depth(spans, prefixes))
        return cls(tuple(lengths), prefixes, own, tuple(levels))

    def to(self, device: torch.device) -> Self:
        return dataclasses.replace(self, own=self.own.to(device), levels=tuple(each.to(device) for each in self.levels))


def _readers_by_depth(spans: Sequence[range], prefixes: Sequence[range]) -> list[dict[range, range]]:
    """For each depth, each node's tokens and those of the later segments that attend to them."""
    forks = collections.defaultdict(set)  # by a segment's start, the ends of its nodes
    for prefix in filter(None, prefixes):
        forks[prefix.start].add(prefix.stop)
    paths: dict[int, list[range]] = {}  # by a segment's start, the nodes that it attends to
    ends: dict[int, int] = {}
    levels: dict[int, dict[range, range]] = collections.defaultdict(dict)
    for span, prefix in zip(spans, prefixes, strict=True):
        path = []
        if prefix:
            if prefix.stop > ends.get(prefix.start, 0):
                raise ValueError(f"the prefix {prefix} is not the beginning of an earlier segment")
            bounds = [prefix.start, *sorted(end for end in forks[prefix.start] if end <= prefix.stop)]
            path = [*paths[prefix.start], *itertools.starmap(range, itertools.pairwise(bounds))]
        paths[span.start], ends[span.start] = path, span.stop
        for depth, node in enumerate(path):
            earlier = levels[depth].get(node, range(span.start, span.start))
            if earlier.stop != span.start:
                raise ValueError("the segments are not in depth-first order")
            levels[depth][node] = range(earlier.start, span.stop)
    return list(levels.values())


def _offsets(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _rows(spans: Sequence[range]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.arange(span.start, span.stop) for span in spans]) - spans[0].start)
