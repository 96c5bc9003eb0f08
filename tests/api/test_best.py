"""The best checkpoint, and early stopping."""

import json
import random
import types
from pathlib import Path

import pytest
import torch

from megatron_mpo import UserError, export_checkpoint, train
from megatron_mpo.checkpoint import locate
from megatron_mpo.compat import CPU
from megatron_mpo.config.sections.validation import ValidationConfig
from megatron_mpo.resolve.resolved import resolve
from megatron_mpo.training.best import _has_stalled, has_stopped_early
from megatron_mpo.training.metric_names import check_best_metric
from tests.support import models, rows, runs
from tests.support.ranks import on_ranks


def _until_it_ends(cfg):
    return [train(cfg) for _ in range(3)]


def test_the_best_outlives_pruning_and_a_resume_and_is_exported_after_an_early_stop(job, pairs, tmp_path):
    """The held-out pairs are the training pairs flipped, so each evaluation is worse than the one before."""
    flipped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in pairs]
    run = tmp_path / "run"
    cfg = job(
        **{"valid_data_path": rows.write_jsonl(tmp_path / "flipped.jsonl", flipped), "eval_interval": 2},
        valid_shares="prompts",
        **{"metric_for_best_model": "eval_rewards/margins", "early_stopping_patience": 2, "eval_at_start": True},
        **{"load": run, "exit_interval": 5, "most_recent_k": 1, "train_iters": 20},
        **{
            "load_best_model_at_end": True,
            "export_hf": tmp_path / "best",
            "async_save": True,
            "overlap_param_gather": True,
        },
    )
    paused, ended, again = on_ranks(2, _until_it_ends, cfg)[-1]

    margins = {line["eval/step"]: line["eval/rewards/margins"] for line in runs.evaluations_of(run)}
    assert list(margins) == [0, 2, 4, 6] and margins[2] > max(margins[4], margins[6])
    assert (paused.step, paused.export, paused.best_checkpoint) == (5, None, run / "iter_0000002")
    assert (ended.step, ended.stopped_by, ended.best_checkpoint) == (
        6,
        "--early-stopping-patience",
        run / "iter_0000002",
    )
    assert again == ended and len(runs.steps_of(run)) == 6 and list(locate.checkpoints(run)) == [2, 6]
    assert json.loads((run / "best_checkpoint.json").read_text())["value"] == margins[2]
    expected = export_checkpoint(ended.best_checkpoint, tmp_path / "expected")
    torch.testing.assert_close(*map(models.read_tensors, (ended.export, expected)), rtol=0, atol=0)
    assert json.loads((ended.export / "megatron_mpo.json").read_text())["steps"] == 2


def test_a_better_checkpoint_takes_the_place_of_the_best_only_once_it_is_complete(job, tmp_path):
    options = {"valid_data_path": tmp_path / "pairs.jsonl", "eval_interval": 1, "metric_for_best_model": "loss"}
    options |= {"lora_rank": 2, "valid_shares": "prompts"}
    ((result, seen),) = on_ranks(1, _watching_the_disk, job(train_iters=3, most_recent_k=1, async_save=True, **options))
    assert result.best_checkpoint == result.checkpoint and list(locate.checkpoints(tmp_path / "run")) == [3]
    assert seen == sorted(seen) and set(seen) == {1, 2, 3}


@pytest.mark.parametrize(
    ("recipe", "options", "metric"),
    [
        ("mpo", {}, "loss/sigmoid"),
        ("mpo", {"bco_shift": "none"}, "loss"),
        ("dpo", {}, "loss"),
        ("dpo", {"loss_types": ["bco_pair"]}, "rewards/accuracies"),
        ("kto", {}, "loss/apo_zero_unpaired"),
        ("bco", {}, "loss/apo_zero_unpaired"),
        ("grpo_online", {}, "generated/reward"),
        ("mpo_online", {}, "generated/reward"),
    ],
)
def test_the_default_metric_measures_against_nothing_that_moves(recipe, options, metric, checkpoint):
    best = {"valid_fraction": 0.1, "eval_interval": 1, "early_stopping_patience": 1}
    check_best_metric(cfg := runs.config(checkpoint(), "a.jsonl", recipe, **best, **options))
    check_best_metric(cfg := resolve(cfg, CPU, world_size=1).cfg)
    assert cfg.validation.best_metric == metric
    assert cfg.validation.prefers_greater == (not metric.startswith("loss"))


def test_a_resumed_run_whose_evaluations_lack_the_default_metric_says_what_to_pass(checkpoint, tmp_path):
    rows.write_jsonl(tmp_path / "metrics.jsonl", [{"eval/step": 1, "eval/loss": 0.5, "eval/loss/bco": 0.5}])
    best = {"valid_fraction": 0.1, "eval_interval": 1, "early_stopping_patience": 1, "save": tmp_path}
    with pytest.raises(UserError, match="pass --metric-for-best-model loss"):
        has_stopped_early(resolve(runs.config(checkpoint(), "a.jsonl", "bco", **best), CPU, world_size=1).cfg, step=1)


def _watching_the_disk(cfg):
    seen = []

    def look(_):
        run = Path(cfg.checkpoint.save)
        if (run / locate.BEST).exists():
            best = json.loads((run / locate.BEST).read_text())
            assert (run / best["checkpoint"] / ".metadata").is_file()
            seen.append(best["step"])

    return train(cfg, callbacks=[look]), seen


@pytest.mark.parametrize("threshold", [0.0, 0.15])
def test_the_patience_runs_out_when_that_of_transformers_does(threshold):
    from transformers import EarlyStoppingCallback

    options, rng = ValidationConfig(early_stopping_patience=3, early_stopping_threshold=threshold), random.Random(0)
    for _ in range(50):
        theirs, state, scores = EarlyStoppingCallback(3, threshold), types.SimpleNamespace(best_metric=None), {}
        for step in range(1, 12):
            scores[step] = rng.randrange(5 + step) / 10
            theirs.check_metric_value(types.SimpleNamespace(greater_is_better=True), state, None, scores[step])
            state.best_metric = max(scores.values())
            assert _has_stalled(scores, options) == (theirs.early_stopping_patience_counter >= 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric_for_best_model": "rewards/accuracy"}, "Did you mean rewards/accuracies.* one of: loss, loss/sigmoid"),
        ({"metric_for_best_model": "generated/accuracy"}, "generates only with --rewards"),
        ({"metric_for_best_model": "sources/a/accuracy"}, "have no sources/a/accuracy"),
        ({"metric_for_best_model": "sources/b/loss"}, "have no sources/b/loss.* sources/pairs/KEY, sources/a/KEY"),
        ({"early_stopping_patience": 2}, "there is no --eval-interval"),
        ({"greater_is_better": True}, "there is no --metric-for-best-model"),
        ({"load_best_model_at_end": True, "name": None}, "there is no --save"),
        (
            {"metric_for_best_model": "loss", "valid_data_path": [], "valid_shares": "nothing"},
            "there is no --valid-data-path",
        ),
    ],
)
def test_a_wrong_metric_or_a_useless_option_is_refused_before_the_run_begins(options, message, job, pairs, tmp_path):
    held_out = [tmp_path / "pairs.jsonl", rows.write_jsonl(tmp_path / "a.jsonl", pairs[:1])]
    with pytest.raises(UserError, match=message):
        train(job(**{"valid_data_path": held_out, "valid_shares": "prompts"} | options))
    assert not (tmp_path / "run").exists()
