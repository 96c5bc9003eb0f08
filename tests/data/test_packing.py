"""Prefix trees, their micro-batches and their tensors lose, repeat and overfill nothing."""

import dataclasses
import itertools
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_mpo.data.batching.balancing import CostModel, Limits, plan_micro_batches
from megatron_mpo.data.batching.packing import collate
from megatron_mpo.data.batching.prefix_tree import items_of, nodes_of, tokens_of
from megatron_mpo.data.media.processor import TextOnly
from megatron_mpo.records import EncodedSample, Media, Trajectory
from tests.support.trees import visible_keys

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=300)
TEXT = TextOnly(None, None, None)


def sample(prompt, *responses, supervised=(), **others):
    arrays = [np.array(each, np.int32) for each in (prompt, supervised, (), *responses)]
    return dataclasses.replace(EncodedSample(*arrays[:3], tuple(arrays[3:]), (), ()), **others)


def examples_of(lengths, tokens):
    """Pairs that often have prompts and responses in common. Some have a prompt for each side."""
    text = st.builds(lambda token, length: [token] * length, tokens, lengths)
    together = st.builds(lambda *texts: (sample(*texts),), text, text, text)
    return together | st.tuples(*[st.builds(sample, text, text)] * 2)


@SEEDED
@given(
    st.lists(examples_of(st.sampled_from([1, 7, 25]), st.just(1)), max_size=40),
    st.booleans(),
    st.builds(
        Limits,
        ranks=st.integers(1, 5),
        capacity=st.sampled_from([100, 300]),
        max_examples=st.none() | st.integers(1, 4),
        multiple=st.integers(1, 3),
        padded=st.booleans(),
    ),
)
def test_a_plan_places_every_pair_once_within_the_limits(examples, share, limits):
    plan = plan_micro_batches(items_of(examples, TEXT, completions=2, share=share), limits, CostModel())
    micro_batches = list(itertools.chain(*plan))
    assert sorted(item.example for item in itertools.chain(*micro_batches)) == list(range(len(examples)))
    for items in micro_batches:
        assert collate(items, TEXT, completions=2).used_tokens == tokens_of(items) <= limits.capacity
        assert len(items) <= (limits.max_examples or 40)
    (count,) = {len(share) for share in plan}
    assert len(plan) == limits.ranks and count > 0 and count % limits.multiple == 0
    if not share:
        loads = [sum(map(tokens_of, each)) for each in plan]
        assert max(loads) - min(loads) <= limits.capacity


@SEEDED
@given(st.lists(examples_of(st.integers(1, 3), st.integers(1, 2)), max_size=6), st.booleans(), st.integers(1, 8))
def test_each_label_is_predicted_from_its_own_prompt_and_past_alone(examples, share, multiple):
    micro_batch = collate(
        items_of(examples, TEXT, completions=2, share=share), TEXT, completions=2, token_multiple=multiple
    )
    segments, tokens = micro_batch.segments, len(micro_batch.tokens)
    seen = [row.nonzero()[:, 0].tolist() for row in visible_keys(segments)]
    indices, labels = micro_batch.by_response(torch.stack([micro_batch.label_indices, micro_batch.labels])).flatten(
        1, 2
    )
    responses = [(each.prompt.tolist(), r.tolist()) for example in examples for each in example for r in each.responses]
    assert micro_batch.lengths.flatten().tolist() == [len(response) for _, response in responses]
    for number, (prompt, response) in enumerate(responses):
        assert labels[number].tolist() == response + [0] * (micro_batch.longest - len(response))
        for place in range(len(response)):
            keys = seen[indices[number, place]]
            assert micro_batch.tokens[keys].tolist() == prompt + response[:place]
            assert micro_batch.positions[0, keys].tolist() == list(range(len(prompt) + place))
    assert len(seen) == tokens > 0 and tokens % multiple == 0
    assert micro_batch.ties.tolist() == [a == b for a, b in zip(responses[::2], responses[1::2], strict=True)]

    computed = [(tuple(prompt), tuple(response)) for prompt, response in responses]
    prompts = [prompt for prompt, _ in computed]
    if share:
        computed, prompts = set(computed), set(prompts)
    assert micro_batch.used_tokens == sum(len(each) - 1 for each in prompts) + sum(len(each) for _, each in computed)


