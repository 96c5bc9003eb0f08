"""Find the tool calls in a sampled turn, with transformers' parser. It reads a copy of the tokens."""

from collections.abc import Sequence
from typing import Any

from megatron_mpo.data.chat.encoder import check_complete
from megatron_mpo.data.chat.template import Chat
from megatron_mpo.data.formats.turns import to_turns, turn
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError

_END = r"</tool_call>\s*"
_AS_JSON = {
    **{"open_pattern": r"\n?<tool_call>", "close_pattern": _END, "content": "json"},
    "transform": {"type": "function", "function": "{content}"},
}
_AS_XML = {
    **{"open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>", "close_pattern": _END, "content": "xml-inline"},
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>",
        "value_parser": {"name": "text"},  # the tool's schema gives it its type
    },
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
_PROBE = {"type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}


def _response_template(calls: dict[str, Any], *, has_reasoning: bool) -> dict[str, Any]:
    """Under a chat template that would drop a turn's reasoning, that stays in its content."""
    reasoning = {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"}
    fields = {
        **({"reasoning_content": reasoning} if has_reasoning else {}),
        "tool_calls": calls | {"repeats": True},
        "content": {"content": "text", "content_args": {"strip": calls is _AS_XML}},
    }
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\A", "fields": fields}


class CallParser:
    """It uses the tokenizer's `response_template`, or else the form in which the chat template writes a call."""

    def __init__(self, chat: Chat, options: dict[str, Any]) -> None:
        """`options` are the template's arguments, with some tools."""
        self._chat, self._template = chat, getattr(chat.tokenizer, "response_template", None)
        asked, called = turn("user", "?"), turn("assistant", "") | {"tool_calls": [_PROBE]}
        try:
            check_complete(chat, [asked, called, turn("tool", "!") | {"name": "probe"}], options)
            written = chat.render([asked, called], {}, add_generation_prompt=False)
        except BadExample as fault:
            raise UserError(f"The model cannot use tools: {fault}.") from None
        self._is_tokenizers = bool(self._template)
        if not self._template and "<tool_call>" not in written:
            raise UserError(
                "The chat template writes a tool call in another form than <tool_call>, so the model's calls cannot be "
                "read. Add a response_template to its tokenizer_config.json, or give another --chat-template."
            )
        calls = _AS_XML if "<function=probe>" in written else _AS_JSON
        self._template = self._template or _response_template(calls, has_reasoning=chat.knows_reasoning)

    def __call__(
        self, tokens: Sequence[int], text: str, *, context: Sequence[int], opening: str, tools: Any
    ) -> dict[str, Any]:
        """The turn as a message in TRL's form. If it has a call that cannot be read, all of it is content.

        `text` is the turn without its markers, and `opening` what its `context` holds of it, such as a <think>.
        """
        response, prefix = (list(tokens), list(context)) if self._is_tokenizers else (text, opening)
        try:
            message = self._chat.tokenizer.parse_response(response, self._template, prefix=prefix, tools=tools)
            message["content"] = (message.get("content") or "").removesuffix(self._chat.tokenizer.eos_token)
            if all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ())):
                self._chat.guard(to_turns(message, "a turn", role="assistant"))
                return message
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, BadExample):
            pass  # a model that is learning writes all kinds of things. Its episode ends here
        return {"role": "assistant", "content": text}
