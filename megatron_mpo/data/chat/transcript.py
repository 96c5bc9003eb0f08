"""Tokenize an episode turn by turn. Sampled tokens are never encoded again.

The next turn's context is the last one, the sampled tokens, and what the chat template writes after them. If the
template would write the history in another way, as by dropping a turn's reasoning, the episode gets a new sequence,
which is what a server would show the model. The earlier turns are only context there.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from megatron_mpo.data.chat.encoder import check_complete, lost_piece, turn_text
from megatron_mpo.data.chat.preprocessor import Encoded, Preprocessor, spells_most_of
from megatron_mpo.data.chat.spans import cut, joined, text_span
from megatron_mpo.data.formats.rollouts import PER_TOKEN, prompt_checksum
from megatron_mpo.data.formats.turns import is_masked, media_count, text_in
from megatron_mpo.data.limits import BadExample
from megatron_mpo.records import EncodedExample, EncodedSample, Media, Message, Sample, Trajectory

_RECORDED = ("token_ids", "prompt_checksum")  # the fields of a sampled turn that are not for the template


@dataclass(frozen=True)
class Transcript:
    """An episode just before one of the model's turns."""

    preprocessor: Preprocessor
    history: Sample  # as a prompt
    context: EncodedSample  # what the model reads, with the turns that it has sampled in this sequence as supervised
    for_server: list[int]  # the same, with the template's one placeholder for each image
    closed: EncodedExample = ()  # the earlier sequences
    open: EncodedSample | None = None  # this sequence up to its last supervised turn, if it has one

    @classmethod
    def of(cls, preprocessor: Preprocessor, prompt: Sample) -> Self:
        if isinstance(prompt.prompt, str):
            raise BadExample(
                "unsupported", "an episode needs a chat, and the prompt is plain. Pass --template-plain-rows"
            )
        tokens = placeholder_tokens(preprocessor, prompt)
        return cls(preprocessor, prompt, preprocessor(prompt), tokens)

    def sequences(self, tokens: np.ndarray | None) -> EncodedExample:
        """The whole episode, if `tokens` are its last turn. None stands for a turn that is only context."""
        last = self.open if tokens is None else dataclasses.replace(self.context, responses=(tokens,))
        found = (*self.closed, last) if last else self.closed
        whole = {"context_indices": (self.context.frame_indices[:0],)}
        return tuple(dataclasses.replace(each, continues=(n > 0,), **whole) for n, each in enumerate(found))  # type: ignore[arg-type]

    def after(self, turn: Message, tokens: np.ndarray, replies: Sequence[Message], media: Sequence[Media]) -> Self:
        """The episode after the model's `turn`, which it wrote as `tokens`, and the `replies` with their `media`."""
        chat, history, is_supervised = self.preprocessor.chat, self.history, not is_masked(turn)
        turns = (*history.prompt, for_template(turn), *replies)
        history = dataclasses.replace(history, prompt=turns, media=(*history.media, *media))  # type: ignore[arg-type]
        open_ = dataclasses.replace(self.context, responses=(tokens,)) if is_supervised else self.open
        if history.teacher and not open_:
            raise BadExample("unsupported", "with a teacher's own prompt, an episode's first turn must be trained")
        (turns, options), separator = chat.guard((turns, history.template_options))
        check_complete(chat, turns, options)
        if (suffix := self._suffix(turns, options, tokens)) is None:
            if history.teacher:
                detail = "the chat template rewrites the episode's history, so a teacher cannot have its own prompt"
                raise BadExample("chat template", detail)
            closed = (*self.closed, open_) if open_ else self.closed
            return dataclasses.replace(self.of(self.preprocessor, history), closed=closed)
        added = joined(text_span(tokens, is_supervised=is_supervised), self.preprocessor.span(suffix, separator, media))
        context = dataclasses.replace(joined(self.context, added), teacher=self.context.teacher)
        for_server = [*self.for_server, *tokens.tolist(), *chat.encode(suffix, separator, after=chat.turn_ending)]
        return dataclasses.replace(self, history=history, context=context, for_server=for_server, open=open_)

    def tokens_of(self, turn: Message) -> np.ndarray:
        """A stored turn's tokens: those that were sampled, or else the template's."""
        chat = self.preprocessor.chat
        if turn.get("prompt_checksum") not in (None, prompt_checksum(self.context)):
            advice = "Use the chat template, the tools and the pixel options that they were sampled with"
            raise BadExample("another prompt", f"a turn's log-probs are for another context than this run's. {advice}")
        if "token_ids" in turn:
            self.preprocessor.check_in_vocabulary(turn["token_ids"])
            is_checked = turn.get("prompt_checksum") is not None  # which is of this tokenizer's context
            if not is_checked and not spells_most_of(chat, turn["token_ids"], f"{text_in(turn)} {_names_called(turn)}"):
                detail = "a turn's token_ids do not spell its content under this model's tokenizer"
                raise BadExample("another tokenizer", f"{detail}. To train on the text, remove token_ids and logprobs")
            return np.array(turn["token_ids"], np.int32)
        turns = (*self.history.prompt, for_template(turn))
        (turns, options), separator = chat.guard((turns, self.history.template_options))
        check_complete(chat, turns, options)
        before = chat.render(turns[:-1], options, add_generation_prompt=True)
        return np.array(chat.encode(turn_text(chat, turns, options, before), separator, after=before), np.int32)

    def _suffix(self, turns: Sequence[Message], options: dict[str, object], tokens: np.ndarray) -> str | None:
        """What the template writes between the sampled tokens and the next turn, or None if it rewrites the history."""
        chat, index = self.preprocessor.chat, len(self.history.prompt)
        before, after = (chat.render(each, options, add_generation_prompt=True) for each in (turns[:index], turns))
        if after.startswith(as_sampled := before + (sampled := chat.tokenizer.decode(tokens))):
            return after[len(as_sampled) :]
        # The model may have spaced its call in another way than the template does. That is no rewriting.
        ended = chat.render(turns[: index + 1], options, add_generation_prompt=False).rstrip()
        if not (ended.startswith(before) and after.startswith(ended)) or lost_piece(turns[index], ended[len(before) :]):
            return None
        ending = chat.turn_ending.strip()
        if not chat.ends_with_marker(sampled):  # as when a user's loop has stripped the end token
            return after[len(ended.removesuffix(ending)) :]
        return after[len(ended) :].removeprefix(sampled[len(sampled.rstrip()) :])


