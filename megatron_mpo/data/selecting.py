"""Select the examples that a run trains and evaluates on: sample, blend and split them.

Held-out examples are kept apart from the training examples by the content of their prompts and images. A prompt is its
text with its media, so one question about different images is no overlap. A video counts as an image.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.cache.indexer import Indexer, renames_of
from megatron_mpo.data.cache.keys import KIND_BITS, ContentKind
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.dataset import MAY_ALWAYS_GO, MOST_LOST, Dataset, Overlap, Selection, room_needed, token_counts
from megatron_mpo.data.readers.sources import DataSource, find_sources
from megatron_mpo.data.shuffling import permutation
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.records import ExampleKind

COMMON = 50  # an image in more prompts than this may be a logo or a few-shot example
FIXED = 3  # a user's turn under more system messages than this is a fixed one, and those hold the question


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


@dataclass(frozen=True)
class KnownSplit:
    """What a run has recorded of its examples, as content keys, for `eval`."""

    held_out: np.ndarray | None  # the prompts of its --valid-fraction. If None, the fraction is drawn anew
    trained: np.ndarray  # prompts and images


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
    indexer = Indexer(
        preprocessor, options, world, example_kind=example_kind, keep_originals=keep_originals, advance=advance
    )
    catalog = Catalog(itertools.chain(*sources.train, *sources.valid), indexer)
    if options.given("rename_columns"):
        check_renames_apply(renames_of(options).keys(), catalog)
    splits_groups = example_kind is not ExampleKind.PAIRS and not whole_groups
    return _Selector(sources, options, example_kind, seed, splits_groups, reserved).select(catalog)


def check_renames_apply(columns: Collection[str], *catalogs: Catalog) -> None:
    absent = set(columns).difference(*(each.other_columns for each in catalogs))
    if absent and any(len(each.summaries) for each in catalogs):
        raise UserError(f"--rename-columns names the column {min(absent)}, which no example has. Check its spelling.")


def index_prompts(
    options: DatasetConfig, preprocessor: Preprocessor, world: World, advance: Callable[[int], None]
) -> Catalog:
    """All the prompts of --data-path, of any length and for any loss, to check held-out examples against."""
    options = options.model_copy(update={"seq_length": 2**31, "valid_data_path": []})
    sources = itertools.chain(*Sources.find(options).train)
    indexer = Indexer(
        preprocessor, options, world, example_kind=ExampleKind.PROMPTS, keep_originals=False, advance=advance
    )
    return Catalog(sources, indexer)


@dataclass(frozen=True)
class _Selector:
    """The rules by which a job chooses among a catalog's examples."""

    sources: Sources
    options: DatasetConfig
    example_kind: ExampleKind
    seed: int
    splits_groups: bool
    reserved: int

    def select(self, catalog: Catalog, *, shares: str | None = None, known: KnownSplit | None = None) -> Selection:
        """`shares` takes the place of --valid-shares."""
        options = self.options
        train = [self._sampled(catalog, location) for location in self.sources.train]
        valid = [self._sampled(catalog, location) for location in self.sources.valid]
        names = [f"--data-path {each}" for each in options.data_path] or ["--mock-data"] * len(train)
        names += [f"--valid-data-path {each}" for each in options.valid_data_path]
        drawn = dict(zip(names, (*train, *valid), strict=True))
        selected, is_bad = np.zeros(len(catalog.summaries), bool), catalog.summaries["bad"]
        for indices in (*train, *valid):
            selected[indices] = True
        fits, is_truncated = self._fits(catalog)
        usable = selected & ~is_bad & fits
        train, valid = [each[usable[each]] for each in train], [each[usable[each]] for each in valid]

        overlap = Overlap()
        if options.valid_fraction or valid:
            keys = Keys.of(catalog, *train, *valid).unshared(shares or options.valid_shares)
            if options.valid_fraction and len(pool := distinct(_joined(train))):
                held_out = _hold_out(catalog, pool, keys, fraction=options.valid_fraction, seed=self.seed, known=known)
                train, valid = [indices[~np.isin(indices, held_out)] for indices in train], [*valid, held_out]
            overlap = _find_overlap(catalog, keys, train=_joined(train), valid=_joined(valid), known=known)
            valid = [indices[~np.isin(indices, overlap.left_out)] for indices in valid]
        if options.data_weights:
            train = self._blend(train, options.data_weights)
        return Selection(
            catalog,
            train=Dataset(catalog, _joined(train), options),
            valid=Dataset(catalog, _joined(valid), options),
            bad=np.flatnonzero(selected & is_bad),
            too_long=np.flatnonzero(selected & ~is_bad & ~fits),
            truncated=np.flatnonzero(usable & is_truncated),
            splits_groups=self.splits_groups,
            select_again=functools.partial(self.select, shares=shares),
            reserved=self.reserved,
            reserved_by="--max-new-tokens" if self.example_kind is ExampleKind.PROMPTS else "a reward model",
            overlap=overlap,
            drawn=drawn,
        )

    def _sampled(self, catalog: Catalog, location: list[DataSource]) -> np.ndarray:
        repeated = [_repeat(catalog.indices_of(s), s.repeat, self.seed, s.name) for s in location if s.repeat]
        indices = _joined(repeated)
        if len(indices) and (size := location[0].location_size):
            return _repeat(indices, size / len(indices), self.seed, f"{location[0].name}#")
        return indices

    def _fits(self, catalog: Catalog) -> np.ndarray:
        """[2, examples]: whether each example fits in --seq-length, and whether its responses are truncated.

        It works in blocks, to keep the temporary arrays small.
        """
        options, found = self.options, np.zeros((2, len(catalog.summaries)), bool)
        for block in (slice(start, start + 2**16) for start in range(0, found.shape[1], 2**16)):
            prompts, responses = token_counts(catalog, block, options)
            lengths = prompts + responses.sum(1)
            over = np.flatnonzero(lengths > options.seq_length)
            lengths[over] = room_needed(catalog, block.start + over, options, splits_groups=self.splits_groups)[0]
            has_tokens = (responses[:, : self.example_kind.completions] > 0).all(1)
            found[0, block] = (lengths + self.reserved <= options.seq_length) & has_tokens
            found[1, block] = (responses != catalog.summaries["responses"][block]).any(1)
        return found

    def _blend(self, locations: list[np.ndarray], weights: Sequence[float]) -> list[np.ndarray]:
        """Subsample or repeat each location to its share under --data-weights. The epoch keeps its length."""
        per_weight = sum(map(len, locations)) / sum(weights)
        blended = []
        for number, (name, indices, weight) in enumerate(zip(self.options.data_path, locations, weights, strict=True)):
            if not len(indices):
                raise UserError(f"--data-weights gives {name} a share, but it has no usable example. Fix or remove it.")
            blended.append(_repeat(indices, weight * per_weight / len(indices), self.seed, f"blend {number}"))
        return blended


