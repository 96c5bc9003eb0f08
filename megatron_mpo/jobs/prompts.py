"""The user's examples as prompts to sample from, each with its columns as the file had them."""

import collections
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.config import Config
from megatron_mpo.data.cache.indexer import renames_of
from megatron_mpo.data.formats.embedded import unpack
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import COLUMNS, Columns, from_cell, to_columns
from megatron_mpo.data.readers.containers import column_name
from megatron_mpo.errors import UserError
from megatron_mpo.generation.rewards.weighted import ground_truth
from megatron_mpo.jobs.job_data import JobData, usable_data
from megatron_mpo.records import EncodedSample, Sample, Wanted


@dataclass(frozen=True)
class Prompt:
    key: str  # identifies the example wherever its file is; each duplicate of it gets its own key
    origin: str  # its file and line
    original: dict[str, Any]  # its columns as the file has them, in JSON's types
    for_rewards: dict[str, Any]  # `original`, with each renamed column also under its new name
    columns: Columns  # the columns that the formats read, under their standard names
    reader: ExampleReader
    encoded: EncodedSample

    @functools.cached_property
    def sample(self) -> Sample:
        return self.reader.prompt_alone(self.columns)

    @property
    def media_root(self) -> Path:
        return self.reader.media.of_example(self.columns).root

    def truth(self, column: str) -> Any:
        """Its ground truth, or None if it has none."""
        try:
            return ground_truth(self.for_rewards, column)
        except ValueError as error:
            raise UserError(f"{self.origin}: the column {column} is not JSON: {error}") from None

    def seed(self, base: int) -> int:
        """A seed for this prompt's responses. It depends neither on other prompts nor on the position in the file."""
        return int.from_bytes(hashlib.blake2b(repr((base, self.key, ())).encode(), digest_size=4).digest()) // 2


def prompt_data(command: str, cfg: Config, output: Path) -> JobData:
    """Check the examples, and cache them in the form that `read_prompts` needs."""
    if any(Path(path).resolve() == output.resolve() for path in cfg.dataset.data_path):
        raise UserError("--output must not be one of --data-path.")
    return usable_data(command, cfg, Wanted.PROMPTS, keep_originals=True)


def read_prompts(data: JobData) -> Iterator[Prompt]:
    """Each usable example once, in file order. It reads only the cache, which also holds any remote media."""
    options, catalog = data.cfg.dataset, data.selection.catalog
    renames, repeats = renames_of(options), collections.Counter[bytes]()

    def renamed(name: str) -> str:
        return renames.get(column_name(name), column_name(name))

    for index in np.unique(data.selection.train.indices).tolist():
        stored = catalog.original(index)
        original = json.loads(stored.text)
        if stored.is_cells:  # parse the table cells that hold JSON text
            original |= {
                name: from_cell(renamed(name), original[name]) for name in original if renamed(name) in COLUMNS
            }
        standard = {renamed(name): value for name, value in original.items()}
        digest = hashlib.blake2b(json.dumps(original, sort_keys=True).encode(), digest_size=12).digest()
        repeats[digest] += 1
        resolver = dataclasses.replace(catalog.resolver_of(index), downloads=stored.downloads)
        encoded = catalog.load(index)[0]
        # An example that is copied to another file keeps its source's cap. A video takes none.
        if resolver.max_pixels and {each.kind for each in encoded.media} == {"image"}:
            original["max_pixels"] = original.get("max_pixels") or resolver.max_pixels
        yield Prompt(
            key=f"{digest.hex()}-{repeats[digest]}",
            origin=catalog.where(index),
            original=original,
            for_rewards=standard | original | {name: standard[name] for name in renames.values() if name in standard},
            columns=unpack(to_columns(stored.content, renames)),
            reader=ExampleReader.of(Wanted.PROMPTS, resolver, options, data.preprocessor.media),
            encoded=encoded,
        )


def with_bad_example_policy(data: JobData, work: Callable[[Prompt], list[Any]]) -> Callable[[Prompt], list[Any]]:
    """Wrap `work`, so that --on-bad-row also applies to bad examples that are only found while it runs."""

    def guarded(prompt: Prompt) -> list[Any]:
        try:
            return work(prompt)
        except BadExample as fault:
            if data.cfg.dataset.on_bad_row == "error":
                advice = "Fix the example, or pass --on-bad-row skip."
                raise UserError(f"{prompt.origin}: {fault.detail}. {advice}") from None
            data.console.say(f"Skipped {prompt.origin}: {fault.detail}.")
            return []

    return guarded
