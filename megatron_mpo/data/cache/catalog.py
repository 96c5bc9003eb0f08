"""An index of every example of every source, in file order. Only a few dozen bytes for each stay in memory."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.cache.files import SUMMARY, CacheFile, Original, in_version
from megatron_mpo.data.cache.indexer import Indexer
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import MediaResolver
from megatron_mpo.data.readers.sources import DataSource
from megatron_mpo.records import EncodedExample

# Faults that show only beside the other examples of a file, or that an option can declare to be meant. They follow
# from the flags in the cache, so giving such an option does not tokenize the data again.
FAULTS = {
    ExampleFlags.STRAY_TAG: BadExample(
        "tag without media",
        "the prompt has a tag such as <image> or <video>, and the example has no such media. List them in `images` or "
        "`videos`, or if the tag is meant as text, pass --literal-media-tags",
    ),
    ExampleFlags.LABEL_0: BadExample(
        "bad label",
        "the example's label marks it as bad, since the file has no class number such as 2. Remove such examples, use "
        "--recipe kto with labels of 1 and 0, or if the label means something else, pass --rename-columns label=",
    ),
    ExampleFlags.IMPLIED_PROMPT: BadExample(
        "missing field",
        "the example has no prompt, though others in its file do. If the prompt is what chosen and rejected begin "
        "with, put such examples in a file of their own",
    ),
}


@dataclass(frozen=True)
class SkippedExample:
    """Where a bad or overlong example is, and what is wrong with it."""

    file: str
    line: int
    cause: str
    detail: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.detail}"


class _Part(NamedTuple):
    path: Path  # of a cache file
    file: Path  # the data file that its examples are from
    resolver: MediaResolver
    source: DataSource


class Catalog:
    """The examples of `sources`, of which those that are repeated 0 times are not read."""

    def __init__(self, sources: Iterable[DataSource], indexer: Indexer) -> None:
        self.sources = [source for source in dict.fromkeys(sources) if source.repeat]
        files = [(source, file) for source in self.sources for file in source.files]
        with_resolvers = [(file, indexer.resolver(source, file)) for source, file in files]
        indexed = indexer.index(with_resolvers)
        self.examples_checked = indexer.examples_checked

        self.summaries = np.empty(sum(len(CacheFile(path)) for paths in indexed for path in paths), SUMMARY)
        self.other_columns: set[str] = set()  # those that were renamed, or not read
        self.below_min_reward = 0  # rollouts, which are not among the examples
        self._parts: list[_Part] = []
        self._spans: dict[DataSource, range] = {}
        self._refused: dict[Path, ExampleFlags] = {}  # by data file
        starts = [0]
        for (source, _), (file, resolver), paths in zip(files, with_resolvers, indexed, strict=True):
            first = starts[-1]
            for cache_file in map(CacheFile, paths):
                self._parts.append(_Part(cache_file.path, file, resolver, source))
                starts.append(starts[-1] + len(cache_file))
                self.summaries[starts[-2] : starts[-1]], notes = cache_file.summaries(), cache_file.notes()
                self.other_columns.update(notes.columns)
                self.below_min_reward += notes.below_min_reward
            self._refused[file] = _refuse_flagged(self.summaries[first : starts[-1]], indexer.options)
            self._spans[source] = range(self._spans[source].start if source in self._spans else first, starts[-1])
        self._starts = np.array(starts)
        self._open = functools.lru_cache(maxsize=32)(CacheFile)

    def released_summaries(self) -> np.ndarray | None:
        """The summaries in the cache of format version 1, or None unless that has all the examples."""
        paths = [in_version(1, part.path) for part in self._parts]
        if not paths or not all(map(CacheFile.is_current, paths)):
            return None
        summaries = np.concatenate([CacheFile(path).summaries() for path in paths])
        return summaries if np.array_equal(summaries["line"], self.summaries["line"]) else None

    def content_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets [examples + 1] of each example's `ContentKeys`, and those keys end to end."""
        found = [(np.zeros(1, np.int64), np.zeros(0, np.uint64))]
        found += [CacheFile(part.path).content_keys() for part in self._parts]
        counts, keys = map(np.concatenate, zip(*found, strict=True))
        return counts.cumsum(), keys

    def span_of(self, source: DataSource) -> range:
        return self._spans[source]

    def source_of(self, index: int) -> DataSource:
        return self._parts[self._part_number(index)].source

    def indices_of(self, source: DataSource) -> np.ndarray:
        return np.arange(self._spans[source].start, self._spans[source].stop, dtype=np.int32)

    def has(self, flag: ExampleFlags, indices: np.ndarray | slice | int) -> np.ndarray:
        """Whether each of these examples has the flag."""
        return self.summaries["traits"][indices] & int(flag) > 0

    def load(self, index: int) -> EncodedExample:
        cache_file, offset = self._locate(index)
        return cache_file.load(offset)

    def has_rollouts(self, indices: np.ndarray) -> bool:
        """Whether the first of these usable examples, if there is one, is a prompt with rollouts."""
        indices = indices[~self.has(ExampleFlags.UNTOKENIZED, indices)]
        return bool(len(indices) and self.load(int(indices[0]))[0].rollouts)

    def longest_responses(self, indices: np.ndarray) -> np.ndarray:
        """The tokens in the longest response of each of these usable examples, which the summaries do not say."""
        longest, numbers = np.zeros(len(indices), int), self._part_number(indices)
        for number in np.unique(numbers):
            cache_file, is_in_file = self._open(self._parts[number].path), numbers == number
            longest[is_in_file] = cache_file.longest_responses(indices[is_in_file] - self._starts[number])
        return longest

    def response_tokens(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """All the responses of each of these usable examples, end to end. `indices` must ascend."""
        by_part = np.split(indices, np.searchsorted(indices, self._starts[1:-1]))
        for part, start, own in zip(self._parts, self._starts, by_part, strict=False):
            if len(own):
                yield from self._open(part.path).response_tokens(own - start)

    def original(self, index: int) -> Original:
        """The example as written in its file. Only an indexer with `keep_originals` stores that."""
        cache_file, offset = self._locate(index)
        return cache_file.original(offset)

    def file_of(self, index: int) -> Path:
        return self._parts[self._part_number(index)].file

    def resolver_of(self, index: int) -> MediaResolver:
        return self._parts[self._part_number(index)].resolver

    def problem(self, index: int, fault: BadExample | None = None) -> SkippedExample:
        """Say why the example is skipped: for `fault` if it is given, or else for the one found when it was checked."""
        file = self.file_of(index)
        cache_file, offset = self._locate(index)
        refused = self._refused[file] & int(self.summaries["traits"][index])
        fault = fault or next((FAULTS[each] for each in FAULTS if each & refused), None) or cache_file.fault(offset)
        return SkippedExample(str(file), int(self.summaries["line"][index]), fault.cause, fault.detail)

    def where(self, index: int) -> str:
        return f"{self.file_of(index)}:{self.summaries['line'][index]}"

    def _part_number(self, index: int | np.ndarray) -> Any:
        return np.searchsorted(self._starts, index, side="right") - 1

    def _locate(self, index: int) -> tuple[CacheFile, int]:
        """The example's cache file, and its index in that file."""
        number = self._part_number(index)
        return self._open(self._parts[number].path), int(index - self._starts[number])


def _refuse_flagged(summaries: np.ndarray, options: DatasetConfig) -> ExampleFlags:
    """Mark as bad the examples of one data file that have one of `FAULTS`. Returns the flags that count as such."""
    flags = summaries["traits"][~summaries["bad"]]
    refused = ExampleFlags(0) if options.literal_media_tags else ExampleFlags.STRAY_TAG
    if not (flags & int(ExampleFlags.CLASS_LABEL)).any():
        refused |= ExampleFlags.LABEL_0
    if not (flags & int(ExampleFlags.IMPLIED_PROMPT)).all():
        refused |= ExampleFlags.IMPLIED_PROMPT
    summaries["bad"] |= summaries["traits"] & int(refused) > 0
    return refused
