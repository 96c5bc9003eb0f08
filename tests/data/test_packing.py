"""Packing loses, repeats and overfills nothing."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_mpo.data.packing import collate, plan_packs, unshared
from megatron_mpo.records import EncodedSample

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@SEEDED
@given(st.lists(st.integers(1, 100), max_size=60), st.integers(1, 5), st.none() | st.integers(1, 4), st.integers(1, 3))
def test_a_plan_places_every_item_once_within_the_limits(lengths, ranks, max_items, multiple):
    plan = plan_packs(lengths, ranks=ranks, capacity=100, max_items=max_items, multiple=multiple)
    packs = list(itertools.chain(*plan))
    assert sorted(itertools.chain(*packs)) == list(range(len(lengths)))
    assert all(sum(lengths[item] for item in pack) <= 100 and len(pack) <= (max_items or 60) for pack in packs)
    (count,) = {len(share) for share in plan}
    assert len(plan) == ranks and count > 0 and count % multiple == 0
    loads = [sum(lengths[item] for pack in share for item in pack) for share in plan]
    assert max(loads) - min(loads) <= 100


TOKENS = st.lists(st.integers(1, 99), min_size=1, max_size=6).map(lambda ids: np.array(ids, np.int32))
NONE = np.zeros(0, np.int32)
PAIRS = st.builds(lambda prompt, *both: EncodedSample(prompt, NONE, NONE, both, (), ()), TOKENS, TOKENS, TOKENS)


@SEEDED
@given(st.lists(PAIRS, max_size=4), st.booleans(), st.integers(1, 8))
def test_each_label_is_predicted_from_its_own_prompt_and_past_alone(pairs, share, multiple):
    pack = collate(
        [(pair,) if share else unshared([pair]) for pair in pairs], responses=2, merge=2, row_multiple=multiple
    )
    segments = pack.segments
    key_rows = list(range(len(pack.tokens))) if segments.key_rows is None else segments.key_rows.tolist()
    seen = [
        key_rows[start : stop - later]
        for (start, stop), queries in zip(
            itertools.pairwise(segments.key_starts.tolist()), segments.query_lengths, strict=True
        )
        for later in reversed(range(queries))
    ]
    found = {
        divmod(slot, pack.longest): (pack.tokens[seen[row]].tolist(), pack.positions[0, seen[row]].tolist(), label)
        for row, slot, label in zip(pack.scored_rows.tolist(), pack.slots.tolist(), pack.labels.tolist(), strict=True)
    }
    responses = [(pair.prompt.tolist(), response.tolist()) for pair in pairs for response in pair.responses]
    assert found == {
        (number, place): (prompt + response[:place], list(range(len(prompt) + place)), label)
        for number, (prompt, response) in enumerate(responses)
        for place, label in enumerate(response)
    }
    assert len(seen) == len(pack.tokens) > 0 and len(pack.tokens) % multiple == 0
    assert pack.lengths.flatten().tolist() == [len(response) for _, response in responses]
