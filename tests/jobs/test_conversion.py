"""Import then export changes nothing, in bounded memory, and loading runs no code."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.checkpoint import dcp
from megatron_mpo.jobs import convert, verify
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks, run_command

FAMILIES = [
    "qwen3_vl-old",
    "qwen3_vl-tied",
    "qwen3_vl_moe-released-old",
    "qwen3_vl_moe",
    "qwen3_moe-separate-old",
    "qwen3-old",
    "qwen2-tied-old",
    "llama-old",
    "qwen3_vl_moe-mla-released",
    "deepseek_v3-separate",
    "idefics3",
    "smolvlm-tied",
]


def assert_same_folder(exported, source, *, edited=()):
    torch.testing.assert_close(models.read_tensors(exported), models.read_tensors(source), rtol=0, atol=0)
    others = [
        {
            path.name: path.read_bytes()
            for path in each.iterdir()
            if not any(map(path.match, ("*safetensors*", *edited)))
        }
        for each in (exported, source)
    ]
    if others[0].pop("megatron_mpo.json", None):
        assert b"Post-trained with megatron_mpo" in others[0].pop("README.md")
    assert others[0] == others[1]


def _there_and_back(source, folder):
    convert.import_model(str(source), folder / "megatron")
    convert.export_model(folder / "megatron", folder / "hf", shard_gb=1e-4)
    return verify.verify_model(str(folder / "hf"), folder / "megatron")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.slow_after(8)
def test_import_then_export_is_bit_exact_and_verifies(model, dtype, checkpoint, tmp_path):
    source = checkpoint(model, dtype=dtype, shards=3)
    (report,) = on_ranks(1, _there_and_back, source, tmp_path)
    assert_same_folder(tmp_path / "hf", source)
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert "tensors are equal" in report and float(report.split()[-1].rstrip(".")) < 2e-5


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl-tied-old", 4, {"tp": 4}),
        ("qwen3_vl_moe-released", 4, {"tp": 2, "pp": 2, "ep": 2}),
        ("qwen3_moe-separate", 2, {"tp": 2}),
        ("qwen3_vl-mla", 2, {"tp": 2}),
        ("smolvlm", 4, {"tp": 2, "pp": 2}),
        ("deepseek_v3-separate", 2, {"tp": 2, "ep": 2}),
    ],
)
@pytest.mark.slow_after(2)
def test_a_run_that_learns_nothing_exports_its_source_from_any_layout(model, ranks, options, checkpoint, tmp_path):
    source = checkpoint(model, dtype=torch.bfloat16, shards=2)
    # Plain text, because training on chats adds the template's end token to a generation config that lacks it.
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "the shape is", "chosen": " red", "rejected": " blue"}])
    outputs = {"save": tmp_path / "run", "export_hf": tmp_path / "hf", "tensorboard": False}
    on_ranks(ranks, train, runs.config(source, data, lr=0, precision="bf16", **outputs, **options))
    on_ranks(1, convert.export_model, tmp_path / "run", tmp_path / "converted")
    assert_same_folder(tmp_path / "hf", source, edited=["*preprocessor_config.json"])  # by the recipe's pixel limits
    assert_same_folder(tmp_path / "converted", tmp_path / "hf", edited=["megatron_mpo.json"])


def test_a_tied_head_that_the_source_stores_is_exported_trained(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("qwen3-tied"), tmp_path / "source")
    tensors = {name: tensor.clone() for name, tensor in models.read_tensors(source).items()}
    models.write_tensors(source, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    on_ranks(2, train, runs.config(source, data, lr=1e-2, lr_warmup_iters=0, pp=2, export_hf=tmp_path / "hf"))
    exported = models.read_tensors(tmp_path / "hf")
    assert torch.equal(exported["lm_head.weight"], exported["model.embed_tokens.weight"])
    assert not torch.equal(exported["lm_head.weight"], tensors["model.embed_tokens.weight"])


def test_float32_training_is_not_rounded_back_to_the_sources_bf16(checkpoint, tmp_path):
    source, data = checkpoint(dtype=torch.bfloat16), rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [1]))
    on_ranks(1, train, runs.config(source, data, lr=1e-6, lr_warmup_iters=0, export_hf=tmp_path / "hf"))
    exported, before = oracle.load_model(tmp_path / "hf", "auto"), models.read_tensors(source)
    assert all(p.dtype == torch.float32 and not torch.equal(p, before[name]) for name, p in exported.named_parameters())
    assert json.loads((tmp_path / "hf/megatron_mpo.json").read_text())["max_pixels"] == 1280 * 32 * 32


def test_a_merge_in_float32_keeps_the_whole_update_and_another_base_is_refused(checkpoint, tmp_path):
    base = checkpoint("qwen3", dtype=torch.bfloat16)
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    options = {"lora_rank": 2, "lora_alpha": 2, "lr": 1e-3, "lr_warmup_iters": 0, "precision": "bf16"}
    on_ranks(1, train, runs.config(base, data, recipe="sft", save=tmp_path / "run", tensorboard=False, **options))
    said = convert.export_model(tmp_path / "run", tmp_path / "merged", base=str(base), in_fp32=True)
    site, adapter = "model.layers.0.mlp.up_proj", models.read_tensors(tmp_path / "merged/adapter")
    a, b = (adapter[f"base_model.model.{site}.lora_{each}.weight"].float() for each in "AB")
    merged, before = (models.read_tensors(each)[f"{site}.weight"] for each in (tmp_path / "merged", base))
    torch.testing.assert_close(merged, before.float() + b @ a, rtol=0, atol=1e-7)
    assert (b @ a).abs().max() > 1e-5 and "lost 0.0%" in said

    other = shutil.copytree(base, tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("10000.0", "100.0"))
    with pytest.raises(UserError, match="was not trained"):
        convert.export_model(tmp_path / "run", tmp_path / "wrong", base=str(other))


def test_verify_notices_another_model(checkpoint, tmp_path):
    on_ranks(1, convert.import_model, str(checkpoint("qwen3")), tmp_path / "megatron")
    with pytest.raises(UserError, match="tensors differ"):
        on_ranks(1, verify.verify_model, str(checkpoint("qwen3", drift=0.1)), tmp_path / "megatron")
    other = shutil.copytree(checkpoint("qwen3"), tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("10000.0", "100.0"))
    with pytest.raises(UserError, match=r"log-probs differ .* which is above"):
        on_ranks(1, verify.verify_model, str(other), tmp_path / "megatron")


def test_verify_notices_a_config_that_changes_too_little_to_show_in_its_sample(checkpoint, tmp_path):
    convert.import_model(str(checkpoint("qwen3")), tmp_path / "megatron")
    other = shutil.copytree(checkpoint("qwen3"), tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("10000.0", "10000.1"))
    with pytest.raises(UserError, match="has another config or tokenizer"):
        on_ranks(1, verify.verify_model, str(other), tmp_path / "megatron")


def _read_with_megatron(path, like):
    from megatron.core import dist_checkpointing

    torch.distributed.init_process_group("gloo")
    wanted = {
        name: dist_checkpointing.ShardedTensor.from_rank_offsets(name, torch.zeros_like(t)) for name, t in like.items()
    }
    return dist_checkpointing.load(wanted, str(path))


def test_megatrons_own_loader_reads_a_checkpoint(checkpoint, tmp_path):
    data, source = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [1])), models.read_tensors(checkpoint())
    on_ranks(2, train, runs.config(checkpoint(), data, lr=0, tp=2, save=tmp_path / "run"))
    (loaded,) = on_ranks(
        1, _read_with_megatron, tmp_path / "run/iter_0000001", {name: t.clone() for name, t in source.items()}
    )
    assert loaded.pop("iteration") == 1
    torch.testing.assert_close(loaded, source, rtol=0, atol=0)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoints_metadata_cannot_run_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(pickle.UnpicklingError, match="no checkpoint needs"):
        dcp.Reader(tmp_path)
    assert not (tmp_path / "ran").exists()


def _growth_in_mb(function, *arguments, **options):
    def peak():
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    function(*arguments, **options)
    return peak() - before


def _convert_watching_memory(source, folder):
    verify._RESIDENT_BYTES = 10**7
    _there_and_back(folder / "small", folder / "warm-up")
    return [
        _growth_in_mb(convert.import_model, str(source), folder / "megatron"),
        _growth_in_mb(convert.export_model, folder / "megatron", folder / "hf", shard_gb=0.04),
        _growth_in_mb(verify.verify_model, str(folder / "hf"), folder / "megatron"),
        _growth_in_mb(convert.import_native, str(source), folder / "native", shard_gb=0.04),
        _growth_in_mb(convert.export_model, folder / "native", folder / "from-native", shard_gb=0.04),
    ]


@pytest.mark.slow
def test_memory_follows_a_shard_and_not_the_model(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint("qwen3"), tmp_path / "small")
    monkeypatch.setattr(
        models, "TEXT", models.TEXT | {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 28}
    )
    source = models.save(tmp_path / "large", "qwen3", shards=16)
    size = sum(path.stat().st_size for path in source.iterdir()) / 2**20
    (growth,) = on_ranks(1, _convert_watching_memory, source, tmp_path)
    print(f"a model of {size:.0f} MB; import, export, verify, and the native import and export grew by {growth} MB")
    assert size > 600 and max(growth) < size / 3


@pytest.mark.slow
def test_the_tool_converts_from_the_command_line(checkpoint, tmp_path):
    tool = [sys.executable, "tools/convert_checkpoint.py"]
    for action, hf_path in (("import", checkpoint()), ("export", tmp_path / "hf"), ("verify", tmp_path / "hf")):
        result = run_command([*tool, action, "--hf-path", hf_path, "--megatron-path", tmp_path / "megatron"])
        assert result.returncode == 0, result.stderr
    assert_same_folder(tmp_path / "hf", checkpoint())
