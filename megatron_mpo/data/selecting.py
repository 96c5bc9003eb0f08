"""Select the examples that a run trains and evaluates on: sample, blend and split them."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.cache.indexer import Indexer, renames_of
from megatron_mpo.data.dataset import Dataset, Selection, room_needed, token_counts
from megatron_mpo.data.overlap import Keys, KnownSplit, Overlap, distinct, find_overlap, hold_out
from megatron_mpo.data.preprocessor import Preprocessor
from megatron_mpo.data.readers.sources import DataSource, find_sources
from megatron_mpo.data.shuffling import permutation
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.records import ExampleKind


@dataclass(frozen=True)
class Sources:
    """The data sources that each entry of --data-path and --valid-data-path resolves to."""

    train: list[list[DataSource]]
    valid: list[list[DataSource]]

    @classmethod
    def find(cls, options: DatasetConfig, *, download: bool = True) -> "Sources":
        """Resolve the locations in `options`. Without `download`, a Hub dataset's files are only named."""
        renames_of(options)  # report a mistake in --rename-columns before any download
        find = functools.partial(find_sources, media_root=options.media_root, download=download)
        return cls(
            [find(location, held_out=False) for location in options.data_path],
            [find(location, held_out=True) for location in options.valid_data_path],
        )


def select_examples(
    sources: Sources,
    preprocessor: Preprocessor,
    options: DatasetConfig,
    world: World,
    *,
    example_kind: ExampleKind,
    seed: int,
    keep_originals: bool = False,
    whole_groups: bool = False,
    reserved: int = 0,
    advance: Callable[[int], None] = lambda _: None,
) -> Selection:
    """Index the sources, and choose the training and held-out examples. All ranks call this, and get the same result.

    With `keep_originals`, the cache also holds each example as written in its file: see `Catalog.original`.
    With `whole_groups`, an example is too long unless all its rollouts fit in one micro-batch.
    Each example must leave `reserved` tokens of a micro-batch free.
    """
    active_sources = [source for location in (*sources.train, *sources.valid) for source in location if source.repeat]
    catalog = Catalog(
        active_sources,
        Indexer(
            preprocessor, options, world, example_kind=example_kind, keep_originals=keep_originals, advance=advance
        ),
    )
    if options.given("rename_columns"):
        check_renames_apply(renames_of(options).keys(), catalog)
    splits_groups = example_kind is not ExampleKind.PAIRS and not whole_groups
    return _select(
        sources, options, catalog, example_kind=example_kind, seed=seed, splits_groups=splits_groups, reserved=reserved
    )


def check_renames_apply(columns: Collection[str], *catalogs: Catalog) -> None:
    absent = set(columns).difference(*(each.other_columns for each in catalogs))
    if absent and any(len(each.summaries) for each in catalogs):
        raise UserError(f"--rename-columns names the column {min(absent)}, which no example has. Check its spelling.")


def index_prompts(
    options: DatasetConfig, preprocessor: Preprocessor, world: World, advance: Callable[[int], None]
) -> Catalog:
    """All the prompts of --data-path, of any length and for any loss, to check held-out examples against."""
    options = options.model_copy(update={"seq_length": 2**31, "valid_data_path": []})
    sources = [source for location in Sources.find(options).train for source in location if source.repeat]
    indexer = Indexer(
        preprocessor, options, world, example_kind=ExampleKind.PROMPTS, keep_originals=False, advance=advance
    )
    return Catalog(sources, indexer)


