"""Pack the prefix trees of one micro-batch into tensors: its tokens, its rollouts' values, and a draft's blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.data.batching.prefix_tree import LossItem, PrefixNode, labels_of, nodes_of
from megatron_mpo.data.media.processor import MediaProcessor, expand_prompt
from megatron_mpo.records import Blocks, Nuclei, PackedBatch, PackedRollouts
from megatron_mpo.replay import FREE
from megatron_mpo.segments import Segments


@dataclass(frozen=True)
class _Placed:
    """What a node's children need to know of its place in a micro-batch."""

    prefix: range  # from the start of its segment to its own end
    next_position: int
    sources: np.ndarray  # the indices of the labels on its path, among the micro-batch's


def collate(
    items: Sequence[LossItem],
    processor: MediaProcessor,
    *,
    completions: int,
    for_teacher: bool = False,
    token_multiple: int = 1,
    pad_token: int = 0,
) -> PackedBatch:
    """Pack items of that many `completions` into a micro-batch, without media.

    A node and its first child are in one attention segment. Each further child begins a segment, whose prefix ends
    with the node. Padding is `pad_token`, at position 0.
    """
    tokens, labels, positions, is_image, label_places = [], [], [], [], []
    queries: list[int] = []
    prefixes: list[range] = []
    placed: dict[PrefixNode | None, _Placed] = {None: _Placed(range(0), 0, np.zeros(0, np.int64))}
    end = label_end = 0
    previous = None
    for node in nodes_of(items):
        inputs, parent = expand_prompt(node.seen(for_teacher=for_teacher), processor), placed[node.parent]
        if not node.parent or node.parent is not previous:
            queries.append(0)
            prefixes.append(parent.prefix)
        tokens.append(inputs.tokens)
        positions.append(parent.next_position + inputs.positions)
        is_image.append(end + np.flatnonzero(inputs.is_image))
        if node.labels is not None:
            labels.append(node.labels)
            label_places.append(end + np.arange(node.tokens))
        queries[-1] += len(inputs.tokens)
        end, label_end, previous = end + len(inputs.tokens), label_end + node.own_labels, node
        sources = np.append(parent.sources, np.arange(label_end - node.own_labels, label_end))
        placed[node] = _Placed(range(end - queries[-1], end), parent.next_position + inputs.next_position, sources)

    padding = -end % token_multiple if end else token_multiple
    if padding:
        tokens.append(np.full(padding, pad_token))
        positions.append(np.zeros((3, padding), np.int64))
        queries.append(padding)
        prefixes.append(range(0))
    responses = [np.concatenate([placed[n].sources for n in each]) for item in items for each in item.completions]
    longest = max(map(len, responses), default=0)
    return PackedBatch(
        tokens=_concatenate(tokens),
        positions=torch.from_numpy(np.concatenate(positions, axis=1)),
        segments=Segments.of(queries, prefixes, causal=True),
        used_tokens=end,
        image_indices=_concatenate(is_image),
        media=None,
        label_indices=_concatenate(label_places),
        labels=_concatenate(labels),
        lengths=torch.tensor(list(map(len, responses)), dtype=torch.long).view(len(items), completions),
        ties=torch.tensor([item.is_tie for item in items], dtype=torch.bool),
        is_desirable=torch.tensor([item.is_desirable for item in items], dtype=torch.bool),
        label_sources=_concatenate(responses),
        response_indices=_concatenate([n * longest + np.arange(len(each)) for n, each in enumerate(responses)]),
        longest=longest,
    )


