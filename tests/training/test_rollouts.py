"""GRPO, and distillation on rollouts, against their formulas on transformers' model."""

import itertools
import math
import random
import re
import statistics
import types

import pytest
import torch

from megatron_mpo import UserError, evaluate, train
from megatron_mpo.objectives import grpo
from megatron_mpo.records import ExampleKind
from tests.support import models, oracle, rows, runs
from tests.support.divergences import jensen_shannon
from tests.support.ranks import on_ranks
from tests.support.reading import Reading

EVERY_WAY = {"tp": 2, "sp": True, "pp": 2, "cp": 2, "micro_batch_size": 2}
SPLITS_GROUPS = 51  # a --seq-length that every rollout fits in, but not every group
REWARDS = [(1, 0, 0.5, 0), (0.7, 0.7, 0.7), (2, -1), (1,)]  # one group is all equal, and one has a single rollout


def distributions(model, processor, row, tokens, *, prompt="prompt", temperature=1.0):
    whole, start = oracle.encode(processor, row | {"prompt": row[prompt], "x": [rows.assistant("a")]}, "x")
    ids = torch.cat([whole["input_ids"][:, :start], torch.tensor([tokens])], 1)
    inputs = {
        **whole,
        "input_ids": ids,
        "attention_mask": None,
        "mm_token_type_ids": (ids == model.config.image_token_id).int(),
    }
    return (model(**inputs).logits[0, start - 1 : -1] / temperature).log_softmax(1)


def sampled(folder):
    """Only the ids say what was sampled."""
    rng, found = random.Random(0), []
    for row, rewards in zip(rows.pairs(folder, (1, 0, 2, 1)), REWARDS, strict=True):
        rollouts = [
            {
                "text": "",
                "reward": reward,
                "token_ids": rng.choices(range(300), k=rng.randint(1, 9)),
                "finish_reason": "length" if n == 1 else "stop",
            }
            for n, reward in enumerate(rewards)
        ]
        if len(rollouts) == 4:  # the same tokens twice, with another reward
            rollouts[2]["token_ids"] = rollouts[1]["token_ids"]
        found.append({"prompt": row["prompt"], "images": row["images"], "rollouts": rollouts})
    return found


def assert_same_step(results, model, values):
    assert {name: results[0][0][name] for name in values} == pytest.approx(values, rel=1e-4, abs=1e-6)
    gradients = oracle.gradients(model)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        pytest.param(1, {"beta": 0.3}, marks=pytest.mark.anywhere),
        (1, {"beta": 0.0}),
        (8, {"beta": 0.3, "mask_truncated": True, "reference": "cache", **EVERY_WAY}),
        (2, {"beta": 0.3, "reference_checkpoint": "another", "pp": 2}),
        (1, {"beta": 0.3, "seq_length": SPLITS_GROUPS}),
        (2, {"beta": 0.3, "seq_length": SPLITS_GROUPS, "reference": "cache"}),
        (3, {"beta": 0.0, "share_prompt": False, "micro_batch_size": 1}),
    ],
    ids=str,
)
@pytest.mark.slow_after(3)
def test_grpo_has_the_formulas_gradient(ranks, options, checkpoint, tmp_path):
    policy, starting = oracle.load_model(checkpoint(drift=0.1)), oracle.load_model(checkpoint()).requires_grad_(False)
    reference = starting
    if "reference_checkpoint" in options:
        options = options | {"reference_checkpoint": checkpoint(drift=0.05)}
        reference = oracle.load_model(checkpoint(drift=0.05)).requires_grad_(False)
    processor, some, losses, clipped = oracle.load_processor(checkpoint()), sampled(tmp_path), [], []
    for number, (row, rewards) in enumerate(zip(some, REWARDS, strict=True)):
        for rollout in row["rollouts"]:
            tokens, temperature = rollout["token_ids"], rollout.setdefault("temperature", 0.7) if number == 0 else 1.3
            now, frozen, start = (
                distributions(model, processor, row, tokens, temperature=temperature)[range(len(tokens)), tokens]
                for model in (policy, reference, starting)
            )
            old = start
            if number != 2:  # which has no log-probs, so that its old policy is the starting weights
                old = now.detach() + 0.4 * torch.arange(len(tokens)).cos()
                rollout["logprobs"] = old.tolist()
            advantage = (rollout["reward"] - statistics.mean(rewards)) / (
                (statistics.stdev(rewards) if len(rewards) > 1 else 0) + 1e-4
            )
            ratio, gap = (now - old).exp(), frozen - now
            if rollout["finish_reason"] == "stop" or not options.get("mask_truncated"):
                losses.append(
                    -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
                    + options["beta"] * (gap.exp() - gap - 1)
                )
                clipped.append(ratio > 1.28 if advantage > 0 else (ratio < 0.8) & (advantage < 0))
    (loss := torch.cat(losses).mean()).backward()
    values = {
        "loss": loss.item(),
        "clip_ratio": torch.cat(clipped).float().mean().item(),
        "reward": 0.56,
        "reward_std": sum(statistics.stdev(rewards) for rewards in REWARDS if len(rewards) > 1) / len(REWARDS),
        "frac_reward_zero_std": 0.5,
    }
    assert values["clip_ratio"] > 0.05

    options = options | {"recipe": "grpo", "clip_high": 0.28, "sampling_temperature": 1.3}
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", some), 4, **options)
    assert_same_step(
        on_ranks(ranks, runs.one_step, cfg, checkpoint(drift=0.1)), policy, values | {"completions/clipped_ratio": 0.3}
    )