def test_the_supervised_turns_of_a_shared_prompt_count_for_each_chat():
    chats = [(sample([5, 6, 7, 8], last, supervised=[1, 2]),) for last in ([1], [2, 3])]
    items = items_of([*chats, (sample([5, 6, 7, 8], [1]),)], TEXT, completions=1)
    micro_batch = collate(items, TEXT, completions=1)
    assert micro_batch.by_response(micro_batch.labels)[:, 0].tolist() == [[6, 7, 1, 0], [6, 7, 2, 3], [1, 0, 0, 0]]
    assert (micro_batch.labels.tolist(), micro_batch.label_uses().tolist()) == ([6, 7, 1, 2, 3, 1], [2, 2, 1, 1, 1, 1])


_runs = st.lists(st.integers(1, 2), min_size=1, max_size=2)
_sequences = st.lists(st.tuples(_runs, _runs), min_size=1, max_size=4)  # of context and a supervised turn


def episode(sequences):
    samples = []
    for number, turns in enumerate(sequences):
        *earlier, response = itertools.chain(*turns)
        is_label = [place % 2 for place, run in enumerate(earlier) for _ in run]
        own = {"supervised": np.flatnonzero(is_label), "continues": (number > 0,)}
        samples.append(sample(list(itertools.chain(*earlier)), response, **own))
    return samples


@SEEDED
@given(st.lists(st.lists(_sequences, min_size=1, max_size=2), min_size=1, max_size=8), st.booleans())
def test_in_a_deep_tree_each_label_is_predicted_from_its_own_path_alone(episodes, share):
    example = tuple(itertools.chain(*map(episode, episodes)))
    items = items_of([example], TEXT, completions=1, share=share)
    micro_batch = collate(items, TEXT, completions=1)
    seen = [row.nonzero()[:, 0].tolist() for row in visible_keys(micro_batch.segments)]
    indices, labels = micro_batch.by_response(torch.stack([micro_batch.label_indices, micro_batch.labels]))[:, :, 0]
    for number, sequences in enumerate(episodes):
        expected = []
        for each in episode(sequences):
            tokens = [*each.prompt.tolist(), *each.responses[0].tolist()]
            places = [*each.supervised_indices, *range(len(each.prompt), len(tokens))]
            expected += [(tokens[:place], tokens[place]) for place in places]
        assert micro_batch.lengths[number].item() == len(expected)
        for index, label, (context, token) in zip(indices[number], labels[number], expected, strict=False):
            assert (micro_batch.tokens[seen[index]].tolist(), label) == (context, token)
            assert micro_batch.positions[0, seen[index]].tolist() == list(range(len(context)))
        alone = items_of([tuple(episode(sequences))], TEXT, completions=1, share=share)
        assert tokens_of([items[number]]) == tokens_of(alone), "an item that fits alone must fit in any step"


def test_episodes_share_their_prompt_and_an_equal_call_with_its_result():
    prompt, call, other_call, result = [1] * 100, [2] * 10, [3] * 10, [4] * 50
    turns = [(call, [5] * 7), (call, [6] * 7), (other_call, [5] * 7)]
    example = tuple(each for first, last in turns for each in episode([[(prompt, first), (result, last)]]))
    assert tokens_of(items_of([example], TEXT, completions=1)) == 99 + 2 * (10 + 50) + 3 * 7


def test_planning_one_large_tree_takes_time_in_proportion_to_its_size():
    def seconds(count):
        example = (sample([1] * 50, *([number, 1] * 10 for number in range(count))),)
        began = time.process_time()
        plan_micro_batches(items_of([example], TEXT, completions=1), Limits(ranks=4, capacity=100), CostModel())
        return time.process_time() - began

    assert seconds(4000) < 20 * seconds(500)  # the square would be 64


def test_rollouts_share_a_branch_only_at_the_same_temperature():
    rollouts = Trajectory(reward=0, temperature=1), Trajectory(reward=1, temperature=1), Trajectory(temperature=0.5)
    first, second, third = items_of([(sample([1, 2], [3], [3], [3], rollouts=rollouts),)], TEXT, completions=1)
    assert first.branches == second.branches != third.branches


def test_prompts_that_a_teacher_sees_differently_are_not_shared():
    examples = [(sample([1, 2], [3], teacher=teacher),) for teacher in (None, sample([4]), sample([5]), sample([4]))]
    assert sum(not node.parent for node in nodes_of(items_of(examples, TEXT, completions=1))) == 3


