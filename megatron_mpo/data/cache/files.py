"""Read and write cache files: Arrow tables of consecutive examples, checked and tokenized. Reading runs no code."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_mpo.data.cache import upkeep
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import FETCH_FAILED, data_uri
from megatron_mpo.data.readers.containers import Cells
from megatron_mpo.files import write_atomically
from megatron_mpo.records import EncodedExample, EncodedSample, Grid, Media, Trajectory

FORMAT_VERSION = 3  # it names the cache's folder: raise it with any change to how an example is read or encoded
ABSENT = "absent"  # the stamp of a file that does not exist

_FILE = pa.struct([("path", pa.string()), ("content", pa.large_binary())])
_MEDIA = pa.struct(
    [
        ("kind", pa.string()),
        ("files", pa.list_(_FILE)),
        ("fps", pa.float64()),
        ("clip", pa.list_(pa.float64())),
        ("grid", pa.list_(pa.int32())),
        ("min_pixels", pa.int64()),
        ("max_pixels", pa.int64()),
        ("checksum", pa.uint32()),
    ]
)
_ARRAYS = {"prompt": "prompt", "learnt": "supervised_indices", "frame_places": "frame_indices"}  # column: field
_ROLLOUT_ARRAYS = {"logprobs": np.float32, "top_token_ids": np.int32, "top_logprobs": np.float32}
_ROLLOUT = pa.struct(
    [
        ("reward", pa.float64()),
        ("truncated", pa.bool_()),
        ("temperature", pa.float64()),
        *((name, pa.large_binary()) for name in _ROLLOUT_ARRAYS),
    ]
)
_SAMPLE_FIELDS = [
    *((name, pa.binary()) for name in _ARRAYS),
    ("responses", pa.list_(pa.binary())),
    ("media", pa.list_(_MEDIA)),
    ("rollouts", pa.list_(_ROLLOUT)),
    ("is_desirable", pa.bool_()),
    ("context_indices", pa.list_(pa.binary())),
    ("continues", pa.list_(pa.bool_())),
    ("time_steps", pa.list_(pa.float64())),
]
_SAMPLE = pa.struct([*_SAMPLE_FIELDS, ("teacher", pa.struct(_SAMPLE_FIELDS))])
_ORIGINAL = pa.struct(
    [("text", pa.large_binary()), ("is_cells", pa.bool_()), ("downloads", pa.map_(pa.string(), pa.large_binary()))]
)


_SUMMARY_FIELDS: list[Any] = [
    ("line", "<i8"),
    ("prompt_key", "<u8"),
    ("checksum", "<u4"),  # covers everything in the example that affects training
    ("prompts", "<i4", 2),  # tokens in the first response's prompt, and in the prompts of all the others
    ("responses", "<i4", 2),  # tokens in the first completion, and in all the others
    ("bad", "?"),
    ("shared", "?"),  # whether the responses share one prompt
]
# For an example of several sequences, `largest_item` has that item's tokens with sharing, and without.
SUMMARY = np.dtype([*_SUMMARY_FIELDS, ("traits", "<u4"), ("largest_item", "<i4", 2)])
_SUMMARIES = [*(np.dtype([*_SUMMARY_FIELDS, ("traits", kind)]) for kind in ("u1", "<u4")), SUMMARY]  # oldest first
_SCHEMA = pa.schema(
    [
        ("summary", pa.binary(SUMMARY.itemsize)),
        ("cause", pa.string()),
        ("detail", pa.string()),
        ("samples", pa.list_(_SAMPLE)),
        ("crc", pa.uint32()),
        ("content_keys", pa.list_(pa.uint64())),
        ("original", _ORIGINAL),  # null, and never read, unless the indexer keeps originals
        ("copy_of", pa.int32()),  # if not null, the earlier entry that holds this one's media and original
    ]
)


@dataclass(frozen=True)
class Original:
    """An example as written in its file, cached for the commands that copy its columns to their output."""

    text: str  # its columns, as a JSON object
    is_cells: bool  # whether it is a row of a CSV file, whose lists are JSON inside a cell
    downloads: dict[str, bytes]  # its remote media, by URL

    @classmethod
    def of(cls, content: Any, downloads: dict[str, bytes]) -> Self:
        """Make one from the `content` of a `RawExample`."""
        text = content if isinstance(content, str) else json.dumps(content, default=_as_text)
        return cls(text, isinstance(content, Cells), downloads)

    @property
    def content(self) -> str | Cells:
        """The example in the form that `to_columns` takes."""
        return Cells(json.loads(self.text)) if self.is_cells else self.text

    def to_arrow(self) -> dict[str, Any]:
        text = self.text.encode(errors="surrogatepass")  # a column that is not read may hold any bytes
        return {"text": text, "is_cells": self.is_cells, "downloads": list(self.downloads.items())}

    @classmethod
    def from_arrow(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["text"].decode(errors="surrogatepass"), fields["is_cells"], dict(fields["downloads"]))


def _as_text(value: Any) -> str:
    """A table may hold bytes, dates and the like, which JSON has no type for."""
    return data_uri(value) if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class Checked:
    """The result of checking one example: its tokens, or why it is bad."""

    summary: tuple[Any, ...]  # the fields of SUMMARY
    outcome: EncodedExample | BadExample
    original: Original | None = None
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


def _outcome_columns(outcome: EncodedExample | BadExample) -> dict[str, Any]:
    if isinstance(outcome, BadExample):
        return {"cause": outcome.cause, "detail": outcome.detail}
    return {"samples": [_sample_columns(sample) for sample in outcome], "crc": token_checksum(outcome)}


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


def _digest(stamps: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(stamps).encode()).hexdigest()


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
            stamps = map(stamp, json.loads(metadata[b"media"]))
            return is_intact and _digest(stamps) == metadata[b"media_stamp"].decode()
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            return False  # the indexer rebuilds it

    def notes(self) -> Notes:
        metadata = self._table.schema.metadata
        return Notes(*(json.loads(metadata[each.name.encode()]) for each in fields(Notes)))

    def summaries(self) -> np.ndarray:
        stored, summaries = self._stored_summaries(), np.zeros(len(self), SUMMARY)
        summaries[list(stored.dtype.names or ())] = stored
        return summaries

    def _stored_summaries(self) -> np.ndarray:
        kind = {each.itemsize: each for each in _SUMMARIES}[self._table["summary"].type.byte_width]
        return np.frombuffer(self._table["summary"].buffers()[1], kind, len(self._table))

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

    def fault(self, index: int) -> BadExample:
        return BadExample(self._table["cause"][index].as_py(), self._table["detail"][index].as_py())

    def original(self, index: int) -> Original:
        return Original.from_arrow(self._table["original"][self._holder(index)].as_py())

    def load(self, index: int) -> EncodedExample:
        if (samples := self._table["samples"][index].as_py()) is None:
            raise self.fault(index)
        if (holder := self._holder(index)) != index:
            samples[0]["media"] = self._table["samples"][holder][0]["media"].as_py()
        example = tuple(map(_read_sample, samples))
        if token_checksum(example) != self._table["crc"][index].as_py():
            raise OSError(f"{self.path} is damaged. Remove it, and it will be rebuilt")
        return example

    def _holder(self, index: int) -> int:
        """The entry that holds this one's media and original."""
        first = self._table["copy_of"][index].as_py() if "copy_of" in self._table.schema.names else None
        return index if first is None else int(first)