@pytest.mark.parametrize(
    ("stored", "share", "ranks", "options"),
    [
        (False, 0.5, 1, {"share_prompt": False}),
        (False, 1.0, 8, EVERY_WAY),
        (False, 0.5, 2, {"seq_length": SPLITS_GROUPS}),
        (True, 0.0, 3, {}),
        (True, 0.5, 8, EVERY_WAY),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_distillation_on_rollouts_has_the_formulas_gradient(stored, share, ranks, options, checkpoint, tmp_path):
    student, teacher = (
        oracle.load_model(checkpoint()),
        oracle.load_model(checkpoint("qwen3_vl-tied")).requires_grad_(False),
    )
    processor, some, each = oracle.load_processor(checkpoint()), sampled(tmp_path), []
    for number, row in enumerate(some):
        if number % 2 == 0:
            row["teacher_prompt"] = [rows.user("the shape is red and round " * 3, len(row["images"]))]
        for rollout in row["rollouts"]:
            log_q = distributions(student, processor, row, rollout["token_ids"])
            log_p = distributions(
                teacher, processor, row, rollout["token_ids"], prompt="prompt" if number % 2 else "teacher_prompt"
            )
            if stored:
                top = log_p.topk(3 + number)
                rollout |= {"top_token_ids": top.indices.tolist(), "top_logprobs": top.values.tolist()}
                log_q, log_p = (
                    torch.cat(
                        [
                            both.gather(1, top.indices),
                            both.scatter(1, top.indices, -math.inf).logsumexp(1, keepdim=True),
                        ],
                        1,
                    )
                    for both in (log_q, log_p)
                )
            each.append(jensen_shannon(log_q, log_p, share))
    (loss := torch.cat(each).mean()).backward()

    options = options | {
        "recipe": "distill",
        "gkd_lambda": share,
        "teacher_checkpoint": None if stored else checkpoint("qwen3_vl-tied"),
    }
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", some), 4, **options)
    assert_same_step(on_ranks(ranks, runs.one_step, cfg, None), student, {"loss": loss.item()})


def test_a_group_is_too_long_only_if_one_of_its_rollouts_is(checkpoint, tmp_path):
    some, processor = sampled(tmp_path), oracle.load_processor(checkpoint())
    prompts = [oracle.encode(processor, row | {"x": [rows.assistant("a")]}, "x")[1] - 1 for row in some]
    lengths = [[len(rollout["token_ids"]) for rollout in row["rollouts"]] for row in some]
    needed = [prompt + max(each) for prompt, each in zip(prompts, lengths, strict=True)]
    assert max(needed) <= SPLITS_GROUPS < max(p + sum(each) for p, each in zip(prompts, lengths, strict=True))
    path = rows.write_jsonl(tmp_path / "a.jsonl", some)
    for limit, share in itertools.product({*needed, *(each - 1 for each in needed)}, (True, False)):
        reading = Reading(checkpoint(), path, example_kind=ExampleKind.REWARDED, seq_length=limit, share_prompt=share)
        assert reading.lines() == [line for line, each in enumerate(needed, start=1) if each <= limit]
        left_out = [problem.detail for problem in reading.selection.left_out(reading.options)]
        assert [re.search(r"has (\d+) tokens", detail)[1] for detail in left_out] == [
            str(n) for n in needed if n > limit
        ]


def test_a_step_whose_rollouts_are_all_masked_changes_nothing(checkpoint, tmp_path):
    cut = [{"text": text, "reward": len(text), "finish_reason": "length"} for text in ("red", "green")]
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "rollouts": cut}])
    on_ranks(1, train, runs.config(checkpoint(), data, "grpo", mask_truncated=True, export_hf=tmp_path / "hf"))
    torch.testing.assert_close(models.read_tensors(tmp_path / "hf"), models.read_tensors(checkpoint()), rtol=0, atol=0)


