"""The examples that an evaluation takes: their batches, their distinct prompts, and their sources."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.readers.containers import is_data_file
from megatron_mpo.data.readers.sources import DataSource
from megatron_mpo.training.context import TrainContext

T = TypeVar("T")


class HeldOutSet:
    """Examples are given by their index in the catalog. One that a source repeats comes as often in `indices`."""

    def __init__(self, context: TrainContext) -> None:
        cfg, catalog, valid = context.config.cfg, context.data.catalog, context.data.valid.indices
        size, batches = cfg.train.global_batch_size, cfg.validation.eval_iters
        self.indices: list[int] = valid[: batches and batches * size].tolist()
        self.batches = [self.indices[start : start + size] for start in range(0, len(self.indices), size)]

        firsts: dict[tuple[int, int], int] = {}
        summaries = catalog.summaries[self.indices]
        # A branched chat's `prompt_key` covers only the turns before its first branch, so its other turns count too.
        rest = np.where(summaries["traits"] & int(ExampleFlags.BRANCHED), summaries["checksum"], 0)
        keys = zip(summaries["prompt_key"].tolist(), rest.tolist(), strict=True)
        # For each example, the first one with the same prompt. Only that one gets a generated response.
        self._first = {index: firsts.setdefault(key, index) for index, key in zip(self.indices, keys, strict=True)}
        self.prompts = list(firsts.values())

        spans = {source: catalog.span_of(source) for source in catalog.sources}
        used = [source for source, span in spans.items() if ((span.start <= valid) & (valid < span.stop)).any()]
        self.sources = dict(zip(source_names(used), used, strict=True))
        self._spans = {name: spans[source] for name, source in self.sources.items()}

    def by_source(self) -> dict[str, list[int]]:
        """The examples of each source, by its name. With --eval-iters, the later sources may have none."""
        return {name: [index for index in self.indices if index in span] for name, span in self._spans.items()}

    def responses_to(self, indices: Sequence[int], generated: Mapping[int, T]) -> dict[int, T]:
        """The part of `generated` that is for the prompts of these examples."""
        return {first: generated[first] for index in indices if (first := self._first[index]) in generated}


def source_names(sources: Sequence[DataSource]) -> list[str]:
    """A name for each source that can be part of a metric's key: the shortest end of its own that no other has."""
    words, names = [_words(source.name) for source in sources], list[str]()
    for own in words:
        others = [each for each in words if each != own]
        length = next((n for n in range(1, len(own)) if all(each[-n:] != own[-n:] for each in others)), len(own))
        name = stem = "_".join(own[-length:]) or "data"
        number = 1
        while name in names:
            name = f"{stem}_{(number := number + 1)}"
        names.append(name)
    return names


def _words(name: str) -> list[str]:
    """The folders and the file of a location, without its suffix and without punctuation."""
    if is_data_file(Path(name)):
        name = name.removesuffix(".gz").rpartition(".")[0]
    words = (re.sub(r"[^\w.-]+", "_", part).strip("_.-") for part in name.split("/"))
    return [word for word in words if word]