def test_copies_of_a_file_are_one_prompt_and_files_with_the_same_checksum_are_not(tmp_path):
    for name, content in {"a": b"one", "copy": b"one", "other": b"two"}.items():
        (tmp_path / name).write_bytes(content)
    files = [*(str(tmp_path / name) for name in ("a", "other", "copy", "gone")), b"one"]
    image = {"grids": ((1, 1, 1),), "frame_indices": np.array([0])}
    examples = [(sample([1, 2], [3], media=(Media("image", (file,)),), **image),) for file in files]
    prompts = [item.nodes[0] for item in items_of(examples, TEXT, completions=1, prompt_keys=[7] * 5)]
    assert list(map(prompts.index, prompts)) == [0, 1, 0, 3, 0]


def loads(examples, cost=CostModel(), *, completions=1, **limits):  # noqa: B008
    plan = plan_micro_batches(items_of(examples, TEXT, completions=completions), Limits(**limits), cost)
    return sorted(sorted(map(tokens_of, share)) for share in plan)


def group(prompt_tokens, *lengths, token=1):
    return (sample([token] * (prompt_tokens + 1), *([number] * length for number, length in enumerate(lengths))),)


@pytest.mark.parametrize(
    ("ranks", "capacity", "expected"),
    [
        (1, 1000, [[180]]),
        (1, 140, [[140, 140]]),  # too long, so the prompt is repeated
        (4, 1000, [[120]] * 4),  # three ranks would be idle
    ],
)
def test_a_tree_is_split_when_it_must_be_or_the_step_gains(ranks, capacity, expected):
    assert loads([group(100, *[10] * 8)], ranks=ranks, capacity=capacity) == expected


def test_trees_stay_whole_when_there_is_one_for_each_rank():
    examples = [group(100, *[10] * count, token=count) for count in (6, 7, 8)]
    assert loads(examples, ranks=3, capacity=1000) == [[160], [170], [180]]


def test_a_split_keeps_pairs_with_common_responses_together():
    pairs = [(sample([9] * 11, [a] * 20, [b] * 20),) for a, b in ((1, 2), (4, 5), (1, 3), (4, 6), (2, 3), (5, 6))]
    assert loads(pairs, completions=2, ranks=1, capacity=70) == [[70, 70]]


def test_ranks_are_levelled_on_attention_too():
    examples = [group(0, length, token=n) for n, length in enumerate((60, 30, 30, 30, 30))]
    assert loads(examples, ranks=2, capacity=200) == [[90], [90]]
    assert loads(examples, CostModel(token=0, attended=1), ranks=2, capacity=200) == [[60], [120]]


def test_ranks_are_levelled_on_the_vision_encoder_too():
    class OneToken(TextOnly):
        def feature_tokens(self, grid):
            return 1

    examples = [group(1, 9, token=n) for n in range(4)]
    image = {"media": (Media("image", ("a",)),), "grids": ((1, 4, 5),), "frame_indices": np.array([0])}
    examples[2] = (dataclasses.replace(examples[2][0], **image),)
    items = items_of(examples, OneToken(None, None, None), completions=1)
    plan = plan_micro_batches(items, Limits(ranks=2, capacity=100), CostModel(media=np.prod))
    assert sorted([item.example for item in each] for (each,) in plan) == [[0, 1, 3], [2]]


@pytest.mark.parametrize(
    ("per_pass", "capacity", "expected"),
    [
        (5, 1000, [[90], [30], [40], [100]]),
        (50, 1000, [[100, 90], [40, 30]]),  # one micro-batch would cost 450, these 380, and four 460
        (500, 1000, [[100, 90, 40, 30]]),
        (500, 399, [[100, 90], [40, 30]]),
    ],
)
def test_padded_sequences_are_cut_where_that_saves_more_than_a_pass_costs(per_pass, capacity, expected):
    items = items_of([group(0, length, token=length) for length in (40, 100, 30, 90)], TEXT, completions=1)
    limits = Limits(ranks=1, capacity=capacity, pads_sequences=True)
    (share,) = plan_micro_batches(items, limits, CostModel(micro_batch=per_pass))
    assert sorted([tokens_of([item]) for item in each] for each in share) == sorted(expected)
