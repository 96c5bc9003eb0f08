"""Keys for an example's prompt and media that no tokenizer, template, pixel limit or path changes.

Checkpoints and exports store them, so the way that they are computed is a stored format.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.data.formats.turns import text_in, turn
from megatron_mpo.data.media.images import media_errors
from megatron_mpo.records import Media, Sample


class ContentKeys:
    """Reads each file once. `system_prompt` is the run's own, which is no part of an example."""

    def __init__(self, system_prompt: str | None) -> None:
        self._system_prompt = system_prompt
        self._of_paths: dict[str, int] = {}

    def __call__(self, samples: Sequence[Sample]) -> list[int]:
        """The key of the prompt with its media, and then that of each distinct image and video."""
        prompt = samples[0].prompt
        turns = [turn("user", prompt)] if isinstance(prompt, str) else prompt
        texts = [
            text_in(each).strip() for each in turns if (each["role"], text_in(each)) != ("system", self._system_prompt)
        ]
        shown = sum(part["type"] != "text" for each in turns for part in each["content"])  # the rest are a response's
        own = [[self._of_media(each), each.clip] for each in samples[0].media[:shown]]
        media = (self._of_media(each) for sample in samples for each in sample.media)
        return [_key(json.dumps([texts, own]).encode()), *dict.fromkeys(media)]

    def _of_media(self, media: Media) -> int:
        keys = list(map(self._of_file, media.files))
        return keys[0] if len(keys) == 1 else _key(repr(keys).encode())

    def _of_file(self, file: str | bytes) -> int:
        if isinstance(file, bytes):
            return _key(file)
        if file not in self._of_paths:
            with media_errors(file), Path(file).open("rb") as stream:
                self._of_paths[file] = int.from_bytes(hashlib.file_digest(stream, "sha256").digest()[:8])
        return self._of_paths[file]


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
