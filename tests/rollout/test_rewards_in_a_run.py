"""What an online run does with rewards that abstain, are large, exit or hang."""

import os
import re
import signal
import sys
import time
import zlib

import datasets
import pytest
import trl

from megatron_mpo import UserError, train
from tests.support import online, oracle, runs
from tests.support.ranks import on_ranks

OFFSET, GROUP = 1e8, online.SAMPLING["num_generations"]


def large(text, row):
    """In float32 all its values are equal. For the first task it abstains on some responses."""
    share = zlib.crc32(text.encode()) / 2**32
    return OFFSET + share if row["task"] == "both" or (row["task"] == "large" and share < 0.6) else None


def small(text, row):
    return len(text) / 10 if row["task"] in ("small", "both") else None


def trl_step(model, records, folder):
    """TRL keeps rewards in float32, so it gets `large` less its offset, which changes no advantage."""
    sampled = [(each, record) for record in records for each in record["rollouts"]]
    examples = [{"prompt": [oracle.as_text(turn) for turn in record["prompt"]]} for record in records]

    def replay(prompts, trainer):
        encode = trainer.processing_class.apply_chat_template
        return {
            "prompt_ids": [encode(each, add_generation_prompt=True, return_dict=False) for each in prompts],
            "completion_ids": [each["token_ids"] for each, _ in sampled],
            "logprobs": [each["logprobs"] for each, _ in sampled],
        }

    def first(**_):
        return [(value := large(each["text"], record)) and value - OFFSET for each, record in sampled]

    def second(**_):
        return [small(each["text"], record) for each, record in sampled]

    arguments = trl.GRPOConfig(
        output_dir=str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], beta=0.0,
        per_device_train_batch_size=len(sampled), num_generations=GROUP, max_completion_length=5, loss_type="dapo",
        reward_weights=[1, 2],
    )  # fmt: skip
    data = datasets.Dataset.from_list(examples)
    trainer = trl.GRPOTrainer(str(model), [first, second], args=arguments, train_dataset=data, rollout_func=replay)
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([each for each in examples for _ in range(GROUP)])
    trainer.current_gradient_accumulation_steps = 1
    trainer._compute_loss(trainer.model, inputs).backward()
    return {name: values[-1] for name, values in trainer._metrics["train"].items()}, oracle.gradients(trainer.model)


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_rewards_that_abstain_or_are_large_give_trls_means_and_gradient(checkpoint, tmp_path):
    model, run = online.terse(checkpoint("qwen3"), tmp_path / "model"), tmp_path / "run"
    data = online.prompts(tmp_path, [0] * 6, task=["large", "large", "large", "small", "both", "neither"])
    options = online.SAMPLING | {"rewards": [f"{__name__}:large", f"{__name__}:small=2"], "beta": 0, "log_prompts": 6}
    cfg = runs.gradient_config(model, data, 6, recipe="grpo_online", save=run, **options)
    results = on_ranks(1, runs.one_step, cfg, None)

    records = online.samples(run)
    abstentions = [sum(each["reward"] is None for each in record["rollouts"]) for record in records]
    assert abstentions[3:] == [0, 0, GROUP] and {1, 2} & set(abstentions), "a group must be scored only in part"
    expected, gradients = trl_step(model, records, tmp_path)
    values = results[0][0]
    assert values[f"rewards/{__name__}:large/mean"] - OFFSET == pytest.approx(expected["rewards/first/mean"])
    assert values[f"rewards/{__name__}:small/mean"] == pytest.approx(expected["rewards/second/mean"])
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4
    assert min(each.norm() for each in gradients.values()) > 0


def misbehaves(text, row):
    if row["fault"] == "exit":
        sys.exit(0)
    if row["fault"] == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
    if row["fault"]:
        time.sleep(600)
    return len(text)


def with_a_fault_in_step_2(fault, checkpoint, folder, **options):
    data = online.prompts(folder, [0] * 4, fault=("", "", "", fault))
    options |= online.SAMPLING | {"rewards": [f"{__name__}:misbehaves"], "global_batch_size": 2, "shuffle": False}
    return runs.config(checkpoint(), data, "grpo_online", save=folder / "run", **options)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("fault", "ranks", "options", "message"),
    [
        ("hang", 1, {"reward_timeout": 1}, "did not return within 1 s"),
        ("hang", 2, {"distributed_timeout_minutes": 1}, "did not return within 30 s"),
        ("exit", 2, {}, "failed: SystemExit: 0"),
    ],
    ids=str,
)
def test_a_reward_that_hangs_or_exits_is_named_and_loses_no_step(fault, ranks, options, message, checkpoint, tmp_path):
    cfg = with_a_fault_in_step_2(fault, checkpoint, tmp_path, **options)
    with pytest.raises(UserError, match=rf"{re.escape(str(tmp_path))}/prompts.jsonl:4: the reward \S+ {message}"):
        on_ranks(ranks, train, cfg)
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == ["iter_0000001"]


def exit_status(cfg):
    with pytest.raises(SystemExit) as stop:
        train(cfg)
    return stop.value.code


@pytest.mark.slow
def test_a_signal_stops_and_saves_a_run_whose_reward_hangs(checkpoint, tmp_path):
    assert on_ranks(1, exit_status, with_a_fault_in_step_2("signal", checkpoint, tmp_path)) == [128 + signal.SIGTERM]
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == ["iter_0000001"]
