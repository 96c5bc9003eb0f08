"""bf16 is as near to float32 as transformers' own bf16 is."""

import pytest
import torch

from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks


def overall_error(actual, expected):
    flat = [torch.cat([each[name].float().cpu().flatten() for name in expected]) for each in (actual, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl", 1, {}),
        ("qwen3_vl-tied", 2, {"tp": 2, "sp": True, "recompute": "full"}),
        ("qwen3_vl", 2, {"cp": 2, "recompute": "selective"}),
        ("qwen3_vl_moe", 2, {"ep": 2}),
    ],
    ids=["one rank", "tp2", "cp2", "ep2"],
)
@pytest.mark.slow_after(2)
def test_bf16_gradients_are_as_accurate_as_those_of_transformers(model, ranks, options, checkpoint, tmp_path):
    pairs = rows.pairs(tmp_path, (1, 0, 3, 1, 0, 2) * 2)
    policy, reference = checkpoint(model, drift=0.1, dtype=torch.bfloat16), checkpoint(model, dtype=torch.bfloat16)
    gradients, values = {}, {}
    for dtype in (torch.float32, torch.bfloat16):
        trained = oracle.load_model(policy, dtype)
        values[dtype] = oracle.mpo(
            trained, oracle.load_model(reference, dtype), oracle.load_processor(reference), pairs
        )
        gradients[dtype] = models.stored_form(model, oracle.gradients(trained))
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)

    results = on_ranks(
        ranks, runs.one_step, runs.gradient_config(reference, data, 12, precision="bf16", **options), policy
    )

    exact = gradients[torch.float32]
    ours, theirs = overall_error(runs.assemble(results, exact), exact), overall_error(gradients[torch.bfloat16], exact)
    print(f"error against float32: ours {ours:.4f}, transformers {theirs:.4f}")
    assert ours < 1.5 * theirs
    assert results[0][0]["logps/chosen"] == pytest.approx(values[torch.float32]["logps/chosen"], rel=2**-8)