def placeholder_tokens(preprocessor: Preprocessor, prompt: Sample) -> list[int]:
    """A chat's prompt as a server takes it: with the template's one placeholder for each image."""
    chat = preprocessor.chat
    (turns, options), separator = chat.guard((prompt.prompt, prompt.template_options))
    return chat.encode(chat.render(turns, options, add_generation_prompt=True), separator)


def for_template(turn: Message) -> Message:
    return {name: value for name, value in turn.items() if name not in _RECORDED}


def _names_called(turn: Message) -> str:
    return " ".join(call["function"]["name"] for call in turn.get("tool_calls", ()))


def is_episode(sample: Sample) -> bool:
    return any(each.episode for each in sample.rollouts)


def to_imitate(preprocessor: Preprocessor, sample: Sample) -> Sample:
    """As `Preprocessor.to_imitate`. An episode keeps its sampled tokens if they spell its turns, apart from spaces."""
    if not is_episode(sample):
        return preprocessor.to_imitate(sample)
    (turns,), (rollout,) = sample.responses, sample.rollouts
    assert not isinstance(turns, str)
    bare, rollouts = tuple(map(for_template, turns)), sample.rollouts if rollout.truncated else ()
    written = dataclasses.replace(sample, responses=(bare,), rollouts=rollouts)
    sampled = dataclasses.replace(sample, responses=(tuple(for_template(x) if is_masked(x) else x for x in turns),))
    with contextlib.suppress(BadExample):  # a fault of the text comes again when that is encoded
        if rollout.token_ids is not None and _trained_text(preprocessor, sampled) == _trained_text(
            preprocessor, written
        ):
            return sampled
    return written


def _trained_text(preprocessor: Preprocessor, sample: Sample) -> str:
    tokens = []
    for each in (encoded.sample for encoded in encode(preprocessor, sample)):
        tokens += each.prompt[each.supervised_indices].tolist()
        for number, response in enumerate(each.responses):
            tokens += np.delete(response, each.context_indices[number] if each.context_indices else []).tolist()
    return "".join(preprocessor.chat.tokenizer.decode(tokens).split())


def encode(preprocessor: Preprocessor, sample: Sample) -> list[Encoded]:
    """As `Preprocessor.encode`. An episode is encoded turn by turn, as the sampler did it."""
    if not is_episode(sample):
        return preprocessor.encode(sample)
    (turns,), (rollout,) = sample.responses, sample.rollouts
    assert not isinstance(turns, str) and not isinstance(sample.prompt, str)
    seen = media_count(sample.prompt)
    prompt = dataclasses.replace(sample, responses=(), rollouts=(), media=sample.media[:seen])
    transcript, starts = (
        Transcript.of(preprocessor, prompt),
        [n for n, x in enumerate(turns) if x["role"] == "assistant"],
    )
    for start, stop in itertools.pairwise(starts):
        replies, tokens = turns[start + 1 : stop], transcript.tokens_of(turns[start])
        if np.isin(tokens, preprocessor.media.feature_ids).any():
            raise BadExample("unsupported", "a turn holds an image token, so it must be its episode's last")
        transcript = transcript.after(turns[start], tokens, replies, sample.media[seen:][: media_count(replies)])
        seen += media_count(replies)
    tokens = transcript.tokens_of(turns[-1])
    if rollout.truncated and "token_ids" not in turns[-1]:  # it was cut off, so it gets no end token
        tokens = tokens[: len(tokens) - len(preprocessor.chat.encode(preprocessor.chat.turn_ending, ""))]
    if not (sequences := transcript.sequences(None if is_masked(turns[-1]) else tokens)) or not len(tokens):
        raise BadExample("no tokens", "an episode has no turn to train on")
    if rollout.top_token_ids is not None:
        preprocessor.check_in_vocabulary(rollout.top_token_ids.flatten())
    return [Encoded(each, preprocessor.key_of(each), True, False) for each in with_rollout(sequences, rollout)]


def with_rollout(sequences: EncodedExample, rollout: Trajectory) -> EncodedExample:
    """Give each sequence the episode's values, of which those for each token are cut to its own."""
    found, end = [], 0
    for number, each in enumerate(sequences):
        span = slice(end, end := end + len(each.supervised_indices) + len(each.responses[0]))
        own = {name: values[span] for name in PER_TOKEN if (values := getattr(rollout, name)) is not None}
        own |= {"routed_experts": rollout.routed_experts[number : number + 1]}
        part = dataclasses.replace(rollout, token_ids=None, episode=None, **own)
        found.append(dataclasses.replace(each, rollouts=(part,)))
    return tuple(found)


def turns_of(sequence: EncodedSample) -> Iterator[tuple[EncodedSample, np.ndarray]]:
    """Each supervised turn of an episode's sequence: its context as a prompt, and its tokens."""
    indices = sequence.supervised_indices
    for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(indices) else ():
        yield cut(sequence, 0, run[0]), sequence.prompt[run]
    yield cut(sequence, 0, len(sequence.prompt)), sequence.responses[0]
