"""Generated accuracy, and the intervals around it."""

import math
from unittest import mock

import numpy as np
import pytest
import scipy.stats

from megatron_mpo import intervals
from megatron_mpo.jobs.evaluation.evaluate import evaluate
from megatron_mpo.records import Trajectory
from tests.support import rows
from tests.support.evaluating import eval_config, lines_of


def with_these_answers(cfg, output, *texts):
    """A tiny model answers nothing rightly, so its responses are read as `texts`, one after another."""
    from megatron_mpo.rollout.local import TransformersGenerator

    rollouts = [Trajectory(text=f"Final answer: {each}", token_ids=np.array([5])) for each in texts]
    with mock.patch.object(TransformersGenerator, "_trajectory", side_effect=rollouts):
        return evaluate(cfg, output)


def test_accuracy_on_prompts_alone_has_intervals(alone, checkpoint, tmp_path):
    prompts = [{"prompt": [rows.user(f"which is {word}")], "answer": "A"} for word in rows.WORDS[:8]]
    data, frozen = rows.write_jsonl(tmp_path / "prompts.jsonl", prompts), {"reference_checkpoint": checkpoint("qwen3")}
    cfg = eval_config(checkpoint("qwen3", drift=0.1), data, "grpo_online", max_new_tokens=1, **frozen)
    summary = alone(with_these_answers, cfg, tmp_path / "out", *"AAAAAABB", *"AABBBBAB")
    keys = [f"{prefix}generated/accuracy" for prefix in ("", "reference/", "difference/")]
    assert [summary["metrics"][key] for key in keys] == [6 / 8, 3 / 8, 3 / 8] and "loss" not in summary["metrics"]
    assert [line[keys[2]] for line in lines_of(tmp_path / "out")] == [0, 0, 1, 1, 1, 1, -1, 0]
    for key, right in zip(keys, (6, 3), strict=False):
        assert summary["intervals"][key] == pytest.approx(
            scipy.stats.binomtest(right, 8).proportion_ci(method="wilson")
        )
    # Wald's interval, with half a prompt added to each cell of the table.
    gained, lost, error = 4.5 / 10, 1.5 / 10, math.sqrt((0.45 + 0.15 - (0.45 - 0.15) ** 2) / 10)
    assert summary["intervals"][keys[2]] == pytest.approx(scipy.stats.norm.interval(0.95, gained - lost, error))


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 20), (20, 20), (412, 600)])
def test_the_interval_of_an_accuracy_is_scipys(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert intervals.of_accuracy([1] * right + [0] * (count - right)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("count", "gain", "loss"), [(30, 0.1, 0.1), (50, 0.3, 0.05), (100, 0.02, 0.01)])
def test_the_interval_of_a_difference_holds_the_true_one_95_times_in_100(count, gain, loss):
    tables = [(won, lost, count - won - lost) for won in range(count + 1) for lost in range(count + 1 - won)]
    bounds = (intervals.of_accuracy_difference([1] * won + [-1] * lost + [0] * same) for won, lost, same in tables)
    chances = scipy.stats.multinomial.pmf(tables, count, [gain, loss, 1 - gain - loss])
    coverage = sum(chance for chance, (low, high) in zip(chances, bounds, strict=True) if low <= gain - loss <= high)
    print(f"coverage {coverage:.3f}")
    assert 0.94 < coverage < 0.99


def test_more_pairs_of_the_same_prompts_do_not_narrow_an_interval(alone, checkpoint, tmp_path):
    pairs = [own | {"prompt": [rows.user(rows.WORDS[n])]} for n, own in enumerate(rows.pairs(tmp_path, [0] * 5))]
    data, frozen = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs * 4), {"reference_checkpoint": checkpoint("qwen3")}
    summary = alone(evaluate, eval_config(checkpoint("qwen3", drift=0.1), data, "dpo", **frozen), tmp_path / "out")
    assert (summary["examples"], summary["independent_examples"]) == (20, 5)
    margins = [line["rewards/margins"] for line in lines_of(tmp_path / "out")[:5]]
    expected = {
        "rewards/margins": scipy.stats.ttest_1samp(margins, 0).confidence_interval(),
        "rewards/accuracies": scipy.stats.binomtest(sum(x > 0 for x in margins), 5).proportion_ci(method="wilson"),
    }
    for key, interval in expected.items():
        assert summary["intervals"][key] == pytest.approx(interval, abs=1e-5)


def test_intervals_of_pairs_hold_the_truth_when_prompts_have_unequal_numbers_of_them():
    rng, held = np.random.default_rng(0), []
    for _ in range(1000):
        margins = [rng.normal(rng.normal(), 0.3, size) for size in rng.integers(1, 9, 40)]
        low, high = intervals.of_pair_mean(margins)
        least, most = intervals.of_pair_accuracy([(own > 0).tolist() for own in margins])
        held.append((low < 0 < high, least < 0.5 < most))
    assert all(0.93 < share < 0.99 for share in np.mean(held, axis=0))
