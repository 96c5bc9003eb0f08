"""Tokenize a chat as sequences in which only the assistant's supervised turns are labels.

Each such turn is trained after the history that a server would show it. A template may write a turn differently once it
is history, as Thinking templates do when they strip its reasoning. Such a chat cannot be trained in one sequence.
"""

import collections
import functools
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.data.chat.template import Chat
from megatron_mpo.data.formats import unread
from megatron_mpo.data.formats.turns import REASONING, is_masked, media_count, text_in, turn
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.processor import MediaLayout
from megatron_mpo.records import Message, Sample

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_INLINE_THOUGHT = re.compile(r"(?s)\s*(?:<think>\n?)?((?:(?!</?think>).)*</think>\s*)((?:(?!</think>).)*)")
_EMPTY_THOUGHT = re.compile(r"\A\s*(?:<think>)?\s*</think>\s*")
# Data sets keep notes of all kinds in a message. These are the fields that would change what it teaches.
_HOLDS_CONTENT = re.compile(r"image|video|audio|tools|function|reasoning_|think|thought|refusal")
_MASKS = re.compile(r"mask|train|loss")
_Shape = tuple[tuple[str, tuple[str, ...], int], ...]
"""Each turn's role, the types of its parts, and its number of tool calls."""


@dataclass(frozen=True)
class _TrainedTurn:
    index: int  # among the chat's turns
    before: str  # the history, with the generation prompt
    text: str  # what the model is to write next

    def skips_reasoning(self, turns: Sequence[Message]) -> bool:
        """Whether it teaches the model to close its reasoning at once, and the chat does not ask for that."""
        is_meant = "</think>" in text_in(turns[self.index]) or "/no_think" in self.before
        return bool(_EMPTY_THOUGHT.match(self.text)) and not is_meant

    def without_empty_thought(self) -> "_TrainedTurn":
        """The turn with any empty reasoning as context, as a server shows it when thinking is turned off."""
        thought, rest = split_empty_thought(self.text)
        return _TrainedTurn(self.index, self.before + thought, rest)


@dataclass(frozen=True)
class TokenSequence:
    """What a model reads in one piece. The sequence of a prompt alone has one span."""

    spans: list[list[int]]  # context and supervised tokens in turn, beginning with context
    media: int  # how many of the sample's it holds, from the first
    skips_reasoning: bool = False


class ChatEncoder:
    def __init__(self, chat: Chat, *, ignores_empty_think: bool = False) -> None:
        self._chat, self._ignores_empty_think = chat, ignores_empty_think
        self._last_prompt: tuple[Any, Any] = None, None

    def __call__(self, sample: Sample, layouts: list[MediaLayout]) -> list[list[TokenSequence]]:
        """The sequences of each response, or of the prompt if there is no response."""
        chat = self._chat
        (prompt, responses, options), separator = chat.guard((sample.prompt, sample.responses, sample.template_options))
        encoding = _Encoding(chat, options, separator, layouts, self._ignores_empty_think)
        # Pairs with the same prompt are usually adjacent, up to 15 of them, so the last prompt's tokens are kept.
        if (encoding, prompt) != (last := self._last_prompt)[0]:  # another thread may replace it
            self._last_prompt = last = (encoding, prompt), encoding.prompt(prompt)
        before, alone = last[1]
        if not responses or sample.rollouts:
            check_complete(chat, prompt, options)
        if not responses:
            return [[alone]]
        completions = []
        for response, rollout in itertools.zip_longest(responses, sample.rollouts):
            if rollout is None:
                first = 1 if sample.supervise_history else len(prompt)
                known = len(prompt), before, alone
                completions.append(encoding.completion(prompt + response, first=first, prompt=known))
                continue
            if rollout.token_ids is not None:
                ids = rollout.token_ids.tolist()
            elif rollout.truncated:  # it was cut off, so it gets no end token
                ids = chat.encode(text_in(response[0]), separator)
            else:
                text = _sampled_text(chat, prompt, text_in(response[0]), options, before)
                ids = chat.encode(text, separator, after=before)
            completions.append([TokenSequence([*alone.spans, ids], alone.media)])
        return completions


