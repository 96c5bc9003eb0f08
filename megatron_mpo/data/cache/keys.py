"""The name of a data file's folder in the cache: a hash of everything that its tokens depend on."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from megatron_mpo.data.cache.files import stamp
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.records import ExampleKind

# The hashed text is the same in every format version. Changing a character of it makes every user's cache a miss.
_WANTED = {
    ExampleKind.PROMPTS: ("PROMPTS", "its prompt alone"),
    ExampleKind.CHOSEN: ("CHOSEN", "one response: a chat row's, or the chosen side of a pair"),
    ExampleKind.PAIRS: ("PAIRS", "both sides of a pair"),
    ExampleKind.UNPAIRED: ("UNPAIRED", "one response and its label"),
    ExampleKind.REWARDED: ("REWARDED", "rollouts, each with its reward"),
    ExampleKind.TEACHER_TOP_K: ("TAUGHT", "rollouts, each with a teacher's likeliest tokens"),
    ExampleKind.RESPONSES: ("ANSWERS", "its rollouts if it has any, and else one response; and its teacher's prompt"),
}


def folder_name(file: Path, reader: ExampleReader, renames: Mapping[str, str], preprocessor_key: str) -> str:
    name, meaning = _WANTED[reader.example_kind]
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
