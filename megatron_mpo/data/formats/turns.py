"""Convert chat messages, tools and calls of any format to what a server gives a chat template, and place media."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from megatron_mpo.data.formats.unread import is_bad_label, is_mask
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import media_options
from megatron_mpo.data.readers.columns import Number, items_in, parse_json
from megatron_mpo.data.readers.tables import TableNumber, as_written
from megatron_mpo.records import Media, Message

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "model": "assistant",
    "gpt": "assistant",
    "observation": "tool",
    "tool_response": "tool",
    "function": "tool",
    "ipython": "tool",
}
_TOOL_CALL_ROLES = ("function_call", "tool_call")
REASONING = "reasoning_content"
_REASONING_NAMES = (REASONING, "reasoning", "thinking")
_WEIGHT_NAMES = (
    *("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", "masked", *_REASONING_NAMES, *_WEIGHT_NAMES}
_PART_TYPE = re.compile(r"(?:input_)?(?:text|image|video|audio)(?:_url)?")
_ARGUMENTS = ("arguments", "parameters", "params", "args", "input")
_BESIDE_ARGUMENTS = {"name", "id", "call_id", "type", "index"}
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def text_of(value: Any, what: str) -> str:
    """The text of a string, or of a number as it was written. `what` names the value in errors."""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, TableNumber) and value == value:
        return value.text(what)
    if isinstance(value, str | int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    raise BadExample("wrong type", f"{what} must be text, not {value!r:.60}")


def turn(role: str, content: Any) -> Message:
    """Make a message by `role` from a text or a list of content parts."""
    parts = content if isinstance(content, list) else [content]
    return {"role": role, "content": _join_text([_part(part) for part in parts])}


def to_turns(value: Any, what: str, *, role: str) -> list[Message]:
    """Read messages from a list of them, from a single one, or from just the content of one by `role`.

    Tool calls that are messages of their own, as in ms-swift, join the assistant turn before them.
    """
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list):
        return [turn(role, text_of(value, what))]
    if not turns or not all(isinstance(each, dict) for each in turns):
        raise BadExample("wrong type", f"{what} must be text or a list of messages, each with a role and content")
    turns = [{key.lower(): item for key, item in each.items() if item is not None} for each in turns]
    if all("type" in each and not each.keys() & {"role", "from"} for each in turns):
        return [_message({"role": role, "content": turns})]
    messages: list[Message] = []
    for fields in turns:
        is_call, message = _role_of(fields) in _TOOL_CALL_ROLES, _message(fields)
        if is_call and messages and messages[-1]["role"] == "assistant" and not message["content"]:
            if is_masked(message) != is_masked(messages[-1]):
                raise BadExample("ambiguous", "the parts of one assistant turn have different weights")
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            if thoughts := [each[REASONING] for each in (messages[-1], message) if REASONING in each]:
                messages[-1][REASONING] = "\n".join(dict.fromkeys(thoughts))
        else:
            messages.append(message)
    return messages


def text_in(message: Message) -> str:
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")


def media_count(turns: Iterable[Message]) -> int:
    return sum(part["type"] != "text" for each in turns for part in each["content"])


def is_masked(message: Message) -> bool:
    """Whether it is an assistant turn that is only context."""
    return message.get("weight") == 0


def from_transcript(text: Any) -> list[Message] | None:
    """Split an HH-RLHF transcript into messages, or return None for any other value."""
    if not isinstance(text, str) or not text.lstrip("\n").startswith("Human:") or "\n\nAssistant:" not in text:
        return None
    _, *pieces = _TRANSCRIPT_TURN.split(text.lstrip("\n"))
    return [turn(_ROLES[who.lower()], said) for who, said in zip(pieces[::2], pieces[1::2], strict=True)]


def place_media(
    prompt: Sequence[Message], listed: dict[str, list[Media]], load: Callable[[dict[str, Any]], Media]
) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    """Return the prompt with a placeholder part for each image and video, and those media in the same order."""
    turns = [{**each, "content": list(each["content"])} for each in prompt]
    for kind in ("video", "image"):  # each goes in front of the other, so unmarked images come first
        _mark(turns, kind, len(listed[kind]))
    waiting = {kind: iter(media) for kind, media in listed.items()}
    media = []
    for part_list in (each["content"] for each in turns):
        for place, part in enumerate(part_list):
            if (kind := part["type"]) != "text":
                media.append(load(part) if "source" in part else next(waiting[kind]))
                part_list[place] = {"type": kind}
    return tuple(turns), tuple(media)


def media_places(turns: Sequence[Message], kind: str) -> int:
    """How many placeholders and tags the turns have for listed media of this kind."""
    parts = (part for each in turns if each["role"] != "assistant" for part in each["content"])
    return sum(piece == {"type": kind} for part in parts for piece in _split_at_tags(part, kind))


def _mark(turns: list[Message], kind: str, count: int) -> None:
    """Give the messages `count` placeholders for media of this kind, in place.

    They are the placeholder parts already there, then <image> or <video> tags, or else the first user message's start.
    """

    def places() -> int:
        return sum(part == {"type": kind} for each in turns for part in each["content"])

    if count > places():
        for each in (each for each in turns if each["role"] != "assistant"):
            each["content"] = [piece for part in each["content"] for piece in _split_at_tags(part, kind)]
    if count and not places():
        first = next((each for each in turns if each["role"] == "user"), None)
        if any(part["type"] == kind for each in turns for part in each["content"]):
            detail = f"the example has {kind}s both in its messages and in a column. Keep them in one place"
            raise BadExample("media do not match the prompt", detail)
        if first is None:
            raise BadExample("media do not match the prompt", f"the prompt has no user message to put the {kind}s in")
        first["content"][:0] = [{"type": kind}] * count
    if (found := places()) != count:
        detail = f"the prompt has {_counted(found, f'<{kind}> tag')} but the example lists {_counted(count, kind)}"
        raise BadExample("media do not match the prompt", detail)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _split_at_tags(part: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces = re.split(rf"(<{kind}>)(?:\r?\n)?", part["text"])
    return [{"type": kind} if n % 2 else {"type": "text", "text": text} for n, text in enumerate(pieces) if text]


def _role_of(fields: dict[str, Any]) -> str:
    return str(fields.get("role") or fields.get("from", "")).strip().lower()


def _message(fields: dict[str, Any]) -> Message:
    role, content = _role_of(fields), fields.get("content", fields.get("value"))
    calls, thoughts = _read_calls(fields.get("tool_calls") or fields.get("function_call") or None), []
    if role in _TOOL_CALL_ROLES:
        said, closing, rest = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        role = "assistant"
        if said.lstrip().startswith("<think>"):  # LLaMA-Factory writes it before the calls
            calls, content = _read_calls(rest), said + closing
        else:
            calls, content = _read_calls(content), ""
    if role not in _ROLES:
        raise BadExample("unknown role", f"a message's role is {role!r}, not system, user, assistant or tool")
    if content is None and not calls:
        raise BadExample("missing field", f"a message with the role {role} has no content")
    role, parts = _ROLES[role], []
    if role == "tool" and not _is_content(content):
        content = _as_json(content, "a tool's result")
    for part in items_in(content):
        kind = part.get("type") if isinstance(part, dict) else "text"
        if kind in ("reasoning", "thinking"):
            thoughts.append(next((part[key] for key in (kind, "text", "value") if part.get(key) is not None), None))
        elif kind == "tool_call":
            calls += _read_calls(part.get("value") or {key: item for key, item in part.items() if key != "type"})
        else:
            parts.append(part)
    thoughts += dict.fromkeys(text_of(fields[name], name) for name in _REASONING_NAMES if fields.get(name))
    message = {key: value for key, value in fields.items() if key not in _READ} | turn(role, parts)
    if (calls or thoughts) and role != "assistant":
        raise BadExample("unsupported", f"a {role} message has reasoning or tool calls, and only the assistant's may")
    if thoughts:
        message[REASONING] = "\n".join(text_of(each, "reasoning") for each in thoughts)
    if calls:
        message["tool_calls"] = calls
    return message if _is_supervised(fields, role) else message | {"weight": 0}


def _is_content(result: Any) -> bool:
    """Whether a tool's result is a text or content parts, and not some other value that the tool returned."""
    if isinstance(result, list):
        return any(isinstance(each, dict) and _is_content(each) for each in result)
    if isinstance(result, dict):
        return bool(_PART_TYPE.fullmatch(str(result.get("type")))) or result.keys() == {"text"}
    return not isinstance(result, bool)


