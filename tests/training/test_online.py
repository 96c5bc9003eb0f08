"""Online runs: a step is the offline step on the same rollouts, a resume changes nothing, and faults are named."""

import re
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.stepping import open_stepper
from megatron_mpo import UserError, train
from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.cli import main
from megatron_mpo.compat import CPU
from megatron_mpo.objectives.grpo import IMPORTANCE_RATIO, LOGPROB_DIFFERENCE
from megatron_mpo.records import Trajectory
from megatron_mpo.resolve.resolved import resolve
from megatron_mpo.rollout.local import TransformersGenerator
from tests.support import models, online, oracle, rows, runs
from tests.support.online import LENGTH, SAMPLING, prompts, samples
from tests.support.ranks import on_ranks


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
    assert values[LOGPROB_DIFFERENCE] < 1e-5
    assert values[IMPORTANCE_RATIO] == pytest.approx(1, abs=1e-5)
    assert values["loss"] == pytest.approx(offline[0][0]["loss"], abs=1e-5)
    assert values[f"rewards/{LENGTH}/mean"] == pytest.approx(sum(len(each["text"]) for each in sampled) / 160)
    assert {each["weight_version"] for each in sampled} == {0}
    logprobs = [value for each in sampled for value in each["logprobs"]]
    assert values["entropy"] == pytest.approx(-statistics.mean(logprobs))


def step_on_set_responses(cfg, policy):
    """A random model's tokens are not those of their text, and a file of pairs holds only text."""

    def respond(self, requests, *_):
        encode = self.preprocessor.chat.tokenizer.encode
        whole = [(text, encode(f"{text}<|im_end|>\n"), False) for text in ("red", "the blue shape", "red", "a round")]
        found = [
            Trajectory(
                text=text, token_ids=np.array(ids, np.int32), sampler_logprobs=np.full(len(ids), -6.0), truncated=cut
            )
            for text, ids, cut in [*whole, ("the longest is cut", [5, 6], True)]
        ]
        return [found for _ in requests]

    TransformersGenerator._decode = respond
    return runs.one_step(cfg, policy)


def test_an_online_step_of_mpo_is_the_offline_step_on_the_pairs_of_its_rollouts(checkpoint, tmp_path):
    run, policy, pairs = tmp_path / "run", checkpoint(drift=0.1), tmp_path / "pairs.jsonl"
    options = SAMPLING | {"recipe": "mpo_online", "save": run, "log_prompts": 4, "max_logprob_gap": 99}
    cfg = runs.gradient_config(checkpoint(), prompts(tmp_path), 4, **options)
    results = on_ranks(2, step_on_set_responses, cfg, policy)

    paths = ["--pretrained-checkpoint", checkpoint(), "--data-path", run / "samples/step_0000001.jsonl"]
    on_ranks(1, main, ["build-pairs", *map(str, paths), "--method", "reward", "--output", str(pairs)])
    assert len(rows.read_jsonl(pairs)) == 4 * 3
    offline = on_ranks(1, runs.one_step, runs.gradient_config(checkpoint(), pairs, 12), policy)
    assert_same_gradients(results, offline, oracle.gradients(oracle.load_model(policy)))
    assert results[0][0]["tokens"] == offline[0][0]["tokens"]  # each prompt and distinct response once


