"""Parse an example as read from its file into columns, under the names that the formats use.

Pairs that nest their parts are flattened. Messages and media paths that an example holds inside a text are unpacked,
since they must not be trained on as text.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_mpo.data import limits
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.containers import Cells, column_name
from megatron_mpo.records import Message

Columns = dict[str, Any]

# The first name of each group is the one that the formats ask for.
_SYNONYMS = (
    ("messages", "conversations"),
    ("images", "image"),
    ("videos", "video"),
    ("audios", "audio"),
    ("tools", "functions"),
    ("fps", "sample_fps"),
    ("system", "system_prompt"),
    ("rejected_images", "rejected_image"),
    ("rejected_videos", "rejected_video"),
)
_CANONICAL = {name: group[0] for group in _SYNONYMS for name in group}
QUESTIONS = ("question", "instruction", "query")
PROMPT_COLUMNS = ("prompt", *QUESTIONS, "input")
RESPONSE_COLUMNS = ("chosen", "completion", "response", "output", "answer")
_TEXTS = frozenset({*PROMPT_COLUMNS, *RESPONSE_COLUMNS, "rejected", "rejected_response", "teacher_prompt"})
_SETTINGS = ("history", "chat_template_kwargs", "clip", "media_root", "min_pixels", "max_pixels")
_COMPLETIONS = ("chosen_messages", "rejected_messages")
COLUMNS = frozenset({*_CANONICAL, *_TEXTS, *_SETTINGS, *_COMPLETIONS, "rollouts", "teacher_images"})
ANNOTATIONS = frozenset({"label", "kto_tag", "objects"})
"""Columns that many data sets have with another meaning. They are read only where they have ours."""


_PROMPTS = ("messages", "prompt", "teacher_prompt", *QUESTIONS)
_RESPONSES = (*RESPONSE_COLUMNS, "rejected", "rejected_response", "rejected_messages")
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*(["'])(?:role|from|content|value|name|tool_calls|reasoning\w*)\1\s*:""")
_ROLE = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|\w+_call)["']""")
_MEDIA_TAG = re.compile(
    r"(?i)<img>\s*(data:image/[^<]+|https?://[^<\s]+|[^<\s/]*/[^<\s]+"
    r"|[^<\n]+\.(?:jpe?g|png|webp|gif|bmp|tiff?|ppm|avif))\s*</img>"
    r"|<video>\s*(https?://[^<\s]+|[^<\n]+\.(?:mp4|mkv|mov|avi|webm))\s*</video>"
)


class Number(float):
    """A number that remembers how it was written, so that the response 1.50 is not trained on as 1.5."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


def to_columns(content: Any, renames: Mapping[str, str]) -> Columns:
    """Parse an example into the columns that the formats read."""
    return known_columns(all_columns(content, renames))


def all_columns(content: Any, renames: Mapping[str, str], *, seen: set[str] | None = None) -> Columns:
    """Parse an example, and apply `renames`. Those that apply are added to `seen`."""
    if isinstance(content, BadExample):
        raise content
    if isinstance(content, str):
        content = parse_json(content, "the example")
    if not isinstance(content, dict):
        raise BadExample(
            "unknown format", f"the example is a {type(content).__name__}, not an object with named columns"
        )

    named, seen = {column_name(key): value for key, value in content.items()}, set() if seen is None else seen
    if len(named) < len(content) and (twice := _repeated([column_name(key) for key in content]) & COLUMNS):
        raise BadExample("ambiguous", f"the example has the column {min(twice)} twice, in different spellings")
    seen.update(named.keys() & renames)
    if isinstance(content, Cells):
        named |= {name: from_cell(ours, named[name]) for name in named if (ours := renames.get(name, name)) in COLUMNS}
    for theirs, ours in renames.items():
        column, _, field = theirs.partition(".")
        if field and isinstance(items := named.get(column), list) and any(field in _keys(each) for each in items):
            named[column] = [_with_field_renamed(each, field, ours) for each in items]
            seen.add(theirs)
    moved = [(media_column(ours) or ours, named.pop(theirs)) for theirs, ours in renames.items() if theirs in named]
    named = _flatten(named)
    for name in dict.fromkeys(ours for ours, _ in moved if ours):
        values = [value for ours, value in moved if ours == name]
        own = media_column(name) and column_with(name, named)
        if own and (given := [each for each in values if each not in (None, "")]) and named.pop(own) != given[0]:
            advice = f"Put {own}={name} first to read both, or add {own}= to drop the example's own"
            raise BadExample("ambiguous", f"--rename-columns would replace the example's own {own}. {advice}")
        named[name] = _joined(name, values, named.get(name))
    return named


def media_column(name: str) -> str | None:
    """The canonical name of a column of media, or None for any other column."""
    return canonical if (canonical := _CANONICAL.get(name, name)).endswith(("images", "videos")) else None


def column_with(canonical: str, named: Columns) -> str | None:
    """The name under which the example has a value for that column."""
    names = (name for name, value in named.items() if value not in (None, "", []))
    return next((name for name in names if _CANONICAL.get(name, name) == canonical), None)


def items_in(value: Any) -> list[Any]:
    """The items of a field that holds a list, a single one, or none."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _keys(item: Any) -> list[str]:
    return list(map(column_name, item)) if isinstance(item, dict) else []