def token_checksum(example: EncodedExample) -> int:
    samples = [*example, *(each.teacher for each in example if each.teacher)]
    arrays: list[np.ndarray] = []
    for each in samples:
        arrays += [each.prompt, each.supervised_indices, each.frame_indices, *each.responses]
    grids = repr([each.grids for each in samples])
    checksum = zlib.crc32(b"|".join(array.tobytes() for array in arrays) + grids.encode())
    for rollout in (rollout for each in example for rollout in each.rollouts):
        for value in _rollout_columns(rollout).values():
            checksum = zlib.crc32(value if isinstance(value, bytes) else repr(value).encode(), checksum)
    for each in example:  # an example without these keeps its checksum of version 1, and so its reference scores
        if each.continues or each.is_desirable is not None:
            extras = each.is_desirable, each.continues, [indices.tolist() for indices in each.context_indices]
            checksum = zlib.crc32(repr(extras).encode(), checksum)
    if any(time_steps := [each.time_steps for each in samples]):
        checksum = zlib.crc32(repr(time_steps).encode(), checksum)
    return checksum


def _sample_columns(sample: EncodedSample) -> dict[str, Any]:
    """An encoded sample as the Arrow columns of a cache file."""

    def media_columns(media: Media, grid: Grid) -> dict[str, Any]:
        files = [{"path" if isinstance(file, str) else "content": file} for file in media.files]
        return {**vars(media), "files": files, "grid": grid}

    return {
        **{column: getattr(sample, field).tobytes() for column, field in _ARRAYS.items()},
        "responses": [response.tobytes() for response in sample.responses],
        "media": list(map(media_columns, sample.media, sample.grids)),
        "rollouts": list(map(_rollout_columns, sample.rollouts)),
        "is_desirable": sample.is_desirable,
        "context_indices": [indices.tobytes() for indices in sample.context_indices],
        "continues": sample.continues,
        "time_steps": sample.time_steps,
        **({"teacher": _sample_columns(sample.teacher)} if sample.teacher else {}),
    }


def _rollout_columns(rollout: Trajectory) -> dict[str, Any]:
    values = {field.name: getattr(rollout, field.name) for field in _ROLLOUT}
    return {name: value.tobytes() if isinstance(value, np.ndarray) else value for name, value in values.items()}


def _read_rollout(columns: dict[str, Any], supervised: int) -> Trajectory:
    arrays = {name: np.frombuffer(columns[name], kind) for name, kind in _ROLLOUT_ARRAYS.items() if columns[name]}
    shaped = {name: each.reshape(supervised, -1) for name, each in arrays.items() if name.startswith("top_")}
    fields: dict[str, Any] = columns | arrays | shaped
    return Trajectory(**fields)


def _read_sample(columns: dict[str, Any]) -> EncodedSample:
    def media(each: dict[str, Any]) -> Media:
        files = tuple(file["path"] or file["content"] for file in each["files"])
        clip = each["clip"] and tuple(each["clip"])
        return Media(each["kind"], files, each["fps"], clip, *map(each.get, ("min_pixels", "max_pixels", "checksum")))

    supervised = [(len(columns["learnt"]) + len(response)) // 4 for response in columns["responses"]]
    return EncodedSample(
        **{field: np.frombuffer(columns[column], np.int32) for column, field in _ARRAYS.items()},
        responses=tuple(np.frombuffer(response, np.int32) for response in columns["responses"]),
        media=tuple(map(media, columns["media"])),
        grids=tuple(tuple(each["grid"]) for each in columns["media"]),
        rollouts=tuple(map(_read_rollout, columns["rollouts"], supervised)),
        teacher=_read_sample(columns["teacher"]) if columns.get("teacher") else None,
        is_desirable=columns.get("is_desirable"),
        context_indices=tuple(np.frombuffer(each, np.int32) for each in columns.get("context_indices", ())),
        continues=tuple(columns.get("continues", ())),
        time_steps=tuple(columns.get("time_steps", ())),
    )
