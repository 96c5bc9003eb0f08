"""What to tell the user of columns that nothing reads. Each --rename-columns in it is whole: it has those given."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from megatron_mpo.data.formats import unread
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import QUESTIONS, Columns, column_with, media_column

_COPY = re.compile(r"decoded|bytes|base64|b64")  # as MathVista's `decoded_image` is of its `image`
_BARE_BASE64 = re.compile(r"[A-Za-z\d+/=\s]{256,}|iVBORw0KGg.*")


def unread_columns_error(found: Mapping[str, str], named: Columns, renames: Mapping[str, str]) -> BadExample:
    """`found` says what each such column holds, and `named` is the example under `renames`."""
    listed = ", ".join(f"`{name:.40}` ({what})" for name, what in list(found.items())[:2])
    remedies = (
        _remedy(what, [name for name in found if found[name] == what], named, dict(renames))
        for what in dict.fromkeys(found.values())
    )
    drop = _flag({**renames, **dict.fromkeys(found, "")})
    advice = f"The model never sees a dropped column. To drop a note, a copy, or what only a reward reads, pass {drop}"
    return BadExample(unread.UNREAD, ". ".join([f"nothing reads the column {listed}", *filter(None, remedies), advice]))


def _remedy(what: str, names: list[str], named: Columns, renames: dict[str, str]) -> str | None:
    match what:
        case unread.MEDIA:
            return _for_media(names, named, renames)
        case unread.CONTEXT:
            return _for_context(names, named, renames)
        case unread.OPTIONS:
            return "The options must be written into the question"
        case unread.QUESTION:
            return f"If `{names[0]:.40}` is the question, pass {_flag(renames | {names[0]: 'question'})}"
        case unread.BAD_LABEL:
            return "Remove such examples, or use --recipe kto with a column `label` of true and false"
    return None


def _for_context(names: list[str], named: Columns, renames: dict[str, str]) -> str:
    """Only `instruction` and `input` are joined, so the question has to be read as the first."""
    prompts = [name for name in ("messages", "prompt", *QUESTIONS, "input") if column_with(name, named)]
    is_text = all(isinstance(named.get(name), str) for name in (*names, *prompts))
    if not (is_text and len(names) == len(prompts) == 1 and prompts[0] in QUESTIONS):
        return "The context must be written into the question"
    if prompts != ["instruction"]:
        renames |= dict.fromkeys([old for old, new in renames.items() if new == prompts[0]] or prompts, "instruction")
    return f"To read it after the question, pass {_flag(renames | {names[0]: 'input'})}"


def _for_media(names: list[str], named: Columns, renames: dict[str, str]) -> str:
    renamed_to = set(map(media_column, renames.values()))
    for name in names:
        if "audio" in name or ("teacher" in name and "video" in name):
            return "Audio, and a teacher's own video, are not supported"
        if not _is_readable(named[name]):
            return f"Move the media of `{name:.40}` to `images` or `videos`, as paths, URLs or data URIs"
        side = "rejected_" if re.search("reject|neg", name) else "teacher_" if "teacher" in name else ""
        is_video = "video" in name or re.search(r"(?i)\.(?:mp4|mkv|mov|avi|webm)\b", repr(named[name])[:500])
        column = side + ("videos" if is_video else "images")
        if own := column_with(column, named):
            sources = [old for old, new in renames.items() if media_column(new) == column and old not in names]
            for old in sources if own == column and column in renamed_to else [own]:
                renames[old] = "" if _COPY.search(name) else column
        renames[name] = column
    return f"To read the media, pass {_flag(renames)}"


def _is_readable(value: Any) -> bool:
    """Whether a column of media could have this value as it is."""
    if isinstance(value, list):
        return all(map(_is_readable, value))
    if isinstance(value, dict):
        return bool(value.keys() & {"bytes", "path", "url"})
    return not (isinstance(value, str) and (value.startswith("[") or _BARE_BASE64.fullmatch(value)))


def _flag(renames: Mapping[str, str]) -> str:
    return shlex.join(["--rename-columns", *(f"{old}={new}" for old, new in renames.items())])