def _with_field_renamed(item: Any, old: str, new: str) -> Any:
    if old not in _keys(item):
        return item
    fields = {key: value for key, value in item.items() if column_name(key) != old}
    return fields | {new: list(item.values())[_keys(item).index(old)]} if new else fields


def _joined(name: str, values: list[Any], own: Any) -> Any:
    """The value of the column that all of `values` are renamed to. `own` is its value before that."""
    given = [each for each in values if each not in (None, "")]
    if not media_column(name):
        if any(each != given[0] for each in given):
            raise BadExample("ambiguous", f"--rename-columns gives the example two columns {name}, and they differ")
        return given[0] if given else values[-1]
    if len(given) > 1:
        return [item for each in given for item in items_in(each)]
    return given[0] if given else own


def _flatten(columns: dict[str, Any]) -> dict[str, Any]:
    """`columns` with a pair of OpenAI's, NeMo-RL's or LLaMA-Factory v1's as `prompt`, `chosen` and `rejected`."""
    if columns.get("preferred_output") is not None and isinstance(request := columns.get("input"), dict):
        found = {"prompt": request.get("messages"), "tools": request.get("tools")}
        found |= {"chosen": columns["preferred_output"], "rejected": columns.get("non_preferred_output")}
        return _replaced(columns, ("input", "preferred_output", "non_preferred_output"), found)
    if isinstance(columns.get("context"), list) and isinstance(ranked := columns.get("completions"), list):
        chosen, rejected = _by_rank(ranked)
        found = {"prompt": columns["context"], "chosen": chosen, "rejected": rejected}
        return _replaced(columns, ("context", "completions"), found)
    if columns.get("chosen_messages") is not None:
        found = {"chosen": columns["chosen_messages"], "rejected": columns.get("rejected_messages")}
        return _replaced(columns, ("chosen_messages", "rejected_messages"), found)
    return columns


def _by_rank(completions: list[Any]) -> list[Any]:
    ranks = [each.get("rank") if isinstance(each, dict) else None for each in completions]
    if len(ranks) != 2 or not all(isinstance(rank, int | float) for rank in ranks) or ranks[0] == ranks[1]:
        raise BadExample("ambiguous", "completions must be two, with ranks that are different numbers")
    return [each.get("completion") for each in sorted(completions, key=lambda each: each["rank"])]


def _replaced(columns: dict[str, Any], old: tuple[str, ...], new: dict[str, Any]) -> dict[str, Any]:
    new = {name: value for name, value in new.items() if value is not None}
    if twice := [name for name in new if columns.get(name) not in (None, new[name])]:
        raise BadExample("ambiguous", f"the example has both {old[0]} and {twice[0]}. Drop one with --rename-columns")
    return {name: value for name, value in columns.items() if name not in old} | new


def known_columns(named: Columns) -> Columns:
    """Keep the columns that a format reads and that are not null, each under its canonical name."""
    example: Columns = {}
    for name, value in named.items():
        if name not in COLUMNS or value is None or (name not in _TEXTS and value == ""):
            continue
        if value == [] and name not in (*_TEXTS, "rollouts"):
            continue
        earlier = example.setdefault(canonical := _CANONICAL.get(name, name), value)
        if earlier not in (value, [value]) and [earlier] != value:
            detail = f"the example has two columns that mean {canonical}, and they differ"
            raise BadExample(
                "ambiguous", f"{detail}. Drop one, as in --rename-columns {column_with(canonical, named)}="
            )
    if not example:
        advice = "Map them to prompt, chosen and rejected with --rename-columns OLD=NEW"
        raise BadExample("unknown format", f"none of the columns is known: {', '.join(named)}. {advice}")
    _check_question_is_not_null(named, example)
    example |= _annotations(named, example)
    # A table that mixes formats has several prompt columns, and each example leaves the others empty.
    if any(example.get(name, "") != "" for name in ("prompt", *QUESTIONS)):
        example = {name: value for name, value in example.items() if name not in ("prompt", *QUESTIONS) or value != ""}
    _check_depth(example)
    return example


def _check_question_is_not_null(named: Columns, example: Columns) -> None:
    """Refuse a null question. If it were just dropped, the responses' common prefix would be taken for the prompt."""
    nulls = [name for name in QUESTIONS if name in named and name not in example]
    has_prompt = "prompt" in named or example.keys() & {"messages", *QUESTIONS}
    if nulls and not has_prompt and isinstance(chosen := example.get("chosen"), str) and "Human:" not in chosen[:8]:
        raise BadExample("missing field", f"the example's {nulls[0]} is null")


