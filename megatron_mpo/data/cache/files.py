"""Read and write cache files: Arrow tables of consecutive examples, checked and tokenized. Reading runs no code."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_mpo.data.cache import originals, upkeep
from megatron_mpo.data.cache.columns import SAMPLE, read_sample, sample_columns, token_checksum
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import FETCH_FAILED
from megatron_mpo.files import write_atomically
from megatron_mpo.records import EncodedExample

FORMAT_VERSION = 3  # it names the cache's folder: raise it with any change to how an example is read or encoded
ABSENT = "absent"  # the stamp of a file that does not exist

_SUMMARY_FIELDS: list[Any] = [
    ("line", "<i8"),
    ("prompt_key", "<u8"),
    ("checksum", "<u4"),  # covers everything in the example that affects training
    ("prompts", "<i4", 2),  # tokens in the first response's prompt, and in the prompts of all the others
    ("responses", "<i4", 2),  # tokens in the first side, and in all the others
    ("bad", "?"),
    ("shared", "?"),  # whether the responses share one prompt
]
SUMMARY = np.dtype([*_SUMMARY_FIELDS, ("traits", "<u4")])
_SUMMARY_V1 = np.dtype([*_SUMMARY_FIELDS, ("traits", "u1")])
_SCHEMA = pa.schema(
    [
        ("summary", pa.binary(SUMMARY.itemsize)),
        ("cause", pa.string()),
        ("detail", pa.string()),
        ("samples", pa.list_(SAMPLE)),
        ("crc", pa.uint32()),
        ("content_keys", pa.list_(pa.uint64())),
        ("original", originals.ARROW_TYPE),  # null, and never read, unless the indexer keeps originals
        ("copy_of", pa.int32()),  # if not null, the earlier entry that holds this one's media and original
    ]
)


@dataclass(frozen=True)
class Checked:
    """The result of checking one example: its tokens, or why it is bad."""

    summary: tuple[Any, ...]  # the fields of SUMMARY
    outcome: EncodedExample | BadExample
    original: originals.Original | None = None
    content_keys: Sequence[int] = ()


@dataclass(frozen=True)
class Notes:
    """What a cache file says of its examples as a whole."""

    columns: list[str]  # that no format reads under their own names
    below_min_reward: int  # rollouts, which have no entry
    max_seq_length: int | None  # above which an example that was left untokenized might fit


def write_cache_file(path: Path, examples: Sequence[Checked], *, media_stamps: dict[str, str], notes: Notes) -> None:
    """Write checked examples to one cache file.

    `media_stamps` has the `stamp` of each media file that they name, taken before the file was read.
    """
    summaries = np.array([example.summary for example in examples], SUMMARY)
    records = [
        {
            "summary": summary.tobytes(),
            "original": example.original and example.original.to_arrow(),
            "content_keys": example.content_keys,
            **_outcome_columns(example.outcome),
        }
        for example, summary in zip(examples, summaries, strict=True)
    ]
    _store_copies_once(records, examples)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        **{name: json.dumps(value) for name, value in vars(notes).items()},
        "media": json.dumps(list(media_stamps)),
        "media_stamp": _digest(media_stamps.values()),
        "summary_crc": str(zlib.crc32(summaries.tobytes())),
    }
    if any(record.get("cause") == FETCH_FAILED for record in records):
        metadata["media_stamp"] = "try again"  # equals no digest, so the next run retries the download
    batch = pa.RecordBatch.from_pylist(records, _SCHEMA.with_metadata(metadata))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    with upkeep.writing(path):
        write_atomically(path, sink.getvalue())


def _store_copies_once(records: list[dict[str, Any]], examples: Sequence[Checked]) -> None:
    """Each rollout of a row can be an entry, and their media and original may be megabytes."""
    first, held = 0, None
    for index, (record, example) in enumerate(zip(records, examples, strict=True)):
        if len(samples := record.get("samples", ())) != 1 or not (samples[0]["media"] or example.original):
            continue
        if (own := (samples[0]["media"], example.original)) == held:
            record.update(samples=[samples[0] | {"media": []}], original=None, copy_of=first)
        else:
            first, held = index, own


def in_version(version: int, path: Path) -> Path:
    """Where an earlier format version kept the examples of a cache file."""
    return path.parents[2] / f"rows-v{version}" / path.parent.name / path.name


def stamp(path: str | Path) -> str:
    """A string that changes whenever the file does. It includes the ctime, which cannot be set back like the mtime."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return ABSENT
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class CacheFile:
    """A memory-mapped cache file of any version. Its methods take an example's index within the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with pa.memory_map(str(path)) as file:
            self._table = pa.ipc.open_file(file).get_batch(0)

    def __len__(self) -> int:
        return len(self._table)

    @classmethod
    def is_current(cls, path: Path, seq_length: int = 0) -> bool:
        """Whether the file is intact, and none of the media that its examples name has changed since it was written."""
        try:
            cache_file = cls(path)
            metadata = cache_file._table.schema.metadata
            if seq_length > (json.loads(metadata.get(b"max_seq_length", "null")) or seq_length):
                return False
            is_intact = zlib.crc32(cache_file._stored_summaries().tobytes()) == int(metadata[b"summary_crc"])
            return (
                is_intact and _digest(map(stamp, json.loads(metadata[b"media"]))) == metadata[b"media_stamp"].decode()
            )
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            return False  # the indexer rebuilds it

    def notes(self) -> Notes:
        metadata = self._table.schema.metadata
        return Notes(*(json.loads(metadata[each.name.encode()]) for each in fields(Notes)))

    def summaries(self) -> np.ndarray:
        return self._stored_summaries().astype(SUMMARY)

    def _stored_summaries(self) -> np.ndarray:
        is_v1 = self._table["summary"].type.byte_width == _SUMMARY_V1.itemsize
        return np.frombuffer(self._table["summary"].buffers()[1], _SUMMARY_V1 if is_v1 else SUMMARY, len(self._table))

    def content_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """How many keys each example has, and all of them end to end."""
        column = self._table["content_keys"]
        return np.diff(column.offsets.to_numpy()), column.values.to_numpy().copy()

    def longest_responses(self, indices: np.ndarray) -> list[int]:
        """The tokens in each example's longest response, from Arrow's offsets alone."""
        samples = self._table["samples"]
        responses = samples.values.field("responses")
        starts = responses.offsets.to_numpy()[samples.offsets.to_numpy()]
        lengths = pc.binary_length(responses.values).to_numpy() // 4
        return [lengths[starts[index] : starts[index + 1]].max() for index in indices]

    def response_tokens(self, indices: np.ndarray) -> list[np.ndarray]:
        """All the responses of each example, end to end, without reading its prompt or media."""
        samples = self._table["samples"]
        responses = samples.values.field("responses")
        _, offsets, content = responses.values.buffers()
        starts = np.frombuffer(offsets, np.int32)[responses.offsets.to_numpy()[samples.offsets.to_numpy()]] // 4
        tokens = np.frombuffer(content, np.int32)
        return [tokens[start:stop] for start, stop in zip(starts[indices], starts[indices + 1], strict=True)]

    def problem(self, index: int) -> BadExample:
        return BadExample(self._table["cause"][index].as_py(), self._table["detail"][index].as_py())

    def original(self, index: int) -> originals.Original:
        return originals.Original.from_arrow(self._table["original"][self._holder(index)].as_py())

    def load(self, index: int) -> EncodedExample:
        if (samples := self._table["samples"][index].as_py()) is None:
            raise self.problem(index)
        if (holder := self._holder(index)) != index:
            samples[0]["media"] = self._table["samples"][holder][0]["media"].as_py()
        example = tuple(map(read_sample, samples))
        if token_checksum(example) != self._table["crc"][index].as_py():
            raise OSError(f"{self.path} is damaged. Remove it, and it will be rebuilt")
        return example

    def _holder(self, index: int) -> int:
        """The entry that holds this one's media and original."""
        first = self._table["copy_of"][index].as_py() if "copy_of" in self._table.schema.names else None
        return index if first is None else int(first)


def _digest(stamps: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(stamps).encode()).hexdigest()


def _outcome_columns(outcome: EncodedExample | BadExample) -> dict[str, Any]:
    if isinstance(outcome, BadExample):
        return {"cause": outcome.cause, "detail": outcome.detail}
    return {"samples": [sample_columns(sample) for sample in outcome], "crc": token_checksum(outcome)}
