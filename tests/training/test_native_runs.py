"""Runs that start from a native Megatron checkpoint, or end in one."""

import functools
import json
import shutil

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.jobs import convert
from tests.support import models, rows, runs
from tests.support.native import read_entries, write_native
from tests.support.ranks import on_ranks

MOE = "qwen3_vl_moe-released"


@pytest.fixture(scope="module")
def native(checkpoint, tmp_path_factory):
    """Makes a native checkpoint as Megatron-Bridge would: whole tensors, a padded vocabulary, and no config."""

    @functools.cache
    def make(name, **options):
        folder = tmp_path_factory.mktemp("native")
        convert.import_native(str(checkpoint(name, **options)), folder / "ours")
        tensors = {
            key: torch.cat([each, torch.ones(53, 40)]) if "word_embeddings" in key or "output_layer" in key else each
            for key, each in read_entries(folder / "ours/iter_0000001")[0].items()
            if not key.startswith("visual.")
        }
        return write_native(folder / "theirs", tensors)

    return make


@pytest.fixture
def job(tmp_path):
    def make(source, images=(1, 0, 2, 1), **options):
        data = tmp_path / f"{sum(images)}.jsonl"
        if not data.exists():
            rows.write_jsonl(data, rows.pairs(tmp_path, images))
        fixed = {"global_batch_size": 2, "train_iters": 3, "lr": 1e-3, "lr_warmup_iters": 0, "tensorboard": False}
        return runs.config(source, data, **fixed | options)

    return make


def curve(run):
    return [(line["loss"], line["grad_norm"], line["rewards/margins"]) for line in runs.steps_of(run)]


def assert_same_weights(*folders):
    torch.testing.assert_close(*map(models.read_tensors, folders), rtol=0, atol=0)


def test_the_curve_and_the_weights_are_those_of_the_hugging_face_twin(job, native, checkpoint, tmp_path, capsys):
    layout, source = {"tp": 2, "ep": 2}, checkpoint(MOE)
    on_ranks(2, train, job(source, save=tmp_path / "twin", export_hf=tmp_path / "expected", **layout))
    outputs = {"save": tmp_path / "run", "load": tmp_path / "run", "export_megatron": tmp_path / "out", **layout}
    on_ranks(2, train, job(native(MOE), hf_model=source, export_shard_gb=3e-4, **outputs))
    assert "a vocabulary of 384 and the config 331" in capsys.readouterr().out
    assert curve(tmp_path / "run") == curve(tmp_path / "twin") and curve(tmp_path / "run")[-1][2] != 0
    convert.export_model(tmp_path / "out", tmp_path / "actual")
    assert_same_weights(tmp_path / "actual", tmp_path / "expected")
    assert json.loads((tmp_path / "actual/megatron_mpo.json").read_text())["steps"] == 3

    on_ranks(2, train, job(source, **outputs))  # the twin has the same fingerprint, so the run resumes with it
    assert "already holds this run's export" in capsys.readouterr().out
    with pytest.raises(UserError, match="already holds an export, and this run has 1 steps to go"):
        runs.open_and_close(job(source, **outputs | {"tp": 1, "ep": 1, "train_iters": 4}))


def test_an_adapter_is_merged_into_a_native_base_and_a_native_export(job, native, checkpoint, tmp_path):
    base, source = native("qwen3-tied"), checkpoint("qwen3-tied")
    outputs = {"save": tmp_path / "run", "export_megatron": tmp_path / "out", "export_hf": tmp_path / "expected"}
    on_ranks(2, train, job(base, images=(0,) * 4, hf_model=source, lora_rank=2, pp=2, **outputs))
    convert.export_model(tmp_path / "out", tmp_path / "exported")
    on_ranks(
        1,
        functools.partial(convert.export_model, base=str(base), hf_model=str(source)),
        tmp_path / "run",
        tmp_path / "merged",
    )
    for name in ("exported", "merged"):
        assert_same_weights(tmp_path / name, tmp_path / "expected")
    name = "model.layers.0.self_attn.k_proj.weight"
    assert not torch.equal(*(models.read_tensors(each)[name] for each in (tmp_path / "merged", source)))


def test_each_native_checkpoint_gets_the_right_config(job, native, checkpoint, tmp_path):
    student, text = checkpoint("qwen3"), functools.partial(job, images=(0,) * 4)
    convert.import_native(str(checkpoint("qwen3_moe-separate")), tmp_path / "teacher")
    for start, options, expected in (
        (native("qwen3"), {"teacher_checkpoint": tmp_path / "teacher", "hf_model": student}, "qwen3_moe-separate"),
        (student, {"teacher_checkpoint": native("qwen3-tied"), "hf_model": checkpoint("qwen3-tied")}, "qwen3-tied"),
        (student, {"reference_checkpoint": native("qwen3", drift=0.1)}, None),
    ):
        weights = runs.open_and_close(text(start, recipe="distill" if expected else "dpo", **options)).weights
        store = (weights.teachers.get("") or weights.reference).store
        source = models.read_tensors(checkpoint(expected) if expected else checkpoint("qwen3", drift=0.1))
        torch.testing.assert_close({name: store.read(name) for name in store.tensors}, source, rtol=0, atol=0)


def test_what_cannot_work_is_refused_at_the_start(job, native, checkpoint, tmp_path):
    source, out = checkpoint("qwen3"), {"export_megatron": tmp_path / "out"}
    for cfg, message in (
        (job(checkpoint("smolvlm"), **out), "--export-megatron cannot be used: Megatron has no model for smolvlm"),
        (job(checkpoint(), recipe="dspark", **out), "no model for a draft"),
        (job(source, export_megatron=source), "--export-megatron .* is not empty"),
        (job(source, hf_model=source), "--hf-model would have no effect"),
        (job(native("qwen3")), "names no Hugging Face model"),
        (job(native("qwen3"), hf_model=checkpoint("qwen3-tied")), "output_layer.weight has no place in the model"),
        (job(source, load=native("qwen3")), "is a native Megatron checkpoint.* Give it as --pretrained-checkpoint"),
    ):
        with pytest.raises(UserError, match=message):
            runs.open_and_close(cfg)


def test_an_adapter_in_ms_swifts_usual_folder_is_read(job, checkpoint, tmp_path):
    text = functools.partial(job, checkpoint("qwen3"), images=(0,) * 4)
    on_ranks(1, train, text(lora_rank=2, train_iters=1, export_adapter=tmp_path / "adapter"))
    folder = shutil.copytree(tmp_path / "adapter", tmp_path / "checkpoint-7")
    (folder / "iter_0000007").mkdir()
    (folder / "latest_checkpointed_iteration.txt").write_text("7")
    opened = [runs.open_and_close(text(lora_adapter=each)).weights.adapter for each in (folder, tmp_path / "adapter")]
    assert opened[0].initial_weights.fingerprint == opened[1].initial_weights.fingerprint
