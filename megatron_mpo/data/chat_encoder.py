"""Tokenize a chat sample as sequences in which only the assistant's supervised turns are labels."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.data import supervision
from megatron_mpo.data.chat import Chat
from megatron_mpo.data.completeness import check_complete
from megatron_mpo.data.formats.turns import is_masked, text_in
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.processor import MediaLayout
from megatron_mpo.data.supervision import TrainedTurn
from megatron_mpo.records import Message, Sample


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
        job = _Encoding(chat, options, separator, layouts, self._ignores_empty_think)
        # Pairs with the same prompt are usually adjacent, up to 15 of them, so the last prompt's tokens are kept.
        if (job, prompt) != self._last_prompt[0]:
            self._last_prompt = (job, prompt), job.prompt(prompt)
        before, alone = self._last_prompt[1]
        if not responses or sample.rollouts:
            check_complete(chat, prompt, options)
        if not responses:
            return [[alone]]
        sides = []
        for response, rollout in itertools.zip_longest(responses, sample.rollouts):
            if rollout is None:
                first = 1 if sample.supervise_history else len(prompt)
                sides.append(job.side(prompt + response, first=first, prompt=(len(prompt), before, alone)))
                continue
            if rollout.token_ids is not None:
                ids = rollout.token_ids.tolist()
            elif rollout.truncated:  # it was cut off, so it gets no end token
                ids = chat.encode(text_in(response[0]), separator)
            else:
                text = supervision.sampled_text(chat, prompt, text_in(response[0]), options, before)
                ids = chat.encode(text, separator, after=before)
            sides.append([TokenSequence([*alone.spans, ids], alone.media)])
        return sides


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
        return text, TokenSequence(self._spans([text], turns), _media_count(turns))

    def side(self, turns: list[Message], *, first: int, prompt: tuple[int, str, TokenSequence]) -> list[TokenSequence]:
        """Supervise the assistant's turns from index `first` on. `prompt` is a turn's index and its known history."""
        known, before, alone = prompt
        indices = [n for n in range(first, len(turns)) if turns[n]["role"] == "assistant" and not is_masked(turns[n])]
        if not indices:
            raise BadExample("no tokens", "every assistant turn of a response has a weight of 0")
        check_complete(self.chat, turns[: indices[-1] + 1], self.options)
        trained = [
            supervision.trained_turn(
                self.chat, turns, n, self.options, before if n == known else self._history(turns[:n])
            )
            for n in indices
        ]
        if self.ignores_empty_think:
            trained = list(map(supervision.without_empty_thought, trained))
        if indices == [known] and trained[0].before == before:
            ids = self.chat.encode(trained[0].text, self.separator, after=before)
            skips = supervision.skips_reasoning(trained[0], turns[known])
            return [TokenSequence([*alone.spans, ids], alone.media, skips)]
        sequences = []
        for joined in supervision.in_sequences(trained):
            sequence = self._sequence(joined, turns)
            history = joined[-1].before, turns[: joined[-1].index]
            # A server tokenizes the history whole, and tokens may then merge across the start of a turn.
            if len(joined) == 1 or self._spans([history[0]], history[1]) == [
                list(itertools.chain(*sequence.spans[:-1]))
            ]:
                sequences.append(sequence)
            else:
                sequences += [self._sequence([each], turns) for each in joined]
        return sequences

    def _history(self, turns: Sequence[Message]) -> str:
        return self.chat.render(turns, self.options, add_generation_prompt=True)

    def _sequence(self, trained: list[TrainedTurn], turns: list[Message]) -> TokenSequence:
        texts, end, history = [], 0, turns[: trained[-1].index]
        for each in trained:
            texts += [each.before[end:], each.text]
            end = len(each.before) + len(each.text)
        skips = any(supervision.skips_reasoning(each, turns[each.index]) for each in trained)
        return TokenSequence(self._spans(texts, history), _media_count(history), skips)

    def _spans(self, texts: list[str], history: Sequence[Message]) -> list[list[int]]:
        """Tokenize consecutive texts, each on its own, with the media of `history` in their places."""
        waiting, spans, done = collections.deque(self.layouts[: _media_count(history)]), [], ""
        for text in texts:
            spans.append(self.chat.encode(_expand_media(text, waiting), self.separator, after=done))
            done += text
        if waiting:
            raise misplaced_media()
        return spans


def misplaced_media() -> BadExample:
    return BadExample("chat template", "the chat template does not write one placeholder for each image and video")


def _media_count(turns: Sequence[Message]) -> int:
    return sum(part["type"] != "text" for each in turns for part in each["content"])


def _expand_media(text: str, waiting: collections.deque[MediaLayout]) -> str:
    """Replace each media placeholder in `text` with its layout's text, and remove those layouts from `waiting`."""
    done = ""
    while waiting and waiting[0].placeholder in text:
        layout = waiting.popleft()
        before, _, text = text.partition(layout.placeholder)
        done += before + layout.text
    return done + text
