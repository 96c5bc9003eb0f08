"""Select the examples that a run trains and evaluates on: sample, blend, split and order them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.catalog import Catalog, Problem
from megatron_mpo.data.cache.indexer import Indexer, renames_of
from megatron_mpo.data.cache.traits import Trait
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.preprocessor import Preprocessor
from megatron_mpo.data.readers.sources import DataSource, find_sources
from megatron_mpo.data.shuffling import permutation, shuffle
from megatron_mpo.errors import NoBatch, UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.records import EncodedExample, Example, Wanted

PROBLEMS_SHOWN = 5


class Dataset:
    """A list of a catalog's examples. `indices` may repeat an example.

    Those in `unusable` keep their place in the order, and are passed over. Only a resumed run has any.
    """

    def __init__(
        self, catalog: Catalog, indices: np.ndarray, options: DatasetConfig, unusable: np.ndarray | None = None
    ) -> None:
        self.catalog, self.indices, self.options, self._unusable = catalog, indices, options, unusable
        self.lost = np.zeros(0, np.int32)  # those of `unusable` whose media went bad after the run began

    def __len__(self) -> int:
        return len(self.indices)

    def usable(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._unusable is None else indices[~np.isin(indices, self._unusable)]

    def count(self, trait: Trait) -> int:
        return int(np.count_nonzero(self.catalog.summaries["traits"][self.usable(self.indices)] & int(trait)))

    def examples(self, indices: np.ndarray) -> list[Example]:
        summaries = self.catalog.summaries[indices]
        columns = indices, summaries["line"], summaries["prompt_key"], summaries["checksum"]
        return [
            Example(str(self.catalog.file_of(index)), line, key, checksum, functools.partial(self.load, index))
            for index, line, key, checksum in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def load(self, index: int) -> EncodedExample:
        samples = self.catalog.load(index)
        if self.options.truncate_responses:
            limit = int(_token_counts(self.catalog, np.array([index]), self.options)[1].max())
            samples = tuple(dataclasses.replace(s, responses=tuple(r[:limit] for r in s.responses)) for s in samples)
        return samples

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for the same tokens and media in the same order, wherever the files are."""
        digest = hashlib.sha256(self.catalog.summaries["checksum"][self.indices].tobytes())
        digest.update(_token_counts(self.catalog, self.indices, self.options)[1].tobytes())
        return digest.hexdigest()

    def epoch_order(self, epoch: int, *, seed: int | None, pairs_per_prompt: int = 1) -> np.ndarray:
        """`indices`, shuffled for that epoch if there is a `seed`."""
        if seed is None:
            return self.indices
        keys = self.catalog.summaries["prompt_key"]
        return shuffle(self.indices, keys, together=pairs_per_prompt, seed=seed, epoch=epoch)


