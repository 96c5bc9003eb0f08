"""Each warning of preference training fires on a run that deserves it, and stays silent on noise."""

import random
import types

import pytest

from megatron_mpo import recipes, train
from megatron_mpo.config.overrides import override
from megatron_mpo.resolve.resolved import make_objective
from megatron_mpo.training.diagnostics import Diagnostics
from tests.support import rows
from tests.support.ranks import outcomes

FALLING, LENGTH, FIRST = "the chosen responses are becoming less likely", "length alone explains", "at the first step"


def warnings_of(function, *arguments):
    (outcome,) = outcomes(1, function, *arguments)
    assert not (outcome.error or outcome.crash), outcome
    return [line.removeprefix("Warning: ") for line in outcome.output.splitlines() if line.startswith("Warning: ")]


def _each(*configs):
    for cfg in configs:
        train(cfg)


def test_pairs_whose_chosen_side_is_always_longer_warn_once_across_a_resume(job, tmp_path):
    rng = random.Random(0)
    sides = [{"chosen": rows.sentence(rng, 9, 12), "rejected": rows.sentence(rng, 1, 3)} for _ in range(32)]
    data = rows.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "what is", **each} for each in sides])
    cfg = job(data=data, global_batch_size=32, train_iters=2, exit_interval=1, load=tmp_path / "run")
    (warning,) = warnings_of(_each, cfg, cfg)
    assert warning.startswith(LENGTH) and "the longer one in 100% of 32 pairs" in warning


def test_dpo_on_nearly_equal_responses_that_the_model_had_learnt_warns_that_both_fall(job, tmp_path):
    ends = [("red", "blue"), ("left", "right"), ("small", "large"), ("round", "square")]
    pairs = [
        {"prompt": f"what {a}", "chosen": f" the colour is {a}", "rejected": f" the colour is {b}"} for a, b in ends
    ]
    data = rows.write_jsonl(tmp_path / "near.jsonl", pairs * 2)
    learn = job(None, recipe="sft", data=data, train_iters=12, lr=1e-2, export_hf=tmp_path / "learnt")
    spoil = job(
        None, data=data, pretrained_checkpoint=tmp_path / "learnt", global_batch_size=8, train_iters=16, lr=2e-2
    )
    (warning,) = warnings_of(_each, learn, spoil)
    assert warning.startswith(FALLING)


def _with_wrong_scores(cfg):
    """Fill the cache as a job would have that read other weights."""
    from megatron_mpo.data.cache.reference_scores import ScoreCache

    write = ScoreCache.write
    ScoreCache.write = lambda self, scored: write(self, {key: values[::-1] * 1.1 for key, values in scored.items()})
    train(cfg)


def test_wrong_cached_scores_warn_at_the_first_step(job, tmp_path):
    (warning,) = warnings_of(_with_wrong_scores, job(None, reference="cache", data_cache_path=tmp_path / "cache"))
    assert warning.startswith(f"{FIRST} loss/sigmoid is") and "the formula gives 0.6931" in warning


def test_a_first_loss_that_differs_by_design_or_by_rounding_does_not_warn(job, checkpoint, tmp_path):
    adapter, other = tmp_path / "adapter", checkpoint("qwen3", drift=0.1)
    every = ["sigmoid", "ipo", "hinge", "bco_pair", "sppo_hard", "discopop", "nca_pair", "simpo"]
    variants = [
        {"lora_rank": 2, "lora_dropout": 0.5, "lr": 0.1, "export_adapter": adapter, "use_weighting": True},
        {"lora_adapter": adapter, "lora_dropout": 0.5},
        {"lora_adapter": adapter, "reference_checkpoint": checkpoint("qwen3")},
        {"reference_checkpoint": other},
        {"precision": "bf16", "reference": "cache", "micro_batch_size": 1, "loss_types": every},
    ]
    assert warnings_of(_each, *(job(None, train_iters=1, **each) for each in variants)) == []


def simulate(seed, *, batch, longer, follows_length=False, fall=0.0, **options):
    """The warnings of 200 steps on noisy pairs, of which a share `longer` has the longer response chosen."""
    cfg, rng, said = recipes.dpo_config(), random.Random(seed), []
    override(cfg, {"global_batch_size": batch, "precision": "fp32"} | options)
    config = types.SimpleNamespace(cfg=cfg, objective=make_objective(cfg))
    diagnostics = Diagnostics(config, types.SimpleNamespace(adapter=None, reference=None), None, examples=10**5)
    for step in range(2, 202):
        pairs = []
        for _ in range(batch):
            is_longer, ratio = rng.random() < longer, rng.gauss(-fall * step / 200, step / 10)
            is_right = is_longer == (longer > 0.5) if follows_length and rng.random() < 0.9 else rng.random() < 0.9
            logps = {f"logps/{side}": ratio - rng.expovariate(1 / 40) for side in ("chosen", "rejected")}
            lengths = {"lengths/chosen_longer": is_longer, "lengths/longer_preferred": is_longer == is_right}
            pairs.append(
                {"rewards/chosen": 0.1 * ratio, "rewards/rejected": 0.1 * ratio - step / 50, **logps, **lengths}
            )
        means = {name: sum(pair[name] for pair in pairs) / batch for name in pairs[0]}
        said += diagnostics.warnings(step, means | {"grad_norm": 1.0}, batch)
    return said


@pytest.mark.parametrize("batch", [1, 8])
def test_noise_and_a_mild_length_bias_that_the_policy_does_not_follow_give_no_warning(batch):
    assert [said for seed in range(3) for said in simulate(seed, batch=batch, longer=0.7)] == []


def test_a_policy_that_follows_a_mild_length_bias_warns_and_so_does_a_slow_fall():
    (length,) = simulate(0, batch=16, longer=0.25, follows_length=True)
    assert length.startswith(LENGTH) and "prefers the shorter one" in length
    (falling,) = simulate(0, batch=16, longer=0.5, fall=30)
    assert falling.startswith(FALLING)
