"""Online runs: a step is the offline step on the same rollouts, a resume changes nothing, and faults are named."""

import random
import shutil

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.objectives.mismatch import GAP, RATIO
from megatron_mpo.training.launch import open_trainer
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

HERE = "tests.training.test_online"
SAMPLING = {"num_generations": 4, "max_new_tokens": 5, "rewards": [f"{HERE}:length"]}


def length(text, row):
    return len(text) / 10


def long_if_asked(text, row):
    return len(text) * row["asked"]


def fails_late(text, row):
    return 1 / row["asked"] * len(text)


def prompts(folder, images=(1, 0, 2, 1), **columns):
    some = [{"prompt": row["prompt"], "images": row["images"]} for row in rows.pairs(folder, images)]
    some = [row | {name: values[number] for name, values in columns.items()} for number, row in enumerate(some)]
    return rows.write_jsonl(folder / "prompts.jsonl", some)


def samples(run, step=1):
    return rows.read_jsonl(run / f"samples/step_{step:07d}.jsonl")


def assert_same_gradients(results, expected, like):
    actual, wanted = (runs.assemble(each, like) for each in (results, expected))
    assert min(tensor.abs().max() for tensor in wanted.values()) > 0
    assert max(runs.relative_errors(actual, wanted).values()) < 1e-4


@pytest.mark.parametrize(
    ("recipe", "ranks", "layout", "sampling"),
    [
        ("grpo", 1, {}, {"temperature": 0.8}),
        ("grpo", 4, {"tp": 2, "pp": 2}, {}),
        ("distill", 2, {"cp": 2}, {"temperature": 1.3}),
    ],
    ids=str,
)
def test_an_online_step_is_the_offline_step_on_its_rollouts(recipe, ranks, layout, sampling, checkpoint, tmp_path):
    run, policy = tmp_path / "run", checkpoint(drift=0.1)
    teacher = {"teacher_checkpoint": checkpoint("qwen3_vl-tied")} if recipe == "distill" else {}
    theirs = [[rows.user("the shape is red " * 3, images)] for images in (1, 0, 2, 1)]
    data = prompts(tmp_path, **({"teacher_prompt": theirs} if teacher else {}))
    options = SAMPLING | sampling | layout | teacher | {"save": run, "log_prompts": 4}
    online = on_ranks(
        ranks, runs.one_step, runs.gradient_config(checkpoint(), data, 4, recipe=f"{recipe}_online", **options), policy
    )

    cfg = runs.gradient_config(checkpoint(), run / "samples/step_0000001.jsonl", 4, recipe=recipe, **teacher)
    offline = on_ranks(1, runs.one_step, cfg, policy)
    assert_same_gradients(online, offline, oracle.gradients(oracle.load_model(policy)))
    values, sampled = online[0][0], [each for record in samples(run) for each in record["rollouts"]]
    assert values[GAP] < 1e-5
    assert values[RATIO] == pytest.approx(1, abs=1e-5)
    assert values["loss"] == pytest.approx(offline[0][0]["loss"], abs=1e-5)
    assert values[f"rewards/{HERE}:length/mean"] == pytest.approx(sum(len(each["text"]) for each in sampled) / 160)
    assert {each["weight_version"] for each in sampled} == {0}