@dataclass(frozen=True)
class Selection:
    """The training and held-out examples, and the catalog indices of those that were left out or truncated."""

    catalog: Catalog
    train: Dataset
    valid: Dataset
    bad: np.ndarray  # examples that were selected, but cannot be used
    too_long: np.ndarray
    truncated: np.ndarray
    splits_groups: bool  # whether an example's rollouts need only fit in a micro-batch one at a time
    select_again: Callable[[Catalog], "Selection"]  # by the same rules, from other summaries of the same files
    reserved: int = 0  # the tokens that each prompt must leave for responses that are yet to be sampled
    change_note: str = ""  # for a resumed run, how its examples differ from those that it began with

    def continuing(self, train: np.ndarray, valid: np.ndarray, *, fingerprint: str | None = None) -> "Selection":
        """Select the examples that a resumed run began with, passing over those that are now unusable."""
        train_set = Dataset(self.catalog, train, self.train.options, np.concatenate([self.bad, self.too_long]))
        if fingerprint:
            train_set.fingerprint = fingerprint
        valid_set = Dataset(self.catalog, train_set.usable(valid), self.train.options)
        return dataclasses.replace(self, train=train_set, valid=valid_set)

    def problems(self, indices: np.ndarray) -> Iterator[Problem]:
        return (self.catalog.problem(int(index)) for index in indices)

    def left_out(self, options: DatasetConfig) -> Iterator[Problem]:
        """A problem for each example that is bad or too long."""
        yield from self.problems(self.bad)
        lengths, is_split = _room_needed(self.catalog, self.too_long, options, splits_groups=self.splits_groups)
        for index, length, split in zip(self.too_long.tolist(), lengths.tolist(), is_split.tolist(), strict=True):
            what = "the prompt with its longest rollout" if split else "the example"
            detail = f"{what} has {length} tokens, and does not fit in --seq-length {options.seq_length}"
            if self.reserved:
                detail += f" with the {self.reserved} that --max-new-tokens keeps for its responses"
            yield self.catalog.problem(index, BadExample("too long", detail))

    def check(self, options: DatasetConfig) -> None:
        """Raise an error for bad examples if --on-bad-row says so, or if no example is left to use."""
        if len(self.bad) and options.on_bad_row == "error":
            raise bad_examples_error(list(self.problems(self.bad[:PROBLEMS_SHOWN])), len(self.bad))
        only_evaluates = options.valid_data_path and not (options.data_path or options.mock_data)
        required = {} if only_evaluates else {"train": self.train}
        required |= {"evaluate": self.valid} if options.valid_data_path else {}
        for purpose, dataset in required.items():
            if not len(dataset):
                first = "".join(f" The first bad example is {problem}." for problem in self.problems(self.bad[:1]))
                room = f", less the {self.reserved} tokens kept for responses" if self.reserved else ""
                raise UserError(
                    f"No example is left to {purpose} on: {len(self.bad)} are bad, and {len(self.too_long)} are longer "
                    f"than --seq-length {options.seq_length}{room}.{first}"
                )


class BadExamples(NoBatch):
    """The examples cannot be trained on."""


def bad_examples_error(shown: Sequence[Problem], count: int) -> BadExamples:
    """The error for `count` bad examples, of which it lists those in `shown`."""
    lines = [f"{problem}." for problem in shown]
    if count > len(shown):
        lines.append(f"There are {count - len(shown)} more, which `megatron-mpo check-data` lists.")
    noun = "examples" if count > 1 else "example"
    return BadExamples("\n".join([*lines, f"Fix the {noun}, or pass --on-bad-row skip."]))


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
    wanted: Wanted,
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
        Indexer(preprocessor, options, world, wanted=wanted, keep_originals=keep_originals, advance=advance),
    )
    if len(catalog.summaries) and (absent := renames_of(options).keys() - catalog.other_columns):
        raise UserError(f"--rename-columns names the column {min(absent)}, which no example has. Check its spelling.")
    splits_groups = wanted is not Wanted.PAIRS and not whole_groups
    return _select(sources, options, catalog, wanted=wanted, seed=seed, splits_groups=splits_groups, reserved=reserved)


def _select(
    sources: Sources,
    options: DatasetConfig,
    catalog: Catalog,
    *,
    wanted: Wanted,
    seed: int,
    splits_groups: bool,
    reserved: int,
) -> Selection:
    def sampled(location: list[DataSource]) -> np.ndarray:
        repeated = [_repeat(catalog.indices_of(each), each.repeat, seed, each.name) for each in location if each.repeat]
        indices = np.concatenate([np.zeros(0, np.int32), *repeated])
        if len(indices) and (size := location[0].location_size):
            return _repeat(indices, size / len(indices), seed, f"{location[0].name}#")
        return indices

    train, valid = [sampled(location) for location in sources.train], [sampled(location) for location in sources.valid]
    selected, is_bad = np.zeros(len(catalog.summaries), bool), catalog.summaries["bad"]
    for indices in (*train, *valid):
        selected[indices] = True
    fits, is_truncated = _fits(catalog, options, wanted, splits_groups=splits_groups, reserved=reserved)
    usable = selected & ~is_bad & fits
    train, valid = [indices[usable[indices]] for indices in train], [indices[usable[indices]] for indices in valid]

    if options.valid_fraction and sum(map(len, train)):
        held_out = _hold_out(catalog, np.concatenate(train), options.valid_fraction, seed)
        train, valid = [indices[~np.isin(indices, held_out)] for indices in train], [*valid, held_out]
    if options.data_weights:
        train = _blend(train, options, seed)
    return Selection(
        catalog,
        train=Dataset(catalog, np.concatenate([np.zeros(0, np.int32), *train]), options),
        valid=Dataset(catalog, np.concatenate([np.zeros(0, np.int32), *valid]), options),
        bad=np.flatnonzero(selected & is_bad),
        too_long=np.flatnonzero(selected & ~is_bad & ~fits),
        truncated=np.flatnonzero(usable & is_truncated),
        splits_groups=splits_groups,
        select_again=functools.partial(
            _select, sources, options, wanted=wanted, seed=seed, splits_groups=splits_groups, reserved=reserved
        ),
        reserved=reserved,
    )


