"""Find what a step's examples have in common, so that it is computed once.

A *sequence* is what a model reads in one piece: a prompt with a response. The sequences that begin with the same prompt
form a *prefix tree*. Each node is a run of context, which may hold media, or a run of supervised tokens. Context is
shared as far as it is equal, and a supervised run if all of it is.

An *item* is what a loss must see in one micro-batch: the two *completions* of a pair, or a single one, as of a chat or
a rollout. A completion is one sequence, or several if its turns are trained after histories that do not contain each
other. A sequence is given by its last node, its *branch*.
"""

import collections
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_mpo.data.chat.spans import MediaNumbers, common_length, cut, joined, text_span
from megatron_mpo.data.media.decoding import file_digest
from megatron_mpo.data.media.processor import MediaProcessor, prompt_tokens
from megatron_mpo.records import EncodedExample, EncodedSample, Grid, Trajectory, completions_of


@dataclass(frozen=True, eq=False)
class PrefixNode:
    """A run of a model's inputs. Nodes compare by identity: one object is computed once in a micro-batch.

    Each input predicts the next token. So a supervised run begins with the last token of its context, and its own last
    token belongs to the node after it.
    """

    parent: "PrefixNode | None"
    prompt: EncodedSample  # that names its tree
    inputs: EncodedSample  # its tokens and media, as a prompt
    tokens: int  # that it occupies in a micro-batch
    labels: np.ndarray | None = None  # [tokens] int32, if it is supervised
    rollout: Trajectory = dataclasses.field(default_factory=Trajectory)  # its temperature, top-k and nuclei
    teachers_inputs: EncodedSample | None = None  # if a teacher reads others
    experts: np.ndarray | None = None  # [tokens, MoE layers, top k] to replay: those of the first sequence through it
    disagreements: tuple[int, int] = (0, 0)  # how many of the other sequences' choices differ, and of how many

    @functools.cached_property
    def path(self) -> tuple["PrefixNode", ...]:
        """The nodes from its root down to itself."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return tuple(reversed(nodes))

    @property
    def own_labels(self) -> int:
        return 0 if self.labels is None else self.tokens

    @functools.cached_property
    def path_tokens(self) -> int:
        return sum(node.tokens for node in self.path)

    @property
    def attended(self) -> float:
        """How many keys its tokens attend to, in all."""
        return self.tokens * (self.path_tokens - (self.tokens - 1) / 2)

    @property
    def grids(self) -> tuple[Grid, ...]:
        return self.inputs.grids

    def seen(self, *, for_teacher: bool) -> EncodedSample:
        """The inputs as the policy sees them, or as a teacher does."""
        return self.teachers_inputs if for_teacher and self.teachers_inputs else self.inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class LossItem:
    example: int  # its example's index in the step
    completions: tuple[tuple[PrefixNode, ...], ...]  # the branches of each, chosen first
    is_tie: bool = False  # whether it is a pair of identical completions
    is_desirable: bool = True
    first_label: int = 0  # how many of the example's supervised tokens belong to its earlier items
    rollouts: tuple[Trajectory, ...] = ()  # one for each completion, if they were sampled
    group: tuple[Trajectory, ...] = ()  # all of the example's rollouts, in whichever micro-batches they are
    group_lengths: tuple[int, ...] = ()  # their supervised tokens
    place: int = 0  # the index of its first completion among the example's

    @functools.cached_property
    def branches(self) -> tuple[PrefixNode, ...]:
        return tuple(itertools.chain(*self.completions))

    @property
    def labels(self) -> int:
        return labels_of(self.branches)

    @functools.cached_property
    def nodes(self) -> list[PrefixNode]:
        """Its distinct nodes, each after its parent."""
        return list(dict.fromkeys(node for branch in self.branches for node in branch.path))


def nodes_of(items: Iterable[LossItem]) -> list[PrefixNode]:
    """The distinct nodes of `items` as a micro-batch holds them: depth first, with siblings in order of first use."""
    children = collections.defaultdict(list)
    for node in dict.fromkeys(node for item in items for node in item.nodes):
        children[node.parent].append(node)
    nodes, waiting = [], children[None][::-1]
    while waiting:
        nodes.append(waiting.pop())
        waiting += children[nodes[-1]][::-1]
    return nodes


def labels_of(branches: Iterable[PrefixNode]) -> int:
    """How many supervised tokens the sequences have."""
    return sum(node.own_labels for branch in branches for node in branch.path)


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
    """Cut each example into items of that many `completions`. Without `share`, every sequence gets nodes of its own.

    Media are equal if they name the same files. Copies of a file are recognized too, given each example's `prompt_key`.
    """
    media = MediaNumbers(_digests_of_copies(examples, prompt_keys))
    by_example = [
        [[_Sequence(sample, number, media) for sample, number in completion] for completion in completions_of(example)]
        for example in examples
    ]
    trees: dict[Hashable, list[_Sequence]] = collections.defaultdict(list)
    for completion in itertools.chain(*by_example):
        trees[completion[0].prompt_identity()] += completion
    branches = dict(pair for tree in trees.values() for pair in _grow(tree, processor))

    items = []
    for number, (example, sequences) in enumerate(zip(examples, by_example, strict=True)):
        found = [tuple(map(branches.__getitem__, completion)) for completion in sequences]
        group, first_label = tuple(map(_whole_rollout, sequences)) if example[0].rollouts else (), 0
        lengths = tuple(map(labels_of, found)) if group else ()
        for first in range(0, len(found), completions):
            own = found[first : first + completions]
            item = LossItem(
                example=number,
                completions=tuple(own if share else (tuple(map(_with_own_path, each)) for each in own)),
                is_tie=len(set(own)) < len(own),
                is_desirable=example[0].is_desirable is not False,
                first_label=first_label,
                rollouts=group[first : first + completions],
                group=group,
                group_lengths=lengths,
                place=first,
            )
            items.append(item)
            first_label += item.labels
    return items


def _with_own_path(branch: PrefixNode) -> PrefixNode:
    copy = dataclasses.replace(branch.path[0])
    for node in branch.path[1:]:
        copy = dataclasses.replace(node, parent=copy)
    return copy


def _whole_rollout(sequences: Sequence["_Sequence"]) -> Trajectory:
    """Each sequence of an episode has the log-probs of its own turns."""
    parts = [each.rollout for each in sequences]
    names = [name for name in ("logprobs", "sampler_logprobs") if getattr(parts[0], name) is not None]
    return dataclasses.replace(parts[0], **{name: np.concatenate([getattr(x, name) for x in parts]) for name in names})  # type: ignore[arg-type]


def _digests_of_copies(examples: Sequence[EncodedExample], prompt_keys: Sequence[int]) -> dict[str | bytes, Hashable]:
    """A key covers media by 32-bit checksums, which collide in a long run, so it only says which files to compare."""
    by_key = collections.defaultdict(set)
    for example, key in zip(examples, prompt_keys, strict=False):
        by_key[key].add(tuple(file for media in example[0].media for file in media.files))
    suspects = {file for lists in by_key.values() if len(lists) > 1 for file in itertools.chain(*lists)}
    return {file: _digest(file) for file in suspects}


def _digest(file: str | bytes) -> Hashable:
    try:
        return file_digest(file)
    except OSError:
        return file  # equal to no other file's, so it is decoded on its own, which reports a fault that lasts


class _Sequence:
    """A sample's prompt with one of its responses. A place in it counts inputs, with one for each frame."""

    def __init__(self, sample: EncodedSample, number: int, media: MediaNumbers) -> None:
        response = sample.responses[number]
        self.whole, self._sample, self._media = joined(sample, text_span(response)), sample, media
        self.rollout = sample.rollouts[number] if sample.rollouts else Trajectory()
        self.symbols = media.symbols(self.whole)
        is_label = np.arange(len(self.symbols)) >= len(sample.prompt)
        is_label[sample.supervised_indices] = True
        if sample.context_indices:
            is_label[len(sample.prompt) + sample.context_indices[number]] = False
        self.predicts = is_label[1:]  # whether each input predicts a label
        self._run_ends = np.append(np.flatnonzero(np.diff(self.predicts)) + 1, len(self.predicts))

    def run_end(self, start: int) -> int:
        """Where the run of context or of supervised tokens that holds this input ends."""
        return int(self._run_ends[np.searchsorted(self._run_ends, start, side="right")])

    def context_end(self, start: int) -> int:
        return start if self.predicts[start] else self.run_end(start)

    @property
    def prompt(self) -> EncodedSample:
        """What comes before the first supervised token or, if that is sooner, before the response."""
        return cut(self.whole, 0, min(self.context_end(0) + 1, len(self._sample.prompt)))

    def prompt_identity(self) -> Hashable:
        """All that the policy and a teacher see of that."""
        return tuple(self._media.symbols(each).tobytes() for each in (self.prompt, self._sample.teacher) if each)

    def key_at(self, start: int) -> Hashable:
        """Sequences that are equal before `start` share the next node if this is equal too."""
        if not self.predicts[start]:
            return int(self.symbols[start])
        stop = self.run_end(start)
        own = self.rollout_between(start, stop)
        arrays = [self.symbols[start : stop + 1], own.top_token_ids, own.top_logprobs]
        arrays += (own.nuclei.ids, own.nuclei.sizes) if own.nuclei else ()
        return own.temperature, *(each if each is None else each.tobytes() for each in arrays)

    def rollout_between(self, start: int, stop: int) -> Trajectory:
        """What else the values of a supervised run depend on."""
        rollout, first = self.rollout, int(self.predicts[:start].sum())
        span = slice(first, first + stop - start)
        values = {name: getattr(rollout, name) for name in ("top_token_ids", "top_logprobs", "nuclei")}
        own = {name: each[span] for name, each in values.items() if each is not None}
        return Trajectory(temperature=rollout.temperature, **own)

    def node(
        self, parent: PrefixNode | None, prompt: EncodedSample, start: int, stop: int, processor: MediaProcessor
    ) -> PrefixNode:
        """A teacher's own prompt takes the place of the root, and of the first input after it."""
        inputs, teacher = cut(self.whole, start, stop), self._sample.teacher
        if parent and self.predicts[start]:
            theirs = None
            if teacher and not parent.parent:
                theirs = text_span(np.concatenate([teacher.prompt[-1:], inputs.prompt[1:]]))
            labels = self.whole.prompt[start + 1 : stop + 1]
            return PrefixNode(parent, prompt, inputs, stop - start, labels, self.rollout_between(start, stop), theirs)
        theirs = cut(teacher, 0, len(teacher.prompt) - 1) if teacher and not parent else None
        return PrefixNode(parent, prompt, inputs, prompt_tokens(inputs, processor) + 1, teachers_inputs=theirs)