def pack_rollouts(items: Sequence[LossItem], *, completions: int) -> PackedRollouts:
    """Pack the recorded values of a micro-batch in which each completion of an item is one rollout."""
    nodes = [node for node in nodes_of(items) if node.own_labels]
    top_k = max((ids.shape[1] for node in nodes if (ids := node.rollout.top_token_ids) is not None), default=0)
    supervised, end = sum(node.tokens for node in nodes), 0
    temperatures, top_ids, top_logprobs = _nan(supervised), np.zeros((supervised, top_k), int), _nan(supervised, top_k)
    for node in nodes:
        span, end, own = slice(end, end + node.tokens), end + node.tokens, node.rollout
        temperatures[span] = own.temperature or math.nan
        if own.top_token_ids is not None:
            width = own.top_token_ids.shape[1]
            top_ids[span, :width], top_logprobs[span, :width] = own.top_token_ids, own.top_logprobs

    longest = max((labels_of(each) for item in items for each in item.completions), default=0)
    logprobs, sampler_logprobs = _nan(2, len(items), completions, longest)
    rewards = np.full(len(items), np.nan)  # float64, or large rewards would lose their differences
    group_rewards = np.full((len(items), max((len(item.group) for item in items), default=0)), np.nan)
    truncated, group_lengths = np.zeros(len(items), bool), np.zeros(group_rewards.shape, np.int64)
    for row, item in enumerate(items):
        rewards[row], truncated[row] = item.rollouts[0].reward, item.rollouts[0].truncated
        group_rewards[row, : len(item.group)] = [rollout.reward for rollout in item.group]  # None becomes NaN
        group_lengths[row, : len(item.group_lengths)] = item.group_lengths
        for completion, rollout in enumerate(item.rollouts):
            for table, values in ((logprobs, rollout.logprobs), (sampler_logprobs, rollout.sampler_logprobs)):
                if values is not None:
                    table[row, completion, : len(values)] = values
    return PackedRollouts(
        rewards=torch.from_numpy(rewards),
        advantages=torch.from_numpy(np.array([item.rollouts[0].advantage for item in items], np.float64)),
        group_rewards=torch.from_numpy(group_rewards),
        group_lengths=torch.from_numpy(group_lengths),
        places=torch.tensor([item.place for item in items], dtype=torch.long),
        truncated=torch.from_numpy(truncated),
        logprobs=torch.from_numpy(logprobs),
        sampler_logprobs=torch.from_numpy(sampler_logprobs),
        temperatures=torch.from_numpy(temperatures),
        top_token_ids=torch.from_numpy(top_ids),
        top_logprobs=torch.from_numpy(top_logprobs),
        nuclei=Nuclei.joined([node.rollout.nuclei for node in nodes]),
    )


def pack_experts(items: Sequence[LossItem], tokens: int) -> Tensor | None:
    """The experts to replay for a micro-batch of that many `tokens`, as `RouterReplay` takes them, if there are any."""
    table, end = None, 0
    for node in nodes_of(items):
        if node.experts is not None:
            table = np.full((tokens, *node.experts.shape[1:]), FREE, np.int16) if table is None else table
            table[end : end + node.tokens] = node.experts
        end += node.tokens
    return None if table is None else torch.from_numpy(table)


def draw_blocks(
    micro_batch: PackedBatch, items: Sequence[LossItem], seeds: Sequence[Sequence[int]], *, max_blocks: int, slots: int
) -> Blocks:
    """Draw up to `max_blocks` blocks for each item, by its seed alone.

    A block starts at its *anchor*, a token of the micro-batch, and has one *slot* for each token that it predicts.
    An anchor must be a supervised token, and so must the token after it. Each token's label is the next token, so the
    anchors are the inputs of a supervised node but its first, and slot k takes the label k places after the anchor.
    """
    nodes = nodes_of(items)
    sizes = np.array([node.tokens for node in nodes] + [1] * (len(micro_batch.tokens) - micro_batch.used_tokens))
    starts = dict(zip(nodes, (sizes.cumsum() - sizes).tolist(), strict=False))
    ends = {node: starts[node] + node.tokens for node in nodes}  # of its subtree
    for node in reversed(nodes):
        if node.parent:
            ends[node.parent] = max(ends[node.parent], ends[node])
    padding = [0] * (len(sizes) - len(nodes))
    depths = [np.arange(node.path_tokens - node.tokens, node.path_tokens) for node in nodes]
    positions = _concatenate([*depths, np.array(padding, np.int64)])
    subtree_ends = torch.from_numpy(np.repeat([*ends.values(), *padding], sizes))

    drawn = [np.zeros((0, 4), np.int64)]
    for example, (item, seed) in enumerate(zip(items, seeds, strict=True)):
        candidates = [
            (anchor, starts[branch.path[0]], example, starts[node] + node.tokens - anchor)
            for branch in item.branches
            for node in branch.path
            for anchor in range(starts[node] + 1, starts[node] + node.own_labels)
        ]
        chosen = np.random.RandomState(seed).permutation(len(candidates))[:max_blocks]
        drawn.append(np.array(candidates, np.int64).reshape(-1, 4)[chosen])
    table = np.concatenate(drawn)
    if not len(table):  # a placeholder block, so that the micro-batch still uses every parameter
        table = np.array([[0, 0, len(items), 0]])
    anchors, roots, examples, labels_left = torch.from_numpy(table[np.argsort(table[:, 0], kind="stable")].T.copy())
    has_label = torch.arange(slots) < labels_left[:, None]
    targets = torch.searchsorted(micro_batch.label_indices, anchors)[:, None] + torch.arange(slots)
    return Blocks(roots, anchors, examples, targets * has_label, has_label, labels_left > 0, positions, subtree_ends)


def _nan(*shape: int) -> np.ndarray:
    return np.full(shape, math.nan, np.float32)


def _concatenate(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *arrays]))
