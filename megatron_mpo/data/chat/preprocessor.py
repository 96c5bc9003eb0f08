"""Tokenize a sample: the prompt as a server would see it, and each response up to its end token."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
import transformers

from megatron_mpo.data.chat.encoder import (
    ChatEncoder,
    TokenSequence,
    expand_media,
    misplaced_media,
    split_empty_thought,
)
from megatron_mpo.data.chat.template import Chat
from megatron_mpo.data.formats.rollouts import prompt_checksum
from megatron_mpo.data.formats.turns import text_in
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.processor import MediaLayout, MediaProcessor
from megatron_mpo.data.media.resolver import PIXEL_LIMITS
from megatron_mpo.errors import UserError
from megatron_mpo.records import EncodedSample, Grid, Media, Sample, Trajectory

_HASHED_FILES = ("*token*", "*template*", "*processor*", "vocab.json", "merges.txt")


@dataclass(frozen=True)
class Encoded:
    sample: EncodedSample
    key: int  # equal for equal prompts and media, wherever the files are
    has_several_turns: bool  # that are supervised, in one completion
    skips_reasoning: bool  # in its first completion


@dataclass
class _Tree:
    """The tokens of one `EncodedSample`."""

    prompt: list[int]
    media: int  # how many of the sample's it holds
    supervised_indices: list[int] = dataclasses.field(default_factory=list)
    responses: list[list[int]] = dataclasses.field(default_factory=list)
    context_indices: list[list[int]] = dataclasses.field(default_factory=list)
    continues: list[bool] = dataclasses.field(default_factory=list)


class Preprocessor:
    """Tokenizes samples. It needs the checkpoint's config, tokenizer and processor files, and none of its weights."""

    def __init__(self, media: MediaProcessor) -> None:
        folder, config = media.folder, media.config
        self.media, self.chat = media, Chat(media.tokenizer, marker_ids=media.marker_ids)
        self._vocab_size = config.get_text_config().vocab_size
        self._layout = functools.lru_cache(maxsize=64)(media.layout)
        self._ignores_empty_think = media.dataset.loss_scale == "ignore_empty_think"
        self._encode_chat = ChatEncoder(self.chat, ignores_empty_think=self._ignores_empty_think)
        template = str(media.tokenizer.chat_template)
        for name in (media.dataset.chat_template_kwargs or {}).keys() - {*PIXEL_LIMITS}:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise UserError(f"--chat-template-kwargs has {name}, which the chat template never reads. Remove it.")

        digest = hashlib.sha256()
        for path in sorted(path for path in folder.iterdir() if path.is_file() and any(map(path.match, _HASHED_FILES))):
            digest.update(path.name.encode() + path.read_bytes())
        versions = transformers.__version__, tokenizers.__version__
        model = config.model_type, self._vocab_size, list(media.marker_ids), media.cache_key, versions
        digest.update(repr(model).encode())
        if media.dataset.chat_template:
            digest.update(template.encode())
        if self._ignores_empty_think:
            digest.update(b"ignore_empty_think")
        self.key = digest.hexdigest()

    def forget_media(self) -> None:
        self._layout.cache_clear()

    def __call__(self, sample: Sample) -> EncodedSample:
        """Encode a prompt, with responses of one turn if it has any."""
        (encoded,) = self.encode(sample)
        return encoded.sample

    def encode(self, sample: Sample, known_grids: Mapping[Media, Grid] | None = None) -> list[Encoded]:
        """Encode a sample. It becomes several if its turns are trained after histories with different media.

        Images in `known_grids` are not opened, and the keys then depend on their names and not on their content.
        """
        if self._ignores_empty_think and sample.teacher and not sample.rollouts:
            detail = "the teacher's own prompt would lack any empty reasoning. Remove --loss-scale"
            raise BadExample("chat template", detail)
        known = known_grids or {}
        layouts = [
            (media in known and self.media.known_layout(media, known[media])) or self._layout(media)
            for media in sample.media
        ]
        layouts = self.media.together(sample.media, layouts)
        if isinstance(sample.prompt, str):
            completions = self._encode_plain(sample)
        else:
            completions = self._encode_chat(sample, layouts)
        several = any(sum(len(each.spans) // 2 for each in completion) > 1 for completion in completions)
        skips = any(each.skips_reasoning for each in completions[0])
        trees = self._trees(completions)
        return [Encoded(*self._finish(tree, sample, layouts[: tree.media]), several, skips) for tree in trees]

    def span(self, text: str, separator: str, media: Sequence[Media]) -> EncodedSample:
        """Encode a part of the template's text that follows the end of a turn, and that shows `media`."""
        layouts = list(map(self._layout, media))
        expanded = expand_media(text, waiting := collections.deque(layouts))
        if waiting:
            raise misplaced_media()
        return self._prompt(self.chat.encode(expanded, separator, after=self.chat.turn_ending), media, layouts)

    def key_of(self, sample: EncodedSample) -> int:
        """As `Encoded.key`."""
        return _key(sample.prompt, list(map(self._layout, sample.media)))

    def check_in_vocabulary(self, tokens: Sequence[int] | np.ndarray) -> None:
        if (largest := np.max(tokens)) >= self._vocab_size:
            raise BadExample("no tokens", f"token {largest} is outside the model's vocabulary of {self._vocab_size}")

    def to_imitate(self, sample: Sample) -> Sample:
        """A sample of one rollout as an ordinary response, which keeps the sampled tokens if they spell just that.

        They do not if the text was edited, or if another tokenizer or template gave them.
        """
        (rollout,), decode = sample.rollouts, self.chat.tokenizer.decode
        written = dataclasses.replace(sample, rollouts=(Trajectory(truncated=True),) if rollout.truncated else ())
        if rollout.token_ids is None:
            return written
        return sample if decode(rollout.token_ids).rstrip() == decode(self(written).responses[0]).rstrip() else written

    def _trees(self, completions: list[list[TokenSequence]]) -> list[_Tree]:
        """Arrange sequences as prompts with responses. Those that have no media of their own share their start."""
        sequences = [each for completion in completions for each in completion]
        first = sequences[0]
        have_one_prompt = all(len(each.spans) == 2 and each.spans[0] == first.spans[0] for each in sequences)
        if len(sequences) == len(completions) and have_one_prompt:
            return [_Tree(first.spans[0], first.media, responses=[each.spans[1] for each in sequences])]
        if len(sequences) == 1:
            return [_alone(first) if len(first.spans) > 1 else _Tree(first.spans[0], first.media)]
        root = list(os.path.commonprefix([each.spans[0] for each in sequences]))  # type: ignore[type-var]  # noqa: RUF071
        trees: list[_Tree] = []
        for number, sequence in itertools.chain(*map(enumerate, completions)):
            tokens, labels = _flat(sequence)
            if root and not set(tokens[len(root) - 1 :]).intersection(self.media.feature_ids):
                if not trees or trees[-1].prompt is not root:
                    trees.append(_Tree(root, sequence.media))
                trees[-1].responses.append(tokens[len(root) :])
                trees[-1].context_indices.append([n for n, label in enumerate(labels[len(root) :]) if not label])
            else:
                trees.append(dataclasses.replace(_alone(sequence), context_indices=[[]]))
            trees[-1].continues.append(number > 0)
        return trees

    def _finish(self, tree: _Tree, sample: Sample, layouts: list[MediaLayout]) -> tuple[EncodedSample, int]:
        if not tree.prompt or not all(tree.responses):
            raise BadExample("no tokens", "the prompt or a response has no tokens")
        teachers = (each.top_token_ids for each in sample.rollouts if each.top_token_ids is not None)
        for tokens in map(np.asarray, [tree.prompt, *tree.responses, *teachers]):
            self.check_in_vocabulary(tokens)
        self._check_tokenizer(sample)
        encoded = dataclasses.replace(
            self._prompt(tree.prompt, sample.media[: tree.media], layouts),
            supervised_indices=np.array(tree.supervised_indices, np.int32),
            responses=tuple(np.array(response, np.int32) for response in tree.responses),
            rollouts=tuple(dataclasses.replace(each, token_ids=None, prompt_checksum=None) for each in sample.rollouts),
            teacher=self(sample.teacher) if sample.teacher else None,
            is_desirable=sample.is_desirable,
            context_indices=tuple(np.array(each, np.int32) for each in tree.context_indices),
            continues=tuple(tree.continues),
        )
        if any(each.prompt_checksum not in (None, prompt_checksum(encoded)) for each in sample.rollouts):
            advice = "Use the chat template and the pixel and video options that they were sampled with"
            detail = "the rollouts' log-probs were computed for a prompt that differs from this run's"
            raise BadExample("another prompt", f"{detail}. {advice}")
        return encoded, _key(encoded.prompt, layouts)

    def _prompt(self, tokens: list[int], media: Sequence[Media], layouts: list[MediaLayout]) -> EncodedSample:
        ids = np.array(tokens, np.int32)
        frame_indices = np.flatnonzero(np.isin(ids, self.media.feature_ids)).astype(np.int32)
        if len(frame_indices) != sum(each.grid[0] for each in layouts):
            raise misplaced_media()
        grids, times = tuple(each.grid for each in layouts), tuple(each.time_step for each in layouts)
        return EncodedSample(
            ids, ids[:0], frame_indices, (), tuple(media), grids, time_steps=times if any(times) else ()
        )

    def _check_tokenizer(self, sample: Sample) -> None:
        """Refuse another tokenizer's ids."""
        for response, rollout in zip(sample.responses, sample.rollouts, strict=False):
            if rollout.token_ids is None or rollout.prompt_checksum is not None:  # which is of this tokenizer's prompt
                continue
            text = response if isinstance(response, str) else text_in(response[0])
            if not spells_most_of(self.chat, rollout.token_ids, text):
                spelled = self.chat.tokenizer.decode(rollout.token_ids)
                detail = f"a rollout's token_ids spell {spelled!r:.60} under this model's tokenizer, and not its text"
                raise BadExample("another tokenizer", f"{detail}. To train on the text, remove token_ids and logprobs")

    def open_thought(self, sample: EncodedSample) -> str:
        """`<think>` with the space after it, if the prompt ends by opening the model's reasoning, and else nothing."""
        opening = re.search(r"<think>\s*\Z", self.chat.tokenizer.decode(sample.prompt[-16:]))
        return opening[0] if opening else ""

    def contains_special_token(self, sample: Sample) -> bool:
        """Whether the sample's text contains a special token such as `<|im_end|>`, which is encoded as plain text."""
        responses = self._responses_without_eos(sample) if isinstance(sample.prompt, str) else sample.responses
        return bool(self.chat.guard((sample.prompt, responses))[1])

    def _responses_without_eos(self, sample: Sample) -> list[str]:
        end = re.escape(self.chat.tokenizer.eos_token)
        return [re.sub(rf"{end}\s*\Z", "", str(response)) for response in sample.responses]

    def _encode_plain(self, sample: Sample) -> list[list[TokenSequence]]:
        if (end_id := self.chat.tokenizer.eos_token_id) is None:
            raise BadExample("no tokens", "a plain-text response needs an EOS token, and the tokenizer has none")
        (prompt, *texts), separator = self.chat.guard([sample.prompt, *self._responses_without_eos(sample)])
        ids = self.chat.opening_ids() + self.chat.encode(prompt, separator)
        if self._ignores_empty_think and texts and not sample.rollouts:
            completions = []
            for thought, text in map(split_empty_thought, texts):
                context = ids + self.chat.encode(thought, separator, after=prompt)
                response = [*self.chat.encode(text, separator, after=prompt + thought), end_id]
                completions.append([TokenSequence([context, response], 0)])
            return completions
        responses = [[*self.chat.encode(text, separator, after=prompt), end_id] for text in texts]
        for number, rollout in enumerate(sample.rollouts):
            if rollout.token_ids is not None:
                responses[number] = rollout.token_ids.tolist()
            elif rollout.truncated:  # it was cut off, so it gets no end token
                responses[number] = self.chat.encode(*self.chat.guard(sample.responses[number]))
        return [[TokenSequence([ids, response], 0)] for response in responses] or [[TokenSequence([ids], 0)]]


def spells_most_of(chat: Chat, tokens: Sequence[int] | np.ndarray, text: str) -> bool:
    """A server may trim a text, take its reasoning out or drop special tokens, so half of its words are enough."""
    words, decode = re.findall(r"\w+", text), chat.tokenizer.decode
    spelled, bare = decode(tokens), decode(tokens, skip_special_tokens=True)
    return 2 * sum(word in spelled or word in bare for word in words) >= len(words)


def _key(tokens: np.ndarray, layouts: list[MediaLayout]) -> int:
    identity = tokens.tobytes() + repr([each.checksum for each in layouts]).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())


def _flat(sequence: TokenSequence) -> tuple[list[int], list[bool]]:
    """The tokens, and whether each is supervised."""
    labels = [number % 2 == 1 for number, span in enumerate(sequence.spans) for _ in span]
    return list(itertools.chain(*sequence.spans)), labels


def _alone(sequence: TokenSequence) -> _Tree:
    """The last turn as the response, and all before it as a prompt, in which earlier turns are supervised."""
    (tokens, labels), response = _flat(sequence), sequence.spans[-1]
    length = len(tokens) - len(response)
    return _Tree(tokens[:length], sequence.media, [n for n in range(length) if labels[n]], [response])
