"""Load a model's tokenizer and chat template, and render and tokenize chat turns with them.

An example's own text must never act as a *marker*: a token that gives a chat its structure or marks media. So each
marker in that text is broken up by a *separator*, a character that the example does not contain. The separator is
removed again only inside spans of text that are then encoded with special tokens turned off.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import transformers

from megatron_mpo.data.formats.turns import media_count, text_in, turn
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError
from megatron_mpo.records import Message

HUGE_TEXT, _PIECE = 2**20, 2**16  # characters
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
"""What a template gets for today, so that tokens do not change overnight. Llama's own fall back on this day."""
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_STRUCTURAL = re.compile(
    r"(?i)vision|im(?:age|g|_)|video|audio|row_|(?:end|begin|start).?of|\beo[tms]|header|turn|user|assistant|system"
)


def load_tokenizer(folder: Path, *, template: str | None = None) -> Any:
    """Load the folder's tokenizer. `template` is the path of a chat template to use in place of the folder's."""
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise UserError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # A processor's template overrides the tokenizer's, and older checkpoints keep it in a JSON file.
        if (legacy := folder / "chat_template.json").is_file() and not (folder / "chat_template.jinja").is_file():
            tokenizer.chat_template = json.loads(legacy.read_bytes())["chat_template"]
    except Exception as error:  # the tokenizers library raises Exception itself
        raise UserError(f"{folder}: its tokenizer cannot be loaded: {error}") from error
    if template:
        tokenizer.chat_template = read_template(template)
    return tokenizer