@pytest.mark.parametrize(
    ("model", "recipe", "ranks", "options"),
    [
        ("qwen3_vl_moe", "mpo", 2, {"ep": 2, "temperature": 0.7, "lora_rank": 4}),
        ("qwen2_5_vl", "grpo", 1, {"concurrency": 8, "lora_rank": 4}),
        ("internvl", "grpo", 1, {"top_p": 0.9}),
        ("idefics3", "distill", 1, {"lora_rank": 4}),
        ("qwen3_vl-mla", "grpo", 1, {}),
        ("deepseek_v3", "grpo", 1, {}),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_the_sampler_follows_each_update_of_the_weights(model, recipe, ranks, options, checkpoint, tmp_path):
    start, run = online.terse(checkpoint(model), tmp_path / "model"), tmp_path / "run"
    data = prompts(tmp_path, (1, 0, 2) if models.sees_images(model) else (0, 0, 0))
    teacher = {"teacher_checkpoint": checkpoint(model, drift=0.1)} if recipe == "distill" else {}
    size = {"global_batch_size": 3, "train_iters": 3, "lr": 1e-2, "lr_warmup_iters": 0, "save": run}
    on_ranks(ranks, train, runs.config(start, data, f"{recipe}_online", **SAMPLING | size | teacher | options))

    steps = runs.steps_of(run)
    assert max(step[LOGPROB_DIFFERENCE] for step in steps) < 1e-5
    assert [samples(run, step)[0]["rollouts"][0]["weight_version"] for step in (1, 2, 3)] == [0, 1, 2]
    assert all(step["grad_norm"] > 0 and step["sampling/staleness"] == 0 for step in steps)
    if recipe == "grpo":
        assert steps[-1]["kl"] > 1e-4, "stale weights must be enough to show"


def test_a_stop_and_a_resume_change_nothing_even_within_a_round(checkpoint, tmp_path):
    start = online.terse(checkpoint(), tmp_path / "model")
    data = prompts(tmp_path, (1, 0, 0, 1, 0, 0), asked=(1, 0, 1, 1, 0, 1))
    options = SAMPLING | {"rewards": [f"{online.__name__}:varies_if_asked"], "dynamic_sample": True, "lr": 1e-3}
    options |= {"steps_per_generation": 2, "num_iterations": 2, "global_batch_size": 2, "train_iters": 9}
    options |= {"valid_data_path": data, "eval_interval": 4}

    def run(name, **more):
        folder = {"save": tmp_path / name, "load": tmp_path / name, "export_hf": tmp_path / f"{name}-export"}
        on_ranks(1, train, runs.config(start, data, "grpo_online", **options | folder | more))
        return runs.repeatable_metrics(tmp_path / name)

    whole = run("whole")
    assert len(runs.steps_of(tmp_path / "whole")) == 9
    run("broken", exit_interval=4)
    run("broken", exit_interval=5)
    assert [path.parent.name for path in (tmp_path / "broken").glob("*/round.json")] == ["iter_0000005"]
    assert run("broken") == whole
    exports = (models.read_tensors(tmp_path / f"{name}-export") for name in ("broken", "whole"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)

    steps = runs.steps_of(tmp_path / "whole")
    assert [step["sampling/staleness"] for step in steps] == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert all(step["frac_reward_zero_std"] > 0 for step in steps), "of all that were sampled"
    assert all(step[LOGPROB_DIFFERENCE] < 1e-5 for step in steps), (
        "the old log-probs are those of the weights that sampled"
    )
    assert [line["eval/step"] for line in runs.evaluations_of(tmp_path / "whole")] == [4, 8, 9]


def dynamic_batch(cfg):

    with open_stepper(cfg) as trainer:
        return [example.line for example in next(trainer.batches()).examples], trainer.work.metrics


@pytest.mark.parametrize(("tries", "lines", "sampled_equal"), [(3, [1, 5], 3 / 6), (1, [1], 3 / 4)])
def test_groups_with_equal_rewards_give_way_to_further_prompts(tries, lines, sampled_equal, checkpoint, tmp_path):
    data = prompts(tmp_path, [0] * 8, asked=(1, 0, 0, 0, 1, 1, 1, 1))
    options = SAMPLING | {"rewards": [f"{online.__name__}:varies_if_asked"], "global_batch_size": 2, "shuffle": False}
    cfg = runs.config(checkpoint(), data, "grpo_online", dynamic_sample=True, max_resample_times=tries, **options)
    ((found, values),) = on_ranks(1, dynamic_batch, cfg)
    assert (found, values["frac_reward_zero_std"]) == (lines, sampled_equal)


def test_a_reward_that_raises_names_the_prompt_and_the_function_and_loses_no_step(checkpoint, tmp_path):
    data, run = prompts(tmp_path, [0] * 4, asked=(1, 1, 1, 0)), tmp_path / "run"
    options = SAMPLING | {"rewards": [f"{online.__name__}:inverse"], "global_batch_size": 2, "shuffle": False}
    with pytest.raises(UserError, match=rf"{re.escape(str(data))}:4: the reward \S+:inverse failed: ZeroDivision"):
        on_ranks(2, train, runs.config(checkpoint(), data, "grpo_online", save=run, **options))
    assert [path.name for path in run.glob("iter_*")] == ["iter_0000001"]


def train_with_sampler_going_wrong(cfg):
    from megatron_mpo.engine.weights import EngineWeights

    other = models.read_tensors(Path(cfg.checkpoint.reference_checkpoint))
    train(cfg, [lambda _: setattr(EngineWeights, "on_every_rank", lambda _: (other, {}))])


def test_a_sampler_with_other_weights_stops_the_run_before_that_step_and_loses_no_other(checkpoint, tmp_path):
    options = SAMPLING | {"reference_checkpoint": checkpoint(drift=1.0), "save": tmp_path / "run"}
    cfg = runs.config(checkpoint(), prompts(tmp_path), "grpo_online", global_batch_size=2, **options)
    with pytest.raises(UserError, match=r"At step 2 the sampler's log-probs differ .* --max-logprob-gap 0.2"):
        on_ranks(1, train_with_sampler_going_wrong, cfg)
    (saved,) = (tmp_path / "run").glob("iter_*")
    assert (saved.name, read_json(saved / "manifest.json")["prompt_batches_drawn"]) == ("iter_0000001", 1)


def test_a_prompt_must_leave_room_for_a_pair_and_have_its_ground_truth(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what"}, {"question": "what is the red " * 9}])
    cfg = runs.config(checkpoint(), data, "mpo_online", seq_length=70, max_new_tokens=20)
    (problem,) = (context := runs.open_and_close(cfg)).data.left_out(context.config.cfg.dataset)
    assert problem.line == 2 and "with the 40 that --max-new-tokens keeps" in problem.detail
    with pytest.raises(UserError, match=r"a.jsonl:1: the answer reward needs the column answer"):
        on_ranks(1, train, cfg)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("grpo_online", {"temperature": 0}, "--temperature must be above 0"),
        ("grpo_online", {"num_generations": 1}, "at least 2"),
        ("grpo_online", {"rewards": []}, "Give --rewards"),
        ("grpo_online", {"reference": "cache"}, "has yet to sample them"),
        ("grpo_online", {"quantize": "int8"}, "would not be quantized"),
        ("grpo_online", {"lora_rank": 4, "lora_dropout": 0.1}, "differ from the one that sampled"),
        ("grpo_online", {"max_staleness": 1}, "there is no --server"),
        ("grpo_online", {"max_pairs": 3}, "takes no pairs"),
        ("grpo_online", {"loss_types": ["grpo", "dr_grpo"]}, "they average one loss"),
        ("mpo_online", {"loss_types": ["sft"]}, "cannot train online"),
        ("distill_online", {}, "needs a --teacher-checkpoint"),
        ("grpo", {"num_iterations": 2}, "trains on stored responses"),
        ("grpo", {"rewards": ["answer"]}, "generates nothing"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_the_reason(recipe, options, message, checkpoint):
    with pytest.raises(UserError, match=message):
        resolve(runs.config(checkpoint(), "prompts.jsonl", recipe, **options), CPU, world_size=1)


def train_losing_images(cfg, images):
    """The images go away after the first step."""
    return train(cfg, [lambda event: [path.rename(path.with_suffix(".away")) for path in images if path.exists()]])


def test_lost_prompts_count_against_prompts_and_a_resumed_run_samples_them_again(checkpoint, tmp_path):
    start, data = online.terse(checkpoint(), tmp_path / "model"), prompts(tmp_path, [0] * 6 + [1, 1, 1, 0, 0, 0])
    options = SAMPLING | {"num_generations": 12, "global_batch_size": 6, "shuffle": False, "on_bad_row": "skip"}
    run, images = tmp_path / "run", sorted(tmp_path.glob("*.png"))
    cfg = runs.config(start, data, "mpo_online", save=run, load=run, log_prompts=6, **options)
    with pytest.raises(UserError, match="3 of the latest 12 examples have gone bad"):
        on_ranks(1, train_losing_images, cfg, images)
    for path in images:
        path.with_suffix(".away").rename(path)
    on_ranks(1, train, cfg)
    assert [record["prompt"] for record in samples(run, 2)] == [row["prompt"] for row in rows.read_jsonl(data)[6:]]


def test_a_held_out_image_that_goes_missing_is_skipped_by_generation_too(checkpoint, tmp_path):
    held_out = rows.write_jsonl(tmp_path / "held_out.jsonl", rows.pairs(tmp_path, (1, 0)))
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (0, 0)))
    options = {"valid_data_path": held_out, "rewards": LENGTH, "max_new_tokens": 2, "on_bad_row": "skip"}
    cfg = runs.config(checkpoint(), data, save=tmp_path / "run", **options)
    (result,) = on_ranks(1, train_losing_images, cfg, list(tmp_path.glob("*.png")))
    assert result.metrics["eval/generated/mean_length"] == 2
    assert [line["line"] for line in rows.read_jsonl(tmp_path / "run/skipped_rows.jsonl")] == [1]


def test_a_reward_that_raises_in_an_evaluation_loses_no_step(checkpoint, tmp_path):
    held_out = rows.write_jsonl(tmp_path / "held_out.jsonl", [{"question": "what", "asked": 0}])
    options = SAMPLING | {"rewards": [f"{online.__name__}:inverse"], "valid_data_path": held_out, "eval_interval": 1}
    data, run = prompts(tmp_path, [0, 0], asked=(1, 1)), tmp_path / "run"
    with pytest.raises(UserError, match=r"held_out\.jsonl:1: the reward"):
        on_ranks(1, train, runs.config(checkpoint(), data, "grpo_online", save=run, global_batch_size=1, **options))
    assert [path.name for path in run.glob("iter_*")] == ["iter_0000001"]


def column_of(text, row):
    return row["worth"]


@pytest.mark.parametrize("has_pairs", [False, True])
@pytest.mark.slow_after(1)
def test_a_run_of_pairs_generates_for_a_file_of_questions_that_it_has_not_trained_on(has_pairs, checkpoint, tmp_path):
    pairs, others = rows.pairs(tmp_path, (1, 0)), rows.pairs(tmp_path, (1, 0, 0, 0), seed=1)
    questions = [
        {"prompt": row["prompt"], "images": row["images"], "worth": worth}
        for row, worth in zip([pairs[0], *others[:3]], (100, 1, 2, 6), strict=True)
    ]
    options = {"eval_prompts_path": rows.write_jsonl(tmp_path / "questions.jsonl", questions), "max_new_tokens": 3}
    options |= {"valid_data_path": rows.write_jsonl(tmp_path / "valid.jsonl", others[3:])} if has_pairs else {}
    options |= {"rewards": [f"{__name__}:column_of"], "load_best_model_at_end": True, "save": (run := tmp_path / "run")}
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    on_ranks(1, train, cfg := runs.config(checkpoint(), data, "dpo", global_batch_size=2, **options))

    (evaluation,) = runs.evaluations_of(run)
    assert evaluation["eval/generated/reward"] == 3 and ("eval/loss" in evaluation) == has_pairs
    assert [each["line"] for each in rows.read_jsonl(run / "skipped_rows.jsonl")] == [1]

    before = runs.open_and_close(cfg).description.held_out_fingerprint
    rows.write_jsonl(tmp_path / "questions.jsonl", questions[:3])
    assert runs.open_and_close(cfg).description.held_out_fingerprint != before
