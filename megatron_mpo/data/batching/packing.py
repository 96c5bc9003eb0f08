"""Pack the prefix trees of one micro-batch into tensors: its tokens, its rollouts' values, and a draft's blocks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.data.batching.prefix_tree import Branch, LossItem, trees_of
from megatron_mpo.data.media.processor import MediaProcessor, expand_prompt
from megatron_mpo.records import Blocks, PackedBatch, PackedRollouts
from megatron_mpo.segments import Segments

_NO_LABEL = -1


def collate(
    items: Sequence[LossItem],
    processor: MediaProcessor,
    *,
    completions: int,
    for_teacher: bool = False,
    token_multiple: int = 1,
    pad_token: int = 0,
) -> PackedBatch:
    """Pack items of that many `completions` into a micro-batch, without media. A tree is its prompt, then branches.

    The prompt's last token is repeated at the start of each branch, because it predicts that branch's first token.
    The prompt and the first branch form one attention segment. Each further branch is a segment that has the prompt
    as its prefix. Padding is `pad_token`, at position 0.
    """
    tokens, labels, positions, is_image = [], [], [], []
    queries: list[int] = []
    prefixes: list[range] = []
    sources: dict[Branch, np.ndarray] = {}  # the indices of each branch's labels, among the micro-batch's
    end = label_end = 0
    for root, branches in trees_of(items).items():
        prompt = expand_prompt(root.seen(for_teacher=for_teacher), processor)
        prefix = range(end, end + len(prompt.tokens) - 1)
        history = np.arange(label_end, label_end + prompt.loss_mask[1:].sum())
        tokens.append(prompt.tokens[:-1])
        labels.append(np.where(prompt.loss_mask[1:], prompt.tokens[1:], _NO_LABEL))
        positions.append(prompt.positions[:, :-1])
        is_image.append(end + np.flatnonzero(prompt.is_image[:-1]))
        end, label_end = end + len(prefix), label_end + len(history)
        for number, branch in enumerate(branches):
            tokens += [prompt.tokens[-1:], branch.response[:-1]]
            labels.append(_labels(branch))
            positions.append(prompt.positions[:, -1:] + np.arange(branch.tokens))
            queries.append(branch.tokens + (0 if number else len(prefix)))
            prefixes.append(prefix if number else range(0))
            sources[branch] = np.concatenate([history, np.arange(label_end, label_end + branch.own_labels)])
            end, label_end = end + branch.tokens, label_end + branch.own_labels

    padding = -end % token_multiple if end else token_multiple
    if padding:
        tokens.append(np.full(padding, pad_token))
        positions.append(np.zeros((3, padding), np.int64))
        queries.append(padding)
        prefixes.append(range(0))
    all_labels = _concatenate(labels)
    label_indices = (all_labels != _NO_LABEL).nonzero()[:, 0]
    responses = [np.concatenate([sources[branch] for branch in each]) for item in items for each in item.completions]
    longest = max(map(len, responses), default=0)
    return PackedBatch(
        tokens=_concatenate(tokens),
        positions=torch.from_numpy(np.concatenate(positions, axis=1)),
        segments=Segments.of(queries, prefixes, causal=True),
        used_tokens=end,
        image_indices=_concatenate(is_image),
        media=None,
        label_indices=label_indices,
        labels=all_labels[label_indices],
        lengths=torch.tensor(list(map(len, responses)), dtype=torch.long).view(len(items), completions),
        ties=torch.tensor([item.is_tie for item in items], dtype=torch.bool),
        is_desirable=torch.tensor([item.is_desirable for item in items], dtype=torch.bool),
        label_sources=_concatenate(responses),
        response_indices=_concatenate([n * longest + np.arange(len(each)) for n, each in enumerate(responses)]),
        longest=longest,
    )


def pack_rollouts(items: Sequence[LossItem], *, completions: int) -> PackedRollouts:
    """Pack the recorded values of a micro-batch in which each completion of an item is one rollout."""
    branches = [branch for tree in trees_of(items).values() for branch in tree]
    top_k = max((each.top_token_ids.shape[1] for each in branches if each.top_token_ids is not None), default=0)
    supervised, end = sum(branch.tokens for branch in branches), 0
    temperatures, top_ids, top_logprobs = _nan(supervised), np.zeros((supervised, top_k), int), _nan(supervised, top_k)
    for branch in branches:
        span, end = slice(end, end + branch.tokens), end + branch.tokens
        temperatures[span] = branch.temperature or math.nan
        if branch.top_token_ids is not None:
            width = branch.top_token_ids.shape[1]
            top_ids[span, :width], top_logprobs[span, :width] = branch.top_token_ids, branch.top_logprobs

    longest = max((branch.tokens for branch in branches), default=0)
    logprobs, sampler_logprobs = _nan(2, len(items), completions, longest)
    rewards = np.full(len(items), np.nan)  # float64, or large rewards would lose their differences
    group_rewards = np.full((len(items), max((len(item.group) for item in items), default=0)), np.nan)
    truncated = np.zeros(len(items), bool)
    for row, item in enumerate(items):
        rewards[row], truncated[row] = item.rollouts[0].reward, item.rollouts[0].truncated
        group_rewards[row, : len(item.group)] = [rollout.reward for rollout in item.group]  # None becomes NaN
        for completion, rollout in enumerate(item.rollouts):
            for table, values in ((logprobs, rollout.logprobs), (sampler_logprobs, rollout.sampler_logprobs)):
                if values is not None:
                    table[row, completion, : len(values)] = values
    return PackedRollouts(
        rewards=torch.from_numpy(rewards),
        group_rewards=torch.from_numpy(group_rewards),
        is_first=torch.tensor([item.is_first for item in items], dtype=torch.bool),
        truncated=torch.from_numpy(truncated),
        logprobs=torch.from_numpy(logprobs),
        sampler_logprobs=torch.from_numpy(sampler_logprobs),
        temperatures=torch.from_numpy(temperatures),
        top_token_ids=torch.from_numpy(top_ids),
        top_logprobs=torch.from_numpy(top_logprobs),
    )


def draw_blocks(
    micro_batch: PackedBatch,
    seeds: Sequence[Sequence[int]],
    *,
    max_blocks: int,
    slots: int,
    sequences: Sequence[int] = (),
) -> Blocks:
    """Draw up to `max_blocks` blocks for each example. No prompt may be shared.

    A block starts at its *anchor*, a token of the micro-batch, and has one *slot* for each token that it predicts.
    `sequences` gives the number of attention segments in each example, which by default is 1.
    An example's draw depends only on its seed. An anchor must be a supervised token, and so must the token after it.
    Each token's label is the next token, so an anchor is a labelled token that directly follows another labelled
    token, and slot k takes the label of the token k places after the anchor.
    """
    label_indices = micro_batch.label_indices.numpy()
    starts = np.cumsum([0, *micro_batch.segments.query_lengths])
    segments = np.searchsorted(starts, label_indices, side="right") - 1
    example_indices = np.repeat(np.arange(len(seeds)), sequences or 1)[segments]
    follows_label = np.zeros(len(label_indices), bool)
    follows_label[1:] = (np.diff(label_indices) == 1) & (np.diff(segments) == 0)
    drawn = [np.zeros(0, np.int64)]
    for example, seed in enumerate(seeds):
        candidates = np.flatnonzero(follows_label & (example_indices == example))
        drawn.append(np.sort(np.random.RandomState(seed).permutation(candidates)[:max_blocks]))
    anchor_labels = np.concatenate(drawn)
    if not len(anchor_labels):  # a placeholder block, so that the micro-batch still uses every parameter
        zero, no_labels = torch.zeros(1, dtype=torch.long), torch.zeros(1, slots, dtype=torch.bool)
        return Blocks(zero, zero, zero + len(seeds), no_labels.long(), no_labels, keep_mask=zero.bool())

    targets = anchor_labels[:, None] + np.arange(slots)
    has_label = np.logical_and.accumulate(np.append(follows_label, [False] * slots)[targets], axis=1)
    columns = (
        starts[segments[anchor_labels]],
        label_indices[anchor_labels],
        example_indices[anchor_labels],
        targets * has_label,
        has_label,
        np.ones(len(anchor_labels), bool),
    )
    return Blocks(*map(torch.from_numpy, columns))


def _labels(branch: Branch) -> np.ndarray:
    labels = branch.response.copy()
    if branch.context_indices is not None:
        labels[branch.context_indices] = _NO_LABEL
    return labels


def _nan(*shape: int) -> np.ndarray:
    return np.full(shape, math.nan, np.float32)


def _concatenate(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *arrays]))
