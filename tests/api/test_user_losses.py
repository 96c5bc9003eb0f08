"""A user's own loss: named in --loss-types, with no edit to the package."""

import math
import sys

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.objectives.choice import choose_objective
from megatron_mpo.objectives.objective import ObjectiveContext
from megatron_mpo.records import TokenLogprobs
from tests.support import oracle, rows, runs
from tests.support.online import rewarded, rewards_of
from tests.support.ranks import on_ranks

LOSSES = """import os
import torch
from megatron_mpo.objectives.losses import loss

def dpo(pairs):
    return torch.log1p(torch.exp(-pairs.options.beta * (pairs.log_ratios[:, 0] - pairs.log_ratios[:, 1])))

def raises(pairs):
    return {}["key"]

def on_one_rank(pairs):
    return pairs.margin.mean() if os.environ["RANK"] == "1" else dpo(pairs)

def spoils_its_backward_pass(pairs):
    return pairs.margin.exp().add_(1)

@loss("rejected", "simpo_gamma")
def sigmoid(pairs):
    return pairs.logps.mul_(0).sum(1) + pairs.options.simpo_gamma

mean = lambda pairs: pairs.margin.mean()
column = lambda pairs: pairs.margin[:, None]
number = lambda pairs: 1.0
detached = lambda pairs: pairs.margin.detach()
unconnected = lambda pairs: pairs.margin.detach().requires_grad_()
mistyped = loss("referense")(lambda pairs: pairs.margin)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_losses.py").write_text(LOSSES)
    return tmp_path / "own_losses.py"


def values_of(*names, **options):
    objective = choose_objective(ObjectiveConfig(loss_types=list(names), **options), ObjectiveContext())
    logprobs = torch.full((2, 2, 1), -1.0, requires_grad=True)
    policy, reference = (TokenLogprobs(each, each, torch.ones(2, 2)) for each in (logprobs, logprobs.detach()))
    values = objective(policy, reference if objective.needs_reference else None)
    objective.raise_if_failed()
    return objective, values


def _fail_then_step(failing, cfg, policy):
    with pytest.raises(UserError, match=r"on_one_rank returned a tensor of shape \[\]"):
        train(failing)
    return runs.one_step(cfg, policy)


def test_a_copy_of_sigmoid_has_its_gradients_and_a_fault_on_one_rank_stops_the_whole_pipeline(
    file, checkpoint, tmp_path
):
    pairs = rows.pairs(tmp_path, (1, 0, 2))
    data, start, policy = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs), checkpoint(), checkpoint(drift=0.1)

    def mpo_with(name):
        terms = {"loss_types": [f"{file}:{name}", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}
        return runs.gradient_config(start, data, len(pairs), pp=2, micro_batch_size=1, **terms)

    results = on_ranks(2, _fail_then_step, mpo_with("on_one_rank"), mpo_with("dpo"), policy, timeout=90)
    model = oracle.load_model(policy)
    expected = oracle.mpo(model, oracle.load_model(start), oracle.load_processor(start), pairs)
    assert results[0][0]["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    gradients = oracle.gradients(model)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mean", r"returned a tensor of shape \[\]. Return a tensor of shape \[2\]"),
        ("column", r"returned a tensor of shape \[2, 1\]"),
        ("number", "returned a float"),
        ("detached", "no gradient"),
        ("unconnected", "no gradient"),
        ("raises", r"failed: KeyError: 'key' \(.*own_losses.py:9\)"),
        ("spoils_its_backward_pass", "failed: RuntimeError: .*inplace"),
        ("mistyped", "lists 'referense' in @loss"),
        ("absent", "cannot be imported: AttributeError"),
        ("os", "is of type module"),
    ],
)
def test_a_faulty_loss_gets_an_error_that_names_it(name, message, file):
    with pytest.raises(UserError, match=f"The loss .*own_losses.py:{name} .*{message}"):
        values_of(f"{file}:{name}", "sft")


def test_a_loss_declares_what_it_uses_and_can_spoil_no_other(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    objective, _ = values_of("own_losses:sigmoid")
    assert not objective.needs_reference and "simpo_gamma" in objective.uses and "beta" not in objective.uses
    objective, values = values_of(f"{file}:sigmoid", "sigmoid", simpo_gamma=3.0)
    assert values["loss"].tolist() == pytest.approx([3 + math.log(2)] * 2) and values["logps/chosen"][0] == -1
    assert str(objective) == "1 own_losses.py:sigmoid + 1 sigmoid"
    with pytest.raises(UserError, match="cannot mix"):
        values_of(f"{file}:dpo", "grpo")


@pytest.mark.parametrize("recipe", ["grpo", "grpo_online", "kto", "distill", "dspark"])
def test_a_loss_on_pairs_does_not_take_over_a_recipe_of_another_kind(recipe, file, checkpoint):
    with pytest.raises(UserError, match=r"own_losses.py:dpo cannot take the place of .* --recipe mpo_online"):
        runs.open_and_close(runs.config(checkpoint(), file, recipe, loss_types=[f"{file}:dpo", "sft"]))


def test_a_reward_comes_from_a_file_that_imports_its_neighbour_and_is_read_again_once_edited(file):
    def reward():
        return rewarded(rewards_of(f"{file}:score=2"), "four").reward

    file.with_name("neighbour_of_a_reward.py").write_text("score = lambda text, example: len(text)")
    file.write_text("from neighbour_of_a_reward import score")
    assert reward() == 8
    file.write_text("score = lambda text, example: 1")
    assert reward() == 2
