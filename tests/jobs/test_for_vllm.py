"""The copy for vLLM has the released files' form, and computes what its source does."""

import json

import pytest
import torch

from megatron_mpo import train
from megatron_mpo.cli import main
from tests.support import drafts, models, rows, runs
from tests.support.ranks import on_ranks


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(source, name="copy"):
        main(["convert-checkpoint", "for-vllm", "--hf-path", str(source), "--output", str(tmp_path / name)])
        return tmp_path / name

    return run


def test_experts_take_the_released_form(convert, checkpoint, tmp_path, capsys):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    copy = convert(checkpoint("qwen3_vl_moe"))
    released = models.read_tensors(checkpoint("qwen3_vl_moe-released"))
    torch.testing.assert_close(models.read_tensors(copy), released, rtol=0, atol=0)
    assert json.loads((copy / "config.json").read_text())["text_config"]["norm_topk_prob"] is True
    for source, needs_copy in ((checkpoint("qwen3_vl_moe"), True), (copy, False), (checkpoint("qwen3_moe"), False)):
        runs.open_and_close(runs.config(source, data))
        assert ("for-vllm" in capsys.readouterr().out) == needs_copy
    assert not convert(copy, "again").exists()


def test_a_draft_without_a_markov_head_gets_one_that_changes_nothing(convert, checkpoint, tmp_path, capsys):
    data, small = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0])), {"draft_num_layers": 1}
    on_ranks(1, train, runs.config(checkpoint("qwen3"), data, "dflash", **small, export_hf=tmp_path / "draft"))
    assert "for-vllm" in capsys.readouterr().out
    source, copy = drafts.PaperDraft(tmp_path / "draft"), drafts.PaperDraft(convert(tmp_path / "draft"))
    states = torch.randn(5, source.w["fc.weight"].shape[1])
    assert copy.config["markov_rank"] and torch.equal(copy.block(states, [7, 8])[0], source.block(states, [7, 8])[0])

    runs.open_and_close(runs.config(checkpoint("qwen3"), data, "dspark", markov_head_type="gated"))
    assert "cannot load a draft with --markov-head-type gated" in capsys.readouterr().out
    (tmp_path / "copy/config.json").write_text(json.dumps(copy.config | {"markov_head_type": "rnn"}))
    with pytest.raises(SystemExit, match="no rnn Markov head"):
        convert(tmp_path / "copy", "again")
