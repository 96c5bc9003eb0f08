"""Check and tokenize the examples of one cache file.

A file of an earlier format version is never trusted, since each version reads some examples differently. But where an
example still gives the tokens stored there, and its images have not changed, they are not decoded again.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.data.cache import files
from megatron_mpo.data.cache.columns import token_checksum
from megatron_mpo.data.cache.content_keys import ContentKeys
from megatron_mpo.data.cache.files import CacheFile, Checked
from megatron_mpo.data.cache.originals import Original
from megatron_mpo.data.cache.traits import Trait, traits_of
from megatron_mpo.data.formats.embedded import unpack
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.data.limits import BadExample, UnreadFile
from megatron_mpo.data.media.images import files_checksum
from megatron_mpo.data.preprocessor import Encoded, Preprocessor
from megatron_mpo.data.prompts import prompt_tokens
from megatron_mpo.data.readers.columns import COLUMNS, to_columns
from megatron_mpo.data.readers.containers import RawExample
from megatron_mpo.records import EncodedExample, EncodedSample, Sample, sides_of

UNREAD_COLUMNS_KEPT = 32


@dataclass(frozen=True)
class Job:
    """The examples of one cache file, and what a worker needs to check them."""

    path: Path
    examples: list[RawExample]
    reader: ExampleReader
    renames: dict[str, str]
    keep_originals: bool


@dataclass(frozen=True)
class _Stored:
    """An example as an earlier version stored it."""

    example: EncodedExample
    prompt_key: int
    checksum: int


def build_cache_file(job: Job, preprocessor: Preprocessor) -> None:
    stamps: dict[str, str] = {}
    seen: set[str] = set()
    preprocessor.forget_media()  # otherwise a file's stamp could be newer than its remembered layout
    checked, stored, checksum = [], _stored_examples(job), functools.cache(files_checksum)
    content_keys = ContentKeys(job.reader.system_prompt)
    for raw in job.examples:
        try:
            columns = to_columns(raw.content, job.renames, seen=seen)
            samples = job.reader(unpacked := unpack(columns))
            stamps |= {file: files.stamp(file) for file in _media_files(samples) if file not in stamps}
            original = Original.of(raw.content, dict(job.reader.media.downloads)) if job.keep_originals else None
            traits = Trait(0) if unpacked is columns else Trait.EMBEDDED
            if columns.get("label") == 0 and samples[0].is_desirable is None:
                traits |= Trait.LABEL_0
            summary, example = _encode(raw.line, samples, preprocessor, stored.get(raw.line), traits)
            example = tuple(_with_checksums(each, checksum) for each in example)
            checked.append(Checked(summary, example, original, content_keys(samples)))
        except BadExample as problem:
            if isinstance(problem, UnreadFile) and isinstance(problem.file, str):
                # Whatever stamp it had a moment ago, it is to be read again as soon as it is there.
                stamps[problem.file] = files.ABSENT
            checked.append(Checked((raw.line, 0, 0, (0, 0), (0, 0), True, False, 0), problem))
        job.reader.media.downloads.clear()
    unread = sorted(seen - COLUMNS - job.renames.keys())[:UNREAD_COLUMNS_KEPT]
    files.write_cache_file(
        job.path, checked, media_stamps=stamps, columns=[*sorted(seen & job.renames.keys()), *unread]
    )


def _media_files(samples: tuple[Sample, ...]) -> list[str]:
    media = (media for sample in (*samples, samples[0].teacher) if sample for media in sample.media)
    return [file for each in media for file in each.files if isinstance(file, str)]


def _with_checksums(sample: EncodedSample, checksum: Callable[[Sequence[str | bytes]], int]) -> EncodedSample:
    """Record the checksum of each of the sample's media, so that training can tell if a file is replaced."""
    if not sample.media and not sample.teacher:
        return sample
    media = tuple(dataclasses.replace(each, checksum=checksum(each.files)) for each in sample.media)
    return dataclasses.replace(
        sample, media=media, teacher=sample.teacher and _with_checksums(sample.teacher, checksum)
    )


def _stored_examples(job: Job) -> dict[int, _Stored]:
    """The usable examples in the job's file of an earlier version, by line, unless its media have changed."""
    earlier = (files.in_version(version, job.path) for version in range(files.FORMAT_VERSION - 1, 0, -1))
    if not (path := next(filter(CacheFile.is_current, earlier), None)):
        return {}
    cache_file, stored = CacheFile(path), {}
    for index, summary in enumerate(cache_file.summaries()):
        if not summary["bad"] and summary["traits"] & (Trait.IMAGES | Trait.VIDEO) == Trait.IMAGES:
            try:
                example = cache_file.load(index)
            except OSError:
                return {}  # it is damaged, so the images are decoded as if it were absent
            stored[int(summary["line"])] = _Stored(example, int(summary["prompt_key"]), int(summary["checksum"]))
    return stored


def _encode(
    line: int, samples: tuple[Sample, ...], preprocessor: Preprocessor, stored: _Stored | None, traits: int
) -> tuple[tuple[object, ...], EncodedExample]:
    """The example's summary and its tokens."""
    if stored and (encoded := _as_stored(samples, preprocessor, stored.example)):
        example, key, checksum = stored.example, stored.prompt_key, stored.checksum
    else:
        encoded = [each for sample in samples for each in preprocessor.encode(sample)]
        example, keys = tuple(each.sample for each in encoded), tuple(each.key for each in encoded)
        key, checksum = keys[0], zlib.crc32(repr(keys).encode(), token_checksum(example))
    prompts = [prompt_tokens(sample, preprocessor.media) for sample in example for _ in sample.responses or [None]]
    sides = [sum(len(sample.responses[number]) for sample, number in side) for side in sides_of(example)]
    lengths = (prompts[0], sum(prompts[1:])), (sum(sides[:1]), sum(sides[1:]))
    is_shared = len(example) == 1 and len(example[0].responses) > 1
    return (
        line,
        key,
        checksum,
        *lengths,
        False,
        is_shared,
        traits | traits_of(samples, encoded, preprocessor),
    ), example


def _as_stored(samples: tuple[Sample, ...], preprocessor: Preprocessor, stored: EncodedExample) -> list[Encoded] | None:
    """The samples, encoded without opening their images, if that gives what is stored."""
    grids = {media: grid for sample in stored for media, grid in zip(sample.media, sample.grids, strict=True)}
    encoded = [each for sample in samples for each in preprocessor.encode(sample, grids)]
    example = tuple(each.sample for each in encoded)
    found, expected = (
        (token_checksum(each), [(sample.media, sample.teacher and sample.teacher.media) for sample in each])
        for each in (example, stored)
    )
    return encoded if found == expected else None
