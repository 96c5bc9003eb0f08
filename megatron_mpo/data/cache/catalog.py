"""An index of every example of every source, in file order. Only a few dozen bytes for each stay in memory."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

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


class Catalog:
    def __init__(self, sources: list[DataSource], indexer: Indexer) -> None:
        self.sources = list(dict.fromkeys(sources))
        files = [(source, file) for source in self.sources for file in source.files]
        with_resolvers = [(file, indexer.resolver(source, file)) for source, file in files]
        indexed = indexer.index(with_resolvers)
        self.examples_checked = indexer.examples_checked

        self._cache_files: list[
            tuple[Path, Path, MediaResolver]
        ] = []  # each with its data file and that one's resolver
        self._spans: dict[DataSource, tuple[int, int]] = {}
        starts = [0]
        for (source, _), (file, resolver), paths in zip(files, with_resolvers, indexed, strict=True):
            first, _ = self._spans.get(source, (starts[-1], 0))
            for path in paths:
                self._cache_files.append((path, file, resolver))
                starts.append(starts[-1] + len(CacheFile(path)))
            self._spans[source] = first, starts[-1]
        self._starts = np.array(starts)
        self.summaries = np.empty(starts[-1], SUMMARY)
        self.other_columns: set[str] = set()  # those that were renamed, or not read
        self.below_min_reward = 0  # rollouts, which are not among the examples
        for (path, *_), start, stop in zip(self._cache_files, starts, starts[1:], strict=False):
            cache_file = CacheFile(path)
            self.summaries[start:stop], notes = cache_file.summaries(), cache_file.notes()
            self.other_columns.update(notes.columns)
            self.below_min_reward += notes.below_min_reward
        self._refused: dict[Path, ExampleFlags] = {}  # by data file
        for (_, file), (first, last) in zip(files, itertools.pairwise(np.cumsum([0, *map(len, indexed)])), strict=True):
            own = self.summaries[starts[first] : starts[last]]
            self._refused[file] = refused_traits(own["traits"][~own["bad"]], indexer.options)
            own["bad"] |= own["traits"] & int(self._refused[file]) > 0
        self._open = functools.lru_cache(maxsize=32)(CacheFile)

    def released_summaries(self) -> np.ndarray | None:
        """The summaries in the cache of format version 1, or None unless that has all the examples."""
        paths = [in_version(1, path) for path, *_ in self._cache_files]
        if not paths or not all(map(CacheFile.is_current, paths)):
            return None
        summaries = np.concatenate([CacheFile(path).summaries() for path in paths])
        return summaries if np.array_equal(summaries["line"], self.summaries["line"]) else None

    def content_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets [examples + 1] of each example's `ContentKeys`, and those keys end to end."""
        parts = [(np.zeros(1, np.int64), np.zeros(0, np.uint64))]
        parts += [CacheFile(path).content_keys() for path, *_ in self._cache_files]
        counts, keys = map(np.concatenate, zip(*parts, strict=True))
        return counts.cumsum(), keys

    def span_of(self, source: DataSource) -> range:
        return range(*self._spans[source])

    def indices_of(self, source: DataSource) -> np.ndarray:
        return np.arange(*self._spans[source], dtype=np.int32)

    def load(self, index: int) -> EncodedExample:
        cache_file, offset, _ = self._locate(index)
        return cache_file.load(offset)

    def has_rollouts(self, indices: np.ndarray) -> bool:
        """Whether the first of these usable examples, if there is one, is a prompt with rollouts."""
        indices = indices[self.summaries["traits"][indices] & int(ExampleFlags.UNTOKENIZED) == 0]
        return bool(len(indices) and self.load(int(indices[0]))[0].rollouts)

    def longest_responses(self, indices: np.ndarray) -> np.ndarray:
        """The tokens in the longest response of each of these usable examples, which the summaries do not say."""
        longest, numbers = np.zeros(len(indices), int), np.searchsorted(self._starts, indices, side="right") - 1
        for number in np.unique(numbers):
            cache_file, is_in_file = self._open(self._cache_files[number][0]), numbers == number
            longest[is_in_file] = cache_file.longest_responses(indices[is_in_file] - self._starts[number])
        return longest

    def response_tokens(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """All the responses of each of these usable examples, end to end. `indices` must ascend."""
        parts = np.split(indices, np.searchsorted(indices, self._starts[1:-1]))
        for (path, *_), start, part in zip(self._cache_files, self._starts, parts, strict=False):
            if len(part):
                yield from self._open(path).response_tokens(part - start)

    def original(self, index: int) -> Original:
        """The example as written in its file. Only an indexer with `keep_originals` stores that."""
        cache_file, offset, _ = self._locate(index)
        return cache_file.original(offset)

    def file_of(self, index: int) -> Path:
        return self._cache_files[self._cache_file_number(index)][1]

    def resolver_of(self, index: int) -> MediaResolver:
        return self._cache_files[self._cache_file_number(index)][2]

    def problem(self, index: int, fault: BadExample | None = None) -> SkippedExample:
        """Describe the example's problem: `fault` if it is given, or else the one found when it was checked."""
        cache_file, offset, file = self._locate(index)
        refused = self._refused[file] & int(self.summaries["traits"][index])
        fault = fault or next((FAULTS[each] for each in FAULTS if each & refused), None) or cache_file.problem(offset)
        return SkippedExample(str(file), int(self.summaries["line"][index]), fault.cause, fault.detail)

    def where(self, index: int) -> str:
        return f"{self.file_of(index)}:{self.summaries['line'][index]}"

    def _cache_file_number(self, index: int) -> int:
        return int(np.searchsorted(self._starts, index, side="right")) - 1

    def _locate(self, index: int) -> tuple[CacheFile, int, Path]:
        """The example's cache file, its index in that file, and its data file."""
        number = self._cache_file_number(index)
        path, file, _ = self._cache_files[number]
        return self._open(path), int(index - self._starts[number]), file


def refused_traits(traits: np.ndarray, options: DatasetConfig) -> ExampleFlags:
    """The traits that make an example bad, in a file whose other examples that can be read have `traits`."""
    refused = ExampleFlags(0) if options.literal_media_tags else ExampleFlags.STRAY_TAG
    if not (traits & int(ExampleFlags.CLASS_LABEL)).any():
        refused |= ExampleFlags.LABEL_0
    if not (traits & int(ExampleFlags.IMPLIED_PROMPT)).all():
        refused |= ExampleFlags.IMPLIED_PROMPT
    return refused