def _grow(sequences: list[_Sequence], processor: MediaProcessor) -> Iterator[tuple[_Sequence, PrefixNode]]:
    """Make one tree, and yield each sequence with its branch. The root is context, and may be empty."""
    waiting: list[tuple[PrefixNode | None, int, list[_Sequence]]] = [(None, 0, sequences)]
    prompt = sequences[0].prompt  # the first of a completion
    while waiting:
        parent, start, group = waiting.pop()
        first = group[0]
        if parent and first.predicts[start]:
            stop = first.run_end(start)
        else:
            runs = (each.symbols[start : each.context_end(start)] for each in group)
            stop = start + min(common_length(first.symbols[start:], run) for run in runs)
        node, children = first.node(parent, prompt, start, stop, processor), collections.defaultdict(list)
        if first.rollout.routed_experts:
            node = _with_experts(node, group)
        for each in group:
            if stop == len(each.predicts):
                yield each, node
            else:
                children[each.key_at(stop)].append(each)
        waiting += [(node, stop, each) for each in children.values()]


def _with_experts(node: PrefixNode, sequences: Sequence[_Sequence]) -> PrefixNode:
    """A node is computed once, so it takes the first sequence's experts, and counts where the others disagree."""
    span = slice(node.path_tokens - node.tokens, node.path_tokens)
    first, *others = (rows[span] for each in sequences for rows in each.rollout.routed_experts)
    assert len(first) == node.tokens
    unequal = (each for each in others if not np.array_equal(each, first))
    differing = sum(int((np.sort(each) != np.sort(first)).any(2).sum()) for each in unequal)
    return dataclasses.replace(node, experts=first, disagreements=(differing, len(others) * first[..., 0].size))


def tree_key(example: EncodedExample) -> int:
    """It is equal for examples whose first completions could share a tree, in whichever process they are loaded."""
    prompt = _Sequence(example[0], 0, MediaNumbers()).prompt
    media = [each.files if each.checksum is None else each.checksum for each in prompt.media]
    return zlib.crc32(prompt.prompt.tobytes() + repr(media).encode())