def _is_supervised(fields: dict[str, Any], role: str) -> bool:
    """False for an assistant turn with a weight of 0, under any of the names that trainers give it."""
    spellings = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1, "default": 1}
    weights = {name: spellings.get(str(fields[name]).lower()) for name in _WEIGHT_NAMES if fields.get(name) is not None}
    if spellings.get(str(fields.get("masked")).lower()):  # torchtune's
        weights["masked"] = 0
    for name, weight in weights.items():
        if weight is None:
            raise BadExample(
                "unsupported", f"a message's {name} is {fields[name]!r:.20}, and only 0 and 1 are supported"
            )
        if weight and role != "assistant" and name not in ("weight", "loss", "step_loss_mask"):
            raise BadExample("unsupported", f"a {role} message has a {name} of 1, and only the assistant is trained")
    if len(set(weights.values())) > 1:
        raise BadExample("ambiguous", f"a message's {' and '.join(weights)} disagree")
    return role != "assistant" or all(weights.values())


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "text": text_of(part, "a message's content")}
    media = [name for name in ("image", "image_url", "video", "video_url") if part.get(name)]
    kind = str(part.get("type") or (media[0] if media and not part.get("text") else "text")).removesuffix("_url")
    is_excluded = any(is_mask(*field) or is_bad_label(*field) for field in part.items())
    if not _is_supervised(part, "assistant") or (is_excluded and kind == "text"):
        raise BadExample("unsupported", "a part of a message has a weight of 0, and only a whole message may")
    if kind == "text":
        if media:
            raise BadExample("ambiguous", f"a text part also has {media[0]}. Give that a part of its own")
        text = part["value"] if part.get("text") is None and "value" in part else part.get("text")
        return {"type": "text", "text": text_of(text, "a text part")}
    if kind not in ("image", "video"):
        raise BadExample("unsupported", f"a message has content of type {kind!r}, not text, image or video")
    source = next((part[key] for key in (kind, f"{kind}_url", "url", "path", "value") if part.get(key)), None)
    options = media_options(part)
    if source is None and options:
        advice = f"Name the {kind} in that part too, or move the setting to where it is named"
        raise BadExample("unsupported", f"a part that only marks a place has its own {min(options)}. {advice}")
    return {"type": kind} if source is None else {"type": kind, "source": source, "options": options}


