"""`dspark_loss`, and the fused head under the same objective, against the formula at each slot of each draft block."""

import functools
import itertools
import math

import pytest
import torch

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.kernels.head import compare_tokens
from megatron_mpo.kernels.head_tiles import Divergence, DivergenceKind
from megatron_mpo.objectives import dspark_loss
from megatron_mpo.objectives.draft import DraftObjective, supervised
from megatron_mpo.objectives.objective import ObjectiveContext
from megatron_mpo.records import Blocks

EVAL_MASK = [[[1, 1, 1], [1, 1, 0], [1, 1, 1]], [[1, 0, 0], [0, 0, 0], [1, 1, 1]]]
KEEP_MASK = [[1, 1, 0], [1, 1, 1]]  # the dropped block still has its eval mask set


def inputs():
    """Arguments for `dspark_loss`. Every unsupervised slot holds NaN logits and an invalid label."""
    torch.manual_seed(0)
    eval_mask, keep = torch.tensor(EVAL_MASK), torch.tensor(KEEP_MASK)
    off = (eval_mask * keep[..., None]) == 0
    draft, teacher = torch.randn(2, 2, 3, 3, 5, dtype=torch.float64).masked_fill(off[..., None], torch.nan)
    return {
        "draft_logits": draft.requires_grad_(),
        "teacher_logits": teacher,
        "labels": torch.randint(5, (2, 3, 3)).masked_fill(off, 999),
        "eval_mask": eval_mask,
        "block_keep_mask": keep,
        "confidence_logits": torch.randn(2, 3, 3, dtype=torch.float64).masked_fill(off, torch.nan).requires_grad_(),
    }


def by_formula(arguments, gamma):
    """The loss, the accept rate, tau, and the paper's closed forms for the two gradients."""
    logits_grad, confidence_grad = torch.zeros(2, 3, 3, 5).double(), torch.zeros(2, 3, 3).double()
    total, weight, rates, taus = 0, 0, [], []
    for block in itertools.product(range(2), range(3)):
        accept_probs = []
        for k in range(int(arguments["eval_mask"][block].sum() * arguments["block_keep_mask"][block])):
            at, w = (*block, k), math.exp(-k / gamma) if gamma else 1
            q, p = arguments["draft_logits"][at].detach().softmax(0), arguments["teacher_logits"][at].softmax(0)
            label, kappa, sign = arguments["labels"][at], arguments["confidence_logits"][at].item(), (q - p).sign()
            accept_probs.append(1 - (l1 := (q - p).abs().sum().item()) / 2)
            total += w * (-0.1 * math.log(q[label]) + 0.9 * l1 + math.log1p(math.exp(kappa)) - accept_probs[-1] * kappa)
            logits_grad[at] = w * (0.1 * (q - torch.eye(5)[label]) + 0.9 * q * (sign - (sign * q).sum()))
            confidence_grad[at], weight = w * (1 / (1 + math.exp(-kappa)) - accept_probs[-1]), weight + w
        rates += accept_probs
        taus += [1 + sum(itertools.accumulate(accept_probs, lambda a, b: a * b))] if accept_probs else []
    return [total / weight, sum(rates) / len(rates), sum(taus) / len(taus)], [
        logits_grad / weight,
        confidence_grad / weight,
    ]


def reference(arguments, gamma):
    result = dspark_loss(**arguments, ce_alpha=0.1, l1_alpha=0.9, confidence_alpha=1.0, loss_decay_gamma=gamma)
    return result.loss, result.accept_rate, result.tau


def fused(arguments, gamma):
    """Compute the loss as training does, with an identity matrix as the head's weight."""
    terms = ["draft_ce", "draft_l1", "draft_confidence"]
    objective = DraftObjective(
        ObjectiveConfig(loss_types=terms, loss_weights=[0.1, 0.9, 1], loss_decay_gamma=gamma or 0), ObjectiveContext()
    )
    masks, zeros = (
        (arguments["eval_mask"].flatten(0, 1), arguments["block_keep_mask"].flatten()),
        torch.zeros(6, dtype=torch.long),
    )
    blocks, mask = (
        Blocks(zeros, zeros, zeros, zeros, *masks, zeros, zeros),
        supervised(arguments["eval_mask"], arguments["block_keep_mask"]),
    )
    student, teacher = ([(arguments[name][mask].float(), torch.eye(5))] for name in ("draft_logits", "teacher_logits"))
    compare = functools.partial(
        compare_tokens,
        student,
        teacher,
        arguments["labels"][mask],
        divergence=Divergence(DivergenceKind.L1),
        vocab_size=5,
    )
    result = objective(
        blocks,
        lambda ce, l1: compare(nll_weights=ce, divergence_weights=l1),
        arguments["confidence_logits"][mask].float(),
        num_examples=1,
        like=zeros,
    )
    return result.loss / objective.weight_of(blocks), *(
        result.sums[name] / result.counts[name] for name in ("accept_rate", "tau")
    )


@pytest.mark.parametrize("gamma", [4.0, None])
@pytest.mark.parametrize(("compute", "tolerance"), [(reference, 1e-10), (fused, 2e-6)])
def test_values_and_gradients_match_the_formula_and_masked_slots_get_no_gradient(compute, tolerance, gamma):
    arguments = inputs()
    values, gradients = by_formula(arguments, gamma)
    result = compute(arguments, gamma)
    assert [each.item() for each in result] == pytest.approx(values, abs=tolerance)
    leaves = arguments["draft_logits"], arguments["confidence_logits"]
    for leaf, actual, expected in zip(leaves, torch.autograd.grad(result[0], leaves), gradients, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
        assert not actual[leaf.isnan()].any()


def test_with_every_block_dropped_the_loss_is_zero_and_still_in_the_graph():
    arguments = inputs() | {"block_keep_mask": torch.zeros(2, 3)}
    loss = dspark_loss(**arguments).loss
    loss.backward()
    assert loss == 0 and not arguments["draft_logits"].grad.any() and not arguments["confidence_logits"].grad.any()


def test_disjoint_distributions_accept_nothing_and_equal_ones_everything():
    certain, ones = 200 * torch.eye(2).expand(1, 4, 2, 2), torch.ones(1, 4, 2)
    common = {"draft_logits": certain, "labels": ones.long(), "eval_mask": ones, "block_keep_mask": ones[..., 0]}
    apart, alike = dspark_loss(**common, teacher_logits=certain.flip(3)), dspark_loss(**common, teacher_logits=certain)
    assert (apart.l1, apart.accept_rate, apart.tau) == (2, 0, 1)
    assert (alike.l1, alike.accept_rate_by_slot.tolist(), alike.tau) == (0, [1, 1], 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"teacher_logits": None}, "need teacher_logits"),
        ({"block_keep_mask": torch.ones(2, 3)}, "label is 999"),
        ({"block_keep_mask": torch.ones(3)}, "block_keep_mask must be"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dspark_loss(**inputs() | change)
