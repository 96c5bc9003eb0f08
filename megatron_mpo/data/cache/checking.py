"""Check, tokenize and flag the examples of one cache file.

A file of an earlier format version is never trusted, since each version reads some examples differently. But where an
example still gives the tokens stored there, and its images have not changed, they are not decoded again.
"""

import dataclasses
import enum
import functools
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_mpo.config.user_code import import_function
from megatron_mpo.data.batching.prefix_tree import items_of, tokens_of
from megatron_mpo.data.cache import files
from megatron_mpo.data.cache.files import CacheFile, Checked, Original, token_checksum
from megatron_mpo.data.cache.keys import ContentKeys
from megatron_mpo.data.chat.preprocessor import Encoded, Preprocessor
from megatron_mpo.data.chat.transcript import encode, is_episode, to_imitate
from megatron_mpo.data.formats import unread
from megatron_mpo.data.formats.completions import has_implied_prompt
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.data.formats.turns import REASONING, is_masked, text_in
from megatron_mpo.data.formats.unread import unread_columns_error
from megatron_mpo.data.limits import BadExample, UnreadFile
from megatron_mpo.data.media.decoding import files_checksum
from megatron_mpo.data.media.processor import prompt_tokens
from megatron_mpo.data.readers.columns import COLUMNS, all_columns, known_columns, unpack
from megatron_mpo.data.readers.containers import RawExample, column_name
from megatron_mpo.data.readers.mapping import of_benchmark, preprocessed
from megatron_mpo.records import EncodedExample, EncodedSample, ExampleKind, Message, Sample, completions_of

UNREAD_COLUMNS_KEPT = 32
_TAG = re.compile(r"<\|?(image|video)(?:[ _]?(\d{1,4})|(?<=image)_pad|_placeholder)?\|?>")


class ExampleFlags(enum.IntFlag):
    """The properties of an example that statistics and checks count. The cache stores them, so a new one goes last."""

    IMAGES = enum.auto()
    VIDEO = enum.auto()
    IDENTICAL = enum.auto()
    EMPTY = enum.auto()
    STRAY_TAG = enum.auto()
    SPECIAL_TOKEN_IN_TEXT = enum.auto()
    SEVERAL_TURNS = enum.auto()
    BRANCHED = enum.auto()  # a completion has several branches or context tokens, so it cannot be truncated or split
    REASONING = enum.auto()
    SKIPS_REASONING = enum.auto()
    TOOLS = enum.auto()
    MASKED_TURN = enum.auto()
    GROUNDING = enum.auto()
    OWN_PIXEL_LIMITS = enum.auto()
    EMBEDDED = enum.auto()
    UNDESIRABLE = enum.auto()
    CHAT = enum.auto()  # it went through the chat template
    OWN_TIMES = enum.auto()  # a video is a file, or has its own frame rate or clip
    LABEL_0 = enum.auto()  # its label would mean bad, if the file's labels are not classes
    NO_LOGPROBS = enum.auto()
    CLASS_LABEL = enum.auto()  # its label is a whole number other than -1, 0 and 1
    IMPLIED_PROMPT = enum.auto()  # its prompt is only what its two texts begin with
    ONE_ROLLOUT = enum.auto()
    CUT_OFF = enum.auto()
    UNTOKENIZED = enum.auto()  # it is far too long, and its length is an estimate


@dataclass(frozen=True)
class IndexTask:
    """The examples of one cache file, and what a worker needs to check them."""

    path: Path
    examples: list[RawExample]
    reader: ExampleReader
    preprocess: str | None
    renames: dict[str, str]
    keep_originals: bool
    seq_length: int


@dataclass(frozen=True)
class _Stored:
    """An example as an earlier version stored it."""

    example: EncodedExample
    prompt_key: int
    checksum: int


def build_cache_file(task: IndexTask, preprocessor: Preprocessor) -> None:
    preprocessor.forget_media()  # otherwise a file's stamp could be newer than its remembered layout
    checker = _Checker(task, preprocessor)
    checked = [each for raw in task.examples for each in checker.check(raw)]
    files.write_cache_file(task.path, checked, media_stamps=checker.stamps, notes=checker.notes())