def _join_text(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge adjacent text parts, so that no special token is split across two, and equal messages compare equal."""
    joined: list[dict[str, Any]] = []
    for part in parts:
        if joined and part["type"] == joined[-1]["type"] == "text":
            joined[-1] = {"type": "text", "text": joined[-1]["text"] + part["text"]}
        elif part.get("text") != "":
            joined.append(part)
    return joined


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Each function as {"type": "function", "function": ...}, as in an OpenAI request."""
    tools = []
    for tool in _objects(value, "tools"):
        if "function" not in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        elif "type" not in tool:
            tool = {"type": "function", **tool}
        function = tool.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadExample("wrong type", f"each of tools must be a function with a name, not {tool!r:.60}")
        if isinstance(function.get("parameters"), str):  # as tables store it, to keep one type in the column
            tool = tool | {"function": function | {"parameters": parse_json(function["parameters"], "parameters")}}
        tools.append(as_written(tool, "tools"))
    return tools


def _read_calls(value: Any) -> list[dict[str, Any]]:
    """Each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}, with its id if it has one."""
    calls = []
    for call in _objects(value, "a tool call"):
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
            raise BadExample("wrong type", f"a tool call must have a name and arguments, not {call!r:.60}")
        given = (each[key] for each in (function, call) for key in _ARGUMENTS if each.get(key) is not None)
        arguments: Any = next(given, None)
        if arguments is None and (unread := {key for key, item in function.items() if item} - _BESIDE_ARGUMENTS):
            raise BadExample("wrong type", f"the call of {name} has {min(unread)}, and no arguments")
        arguments = {} if arguments is None else arguments
        if isinstance(arguments, str):
            arguments = parse_json(arguments or "{}", f"the arguments of the call of {name}")
        if not isinstance(arguments, dict):
            raise BadExample("wrong type", f"the arguments of the call of {name} must be an object")
        arguments = as_written(arguments, f"the call of {name}")
        _as_json(arguments, f"the arguments of the call of {name}")
        identifier = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identifier, "type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def _as_json(value: Any, what: str) -> str:
    try:
        return json.dumps(as_written(value, what), ensure_ascii=False)
    except TypeError as error:  # a table may hold a date or bytes
        raise BadExample("wrong type", f"{what} must be JSON: {error}") from None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or a list of them, of which the whole or each may be JSON text."""
    value = parse_json(value, what) if isinstance(value, str) else value
    found = [parse_json(each, what) if isinstance(each, str) else each for each in items_in(value)]
    if not all(isinstance(each, dict) for each in found):
        raise BadExample("wrong type", f"{what} must be a list of objects")
    return found