def _repeat(indices: np.ndarray, times: float, seed: int, name: str) -> np.ndarray:
    """Repeat `indices` for the whole part of `times`, and add a seeded sample for the fractional part."""
    if not len(indices) or times == 1:
        return indices
    whole, extra = divmod(round(len(indices) * times), len(indices))
    sample = np.sort(permutation(len(indices), seed, "sample", Path(name).name)[:extra]) if extra else np.zeros(0, int)
    return np.concatenate([np.tile(indices, whole), indices[sample]])


@dataclass(frozen=True)
class Keys:
    """The content keys of some of a catalog's examples: those of each one's prompts and images."""

    examples: np.ndarray  # [keys] the catalog's index of each key's example, ascending
    values: np.ndarray  # [keys] uint64
    kinds: np.ndarray  # [keys] `ContentKind`

    @classmethod
    def of(cls, catalog: Catalog, *indices: np.ndarray) -> Self:
        offsets, values = catalog.content_keys()
        examples = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
        kinds = (values & KIND_BITS).astype(np.uint8)
        keys = cls(examples, values - kinds, kinds).among(_joined(indices))
        is_fixed = keys._are(ContentKind.NO_SYSTEM) & is_in(keys.values, keys._fixed_turns())
        return keys._where(~is_fixed & ~is_in(keys.values, keys._fixtures()))

    def among(self, indices: np.ndarray) -> Self:
        return self._where(np.isin(self.examples, indices))

    def prompts(self) -> Self:
        """One key for each example: that of its whole prompt."""
        return self._where(self.kinds == 0)

    def held_out(self) -> Self:
        """The keys that count for a held-out example. Its earlier rounds do not: many chats begin alike."""
        return self._where(~self._are(ContentKind.EARLIER))

    def unshared(self, shares: str) -> Self:
        """The keys that must not be both trained on and held out, under --valid-shares `shares`."""
        return self._where(np.where(self._are(ContentKind.MEDIA), shares == "nothing", shares != "prompts"))

    def linking(self) -> Self:
        """Without the earlier rounds that are no example's prompt."""
        return self._where(is_in(self.values, self.held_out().values))

    def examples_with(self, values: np.ndarray) -> np.ndarray:
        return distinct(self.examples[is_in(self.values, values)])

    def groups(self, node_of: np.ndarray, count: int) -> np.ndarray:
        """For each of `count` nodes, the lowest that a chain of shared keys links it to. `node_of` is by example."""
        order = np.argsort(self.values)
        nodes, is_link = node_of[self.examples[order]], np.diff(self.values[order]) == 0
        links, group = np.stack([nodes[:-1][is_link], nodes[1:][is_link]]), np.arange(count)
        while (links := links[:, links[0] != links[1]]).size:
            np.minimum.at(group, links.max(0), links.min(0))
            while not np.array_equal(group, group[group]):
                group = group[group]
            links = group[links]
        return group

    def _are(self, kind: ContentKind) -> np.ndarray:
        return self.kinds & int(kind) > 0

    def _fixed_turns(self) -> np.ndarray:
        places = np.flatnonzero(self._are(ContentKind.NO_SYSTEM))
        places = places[np.unique(self.values[places - 1], return_index=True)[1]]  # one for each system message
        values, counts = np.unique(self.values[places], return_counts=True)
        return values[counts > FIXED]

    def _fixtures(self) -> np.ndarray:
        """The common images that always come beside a rarer one, which is the one that tells examples apart."""
        prompts = self.prompts()
        firsts = prompts.examples[np.unique(prompts.values, return_index=True)[1]]
        images = self._where(self._are(ContentKind.MEDIA)).among(firsts)
        values, counts = np.unique(images.values, return_counts=True)
        is_common = is_in(images.values, common := values[counts > COMMON])
        alone = images.values[is_common & ~np.isin(images.examples, images.examples[~is_common])]
        return common[~is_in(common, alone)]

    def _where(self, mask: np.ndarray) -> Self:
        return dataclasses.replace(self, **{name: array[mask] for name, array in vars(self).items()})


