"""Find what misleads preference training in data that is otherwise usable, as lines of text for `check-data`."""

import math
from collections.abc import Iterator

import numpy as np

from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.dataset import Selection
from megatron_mpo.data.selecting import Keys, distinct
from megatron_mpo.records import ExampleKind

BIASED_ACCURACY = 0.7  # of a judge that sees only the lengths
BIASED_DEVIATIONS = 3  # from a fair coin, so that a small source does not warn by chance
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


def length_bias(selection: Selection, *, listed: int) -> Iterator[str]:
    """How often and by how much the chosen completion is longer, in an epoch and in each source's part of it."""
    catalog, indices = selection.catalog, np.sort(selection.train.indices)
    if not len(indices):
        return
    lengths = catalog.summaries["responses"][indices]
    parts = [("all", slice(None))]
    for source in catalog.sources:
        span = catalog.span_of(source)
        start, stop = np.searchsorted(indices, (span.start, span.stop))
        if 0 < stop - start < len(indices):
            parts.append((source.name, slice(start, stop)))
    width, warnings = max(len(name) for name, _ in parts), []
    titles = ("pairs", "chosen longer", "chosen shorter", "mean chosen", "mean rejected", "median gap")
    yield " " * width + "".join(f"{title:>16}" for title in titles)
    for name, part in parts:
        gaps = lengths[part, 0] - lengths[part, 1]
        longer, shorter = np.count_nonzero(gaps > 0), np.count_nonzero(gaps < 0)
        shares = (f"{count:,} ({count / len(gaps):.0%})" for count in (longer, shorter))
        means = (f"{mean:,.1f}" for mean in lengths[part].mean(0))
        cells = f"{len(gaps):,}", *shares, *means, f"{np.median(gaps):+,g}"
        yield f"{name:<{width}}" + "".join(f"{cell:>16}" for cell in cells)
        excess = abs(longer - shorter)
        accuracy = (len(gaps) + excess) / (2 * len(gaps))  # a tie is half right
        if accuracy >= BIASED_ACCURACY and excess > BIASED_DEVIATIONS * math.sqrt(longer + shorter):
            which, sign = ("longer", 1) if longer > shorter else ("shorter", -1)
            where = "the data" if part == slice(None) else name
            biased = distinct(indices[part][sign * gaps > 0])
            warnings.append(
                f"WARNING: in {where}, always choosing the {which} response is {accuracy:.0%} right, so the model may "
                "learn length in place of quality. Balance the lengths, or see --ld-alpha."
            )
            warnings += _first(catalog, biased, listed=min(listed, 3))
    yield from warnings


def contradictions(selection: Selection, example_kind: ExampleKind, *, listed: int) -> Iterator[str]:
    """Pairs that another pair reverses, or unpaired responses that have both labels, under one prompt and its media."""
    catalog, summaries = selection.catalog, selection.catalog.summaries
    indices = distinct(np.concatenate([selection.train.indices, selection.valid.indices]))
    total = len(indices)
    is_pairs = example_kind is ExampleKind.PAIRS
    if is_pairs:  # completions that have prompts or images of their own compare those, and not the responses
        indices = indices[summaries["shared"][indices]]

    def mirrors(indices: np.ndarray, completions: np.ndarray) -> np.ndarray:
        # An unpaired example is a pair with one completion empty.
        is_undesirable = catalog.has(ExampleFlags.UNDESIRABLE, indices)[:, None]
        return _mirrors(summaries["prompt_key"][indices], np.where(is_undesirable, completions[:, ::-1], completions))

    # Only where the lengths are mirrored can the tokens be, and the summaries have the lengths.
    indices = indices[mirrors(indices, summaries["responses"][indices]) >= 0]
    cuts = summaries["responses"][indices, 0].tolist()
    hashes = (
        hash(completion.tobytes())
        for tokens, cut in zip(catalog.response_tokens(indices), cuts, strict=True)
        for completion in (tokens[:cut], tokens[cut:])
    )
    completions = np.fromiter(hashes, np.int64).reshape(-1, 2)
    partners = mirrors(indices, completions)
    found = np.flatnonzero((partners >= 0) & (completions[:, 0] != completions[:, 1]))
    other = "the two responses swapped" if is_pairs else "the same response under the other label"
    count = f"{len(found):,} of {total:,} examples have their prompt and media in another example, with {other}."
    yield f"WARNING: {count} Their gradients work against each other. Keep the right ones." if len(found) else count
    later = found[partners[found] < found]  # so that two that contradict each other are listed once
    yield from _first(catalog, indices[later], "contradicts", indices[partners[later]], listed=listed)


def overlapping(selection: Selection, *, listed: int) -> Iterator[str]:
    """The held-out examples that are left out, each with a training example that has its prompt or an image of it."""
    catalog, left_out, train = selection.catalog, selection.overlap.left_out, selection.train.indices
    if not len(left_out):
        if len(train) and len(selection.valid) and (shares := selection.train.options.valid_shares) != "prompts":
            what = "a prompt" if shares == "images" else "a prompt or an image"
            yield f"None of {len(selection.valid):,} shares {what} with the training data."
        return
    yield f"{selection.overlap.note}."
    keys = Keys.of(catalog, train, left_out)
    trained, shown = keys.among(train), keys.among(left_out[:listed]).held_out()
    trained = trained.among(trained.examples_with(shown.values))
    for index in left_out[:listed]:
        own = shown.among(index)
        for what, values in (("the prompt", own.unshared("images").values), ("an image", own.values)):
            if len(partners := trained.examples_with(values)):
                yield f"  {catalog.where(index)} has {what} of {catalog.where(partners[0])}"
                break
        else:  # --data-weights has passed over its partner
            yield f"  {catalog.where(index)}"
    if len(left_out) > listed:
        yield f"  and {len(left_out) - listed:,} more"


def _mirrors(keys: np.ndarray, completions: np.ndarray) -> np.ndarray:
    """For each example, the first that has its key and its `completions` [examples, 2] reversed, or else -1."""
    forward, backward = (keys + completions.astype(np.uint64) @ mixers for mixers in (_MIXERS, _MIXERS[::-1]))
    distinct, firsts, counts = np.unique(forward, return_index=True, return_counts=True)
    places = np.searchsorted(distinct, backward).clip(max=len(distinct) - 1)
    return np.where((distinct[places] == backward) & (counts[places] > (forward == backward)), firsts[places], -1)


def _first(
    catalog: Catalog, indices: np.ndarray, verb: str = "", partners: np.ndarray | None = None, *, listed: int
) -> Iterator[str]:
    for number, index in enumerate(indices[:listed].tolist()):
        yield f"  {catalog.where(index)}" + ("" if partners is None else f" {verb} {catalog.where(partners[number])}")
    if len(indices) > listed:
        yield f"  and {len(indices) - listed:,} more"