class _Checker:
    """Checks the examples of one task, and gathers what its cache file says of them all."""

    def __init__(self, task: IndexTask, preprocessor: Preprocessor) -> None:
        self._task, self._preprocessor, self._stored = task, preprocessor, _stored_examples(task)
        self._checksum, self._content_keys = functools.cache(files_checksum), ContentKeys(task.reader.system_prompt)
        self._preprocess = import_function(task.preprocess, kind="--preprocess") if task.preprocess else None
        self.stamps: dict[str, str] = {}
        self._renamed: set[str] = set()
        self._unread: set[str] = set()
        self._below_min_reward, self._has_untokenized = 0, False

    def notes(self) -> files.Notes:
        columns = [*sorted(self._renamed), *sorted(self._unread)[:UNREAD_COLUMNS_KEPT]]
        return files.Notes(columns, self._below_min_reward, self._task.seq_length if self._has_untokenized else None)

    def check(self, raw: RawExample) -> list[Checked]:
        """The entries for one example of the file: one, or for a job that imitates rollouts, one for each."""
        reader = self._task.reader
        reader.media.downloads.clear()
        try:
            samples, flags = self._read(raw := self._mapped(raw))
        except BadExample as fault:
            return [self._bad(raw.line, fault)]
        self.stamps |= {file: files.stamp(file) for file in _media_files(samples) if file not in self.stamps}
        original = Original.of(raw.content, dict(reader.media.downloads)) if self._task.keep_originals else None
        if not flags & ExampleFlags.ONE_ROLLOUT:
            return [self._entry(raw.line, samples, flags, original)]
        entries = []
        for sample in samples:
            for response, rollout in zip(sample.responses, sample.rollouts, strict=True):
                alone = dataclasses.replace(sample, responses=(response,), rollouts=(rollout,))
                cut_off = ExampleFlags.CUT_OFF if rollout.truncated else 0
                entries.append(self._entry(raw.line, (alone,), flags | cut_off, original))
        return entries

    def _mapped(self, raw: RawExample) -> RawExample:
        """A benchmark is published as a table. If its columns are renamed, the user has said how to read it."""
        if self._preprocess:
            return raw._replace(content=preprocessed(raw.content, self._preprocess))
        is_table = isinstance(raw.content, dict) and self._task.renames.keys().isdisjoint(map(column_name, raw.content))
        return raw._replace(content=(is_table and of_benchmark(raw.content)) or raw.content)

    def _read(self, raw: RawExample) -> tuple[tuple[Sample, ...], int]:
        """The example's samples, and those of its flags that only its columns show."""
        example_kind = self._task.reader.example_kind
        named = all_columns(raw.content, self._task.renames, seen=self._renamed)
        columns = known_columns(named)
        read = {*COLUMNS, *columns, *(["kto_tag"] if "label" in columns else [])}
        others = {name: value for name, value in named.items() if name not in read}
        self._unread.update(others)
        samples = self._task.reader(unpacked := unpack(columns))
        has_rollouts = example_kind is not ExampleKind.PROMPTS and "rollouts" in columns
        is_implied = has_implied_prompt(unpacked)
        has_labels = example_kind not in (ExampleKind.PROMPTS, ExampleKind.UNPAIRED) and not has_rollouts
        found = unread.suspect_columns(
            others,
            prompt=_prompt_text(samples[0]),
            media={"image" if each.kind == "image" else "video" for each in samples[0].media},
            is_implied=is_implied,
            has_responses=example_kind is not ExampleKind.PROMPTS,
            has_labels=has_labels,
        )
        if found:
            raise unread_columns_error(found, named, self._task.renames)
        label = named.get("label") if has_labels else None
        flags = {
            ExampleFlags.EMBEDDED: unpacked is not columns,
            ExampleFlags.IMPLIED_PROMPT: is_implied,
            ExampleFlags.LABEL_0: unread.class_number(label) in (-1, 0),
            ExampleFlags.CLASS_LABEL: unread.class_number(label) not in (None, -1, 0, 1),
            ExampleFlags.ONE_ROLLOUT: example_kind is ExampleKind.CHOSEN and has_rollouts,
        }
        if flags[ExampleFlags.ONE_ROLLOUT]:
            self._below_min_reward += len(columns["rollouts"]) - sum(len(each.rollouts) for each in samples)
        return samples, sum(flag for flag, applies in flags.items() if applies)

    def _entry(self, line: int, samples: tuple[Sample, ...], flags: int, original: Original | None) -> Checked:
        chat, room = self._preprocessor.chat, self._task.seq_length
        texts = ((each.prompt, one, each.template_options) for each in samples for one in each.responses or [""])
        if tokens := max(chat.estimate_if_huge(each, room=room) or 0 for each in texts):
            self._has_untokenized = True
            summary = line, 0, 0, (tokens, 0), (1, 1), False, False, flags | ExampleFlags.UNTOKENIZED, (0, 0)
            return Checked(summary, BadExample("too long", f"the example has about {tokens} tokens"))
        try:
            if flags & ExampleFlags.ONE_ROLLOUT:
                samples = (to_imitate(self._preprocessor, samples[0]),)
            summary, example = self._encode(line, samples, flags)
            example = tuple(map(self._with_checksums, example))
            return Checked(summary, example, original, self._content_keys(samples))
        except BadExample as fault:
            return self._bad(line, fault)

    def _encode(self, line: int, samples: tuple[Sample, ...], flags: int) -> tuple[tuple[Any, ...], EncodedExample]:
        """The example's summary and its tokens."""
        preprocessor, stored = self._preprocessor, self._stored.get(line)
        if (
            stored
            and not any(map(is_episode, samples))
            and (encoded := _as_stored(samples, preprocessor, stored.example))
        ):
            example, key, checksum = stored.example, stored.prompt_key, stored.checksum
        else:
            encoded = [each for sample in samples for each in encode(preprocessor, sample)]
            example, keys = tuple(each.sample for each in encoded), tuple(each.key for each in encoded)
            key, checksum = keys[0], zlib.crc32(repr(keys).encode(), token_checksum(example))
        prompts = [prompt_tokens(sample, preprocessor.media) for sample in example for _ in sample.responses or [None]]
        completions = [sum(len(sample.responses[n]) for sample, n in each) for each in completions_of(example)]
        lengths = (prompts[0], sum(prompts[1:])), (sum(completions[:1]), sum(completions[1:]))
        is_shared = len(example) == 1 and len(example[0].responses) > 1
        flags |= _flags_of(samples, encoded, preprocessor)
        largest = self._largest_item(example) if flags & ExampleFlags.BRANCHED else (0, 0)
        return (line, key, checksum, *lengths, False, is_shared, flags, largest), example

    def _largest_item(self, example: EncodedExample) -> tuple[int, int]:
        items = items_of([example], self._preprocessor.media, completions=self._task.reader.example_kind.completions)
        unshared = (sum(branch.path_tokens for branch in item.branches) for item in items)
        return max(tokens_of([item]) for item in items), max(unshared)

    def _with_checksums(self, sample: EncodedSample) -> EncodedSample:
        """Record the checksum of each of the sample's media, so that training can tell if a file is replaced."""
        if not sample.media and not sample.teacher:
            return sample
        media = tuple(dataclasses.replace(each, checksum=self._checksum(each.files)) for each in sample.media)
        return dataclasses.replace(sample, media=media, teacher=sample.teacher and self._with_checksums(sample.teacher))

    def _bad(self, line: int, fault: BadExample) -> Checked:
        if isinstance(fault, UnreadFile) and isinstance(fault.file, str):
            # Whatever stamp it had a moment ago, it is to be read again as soon as it is there.
            self.stamps[fault.file] = files.ABSENT
        return Checked((line, 0, 0, (0, 0), (0, 0), True, False, 0, (0, 0)), fault)


