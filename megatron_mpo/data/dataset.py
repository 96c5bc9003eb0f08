"""The examples that a run trains and evaluates on, and those that it leaves out."""

import dataclasses
import functools
import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.catalog import Catalog, SkippedExample
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.containers import column_name
from megatron_mpo.data.shuffling import shuffle
from megatron_mpo.errors import StopBetweenSteps, UserError
from megatron_mpo.records import EncodedExample, Example

PROBLEMS_SHOWN = 5
SKIPPED_FRACTION = 0.05  # of a location, by default
MOST_LOST, MAY_ALWAYS_GO = 0.5, 2  # the share of a source or of the held-out set that may be left out, and the examples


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

    def count(self, flag: ExampleFlags) -> int:
        return int(np.count_nonzero(self.catalog.has(flag, self.usable(self.indices))))

    def examples(self, indices: np.ndarray) -> list[Example]:
        summaries = self.catalog.summaries[indices]
        columns = indices, summaries["line"], summaries["prompt_key"], summaries["checksum"]
        return [
            Example(
                sys.intern(str(self.catalog.file_of(index))),
                line,
                key,
                checksum,
                load=functools.partial(self.load, index),
                row=functools.partial(self.row, index),
                source=self.catalog.source_of(index).name,
            )
            for index, line, key, checksum in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def row(self, index: int) -> dict[str, Any]:
        """An example's columns, under `column_name`. The cache must keep the originals."""
        return {column_name(name): value for name, value in json.loads(self.catalog.original(index).text).items()}

    def load(self, index: int) -> EncodedExample:
        samples = self.catalog.load(index)
        if self.options.truncate_responses:
            limit = int(token_counts(self.catalog, np.array([index]), self.options)[1].max())
            samples = tuple(dataclasses.replace(s, responses=tuple(r[:limit] for r in s.responses)) for s in samples)
        return samples

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for the same tokens and media in the same order, wherever the files are."""
        digest = hashlib.sha256(self.catalog.summaries["checksum"][self.indices].tobytes())
        digest.update(token_counts(self.catalog, self.indices, self.options)[1].tobytes())
        return digest.hexdigest()

    def epoch_order(self, epoch: int, *, seed: int | None, pairs_per_prompt: int = 1) -> np.ndarray:
        """`indices`, shuffled for that epoch if there is a `seed`."""
        if seed is None:
            return self.indices
        keys = self.catalog.summaries["prompt_key"]
        return shuffle(self.indices, keys, together=pairs_per_prompt, seed=seed, epoch=epoch)


@dataclass(frozen=True)
class Overlap:
    """How the held-out examples were kept apart from the training examples."""

    DETAIL = "the held-out example has a prompt or an image that is also in the training data"

    left_out: np.ndarray = dataclasses.field(
        default_factory=lambda: np.zeros(0, np.int32)
    )  # held-out examples, by their index in the catalog
    note: str = ""  # for the user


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
    select_again: Callable[..., "Selection"]  # by the same rules, from other summaries of the same files
    reserved: int = 0  # the tokens that each example must leave free in a micro-batch
    reserved_by: str = ""  # what keeps them, for messages
    change_note: str = ""  # for a resumed run, how its examples differ from those that it began with
    overlap: Overlap = dataclasses.field(default_factory=Overlap)
    # For each entry of --data-path and --valid-data-path, the examples drawn from it, usable or not.
    drawn: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def continuing(self, train: np.ndarray, valid: np.ndarray, *, fingerprint: str | None = None) -> "Selection":
        """Select the examples that a resumed run began with, passing over those that are now unusable."""
        train_set = Dataset(self.catalog, train, self.train.options, np.concatenate([self.bad, self.too_long]))
        if fingerprint:
            train_set.fingerprint = fingerprint
        valid_set = Dataset(self.catalog, train_set.usable(valid), self.train.options)
        return dataclasses.replace(self, train=train_set, valid=valid_set)

    def problems(self, indices: np.ndarray) -> Iterator[SkippedExample]:
        return (self.catalog.problem(int(index)) for index in indices)

    def left_out(self, options: DatasetConfig) -> Iterator[SkippedExample]:
        """Each example that is bad, too long, or held out but also trained on."""
        yield from self.problems(self.bad)
        lengths, is_split = room_needed(self.catalog, self.too_long, options, splits_groups=self.splits_groups)
        for index, length, split in zip(self.too_long.tolist(), lengths.tolist(), is_split.tolist(), strict=True):
            what = "the prompt with its longest rollout" if split else "the example"
            about = "about " if self.catalog.has(ExampleFlags.UNTOKENIZED, index) else ""
            detail = f"{what} has {about}{length} tokens, and does not fit in --seq-length {options.seq_length}"
            if self.reserved:
                detail += f" with the {self.reserved} that {self.reserved_by} keeps for its responses"
            yield self.catalog.problem(index, BadExample("too long", detail))
        for index in self.overlap.left_out.tolist():
            yield self.catalog.problem(index, BadExample("trained on", self.overlap.DETAIL))

    def check(self, options: DatasetConfig) -> None:
        """Raise an error unless a run may train on these examples."""
        self.check_usable(options)
        if options.train_empty_think or options.mock_data:
            return
        if count := self.train.count(ExampleFlags.SKIPS_REASONING):
            first = self._first_with(ExampleFlags.SKIPS_REASONING, self.train.indices)
            raise UserError(
                f"{first}: the answer has no reasoning, so the chat template writes an empty <think></think>, which "
                f"teaches the model to skip its reasoning (such examples: {count:,}). Add the reasoning, leave the "
                "empty one out of the loss with --loss-scale ignore_empty_think, or turn thinking off with "
                """--chat-template-kwargs '{"enable_thinking": false}' if the template reads that. """
                "If the model is meant to learn this, pass --train-empty-think."
            )

    def check_usable(self, options: DatasetConfig) -> None:
        """Raise an error for bad examples if --on-bad-row says so, if too few are left, or if they are a mixture."""
        if len(self.bad) and options.on_bad_row == "error":
            raise bad_examples_error(list(self.problems(self.bad[:PROBLEMS_SHOWN])), len(self.bad))
        only_evaluates = options.valid_data_path and not (options.data_path or options.mock_data)
        required = {} if only_evaluates else {"train": self.train}
        if options.valid_data_path:
            required["evaluate"] = self.valid
        for purpose, dataset in required.items():
            if not len(dataset):
                first = "".join(f" The first bad example is {each}." for each in self.problems(self.bad[:1]))
                room = f", less the {self.reserved} tokens kept for responses" if self.reserved else ""
                if below := self.catalog.below_min_reward:
                    first += f" {below:,} rollouts are below --min-reward {options.min_reward:g}."
                raise UserError(
                    f"No example is left to {purpose} on: {len(self.bad)} are bad, and {len(self.too_long)} are longer "
                    f"than --seq-length {options.seq_length}{room}.{first}"
                )
        self.check_skipped(options)
        if options.min_reward is not None and len(self.train) and not self.train.count(ExampleFlags.ONE_ROLLOUT):
            raise UserError("--min-reward selects rollouts for sft and drafts, and none are trained on. Remove it.")
        if not options.keep_plain_rows:
            self._check_no_mixture()

    def _check_no_mixture(self) -> None:
        used = np.concatenate([self.train.indices, self.valid.indices])
        plain = used[~self.catalog.has(ExampleFlags.CHAT, used)]
        if 0 < len(plain) < len(used):
            raise UserError(
                f"{self.catalog.where(int(plain[0]))}: the example is plain strings, which get no chat template (such "
                f"examples: {len(plain):,}), while {self._first_with(ExampleFlags.CHAT, used)} is a chat. Pass "
                "--template-plain-rows to make them all chats, or --keep-plain-rows if the mixture is meant."
            )

    def check_skipped(self, options: DatasetConfig) -> None:
        """Raise an error if a location loses more than --max-skipped-fraction allows, or a source in it most."""
        is_skipped = np.zeros(len(self.catalog.summaries), bool)
        is_skipped[self.bad] = is_skipped[self.too_long] = True
        drawn = dict(self.drawn)
        ordered = np.sort(np.concatenate([np.zeros(0, np.int32), *drawn.values()]))
        for source in self.catalog.sources:
            span = self.catalog.span_of(source)
            own = ordered[slice(*np.searchsorted(ordered, [span.start, span.stop]))]
            if len(gone := own[is_skipped[own]]) > MOST_LOST * len(own) and len(np.unique(gone)) > MAY_ALWAYS_GO:
                drawn[f"the source {source.name}"] = own
        lost = {name: indices[is_skipped[indices]] for name, indices in drawn.items()}
        shares = {name: len(lost[name]) / len(drawn[name]) for name in lost if len(lost[name])}
        over = [name for name, share in shares.items() if skips_too_many(len(np.unique(lost[name])), share, options)]
        if not over:
            return
        name = max(over, key=shares.__getitem__)
        bad, too_long = (np.intersect1d(each, lost[name]) for each in (self.bad, self.too_long))
        first = next(dataclasses.replace(self, bad=bad, too_long=too_long).left_out(options))
        raise UserError(
            f"{shares[name]:.1%} of the {len(drawn[name]):,} examples of {name} would be skipped: {len(bad):,} "
            f"are bad, and {len(too_long):,} are too long. The first is {first}. "
            f"{'Raise --seq-length' if len(too_long) > len(bad) else 'Fix them'}, or to go on without them, pass "
            f"--max-skipped-fraction {math.ceil(100 * max(shares.values())) / 100:g}."
        )

    def _first_with(self, flag: ExampleFlags, indices: np.ndarray) -> str:
        return self.catalog.where(int(indices[self.catalog.has(flag, indices)][0]))


def skips_too_many(count: int, share: float, options: DatasetConfig) -> bool:
    """Whether `count` different examples, which are that `share` of all, are more than may be skipped."""
    if options.max_skipped_fraction is None:
        return count > MAY_ALWAYS_GO and share > SKIPPED_FRACTION
    return share > options.max_skipped_fraction


class BadExamples(StopBetweenSteps):
    """The examples cannot be trained on."""


def bad_examples_error(shown: Sequence[SkippedExample], count: int) -> BadExamples:
    """The error for `count` bad examples, of which it lists those in `shown`."""
    lines = [f"{skipped}." for skipped in shown]
    if count > len(shown):
        lines.append(f"There are {count - len(shown)} more, which `megatron-mpo check-data` lists.")
    noun = "examples" if count > 1 else "example"
    return BadExamples("\n".join([*lines, f"Fix the {noun}, or pass --on-bad-row skip."]))


def room_needed(
    catalog: Catalog, indices: np.ndarray, options: DatasetConfig, *, splits_groups: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The shortest micro-batch that can take each example, and whether that is with its rollouts split up."""
    prompts, responses = token_counts(catalog, indices, options)
    lengths = prompts + responses.sum(1)
    largest = catalog.summaries["largest_item"][indices, 0 if options.share_prompt else 1]
    lengths = np.where(largest > 0, largest, lengths)
    is_split = catalog.summaries["shared"][indices] & ~catalog.has(ExampleFlags.BRANCHED, indices) & splits_groups
    split = indices[is_split]
    lengths[is_split] = catalog.summaries["prompts"][split, 0] + catalog.longest_responses(split)
    return lengths, is_split


def token_counts(
    catalog: Catalog, indices: np.ndarray | slice, options: DatasetConfig
) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens the prompts [examples] and the responses [examples, 2] occupy, after any truncation."""
    prompts, responses = catalog.summaries["prompts"][indices], catalog.summaries["responses"][indices]
    prompts = prompts[:, 0] + np.where(catalog.summaries["shared"][indices] & options.share_prompt, 0, prompts[:, 1])
    if options.truncate_responses:
        # Both responses get the same length limit: the highest at which the example fits.
        room = options.seq_length - prompts
        cut = np.minimum(responses, np.maximum(room // 2, room - responses.min(1)).clip(0)[:, None])
        responses = np.where(catalog.has(ExampleFlags.BRANCHED, indices)[:, None], responses, cut)
    return prompts, responses
