"""Check that a chat template writes every part of a chat.

Searching the result for the chat's own text would prove little, since "1" is found anywhere. So the template is given
a chat of the same shape, with a unique word in place of each text, and those are searched for.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from megatron_mpo.data.chat import Chat
from megatron_mpo.data.formats import unread
from megatron_mpo.data.formats.turns import REASONING, is_masked
from megatron_mpo.data.limits import BadExample
from megatron_mpo.records import Message

Shape = tuple[tuple[str, tuple[str, ...], int], ...]
"""Each turn's role, the types of its parts, and its number of tool calls."""
# Data sets keep notes of all kinds in a message. These are the fields that would change what it teaches.
_HOLDS_CONTENT = re.compile(r"image|video|audio|tools|function|reasoning_|think|thought|refusal")
_MASKS = re.compile(r"mask|train|loss")


def check_complete(chat: Chat, turns: Sequence[Message], options: dict[str, Any]) -> None:
    """Reasoning is not checked here: a template may strip it from the history, and `trained_turn` checks the rest."""
    for number, each in enumerate(turns, start=1):
        for name in sorted(each.keys() - {"role", "content", "tool_calls", REASONING}):
            if _changes_what_is_taught(name, each) and not chat.reads_field(name):
                detail = f"neither this package nor the chat template reads the field {name} of turn {number}"
                advice = f"Move it to where it is read, or drop it, as in --rename-columns messages.{name}="
                raise BadExample(unread.UNREAD, f"{detail}. {advice}")
    shape = tuple(
        (each["role"], tuple(part["type"] for part in each["content"]), len(each.get("tool_calls", ())))
        for each in turns
    )
    arguments = {name: value for name, value in options.items() if name != "tools"}
    if lost := _first_lost(chat, shape, "tools" in options, json.dumps(arguments, default=str) if arguments else "{}"):
        advice = "Remove it, or give a template that writes it with --chat-template"
        raise BadExample("lost in the template", f"the chat template drops {lost}. {advice}")


def _changes_what_is_taught(name: str, message: Message) -> bool:
    value, media = message[name], {part["type"] for part in message["content"]} - {"text"}
    return bool(
        (_HOLDS_CONTENT.search(name) and isinstance(value, str | list | dict) and value)
        or _MASKS.search(name)
        or (name in ("prefix", "partial") and value is True)  # Mistral's and Kimi's marks of a begun turn
        or unread.holds_media(name, value, beside=media)
        or (name != "weight" and unread.is_weight(name, value))
        or (message["role"] == "assistant" and not is_masked(message) and unread.is_bad_label(name, value))
    )


@functools.lru_cache(maxsize=4096)
def _first_lost(chat: Chat, shape: Shape, has_tools: bool, arguments: str) -> str | None:
    meanings: dict[str, str] = {}

    def word(meaning: str) -> str:
        meanings[unique := f"zqx{len(meanings)}xqz"] = meaning
        return unique

    def call(meaning: str) -> dict[str, Any]:
        function = {"name": word(meaning), "arguments": {"x": word(f"the arguments of {meaning}")}}
        return {"id": "call00000", "type": "function", "function": function}

    turns, options = [], json.loads(arguments)
    for number, (role, kinds, calls) in enumerate(shape, start=1):
        where = f"turn {number} ({role})"
        parts = [{"type": kind} | ({"text": word(f"the text of {where}")} if kind == "text" else {}) for kind in kinds]
        tool_calls = {"tool_calls": [call(f"a tool call in {where}") for _ in range(calls)]} if calls else {}
        turns.append({"role": role, "content": parts, **tool_calls})
    if has_tools:
        function = {"name": word("the tools"), "description": "", "parameters": {"type": "object", "properties": {}}}
        options["tools"] = [{"type": "function", "function": function}]
    text = chat.render(turns, options, add_generation_prompt=shape[-1][0] != "assistant")
    return next((meaning for unique, meaning in meanings.items() if unique not in text), None)