@dataclass(frozen=True)
class _Encoding:
    """What all the sequences of one sample are encoded with."""

    chat: Chat
    options: dict[str, Any]
    separator: str
    layouts: list[MediaLayout]
    ignores_empty_think: bool

    def prompt(self, turns: Sequence[Message]) -> tuple[str, TokenSequence]:
        text = self._history(turns)
        return text, TokenSequence(self._spans([text], turns), media_count(turns))

    def completion(
        self, turns: list[Message], *, first: int, prompt: tuple[int, str, TokenSequence]
    ) -> list[TokenSequence]:
        """Supervise the assistant's turns from index `first` on. `prompt` is a turn's index and its known history."""
        known, before, alone = prompt
        indices = [n for n in range(first, len(turns)) if turns[n]["role"] == "assistant" and not is_masked(turns[n])]
        if not indices:
            raise BadExample("no tokens", "every assistant turn of a response has a weight of 0")
        check_complete(self.chat, turns[: indices[-1] + 1], self.options)
        histories = ((n, before if n == known else self._history(turns[:n])) for n in indices)
        trained = [
            _TrainedTurn(n, text, turn_text(self.chat, turns[: n + 1], self.options, text)) for n, text in histories
        ]
        if self.ignores_empty_think:
            trained = [each.without_empty_thought() for each in trained]
        if indices == [known] and trained[0].before == before:
            ids = self.chat.encode(trained[0].text, self.separator, after=before)
            return [TokenSequence([*alone.spans, ids], alone.media, trained[0].skips_reasoning(turns))]
        sequences = []
        for joined in _in_sequences(trained):
            sequence, last = self._sequence(joined, turns), joined[-1]
            history = list(itertools.chain(*sequence.spans[:-1]))
            # A server tokenizes the history whole, and tokens may then merge across the start of a turn.
            if len(joined) == 1 or self._spans([last.before], turns[: last.index]) == [history]:
                sequences.append(sequence)
            else:
                sequences += [self._sequence([each], turns) for each in joined]
        return sequences

    def _history(self, turns: Sequence[Message]) -> str:
        return self.chat.render(turns, self.options, add_generation_prompt=True)

    def _sequence(self, trained: list[_TrainedTurn], turns: list[Message]) -> TokenSequence:
        texts, end, history = [], 0, turns[: trained[-1].index]
        for each in trained:
            texts += [each.before[end:], each.text]
            end = len(each.before) + len(each.text)
        skips = any(each.skips_reasoning(turns) for each in trained)
        return TokenSequence(self._spans(texts, history), media_count(history), skips)

    def _spans(self, texts: list[str], history: Sequence[Message]) -> list[list[int]]:
        """Tokenize consecutive texts, each on its own, with the media of `history` in their places."""
        waiting, spans, done = collections.deque(self.layouts[: media_count(history)]), [], ""
        for text in texts:
            spans.append(self.chat.encode(expand_media(text, waiting), self.separator, after=done))
            done += text
        if waiting:
            raise misplaced_media()
        return spans


def misplaced_media() -> BadExample:
    return BadExample("chat template", "the chat template does not write one placeholder for each image and video")


def expand_media(text: str, waiting: collections.deque[MediaLayout]) -> str:
    """Replace each media placeholder in `text` with its layout's text, and remove those layouts from `waiting`."""
    done = ""
    while waiting and waiting[0].placeholder in text:
        layout = waiting.popleft()
        before, _, text = text.partition(layout.placeholder)
        done += before + layout.text
    return done + text


def turn_text(chat: Chat, turns: Sequence[Message], options: dict[str, Any], before: str) -> str:
    """What the model is to write as the last turn. `before` is the text of the others, with the generation prompt."""
    whole = chat.render(turns, options, add_generation_prompt=False)
    text = whole[len(before) :] if whole.startswith(before) else None
    if (text is None or lost_piece(turns[-1], text)) and chat.knows_reasoning:
        text = _with_reasoning(chat, turns, options, before) or text
    if text is None:
        detail = "the chat template writes the prompt differently once a response follows it"
        if "</think>" in before[-20:]:
            detail += ". The response has reasoning, and the template's arguments turn reasoning off"
        raise BadExample("chat template", detail)
    if lost := lost_piece(turns[-1], text):
        is_reasoning = lost == turns[-1].get(REASONING, "").strip()
        advice = ". Use a Thinking template with --chat-template, or move it into the content" if is_reasoning else ""
        what = "reasoning" if is_reasoning else "text"
        raise BadExample("lost in the template", f"the chat template drops a response's {what} {lost!r:.60}{advice}")
    if (own := text_in(turns[-1])).lstrip().startswith("<think>") and "</think>" in text and "</think>" not in own:
        raise BadExample("lost in the template", "a response's <think> never closes, and the chat template rewrites it")
    return text