def _select(
    sources: Sources,
    options: DatasetConfig,
    catalog: Catalog,
    *,
    example_kind: ExampleKind,
    seed: int,
    splits_groups: bool,
    reserved: int,
    shares: str | None = None,
    known: KnownSplit | None = None,
) -> Selection:
    """`shares` takes the place of --valid-shares."""

    def sampled(location: list[DataSource]) -> np.ndarray:
        repeated = [_repeat(catalog.indices_of(each), each.repeat, seed, each.name) for each in location if each.repeat]
        indices = _joined(repeated)
        if len(indices) and (size := location[0].location_size):
            return _repeat(indices, size / len(indices), seed, f"{location[0].name}#")
        return indices

    train, valid = [sampled(location) for location in sources.train], [sampled(location) for location in sources.valid]
    names = [f"--data-path {each}" for each in options.data_path] or ["--mock-data"] * len(train)
    names += [f"--valid-data-path {each}" for each in options.valid_data_path]
    drawn = dict(zip(names, (*train, *valid), strict=True))
    selected, is_bad = np.zeros(len(catalog.summaries), bool), catalog.summaries["bad"]
    for indices in (*train, *valid):
        selected[indices] = True
    fits, is_truncated = _fits(catalog, options, example_kind, splits_groups=splits_groups, reserved=reserved)
    usable = selected & ~is_bad & fits
    train, valid = [indices[usable[indices]] for indices in train], [indices[usable[indices]] for indices in valid]

    overlap = Overlap()
    if options.valid_fraction or valid:
        keys = Keys.of(catalog, *train, *valid).unshared(shares or options.valid_shares)
        if options.valid_fraction and len(pool := distinct(_joined(train))):
            held_out = hold_out(catalog, pool, keys, fraction=options.valid_fraction, seed=seed, known=known)
            train, valid = [indices[~np.isin(indices, held_out)] for indices in train], [*valid, held_out]
        overlap = find_overlap(catalog, keys, train=_joined(train), valid=_joined(valid), known=known)
        valid = [indices[~np.isin(indices, overlap.left_out)] for indices in valid]
    if options.data_weights:
        train = _blend(train, options, seed)
    return Selection(
        catalog,
        train=Dataset(catalog, _joined(train), options),
        valid=Dataset(catalog, _joined(valid), options),
        bad=np.flatnonzero(selected & is_bad),
        too_long=np.flatnonzero(selected & ~is_bad & ~fits),
        truncated=np.flatnonzero(usable & is_truncated),
        splits_groups=splits_groups,
        select_again=functools.partial(
            _select,
            sources,
            options,
            example_kind=example_kind,
            seed=seed,
            splits_groups=splits_groups,
            reserved=reserved,
            shares=shares,
        ),
        reserved=reserved,
        overlap=overlap,
        drawn=drawn,
    )


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int32), *parts])


def _fits(
    catalog: Catalog, options: DatasetConfig, example_kind: ExampleKind, *, splits_groups: bool, reserved: int
) -> np.ndarray:
    """[2, examples]: whether each example fits in --seq-length, and whether its responses are truncated.

    It works in blocks, to keep the temporary arrays small.
    """
    found = np.zeros((2, len(catalog.summaries)), bool)
    for block in (slice(start, start + 2**16) for start in range(0, found.shape[1], 2**16)):
        prompts, responses = token_counts(catalog, block, options)
        lengths = prompts + responses.sum(1)
        over = np.flatnonzero(lengths > options.seq_length)
        lengths[over] = room_needed(catalog, block.start + over, options, splits_groups=splits_groups)[0]
        found[0, block] = (lengths + reserved <= options.seq_length) & (
            responses[:, : example_kind.completions] > 0
        ).all(1)
        found[1, block] = (responses != catalog.summaries["responses"][block]).any(1)
    return found


def _repeat(indices: np.ndarray, times: float, seed: int, name: str) -> np.ndarray:
    """Repeat `indices` for the whole part of `times`, and add a seeded sample for the fractional part."""
    if not len(indices) or times == 1:
        return indices
    whole, extra = divmod(round(len(indices) * times), len(indices))
    sample = np.sort(permutation(len(indices), seed, "sample", Path(name).name)[:extra]) if extra else np.zeros(0, int)
    return np.concatenate([np.tile(indices, whole), indices[sample]])


def _blend(locations: list[np.ndarray], options: DatasetConfig, seed: int) -> list[np.ndarray]:
    """Subsample or repeat each location to its share under --data-weights. The epoch keeps its length."""
    assert options.data_weights is not None
    per_weight = sum(map(len, locations)) / sum(options.data_weights)
    blended = []
    for number, (name, indices, weight) in enumerate(
        zip(options.data_path, locations, options.data_weights, strict=True)
    ):
        if not len(indices):
            raise UserError(f"--data-weights gives {name} a share, but it has no usable example. Fix or remove it.")
        blended.append(_repeat(indices, weight * per_weight / len(indices), seed, f"blend {number}"))
    return blended
