"""SFT and drafts on a rollouts file train on its rollouts, and not on its ground truth."""

import pytest

from megatron_mpo import UserError, train
from megatron_mpo.data import statistics
from megatron_mpo.records import ExampleKind
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading
from tests.training.test_trajectories import answer, assert_matches, logprobs

END = "<|im_end|>\n"


def records(folder):
    prompts = ({"prompt": each["prompt"], "images": each["images"]} for each in rows.pairs(folder, (1, 0, 0)))
    groups = [{"red": 1, "a blue square": 0, "it is round": 0.5}, {"green": 0}, {"the left": 1}]
    return [
        prompt | {"answer": "large", "rollouts": [{"text": text, "reward": reward} for text, reward in group.items()]}
        for prompt, group in zip(prompts, groups, strict=True)
    ]


def as_chats(examples, least):
    return [
        {"messages": [*example["prompt"], answer(each["text"], None)], "images": example["images"]}
        for example in examples
        for each in example["rollouts"]
        if each["reward"] >= least
    ]


def test_sft_has_the_gradient_of_the_rollouts_that_reach_the_least_reward(checkpoint, tmp_path):
    examples, model, processor = records(tmp_path), oracle.load_model(checkpoint()), oracle.load_processor(checkpoint())
    losses = [-logprobs(model, processor, *each.values(), first=0).mean() for each in as_chats(examples, 0.5)]
    data = rows.write_jsonl(tmp_path / "a.jsonl", examples)
    cfg = runs.gradient_config(checkpoint(), data, 3, recipe="sft", min_reward=0.5)
    assert_matches(on_ranks(1, runs.one_step, cfg, None), sum(losses) / 3, model)


@pytest.mark.slow
def test_a_draft_has_the_loss_of_the_same_answers_as_chats(checkpoint, tmp_path):
    examples, losses, tokenizer = records(tmp_path), [], oracle.load_processor(checkpoint()).tokenizer
    for rollout in examples[0]["rollouts"]:
        rollout["token_ids"] = tokenizer.encode(rollout["text"] + END)
    for name, some in (("rollouts", examples), ("chats", as_chats(examples, 0))):
        data, options = rows.write_jsonl(tmp_path / f"{name}.jsonl", some), {"draft_num_layers": 1, "block_size": 3}
        on_ranks(
            1, train, runs.gradient_config(checkpoint(), data, 5, recipe="dflash", save=tmp_path / name, **options)
        )
        losses.append(runs.steps_of(tmp_path / name)[0]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.fixture
def read(checkpoint, tmp_path):
    def run(rollouts, example_kind=ExampleKind.CHOSEN, **options):
        example = {"question": "which", "chosen": "large", "rejected": "small", "rollouts": rollouts}
        return Reading(
            checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", [example]), example_kind=example_kind, **options
        )

    return run


def test_sampled_tokens_are_kept_if_they_spell_the_text_and_a_cut_off_one_gets_no_end_token(read, checkpoint):
    tokenizer = oracle.load_processor(checkpoint()).tokenizer
    letters, end = [tokenizer.encode(each)[0] for each in "green"], tokenizer.encode("<|im_end|>")
    assert letters != tokenizer.encode("green")
    reading = read(
        [
            {"text": "green", "token_ids": letters + end},
            {"text": "green", "token_ids": letters, "finish_reason": "length"},
            {"text": "red", "token_ids": letters + end},  # another tokenizer's
            {"text": "red", "finish_reason": "length"},
        ]
    )
    expected = [letters + end, letters, tokenizer.encode(f"red{END}"), tokenizer.encode("red")]
    assert [own for _, own in reading.turns()] == expected
    assert "4 that are each one rollout; 2 that were cut off" in statistics.counts(reading.selection)


def test_the_ground_truth_never_stands_in_for_rollouts(read):
    reading = read([{"text": "red", "reward": 0}, {"text": "red", "rewards": {"judge": None}}], min_reward=1)
    with pytest.raises(UserError, match=r"No example is left .* 2 rollouts are below --min-reward 1\."):
        reading.selection.check(reading.options)
    assert "has no reward" in read([{"text": "red"}], min_reward=1).problems[0]
    assert "must have rollouts" in read([]).problems[0]
    assert "marks the rollout as bad" in read([{"text": "red", "is_correct": False}]).problems[0]
    assert "build-pairs" in read([{"text": "red"}], ExampleKind.PAIRS).problems[0]

    reading = read([{"text": "red", "reward": 1}], rename_columns=["rollouts="], min_reward=1)
    assert reading.supervised() == [f"large{END}"]
    with pytest.raises(UserError, match="--min-reward selects rollouts"):
        reading.selection.check(reading.options)