def _annotations(named: Columns, example: Columns) -> Columns:
    """KTO's label, as a bool or as 0 or 1, and ms-swift's `objects` if the text has tags for them."""
    found: Columns = {}
    labels = {"true": True, "false": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
    for name in ("label", "kto_tag"):
        label = labels.get(str(named.get(name)).strip().lower())
        if label is not None and example.get("rejected", "") == "":
            found["label"] = bool(label) if name == "kto_tag" else label
    if (objects := named.get("objects")) and any(tag in repr(example) for tag in ("<bbox>", "<ref-object>")):
        found["objects"] = parse_json(objects, "objects") if isinstance(objects, str) else objects
    return found


def parse_json(text: str, what: str) -> Any:
    """Parse JSON, keeping the spelling of numbers and reading NaN as null. `what` names the text in errors."""
    try:
        value = json.loads(text, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise limits.nested_too_deep() from None
    except ValueError as error:
        raise BadExample("broken JSON", f"{what} is not JSON: {getattr(error, 'msg', error)}") from None
    if text.count("[") + text.count("{") > limits.NESTING:
        _check_depth(value)
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise BadExample("ambiguous", f"the example has the key {min(_repeated([key for key, _ in pairs]))} twice")
    return mapping


def _repeated(names: list[str]) -> set[str]:
    ordered = sorted(names)
    return {name for name, following in itertools.pairwise(ordered) if name == following}


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(limits.NESTING + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return
        level = [child for nest in nests for child in (nest.values() if isinstance(nest, dict) else nest)]
    raise limits.nested_too_deep()


def from_cell(name: str, cell: str) -> Any:
    """The value of a CSV cell in the column `name`: its text, or the list or object that it holds as JSON.

    A prompt or response is parsed only if it holds chat messages, since a response may itself be JSON.
    """
    if name in ("system", "system_prompt") or not cell.lstrip().startswith(("[", "{")):
        return cell if name in _TEXTS else cell.strip()
    if name in _TEXTS and not any(f"{quote}{key}{quote}" in cell[:2000] for key in ("role", "from") for quote in "\"'"):
        return cell
    return parse_json(cell, f"the cell in the column {name}")


def unpack(example: Columns) -> Columns:
    """`example`, with messages that are JSON text parsed, and the paths in `<img>` tags moved to its media columns."""
    changes = {name: _parsed(example[name], name) for name in _PROMPTS if _first_role(example.get(name))}
    question = None if changes else next((example[n] for n in _PROMPTS if isinstance(example.get(n), str)), None)
    for name in _RESPONSES:
        # An answer to a plain question may itself be a conversation in JSON: one that others begin, on another matter.
        if (role := _first_role(example.get(name))) and (
            role not in ("system", "user", "human")
            or question is None
            or any(json.dumps(question, ensure_ascii=is_ascii) in example[name] for is_ascii in (True, False))
        ):
            changes[name] = _parsed(example[name], name)
    return _with_tagged_media(example | changes if changes else example)


def check_no_media_tag(turns: Sequence[Message]) -> None:
    """Refuse a path in a tag that `unpack` does not read, such as one in a response."""
    texts = (part.get("text", "") for each in turns if each["role"] != "assistant" for part in each["content"])
    if tag := next(filter(None, (_MEDIA_TAG.search(text) for text in texts if "</" in text)), None):
        advice = "Write <image> or <video> there, and list the file in a column"
        raise BadExample("media do not match the prompt", f"{tag[0]!r:.60} is read only in a prompt column. {advice}")


def _first_role(value: Any) -> str | None:
    """The first speaker, if `value` is a text that holds only messages."""
    if not isinstance(value, str) or not _MESSAGES.match(value) or not value.rstrip().endswith(("]", "}")):
        return None
    role = _ROLE.search(value)
    return role[1] if role and re.search(r"""["'](?:content|value|tool_calls)["']\s*:""", value) else None


def _parsed(text: str, name: str) -> Any:
    try:
        return parse_json(text, name)
    except BadExample as fault:
        advice = "Write them as JSON, and not as Python prints them"
        raise BadExample(fault.cause, f"{name} holds messages as text, and {fault}. {advice}") from None


def _with_tagged_media(example: Columns) -> Columns:
    found: dict[str, list[str]] = {"images": [], "videos": []}

    def replace(tag: re.Match[str]) -> str:
        found["images" if tag[1] else "videos"].append(tag[1] or tag[2])
        return "<image>" if tag[1] else "<video>"

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return _MEDIA_TAG.sub(replace, value) if "</" in value else value
        if isinstance(value, dict) and value.get("role", value.get("from")) not in ("assistant", "gpt"):
            return {key: walk(item) for key, item in value.items()}
        return list(map(walk, value)) if isinstance(value, list) else value

    def walk_history(pairs: Any) -> Any:
        return [[walk(each[0]), *each[1:]] if isinstance(each, list) and each else each for each in pairs]

    changes = {"history": walk_history(example["history"])} if isinstance(example.get("history"), list) else {}
    if name := next((name for name in _PROMPTS if name in example and name != "teacher_prompt"), None):
        changes[name] = walk(example[name])
    if name in ("instruction", None) and "input" in example:
        changes["input"] = walk(example["input"])
    if not (media := {name: paths for name, paths in found.items() if paths}):
        return example
    if both := media.keys() & example.keys():
        detail = f"the example has {min(both)} both in tags and in a column. Keep them in one place"
        raise BadExample("media do not match the prompt", detail)
    return example | changes | media
