"""On several ranks, none loads the whole of a step, and the plan is the one that a single process would make."""

from unittest import mock

from benchmarks import workloads
from benchmarks.stepping import open_stepper
from megatron_mpo.data.batching.balancing import Limits, plan_micro_batches
from megatron_mpo.data.batching.prefix_tree import items_of
from megatron_mpo.data.dataset import Dataset
from tests.support import runs
from tests.support.ranks import on_ranks

PAIRS, RANKS, CAPACITY = 96, 4, 600


def loaded_and_planned(cfg):
    with open_stepper(cfg) as trainer:
        from megatron_mpo.engine.batches import cost_model

        with mock.patch.object(Dataset, "load", autospec=True, side_effect=Dataset.load) as load:
            (batch,) = trainer.batches()
        context, examples = trainer.context, trainer.context.order.examples(1)
        items = items_of([each.load() for each in examples], context.preprocessor.media, completions=2)
        cost = cost_model(context.config.spec.arch, encoder_trains=True)
        whole = plan_micro_batches(items, Limits(ranks=RANKS, capacity=CAPACITY), cost)[context.world.rank]
        ours, expected = ([[item.example for item in each] for each in plan] for plan in (batch.items, whole))
        return len({call.args[1] for call in load.call_args_list}), ours, expected


def test_a_rank_loads_its_own_share_of_a_step_and_finds_the_plan_of_the_whole(checkpoint, tmp_path):
    lengths = workloads.Lengths(sides=(64, 96), prompts=(5, 20), responses=(3, 20))
    data = workloads.make_pairs(tmp_path / "pairs.jsonl", PAIRS, lengths, per_prompt=4)
    cfg = runs.gradient_config(checkpoint(), data, PAIRS, seq_length=CAPACITY, freeze_vision_model=False)
    for loaded, ours, expected in on_ranks(RANKS, loaded_and_planned, cfg):
        assert ours == expected and len(ours) > 1
        assert loaded < 0.8 * PAIRS  # a quarter each for the keys, for the outlines and to train on
