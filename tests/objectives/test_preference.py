"""The preference losses that TRL lacks or defines differently, against values worked by hand.

tests/training/test_against_trl.py covers the rest.
"""

import math

import pytest
import torch

from megatron_mpo import UserError
from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.objectives.choice import choose_objective
from megatron_mpo.objectives.losses import LOSSES
from megatron_mpo.objectives.objective import ObjectiveContext
from megatron_mpo.records import TokenLogprobs

# The policy's log-probs sum to -3 (chosen, 2 tokens) and -8 (rejected, 4 tokens), and the reference's to -5 and -7.
# So the log-ratios are 2 and -1, and at beta 0.5 the margin is 1.5.
POLICY = [[-1.0, -2.0, 0, 0], [-1.0, -2.0, -2.0, -3.0]]
REFERENCE = [[-2.0, -3.0, 0, 0], [-1.0, -1.0, -2.0, -3.0]]


def scores(table):
    logprobs = torch.tensor([table], requires_grad=True)
    return TokenLogprobs(logprobs, torch.zeros_like(logprobs), torch.tensor([[2, 4]]))


def objective(*names, **options):
    return choose_objective(ObjectiveConfig(loss_types=list(names), beta=0.5, **options), ObjectiveContext())


def softplus(x):
    return math.log(1 + math.exp(x))


def log_odds(logp):
    return math.log(math.exp(logp) / (1 - math.exp(logp)))


def logistic(x):
    return 1 / (1 + math.exp(-x))


ORPO_GAP = log_odds(-1.5) - log_odds(-2)


@pytest.mark.parametrize(
    ("name", "options", "value", "slope"),  # slope: the gradient with respect to one chosen log-prob
    [
        ("sigmoid", {"label_smoothing": 0.1}, 0.9 * softplus(-1.5) + 0.1 * softplus(1.5), 0.5 * (logistic(1.5) - 0.9)),
        ("udpo", {}, softplus(-1.5), -0.5 * logistic(-1.5)),
        ("sft", {}, 1.5, -0.5),
        ("simpo", {"simpo_gamma": 1.0}, softplus(0.75), -0.25 * logistic(0.75)),
        ("orpo", {}, softplus(-ORPO_GAP), -0.5 * logistic(-ORPO_GAP) / (1 - math.exp(-1.5))),
    ],
)
def test_a_loss_and_its_slope_equal_the_formula(name, options, value, slope):
    loss, policy = objective(name, **options), scores(POLICY)
    result = loss(policy, scores(REFERENCE) if loss.needs_reference else None)["loss"]
    result.backward()
    assert (result.item(), policy.logprobs.grad[0, 0, 0].item()) == pytest.approx((value, slope), rel=1e-6)


def test_length_desensitisation_spares_the_sft_term():
    swapped = TokenLogprobs(torch.tensor([POLICY[::-1]]), torch.zeros(1, 2, 4), torch.tensor([[4, 2]]))
    values = objective("simpo", "sft", ld_alpha=0.2)(swapped, None)
    assert values["logps/chosen"].item() == pytest.approx(-3 - 0.2 * 5)
    assert values["loss/sft"].item() == pytest.approx(8 / 4)


@pytest.mark.parametrize(("mode", "shift"), [("running", (3 * (1.0 + 0.2) + 1 * (-1.0 - 1.0)) / 8), ("none", 0)])
def test_the_bco_shift_is_the_mean_reward_of_all_earlier_pairs(mode, shift):
    loss = objective("bco_pair", bco_shift=mode)
    assert loss(scores(POLICY), scores(REFERENCE))["loss"].item() == pytest.approx(softplus(-1) + softplus(-0.5))
    loss.end_step({"rewards/chosen": 1.0, "rewards/rejected": 0.2}, examples=3)
    loss.end_step({"rewards/chosen": -1.0, "rewards/rejected": -1.0}, examples=1)
    expected = softplus(shift - 1) + softplus(-0.5 - shift)
    assert loss(scores(POLICY), scores(REFERENCE))["loss"].item() == pytest.approx(expected)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    "table", [[[0.0] * 4, [-900.0] * 4], [[-900.0, -900, 0, 0], [0.0] * 4]], ids=["right", "wrong"]
)
def test_certain_and_hopeless_responses_keep_every_loss_finite(name, table):
    policy = scores(table)
    loss = objective(name, label_smoothing=0.1)(policy, scores(REFERENCE))["loss"]
    loss.backward()
    assert loss.isfinite().all() and policy.logprobs.grad.isfinite().all()


def test_only_what_the_terms_use_is_asked_for():
    needs = {
        name: (objective(name).needs_reference, objective(name).example_kind.completions)
        for name in ("sft", "simpo", "orpo", "ipo")
    }
    assert needs == {"sft": (False, 1), "simpo": (False, 2), "orpo": (False, 2), "ipo": (True, 2)}


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["sigmod"], {}, "no sigmod. Did you mean sigmoid?"),
        (["sft", "sft"], {}, "twice"),
        (["sft", "hinge"], {"loss_weights": [1]}, "1 values, but --loss-types has 2"),
        (["sft"], {"loss_weights": [0]}, "all 0"),
        (["sft", "draft_ce"], {}, "different kinds of training"),
        (["exo_pair"], {}, "needs a --label-smoothing"),
    ],
)
def test_a_mix_that_makes_no_sense_is_refused(names, options, message):
    with pytest.raises(UserError, match=message):
        objective(*names, **options)
