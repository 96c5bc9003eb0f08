"""Find the text that each supervised turn of a chat is trained on, after the history that a server would show it.

A template may write a turn differently once it is history, as Thinking templates do when they strip its reasoning.
The turns of such a chat cannot be trained in one sequence.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.data.chat import Chat
from megatron_mpo.data.formats.turns import REASONING, text_in, turn
from megatron_mpo.data.limits import BadExample
from megatron_mpo.records import Message

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_INLINE_THOUGHT = re.compile(r"(?s)\s*(?:<think>\n?)?((?:(?!</?think>).)*</think>\s*)((?:(?!</think>).)*)")
_EMPTY_THOUGHT = re.compile(r"\A\s*(?:<think>)?\s*</think>\s*")


@dataclass(frozen=True)
class TrainedTurn:
    index: int  # among the chat's turns
    before: str  # the history, with the generation prompt
    text: str  # what the model is to write next


def trained_turn(chat: Chat, turns: Sequence[Message], index: int, options: dict[str, Any], before: str) -> TrainedTurn:
    """`before` is the template's text for the turns before `index`, with the generation prompt."""
    whole = chat.render(turns[: index + 1], options, add_generation_prompt=False)
    text = whole[len(before) :] if whole.startswith(before) else None
    if (text is None or _lost_piece(turns[index], text)) and chat.knows_reasoning:
        text = _with_reasoning(chat, turns[: index + 1], options, before) or text
    if text is None:
        detail = "the chat template writes the prompt differently once a response follows it"
        if "</think>" in before[-20:]:
            detail += ". The response has reasoning, and the template's arguments turn reasoning off"
        raise BadExample("chat template", detail)
    if lost := _lost_piece(turns[index], text):
        is_reasoning = lost == turns[index].get(REASONING, "").strip()
        advice = ". Use a Thinking template with --chat-template, or move it into the content" if is_reasoning else ""
        what = "reasoning" if is_reasoning else "text"
        raise BadExample("lost in the template", f"the chat template drops a response's {what} {lost!r:.60}{advice}")
    if (own := text_in(turns[index])).lstrip().startswith("<think>") and "</think>" in text and "</think>" not in own:
        raise BadExample("lost in the template", "a response's <think> never closes, and the chat template rewrites it")
    return TrainedTurn(index, before, text)


def sampled_text(chat: Chat, history: Sequence[Message], text: str, options: dict[str, Any], before: str) -> str:
    """A rollout as it was written, and the end of its turn. The template may change only the spaces around it."""
    if _OPEN_THOUGHT.search(before[-20:]):
        text = re.sub(r"\A\s*<think>\n?", "", text)
    whole = chat.render([*history, turn("assistant", text)], options, add_generation_prompt=False)
    if whole.startswith(before) and whole[len(before) :].removesuffix(chat.turn_ending).strip() == text.strip():
        return whole[len(before) :]
    if not chat.turn_ending.strip():
        raise BadExample("chat template", "the chat template does not mark where an assistant turn ends")
    return text + chat.turn_ending


def skips_reasoning(trained: TrainedTurn, message: Message) -> bool:
    """Whether the template teaches the model to close its reasoning at once, and the example does not ask for that."""
    is_meant = "</think>" in text_in(message) or "/no_think" in trained.before
    return bool(_EMPTY_THOUGHT.match(trained.text)) and not is_meant


def split_empty_thought(text: str) -> tuple[str, str]:
    """The empty reasoning that a response begins with, if any, and the rest of it."""
    rest = _EMPTY_THOUGHT.sub("", text)
    return text[: len(text) - len(rest)], rest


def without_empty_thought(trained: TrainedTurn) -> TrainedTurn:
    """The turn with any empty reasoning as context, as a server shows it when thinking is turned off."""
    thought, rest = split_empty_thought(trained.text)
    return TrainedTurn(trained.index, trained.before + thought, rest)


def in_sequences(trained: Sequence[TrainedTurn]) -> list[list[TrainedTurn]]:
    """Join each turn to the next if that one's history has it just as it is trained."""
    sequences: list[list[TrainedTurn]] = []
    for each in trained:
        if sequences and each.before.startswith(sequences[-1][-1].before + sequences[-1][-1].text):
            sequences[-1].append(each)
        else:
            sequences.append([each])
    return sequences


def _lost_piece(message: Message, text: str) -> str | None:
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