def _hold_out(
    catalog: Catalog, pool: np.ndarray, keys: Keys, *, fraction: float, seed: int, known: KnownSplit | None
) -> np.ndarray:
    """The examples of a seeded `fraction` of the prompts in `pool`. Those that share one of `keys` stay together."""
    if known and known.held_out is not None:
        return Keys.of(catalog, pool).prompts().examples_with(known.held_out)
    node_of = np.zeros(len(catalog.summaries), np.int32)
    prompts, node_of[pool] = np.unique(catalog.summaries["prompt_key"][pool], return_inverse=True)
    if (wanted := max(1, round(fraction * len(prompts)))) == len(prompts):
        raise UserError(
            f"--valid-fraction {fraction:g} of {len(prompts)} prompts leaves none to train on. Lower it, or add data."
        )
    group_of = keys.among(pool).linking().groups(node_of, len(prompts))
    groups, sizes = np.unique(group_of, return_counts=True)
    order = permutation(len(groups), seed, "hold out")
    if not len(order := order[sizes[order] <= wanted]):
        raise UserError(
            f"--valid-fraction {fraction:g} is {wanted:,} of {len(prompts):,} prompts, but shared images tie the "
            f"prompts into groups of at least {sizes.min():,}. Hold out more, or give --valid-data-path. If the "
            "held-out examples are meant to be new questions about trained images, pass --valid-shares images."
        )
    chosen = order[: np.searchsorted(sizes[order].cumsum(), wanted) + 1]
    if len(chosen) == len(groups):
        chosen = chosen[:-1]
    return pool[np.isin(group_of[node_of[pool]], groups[chosen])]


def _find_overlap(
    catalog: Catalog, keys: Keys, *, train: np.ndarray, valid: np.ndarray, known: KnownSplit | None
) -> Overlap:
    """The examples of `valid` that have one of `keys` in common with training. It is an error if most have."""
    held_out, trained = keys.among(valid).held_out(), keys.among(train).values
    if known:
        trained = np.concatenate([trained, known.trained])
    if not len(shared := held_out.examples_with(trained)):
        return Overlap()
    prompts, first = len(held_out.unshared("images").examples_with(trained)), catalog.where(int(shared[0]))
    kinds = f"{prompts:,} by their prompt and {len(shared) - prompts:,} by an image, first at {first}"
    total = len(distinct(valid))

    def is_most(count: int) -> bool:
        return count == total or count > max(MAY_ALWAYS_GO, MOST_LOST * total)

    if is_most(len(shared)):
        meant = "to score the training data itself" if is_most(prompts) else "as new questions about trained images"
        raise UserError(
            f"{'All' if len(shared) == total else f'{len(shared):,} of'} {total:,} held-out examples overlap with the "
            f"training data: {kinds}. Hold out other examples. If they are meant {meant}, pass --valid-shares "
            f"{'prompts' if is_most(prompts) else 'images'}."
        )
    return Overlap(shared, f"{len(shared):,} held-out examples left out for overlapping with training ({kinds})")


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int32), *parts])


def distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, which is much slower on millions of values."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def is_in(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, which is much slower on millions of hashes."""
    if not len(others := np.sort(others)):
        return np.zeros(len(values), bool)
    return others[np.searchsorted(others, values).clip(max=len(others) - 1)] == values
