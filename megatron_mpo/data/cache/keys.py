"""The hashes that identify data: a file's folder in the cache, and the content of an example's prompt and media.

Caches, checkpoints and exports store them, so the way that they are computed is a stored format.
"""

import enum
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from megatron_mpo.data.cache.files import stamp
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.data.formats.turns import media_count, text_in, turn
from megatron_mpo.data.media.decoding import file_digest, media_errors
from megatron_mpo.records import ExampleKind, Media, Sample

# The hashed text is the same in every format version. Changing a character of it makes every user's cache a miss.
_HASHED_KINDS = {
    ExampleKind.PROMPTS: ("PROMPTS", "its prompt alone"),
    ExampleKind.CHOSEN: ("CHOSEN", "one response: a chat row's, or the chosen side of a pair"),
    ExampleKind.PAIRS: ("PAIRS", "both sides of a pair"),
    ExampleKind.UNPAIRED: ("UNPAIRED", "one response and its label"),
    ExampleKind.REWARDED: ("REWARDED", "rollouts, each with its reward"),
    ExampleKind.TEACHER_TOP_K: ("TAUGHT", "rollouts, each with a teacher's likeliest tokens"),
    ExampleKind.RESPONSES: ("ANSWERS", "its rollouts if it has any, and else one response; and its teacher's prompt"),
}


def folder_name(file: Path, reader: ExampleReader, renames: Mapping[str, str], preprocessor_key: str) -> str:
    """The name of a data file's folder in the cache: a hash of everything that its tokens depend on."""
    name, meaning = _HASHED_KINDS[reader.example_kind]
    reading = (
        f"RowReader(wanted=<Wanted.{name}: {meaning!r}>, "
        f"media=MediaResolver(root={reader.media.root!r}, allow_remote={reader.media.allow_remote}), "
        f"template_plain_rows={reader.template_plain_rows})"
    )
    text = f"({str(file.absolute())!r}, {stamp(file)!r}, {reading}, {renames!r}, {preprocessor_key!r})"
    if reader.system_prompt or reader.template_arguments or reader.loss_turns != "all":
        text += repr((reader.system_prompt, reader.template_arguments, reader.loss_turns))
    if reader.media.max_pixels:
        text += f"max_pixels={reader.media.max_pixels}"
    if reader.min_reward is not None:
        text += f"min_reward={reader.min_reward}"
    if reader.media.bounds:
        text += f"bounds={reader.media.bounds}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


KIND_BITS = 7  # the lowest bits of a key in the cache are its `ContentKind`, and the rest its value


class ContentKind(enum.IntFlag):
    """What a key stands for. With no flag, it is an example's whole prompt with its media."""

    MEDIA = 1  # one image or video
    EARLIER = 2  # the prompt of an earlier answer in the chat
    NO_SYSTEM = 4  # the same prompt as the key before it, without the system message


class ContentKeys:
    """Makes keys for an example's prompt and media that no tokenizer, template, pixel limit or path changes.

    It reads each file once. `system_prompt` is the run's own, which is no part of an example.
    """

    def __init__(self, system_prompt: str | None) -> None:
        self._system_prompt = system_prompt
        self._of_paths: dict[str, int] = {}

    def __call__(self, samples: Sequence[Sample]) -> list[int]:
        """The keys of the prompts that the example has answers to, and of each distinct image and video."""
        media = dict.fromkeys(self._of_media(each) for sample in samples for each in sample.media)
        keys = [*self._of_prompts(samples[0]), *((key, ContentKind.MEDIA) for key in media)]
        return [key & ~KIND_BITS | int(kind) for key, kind in keys]

    def _of_prompts(self, sample: Sample) -> Iterator[tuple[int, ContentKind]]:
        whole, bare, media = hashlib.sha256(), hashlib.sha256(), iter(sample.media)

        def keys(kind: ContentKind) -> Iterator[tuple[int, ContentKind]]:
            yield _key(whole.digest()), kind
            if bare.digest() != whole.digest():
                yield _key(bare.digest()), kind | ContentKind.NO_SYSTEM

        for each in [turn("user", sample.prompt)] if isinstance(sample.prompt, str) else sample.prompt:
            if (each["role"], text := text_in(each)) == ("system", self._system_prompt):
                continue
            if each["role"] == "assistant":
                yield from keys(ContentKind.EARLIER)
            shown = itertools.islice(media, media_count([each]))
            content = json.dumps([text.strip(), [[self._of_media(one), one.clip] for one in shown]]).encode()
            whole.update(content)
            if each["role"] != "system":
                bare.update(content)
        yield from keys(ContentKind(0))

    def _of_media(self, media: Media) -> int:
        keys = list(map(self._of_file, media.files))
        return keys[0] if len(keys) == 1 else _key(hashlib.sha256(repr(keys).encode()).digest())

    def _of_file(self, file: str | bytes) -> int:
        if isinstance(file, bytes):
            return _key(file_digest(file))
        if file not in self._of_paths:
            with media_errors(file):
                self._of_paths[file] = _key(file_digest(file))
        return self._of_paths[file]


def _key(digest: bytes) -> int:
    return int.from_bytes(digest[:8])
