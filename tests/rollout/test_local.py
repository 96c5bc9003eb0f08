"""The built-in sampler, on a model that has gone bad."""

import math

import pytest

from tests.support import oracle, rows


def test_logits_that_are_not_finite_are_refused_even_by_greedy_decoding(command, checkpoint, tmp_path):
    model = oracle.load_model(checkpoint("qwen3"))
    model.lm_head.weight.data[7] = math.nan
    model.save_pretrained(tmp_path / "model")
    oracle.load_processor(checkpoint("qwen3")).save_pretrained(tmp_path / "model")
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what"}])
    with pytest.raises(SystemExit, match="logits are not finite"):
        command("sample-rollouts", data, "--temperature", 0, "-n", 1, model=tmp_path / "model")