def test_eval_asks_for_the_sampler_of_rollouts_without_logprobs(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", sampled(tmp_path))
    cfg = runs.config(checkpoint(), [], "grpo", beta=0, valid_data_path=data)
    with pytest.raises(UserError, match="needs the weights that sampled them"):
        on_ranks(1, evaluate, cfg, tmp_path / "out")


def test_a_samplers_nan_shows_in_the_gap_and_padding_does_not():
    sampler = torch.tensor([[[-1.5, math.nan]], [[math.nan, math.nan]]])
    rollouts = types.SimpleNamespace(logprobs=torch.full_like(sampler, math.nan), sampler_logprobs=sampler)
    micro_batch = types.SimpleNamespace(rollouts=rollouts, lengths=torch.tensor([[1], [2]]), longest=2)
    gaps = grpo.mismatch_metrics(torch.full_like(sampler, -1.0), micro_batch)[grpo.LOGPROB_DIFFERENCE]
    assert gaps[0] == 0.5 and gaps[1].isnan()


def test_text_alone_is_tokenized_and_has_no_end_if_it_was_cut_off(checkpoint, tmp_path):
    rollouts = [{"text": "red"}, {"text": "the blue", "finish_reason": "length"}]
    reading = Reading(
        checkpoint(),
        rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "rollouts": rollouts}]),
        example_kind=ExampleKind.RESPONSES,
    )
    assert [answer for _, answer in reading.texts()] == ["red<|im_end|>\n", "the blue"]


@pytest.mark.parametrize(
    ("rollout", "example_kind", "message"),
    [
        ({"reward": None}, ExampleKind.REWARDED, "has no reward"),
        ({"reward": "good"}, ExampleKind.REWARDED, "must be a finite number"),
        ({"text": None}, ExampleKind.REWARDED, "must be text"),
        ({"token_ids": [1, 999]}, ExampleKind.REWARDED, "outside the model's vocabulary"),
        ({"text": "the red shape"}, ExampleKind.REWARDED, "under this model's tokenizer, and not its text"),
        ({"token_ids": [1, -1]}, ExampleKind.REWARDED, "must be token ids"),
        ({"logprobs": [-1.0]}, ExampleKind.REWARDED, "token_ids of the same length"),
        ({"logprobs": [0.5, 0.2]}, ExampleKind.REWARDED, "must be log-probs"),
        ({"temperature": 0}, ExampleKind.REWARDED, "greedy"),
        ({"finish_reason": "oops"}, ExampleKind.REWARDED, "finish_reason"),
        ({}, ExampleKind.TEACHER_TOP_K, "no --teacher-checkpoint"),
        ({"top_token_ids": [[1, 1], [1, 2]], "top_logprobs": [[-1, -2]] * 2}, ExampleKind.TEACHER_TOP_K, "distinct"),
        ({}, ExampleKind.PAIRS, "Make pairs of them with build-pairs"),
    ],
)
def test_a_rollout_that_would_be_misread_is_a_bad_row(rollout, example_kind, message, checkpoint, tmp_path):
    row = {"question": "what", "rollouts": [{"text": "", "reward": 1, "token_ids": [1, 2]} | rollout]}
    (problem,) = Reading(
        checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", [row]), example_kind=example_kind
    ).problems
    assert message in problem
