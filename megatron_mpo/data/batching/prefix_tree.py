"""Find what a step's examples have in common, so that each distinct prompt and response is computed once.

A *prefix tree* is a prompt with its media, and a *branch* for each distinct response to it. An *item* is what a loss
must see in one micro-batch: the two *completions* of a pair, or a single one, as of a chat or a rollout. A completion
is one branch, or several if its turns are trained after histories that do not contain each other.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from megatron_mpo.data.media.decoding import file_digest
from megatron_mpo.data.media.processor import MediaProcessor, prompt_tokens
from megatron_mpo.records import EncodedExample, EncodedSample, Grid, Trajectory, completions_of


@dataclass(frozen=True, eq=False)
class PrefixNode:
    """The root of a tree. Like branches, roots compare by identity: one object is computed once in a micro-batch."""

    sample: EncodedSample  # the first that has this prompt; its responses are not read
    tokens: int  # that it occupies in a micro-batch

    @property
    def own_labels(self) -> int:
        return len(self.sample.supervised_indices)

    @property
    def attended(self) -> float:
        """How many keys its tokens attend to, in all."""
        return self.tokens * (self.tokens + 1) / 2

    @property
    def grids(self) -> tuple[Grid, ...]:
        return self.sample.grids

    def seen(self, *, for_teacher: bool) -> EncodedSample:
        """The prompt as the policy sees it, or as a teacher does."""
        return self.sample.teacher if for_teacher and self.sample.teacher else self.sample


@dataclass(frozen=True, eq=False)
class Branch:
    """A response, and what else its per-token values depend on."""

    prompt: PrefixNode
    response: np.ndarray  # [tokens] int32
    temperature: float | None
    top_token_ids: np.ndarray | None  # [tokens, k], with `top_logprobs` a teacher's stored distribution
    top_logprobs: np.ndarray | None
    context_indices: np.ndarray | None = None  # of its tokens that are not supervised

    grids: ClassVar[tuple[Grid, ...]] = ()  # only a prompt has media

    @property
    def tokens(self) -> int:
        return len(self.response)

    @property
    def own_labels(self) -> int:
        return self.tokens - (0 if self.context_indices is None else len(self.context_indices))

    @property
    def labels(self) -> int:
        """How many supervised tokens lie on its path from the root."""
        return self.prompt.own_labels + self.own_labels

    @property
    def attended(self) -> float:
        """How many keys its tokens attend to, in all."""
        return self.tokens * (self.prompt.tokens + (self.tokens + 1) / 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class LossItem:
    example: int  # its example's index in the step
    completions: tuple[tuple[Branch, ...], ...]  # chosen first
    is_tie: bool = False  # whether it is a pair of identical completions
    is_desirable: bool = True
    first_label: int = 0  # how many of the example's supervised tokens belong to its earlier items
    rollouts: tuple[Trajectory, ...] = ()  # one for each completion, if they were sampled
    group: tuple[Trajectory, ...] = ()  # all of the example's rollouts, in whichever micro-batches they are

    @functools.cached_property
    def branches(self) -> tuple[Branch, ...]:
        return tuple(itertools.chain(*self.completions))

    @property
    def is_first(self) -> bool:
        """Whether it is its example's first item."""
        return not self.first_label

    @property
    def labels(self) -> int:
        return sum(branch.labels for branch in self.branches)

    @functools.cached_property
    def nodes(self) -> list[PrefixNode | Branch]:
        """Its distinct prompts and branches."""
        return list(dict.fromkeys(node for branch in self.branches for node in (branch.prompt, branch)))


def trees_of(items: Iterable[LossItem]) -> dict[PrefixNode, list[Branch]]:
    """The distinct prompts of `items`, each with its distinct branches, in order of first use."""
    trees = collections.defaultdict(list)
    for branch in dict.fromkeys(branch for item in items for branch in item.branches):
        trees[branch.prompt].append(branch)
    return trees


def tokens_of(items: Iterable[LossItem]) -> int:
    """How many tokens `items` occupy in one micro-batch."""
    return sum(node.tokens for node in {node for item in items for node in item.nodes})