def _sampled_text(chat: Chat, history: Sequence[Message], text: str, options: dict[str, Any], before: str) -> str:
    """A rollout as it was written, and the end of its turn. The template may change only the spaces around it."""
    if _OPEN_THOUGHT.search(before[-20:]):
        text = re.sub(r"\A\s*<think>\n?", "", text)
    whole = chat.render([*history, turn("assistant", text)], options, add_generation_prompt=False)
    if whole.startswith(before) and whole[len(before) :].removesuffix(chat.turn_ending).strip() == text.strip():
        return whole[len(before) :]
    if not chat.turn_ending.strip():
        raise BadExample("chat template", "the chat template does not mark where an assistant turn ends")
    return text + chat.turn_ending


def split_empty_thought(text: str) -> tuple[str, str]:
    """The empty reasoning that a response begins with, if any, and the rest of it."""
    rest = _EMPTY_THOUGHT.sub("", text)
    return text[: len(text) - len(rest)], rest


def _in_sequences(trained: Sequence[_TrainedTurn]) -> list[list[_TrainedTurn]]:
    """Join each turn to the next if that one's history has it just as it is trained."""
    sequences: list[list[_TrainedTurn]] = []
    for each in trained:
        if sequences and each.before.startswith(sequences[-1][-1].before + sequences[-1][-1].text):
            sequences[-1].append(each)
        else:
            sequences.append([each])
    return sequences


def lost_piece(message: Message, text: str) -> str | None:
    """The first part of the message's reasoning or content that is not in `text`, apart from spaces around it."""
    position = 0
    for piece in map(str.strip, [message.get(REASONING, ""), *re.split("</?think>", text_in(message))]):
        if (position := text.find(piece, position)) < 0:
            return piece
        position += len(piece)
    return None


def _with_reasoning(chat: Chat, turns: Sequence[Message], options: dict[str, Any], before: str) -> str | None:
    """The last turn's text under a template that strips even its reasoning, as DeepSeek-R1's does."""
    *history, last = turns
    head, answer, thought = _OPEN_THOUGHT.sub("", before), text_in(last), "\n</think>\n\n"
    if REASONING in last:
        thought = last[REASONING].strip("\n") + thought
    elif inline := _INLINE_THOUGHT.fullmatch(answer):
        thought, answer = inline.groups()
    elif head == before:
        return None
    if "</think>" in answer or before.rstrip().endswith("</think>"):
        return None
    plain = {key: value for key, value in last.items() if key != REASONING} | turn("assistant", answer)
    whole = chat.render([*history, plain], options, add_generation_prompt=False)
    if not whole.startswith(head):
        return None
    return ("<think>\n" if head == before else "") + thought + _EMPTY_THOUGHT.sub("", whole[len(head) :])


def check_complete(chat: Chat, turns: Sequence[Message], options: dict[str, Any]) -> None:
    """Refuse a chat unless the template writes every part of it.

    Reasoning is not checked here: a template may strip it from the history, and `turn_text` checks the rest.
    """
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
def _first_lost(chat: Chat, shape: _Shape, has_tools: bool, arguments: str) -> str | None:
    """The first part that the template drops from a chat of this shape.

    Searching for the chat's own text would prove little, since "1" is found anywhere. So each text is a unique word.
    """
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
        turns.append({"role": role, "content": parts})
        if calls:
            turns[-1]["tool_calls"] = [call(f"a tool call in {where}") for _ in range(calls)]
    if has_tools:
        function = {"name": word("the tools"), "description": "", "parameters": {"type": "object", "properties": {}}}
        options["tools"] = [{"type": "function", "function": function}]
    text = chat.render(turns, options, add_generation_prompt=shape[-1][0] != "assistant")
    return next((meaning for unique, meaning in meanings.items() if unique not in text), None)