def _media_files(samples: tuple[Sample, ...]) -> list[str]:
    media = (media for sample in (*samples, samples[0].teacher) if sample for media in sample.media)
    return [file for each in media for file in each.files if isinstance(file, str)]


def _stored_examples(task: IndexTask) -> dict[int, _Stored]:
    """The usable examples in the task's file of an earlier version, by line, unless its media have changed."""
    earlier = (files.in_version(version, task.path) for version in range(files.FORMAT_VERSION - 1, 0, -1))
    if not (path := next(filter(CacheFile.is_current, earlier), None)):
        return {}
    cache_file, stored = CacheFile(path), {}
    for index, summary in enumerate(cache_file.summaries()):
        if not summary["bad"] and summary["traits"] & (ExampleFlags.IMAGES | ExampleFlags.VIDEO) == ExampleFlags.IMAGES:
            try:
                example = cache_file.load(index)
            except OSError:
                return {}  # it is damaged, so the images are decoded as if it were absent
            stored[int(summary["line"])] = _Stored(example, int(summary["prompt_key"]), int(summary["checksum"]))
    return stored


def _as_stored(samples: tuple[Sample, ...], preprocessor: Preprocessor, stored: EncodedExample) -> list[Encoded] | None:
    """The samples, encoded without opening their images, if that gives what is stored."""
    grids = {media: grid for sample in stored for media, grid in zip(sample.media, sample.grids, strict=True)}
    encoded = [each for sample in samples for each in preprocessor.encode(sample, grids)]
    example = tuple(each.sample for each in encoded)
    if token_checksum(example) != token_checksum(stored):
        return None
    return encoded if list(map(_own_media, example)) == list(map(_own_media, stored)) else None