def read_template(path: str) -> str:
    """The chat template in a Jinja file, or in a JSON file under the key `chat_template`."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        template = json.loads(text)["chat_template"] if path.endswith(".json") else text
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            re.sub(r"(?<=[-% ])(end)?generation(?= *-?%})", r"\1with", template)
        )
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        raise UserError(f"--chat-template {path} cannot be read as a Jinja template: {error!r}") from None
    if "messages" not in template:
        raise UserError(f"--chat-template {path} is not a chat template: it never reads `messages`.")
    return template


class Chat:
    """Renders and encodes chats. `marker_ids` are tokens to treat as markers even if they are not special."""

    def __init__(self, tokenizer: Any, *, marker_ids: Sequence[int] = ()) -> None:
        self.tokenizer, self._marker_ids = tokenizer, marker_ids
        definition = self.tokenizer.backend_tokenizer.to_str()
        self._with_markers, self._without_markers = (tokenizers.Tokenizer.from_str(definition) for _ in range(2))
        for backend in (self._with_markers, self._without_markers):
            backend.no_truncation()
            backend.no_padding()
        added = self._with_markers.get_added_tokens_decoder()
        self._template = str(tokenizer.chat_template or "")
        roles = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
        special = {number: token.content for number, token in added.items() if token.special or number in marker_ids}
        self._markers = {
            number: text
            for number, text in special.items()
            if text not in ("<think>", "</think>")
            and (number in marker_ids or text in roles or text in self._template or _STRUCTURAL.search(text))
        }
        markers, content_tokens = list(self._markers.values()), {*special.values()} - {*self._markers.values()}
        self._content_token = _any_of(content_tokens - {"<think>", "</think>"})
        self._without_markers.add_special_tokens(markers)
        self._without_markers.encode_special_tokens = True
        self._marker = _any_of(markers)
        self._special = _any_of(special.values())
        # SentencePiece models put a space before a text, so they cannot encode a continuation on its own.
        self._encodes_continuations = self._ids("a\n") + self._ids("b") == self._ids("a\nb")
        self._uses_string_content = self._takes_strings()
        self.knows_reasoning = "</think>" in self._template or "<think>" in self._template
        self.date_arguments = {"date_string": f"{TEMPLATE_DATE:%d %b %Y}"} if "date_string" in self._template else {}
        self.writes_date = bool(_CLOCK.search(self._template))

    def guard(self, value: Any) -> tuple[Any, str]:
        """Break up the markers in all strings of `value`. Returns it and the separator, which is empty if unneeded."""
        text = _all_text(value)
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise BadExample("broken text", "the example has bytes that are not UTF-8. Save the file as UTF-8")
        if not self._marker.search(text):
            return value, ""
        separator = next((character for character in _NONCHARACTERS if character not in text), None)
        if separator is None:
            raise BadExample(
                "broken text", "the example contains every Unicode noncharacter from U+FDD0 to U+FDEF. Remove them"
            )
        break_up = functools.partial(self._marker.sub, lambda marker: separator.join(marker[0]))
        return _map_strings(value, break_up), separator

    def render(
        self,
        turns: Sequence[Message],
        options: dict[str, Any],
        *,
        add_generation_prompt: bool,
        call_form: "_CallForm | None" = None,
    ) -> str:
        """Apply the chat template, and return the text. By default, tool calls get the form that it wants."""
        if not self.tokenizer.chat_template:
            raise BadExample("chat template", "the example is a chat, but the checkpoint has no chat template")
        if self._uses_string_content:
            turns = [each if media_count([each]) else each | {"content": text_in(each)} for each in turns]
        else:  # a template for content parts may read a turn's first part, so there must be one
            turns = [each | {"content": each["content"] or [{"type": "text", "text": ""}]} for each in turns]
        turns = [(call_form or self._call_form).apply(each) if "tool_calls" in each else each for each in turns]
        if self.writes_date:
            template = self.tokenizer.get_chat_template(tools=options.get("tools"))
            options = options | {"chat_template": _CLOCK.sub(lambda call: repr(f"{TEMPLATE_DATE:{call[2]}}"), template)}
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BadExample("chat template", f"the chat template rejects the example: {error}") from None

    def setting(self, system_prompt: str | None, arguments: Mapping[str, Any] | None) -> str:
        """Jinja to put before the template, which gives these to a chat that lacks its own. They are quoted."""
        defaults = [
            (f"{name} is not defined", f"{name} = {value!a}")
            for name, value in (arguments or {}).items()
            if name.isidentifier()
        ]
        if system_prompt:
            system = turn("system", system_prompt) | ({"content": system_prompt} if self._uses_string_content else {})
            defaults.append(("messages[0]['role'] != 'system'", f"messages = [{system!a}] + messages"))
        return "".join(
            f"{{% if {condition} %}}{{% set {assignment} %}}{{% endif %}}" for condition, assignment in defaults
        )

    def encode(self, text: str, separator: str, *, after: str = "") -> list[int]:
        """Tokenize `text` as the continuation of `after`, leaving the tokens of `after` unchanged.

        `separator` is the one that `guard` returned.
        """
        if after and not self._encodes_continuations:
            before, both = self.encode(after, separator), self.encode(after + text, separator)
            if both[: len(before)] == before:
                return both[len(before) :]
        if not separator or separator not in text:
            return self._ids(text)
        spans = (
            self._ids(span) if number % 2 else self._ids(span.replace(separator, ""), self._without_markers)
            for number, span in enumerate(self._special.split(text))
        )
        return list(itertools.chain.from_iterable(spans))

    def estimate_if_huge(self, value: Any, *, room: int) -> int | None:
        """About how many tokens the strings of `value` have, if they are huge and far more than `room` tokens.

        Tokenizing a text whole takes about 150 bytes of memory for each character, and running out aborts the process.
        """
        text, tokens = _all_text(value), 0
        if len(text) <= HUGE_TEXT:
            return None
        for start in range(0, len(text), _PIECE):
            tokens += len(self._ids(text[start : start + _PIECE].encode(errors="replace").decode()))
            if tokens > 2 * room:
                return tokens * len(text) // min(start + _PIECE, len(text))
        return None

    def decode(self, ids: Sequence[int]) -> str:
        """The text without its markers. Other special tokens, such as those around a box, stay in it."""
        return self.tokenizer.decode([each for each in ids if each not in self._markers])

    def ends_with_marker(self, text: str) -> bool:
        return text.rstrip().endswith(tuple(self._markers.values()))

    def has_content_token(self, text: str) -> bool:
        """Whether the text has a special token that is no marker, and so is encoded as itself."""
        return bool(self._content_token.search(text))

    def reads_field(self, name: str) -> bool:
        """Whether the template looks up that field of a message."""
        return bool(re.search(rf"""(?:\.|\[["']|get\(["']){re.escape(name)}\b""", self._template))

    @functools.cached_property
    def turn_ending(self) -> str:
        """What the template writes after an assistant turn's text."""
        turns = [turn("user", "?"), turn("assistant", "probe")]
        return self.render(turns, {}, add_generation_prompt=False).rpartition("probe")[2]

    @functools.cached_property
    def end_token(self) -> int | None:
        """The marker that ends an assistant's turn, where the template has one."""
        try:
            return next((each for each in self._ids(self.turn_ending) if each in self._markers), None)
        except BadExample:  # there is no template, or it takes no plain chat
            return None

    @functools.cached_property
    def _call_form(self) -> "_CallForm":
        """The first form in which the template writes a call. Most take a server's, and DeepSeek's take others."""
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"x": "probe"}}}
        turns = [turn("user", "?"), {"role": "assistant", "content": [], "tool_calls": [call]}]
        for form in itertools.starmap(_CallForm, itertools.product((False, True), repeat=2)):
            try:
                text = self.render(turns, {}, add_generation_prompt=False, call_form=form)
            except BadExample:
                continue
            if "probe" in text and "'probe'" not in text:  # which is how Python prints an object
                return form
        return _CallForm()

    def opening_ids(self) -> list[int]:
        """The tokens that the tokenizer puts before a plain text, such as Llama's BOS token."""
        ids = self._with_markers.encode("a").ids
        return ids[: ids.index(self._ids("a")[0])]

    def unused_tokens(self, vocab_size: int) -> Iterator[int]:
        """Token ids that prompts and responses do not hold, the safest first."""
        tokenizer = self.tokenizer
        yield from range(len(tokenizer), vocab_size)
        in_use = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, *self._marker_ids]
        for number, token in sorted(self._with_markers.get_added_tokens_decoder().items(), reverse=True):
            if token.special and number not in in_use and token.content not in str(tokenizer.chat_template):
                yield number
        # UTF-8 never has the byte 255. These are its names in byte-fallback and byte-level vocabularies.
        for name in ("<0xFF>", "\xff"):
            if (byte := self._with_markers.token_to_id(name)) is not None and byte not in self._ids(f"a{name}"):
                yield byte

    def _ids(self, text: str, backend: tokenizers.Tokenizer | None = None) -> list[int]:
        return (backend or self._with_markers).encode(text, add_special_tokens=False).ids

    def _takes_strings(self) -> bool:
        """Whether the chat template takes a turn's content as a string.

        A text-only template needs strings. One written only for lists of content parts silently renders nothing.
        """
        self._uses_string_content, self.writes_date = True, False
        try:
            return "a-probe-0" in self.render([turn("user", "a-probe-0")], {}, add_generation_prompt=True)
        except BadExample:
            return False


@dataclass(frozen=True)
class _CallForm:
    """How a template wants a turn that has tool calls."""

    json_arguments: bool = False
    null_content: bool = False  # if the turn has no text

    def apply(self, turn: Message) -> Message:
        if self.json_arguments:
            turn = with_json_arguments(turn)
        return turn | {"content": None} if self.null_content and not turn["content"] else turn


def with_json_arguments(turn: Message) -> Message:
    """The turn with each call's arguments as JSON text, as in an OpenAI request."""

    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    return turn | {"tool_calls": [call | {"function": as_text(call["function"])} for call in turn["tool_calls"]]}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def _all_text(value: Any) -> str:
    strings: list[str] = []
    _map_strings(value, strings.append)
    return "\n".join(strings)


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