def _fits(
    catalog: Catalog, options: DatasetConfig, wanted: Wanted, *, splits_groups: bool, reserved: int
) -> np.ndarray:
    """[2, examples]: whether each example fits in --seq-length, and whether its responses are truncated.

    It works in blocks, to keep the temporary arrays small.
    """
    found = np.zeros((2, len(catalog.summaries)), bool)
    for block in (slice(start, start + 2**16) for start in range(0, found.shape[1], 2**16)):
        prompts, responses = _token_counts(catalog, block, options)
        lengths = prompts + responses.sum(1)
        over = np.flatnonzero(lengths > options.seq_length)
        lengths[over] = _room_needed(catalog, block.start + over, options, splits_groups=splits_groups)[0]
        found[0, block] = (lengths + reserved <= options.seq_length) & (responses[:, : wanted.sides] > 0).all(1)
        found[1, block] = (responses != catalog.summaries["responses"][block]).any(1)
    return found


def _room_needed(
    catalog: Catalog, indices: np.ndarray, options: DatasetConfig, *, splits_groups: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The shortest micro-batch that can take each example, and whether that is with its rollouts split up."""
    prompts, responses = _token_counts(catalog, indices, options)
    lengths = prompts + responses.sum(1)
    is_split = catalog.summaries["shared"][indices] & ~_is_branched(catalog, indices) & splits_groups
    lengths[is_split] = catalog.summaries["prompts"][indices[is_split], 0] + catalog.longest_responses(
        indices[is_split]
    )
    return lengths, is_split


def _token_counts(
    catalog: Catalog, indices: np.ndarray | slice, options: DatasetConfig
) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens the prompts [examples] and the responses [examples, 2] occupy, after any truncation."""
    prompts, responses = catalog.summaries["prompts"][indices], catalog.summaries["responses"][indices]
    prompts = prompts[:, 0] + np.where(catalog.summaries["shared"][indices] & options.share_prompt, 0, prompts[:, 1])
    if options.truncate_responses:
        # Both responses get the same length limit: the highest at which the example fits.
        room = options.seq_length - prompts
        cut = np.minimum(responses, np.maximum(room // 2, room - responses.min(1)).clip(0)[:, None])
        responses = np.where(_is_branched(catalog, indices)[:, None], responses, cut)
    return prompts, responses


def _is_branched(catalog: Catalog, indices: np.ndarray | slice) -> np.ndarray:
    return catalog.summaries["traits"][indices] & int(Trait.BRANCHED) > 0


def _repeat(indices: np.ndarray, times: float, seed: int, name: str) -> np.ndarray:
    """Repeat `indices` for the whole part of `times`, and add a seeded sample for the fractional part."""
    if not len(indices) or times == 1:
        return indices
    whole, extra = divmod(round(len(indices) * times), len(indices))
    sample = np.sort(permutation(len(indices), seed, "sample", Path(name).name)[:extra]) if extra else np.zeros(0, int)
    return np.concatenate([np.tile(indices, whole), indices[sample]])


def _hold_out(catalog: Catalog, indices: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Choose a seeded `fraction` of the distinct prompts, and return all examples that have those prompts."""
    indices = np.unique(indices)
    keys = catalog.summaries["prompt_key"][indices]
    prompts = np.unique(keys)
    chosen = prompts[permutation(len(prompts), seed, "hold out")[: max(1, round(fraction * len(prompts)))]]
    if len(chosen) == len(prompts):
        raise UserError(
            f"--valid-fraction {fraction:g} of {len(prompts)} prompts leaves none to train on. Lower it, or add data."
        )
    return indices[np.isin(keys, chosen)]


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