def _own_media(sample: EncodedSample) -> tuple[object, ...]:
    return sample.media, sample.teacher and sample.teacher.media


def _flags_of(samples: Sequence[Sample], encoded: Sequence[Encoded], preprocessor: Preprocessor) -> int:
    responses = [response for sample in samples for response in sample.responses]
    chats = [each for each in (*(sample.prompt for sample in samples), *responses) if not isinstance(each, str)]
    answers = [each for turns in chats for each in turns if each["role"] == "assistant"]
    media = [each for sample in samples for each in sample.media]
    example, keys = tuple(each.sample for each in encoded), {id(each.sample): each.key for each in encoded}
    completions = [
        tuple((keys[id(sample)], sample.responses[number].tobytes()) for sample, number in completion)
        for completion in completions_of(example)
    ]
    has_stray_tag = any(map(_has_stray_tag, filter(None, (*samples, samples[0].teacher))))
    rewarded = [each for sample in samples for each in sample.rollouts if each.reward is not None]
    text = repr([(sample.prompt, sample.responses) for sample in samples])
    flags = {
        ExampleFlags.IMAGES: any(each.kind == "image" for each in media),
        ExampleFlags.VIDEO: any(each.kind != "image" for each in media),
        ExampleFlags.IDENTICAL: len(completions) > 1 and len(set(completions)) == 1,
        ExampleFlags.EMPTY: any(map(_is_empty, responses)),
        ExampleFlags.STRAY_TAG: bool(preprocessor.media.options) and has_stray_tag,
        ExampleFlags.SPECIAL_TOKEN_IN_TEXT: any(map(preprocessor.contains_special_token, samples)),
        ExampleFlags.SEVERAL_TURNS: any(each.has_several_turns for each in encoded),
        ExampleFlags.BRANCHED: any(sample.continues for sample in example),
        ExampleFlags.REASONING: any(REASONING in each or "</think>" in text_in(each) for each in answers),
        ExampleFlags.SKIPS_REASONING: encoded[0].skips_reasoning and samples[0].is_desirable is not False,
        ExampleFlags.TOOLS: "tools" in samples[0].template_options or any("tool_calls" in each for each in answers),
        ExampleFlags.MASKED_TURN: any(map(is_masked, answers)),
        ExampleFlags.GROUNDING: preprocessor.chat.has_content_token(text),
        ExampleFlags.OWN_PIXEL_LIMITS: any(each.min_pixels or each.max_pixels for each in media),
        ExampleFlags.OWN_TIMES: any(each.kind == "video" or each.fps or each.clip for each in media),
        ExampleFlags.CHAT: not isinstance(samples[0].prompt, str),
        ExampleFlags.UNDESIRABLE: samples[0].is_desirable is False,
        ExampleFlags.NO_LOGPROBS: any(each.logprobs is None for each in rewarded),
    }
    return sum(flag for flag, applies in flags.items() if applies)


def _prompt_text(sample: Sample) -> str:
    """The text of the prompt, without the assistant's turns."""
    if isinstance(sample.prompt, str):
        return sample.prompt
    return "\n".join(text_in(each) for each in sample.prompt if each["role"] != "assistant")


def _has_stray_tag(sample: Sample) -> bool:
    """Whether the prompt's text has a tag for a kind of media that it lacks, or as in <image 2>, for one too many."""
    images = sum(each.kind == "image" for each in sample.media)
    counts = {"image": images, "video": len(sample.media) - images}
    return any(counts[kind] < max(1, int(number or 1)) for kind, number in _TAG.findall(_prompt_text(sample)))


def _is_empty(response: tuple[Message, ...] | str) -> bool:
    if isinstance(response, str):
        return not response
    return not any(each["content"] or "tool_calls" in each for each in response)