def items_of(
    examples: Sequence[EncodedExample],
    processor: MediaProcessor,
    *,
    completions: int,
    share: bool = True,
    prompt_keys: Sequence[int] = (),
) -> list[LossItem]:
    """Cut each example into items of that many `completions`. Without `share`, every response gets its own prompt.

    Media are equal if they name the same files. Copies of a file are recognized too, given each example's `prompt_key`.
    """
    nodes, items = _Nodes(processor), []
    for number, example in enumerate(examples):
        key = prompt_keys[number] if prompt_keys else None
        prompts = {id(sample): nodes.prompt(sample, key if sample is example[0] else None) for sample in example}
        found = [
            tuple(nodes.branch(prompts[id(each)], each, n) for each, n in completion)
            for completion in completions_of(example)
        ]
        group, first_label = example[0].rollouts, 0
        for first in range(0, len(found), completions):
            own = found[first : first + completions]
            is_tie = len(set(own)) < len(own)
            if not share:
                own = [tuple(map(_with_own_prompt, completion)) for completion in own]
            item = LossItem(
                example=number,
                completions=tuple(own),
                is_tie=is_tie,
                is_desirable=example[0].is_desirable is not False,
                first_label=first_label,
                rollouts=group[first : first + completions],
                group=group,
            )
            items.append(item)
            first_label += item.labels
    return items


def _with_own_prompt(branch: Branch) -> Branch:
    return dataclasses.replace(branch, prompt=dataclasses.replace(branch.prompt))


class _Nodes:
    """Makes one object for each distinct prompt, and one for each distinct response to it."""

    def __init__(self, processor: MediaProcessor) -> None:
        self._processor = processor
        self._by_names: dict[Hashable, PrefixNode] = {}
        self._by_contents: dict[Hashable, PrefixNode] = {}
        self._first_with_key: dict[int, PrefixNode] = {}
        self._keys_read: set[int] = set()
        self._branches: dict[Hashable, Branch] = {}

    def prompt(self, sample: EncodedSample, key: int | None) -> PrefixNode:
        names = _identity(sample, lambda file: file)
        if names not in self._by_names:
            node = PrefixNode(sample, prompt_tokens(sample, self._processor))
            self._by_names[names] = node if key is None else self._earliest_copy(node, key)
        return self._by_names[names]

    def branch(self, prompt: PrefixNode, sample: EncodedSample, number: int) -> Branch:
        response, rollout = sample.responses[number], sample.rollouts[number] if sample.rollouts else Trajectory()
        context = sample.context_indices[number] if sample.context_indices else None
        arrays = rollout.top_token_ids, rollout.top_logprobs, context
        key = prompt, rollout.temperature, *(b"" if each is None else each.tobytes() for each in (response, *arrays))
        return self._branches.setdefault(key, Branch(prompt, response, rollout.temperature, *arrays))

    def _earliest_copy(self, node: PrefixNode, key: int) -> PrefixNode:
        """`node`, or an earlier one that differs only in where its files are.

        A key covers media by 32-bit checksums, which collide in a long run, so it only says which files to compare.
        """
        first = self._first_with_key.setdefault(key, node)
        if first is node:
            return node
        if key not in self._keys_read:
            self._keys_read.add(key)
            self._by_contents.setdefault(_identity(first.sample, _digest), first)
        return self._by_contents.setdefault(_identity(node.sample, _digest), node)


def _identity(sample: EncodedSample, name: Callable[[str | bytes], Hashable]) -> Hashable:
    """All that the policy and a teacher see of a prompt, with each file replaced by its `name`."""
    media = tuple((each.kind, tuple(map(name, each.files)), each.fps, each.clip) for each in sample.media)
    teacher = sample.teacher and _identity(sample.teacher, name)
    return sample.prompt.tobytes(), sample.supervised_indices.tobytes(), sample.grids, media, teacher


def _digest(file: str | bytes) -> Hashable:
    try:
        return file_digest(file)
    except OSError:
        return file  # equal to no other file's, so it is decoded on its own, which reports a fault that lasts
