"""Random prefix trees, and which keys the calls of a `Segments` let each query see."""

import itertools
import random

import torch

from megatron_mpo.segments import Segments


def random_forest(seed, *, depth, longest=90):
    """Trees up to `depth` nodes deep, as `Segments` and as a mask that is worked out from the nodes alone."""
    rng, lengths, prefixes, paths = random.Random(seed), [], [], []

    def grow(path, prefix, level, *, is_full):
        """`prefix` is None for a first child, which continues its parent's segment."""
        if prefix is not None:
            lengths.append(0)
            prefixes.append(prefix)
        start, size = len(paths) - lengths[-1], rng.choice([1, 2, rng.randint(3, longest), rng.randint(3, longest)])
        lengths[-1] += size
        for _ in range(size):
            paths.append(path := [*path, len(paths)])
        own = range(start, len(paths))
        children = 0 if level == depth else rng.randint(2 if is_full else 0, 3)
        for number in range(children):
            grow(path, own if number else None, level + 1, is_full=is_full and number == children - 1)

    for tree in range(3):
        grow([], range(0), 1, is_full=tree == 1)
    mask = torch.zeros(len(paths), len(paths), dtype=torch.bool)
    for token, path in enumerate(paths):
        mask[token, path] = True
    return Segments.of(lengths, prefixes, causal=True), mask


def visible_keys(segments):
    """[queries, keys]: in how many of the calls each pair meets."""
    tokens = sum(segments.query_lengths)
    counts = torch.zeros(tokens, tokens, dtype=torch.long)
    for part in (segments.own, *segments.levels):
        queries, keys = (itertools.pairwise(each.tolist()) for each in (part.cu_seqlens_q, part.cu_seqlens_k))
        for rows, columns in zip(queries, keys, strict=True):
            block = counts[part.queries, part.keys][slice(*rows), slice(*columns)]
            block += torch.ones_like(block).tril() if part.causal else 1
    return counts
