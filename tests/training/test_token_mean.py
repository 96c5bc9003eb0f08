"""--calculate-per-token-loss and --eval-iters, against transformers."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from megatron_mpo import train
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(("ranks", "layout"), [(2, {"micro_batch_size": 1}), (4, {"pp": 2, "cp": 2})], ids=str)
def test_sft_is_a_mean_over_the_steps_tokens_beside_a_mean_over_its_pairs(ranks, layout, checkpoint, tmp_path):
    pairs = rows.pairs(tmp_path, (1, 0, 2, 0))
    pairs.append(pairs[0] | {"rejected": pairs[1]["rejected"]})  # its chosen side is computed once, and counts twice
    policy, reference = oracle.load_model(checkpoint(drift=0.1)), oracle.load_model(checkpoint()).requires_grad_(False)
    processor = oracle.load_processor(checkpoint())
    chosen, rejected, chosen_before, rejected_before = (
        [oracle.token_logprobs(model, processor, row, side).double() for row in pairs]
        for model in (policy, reference)
        for side in ("chosen", "rejected")
    )
    a, b, c, d = (torch.stack([*map(sum, each)]) for each in (chosen, chosen_before, rejected, rejected_before))
    sft = -torch.cat(chosen).mean()
    (loss := -logsigmoid(oracle.BETA * (a - b - c + d)).mean() + 0.5 * sft).backward()

    options = {"loss_types": ["sigmoid", "sft"], "loss_weights": [1, 0.5], "calculate_per_token_loss": True}
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", pairs), 5, **options, **layout)
    results = on_ranks(ranks, runs.one_step, cfg, checkpoint(drift=0.1))

    assert (results[0][0]["loss"], results[0][0]["loss/sft"]) == pytest.approx((loss.item(), sft.item()), rel=1e-5)
    gradients = oracle.gradients(policy)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def test_an_evaluation_pools_the_tokens_of_its_first_batches(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", pairs := rows.pairs(tmp_path, (1, 0, 0, 0, 0, 1, 0)))
    options = {"valid_data_path": data, "eval_iters": 2, "global_batch_size": 2, "calculate_per_token_loss": True}
    on_ranks(1, train, runs.config(checkpoint(), data, "sft", **options, lr=0, train_iters=1, save=tmp_path / "run"))
    model, processor = oracle.load_model(checkpoint()), oracle.load_processor(checkpoint())
    expected = -torch.cat([oracle.token_logprobs(model, processor, row, "chosen") for row in pairs[:4]]).mean().item()
    (line,) = runs.evaluations_of(tmp_path / "run")
    assert (line["eval/loss"], line["eval/loss/sft"]) == pytest.approx((expected, expected), rel=1e-5)
