"""`train` from Python: its result, its callbacks, data in memory, and many calls in one process."""

import concurrent.futures
import gc
import io
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import megatron_mpo
from megatron_mpo import UserError, train
from megatron_mpo.data.media.decoding import decode_image
from megatron_mpo.data.media.resolver import MediaResolver
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.conflicts import evaluation_keys
from megatron_mpo.resolve.resolved import make_objective
from tests.release.scenarios import TIMINGS
from tests.support import models, rows, runs
from tests.support.ranks import ROOT, on_ranks, outcomes, run_command

MEASURED = {*TIMINGS, "data_wait_seconds", "tflops", "peak_memory_gb"}


def exact(metrics):
    return {name: value for name, value in metrics.items() if name not in MEASURED}


def test_the_package_imports_without_torch():
    code = "import sys, megatron_mpo; print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    assert run_command([sys.executable, "-c", code]).stdout == "set()\n"


def _stop_then_fail(stopped, failing):
    """Only the last rank has a callback."""
    is_last, seen = os.environ["RANK"] == "1", []

    def stop(event):
        seen.append((event.kind, event.step, event.checkpoint.name if event.checkpoint else event.metrics))
        if (event.kind, event.step) == ("step", 3):
            event.stop()

    def fail(event):
        if event.step == 2:
            raise KeyError("mine")

    result = train(stopped, callbacks=[stop] if is_last else [])
    with pytest.raises(KeyError if is_last else UserError, match="mine" if is_last else "rank 1, at step 2: KeyError"):
        train(failing, callbacks=[fail] if is_last else [])
    assert not Path(failing.checkpoint.export_hf).exists()
    return result, seen, train(failing)


def test_one_ranks_callback_sees_the_run_and_its_stop_or_its_exception_ends_all_ranks(job, tmp_path):
    options = {
        "valid_data_path": tmp_path / "pairs.jsonl",
        "valid_shares": "prompts",
        "eval_interval": 2,
        "lora_rank": 2,
    }
    stopped = job(train_iters=9, save_interval=2, export_hf=tmp_path / "hf", **options)
    failing = job("failing", train_iters=3, load=tmp_path / "failing", export_hf=tmp_path / "later", **options)
    (first, _, _), (result, seen, resumed) = on_ranks(2, _stop_then_fail, stopped, failing)

    steps, evaluations = runs.steps_of(tmp_path / "run"), runs.evaluations_of(tmp_path / "run")
    assert [(kind, step) for kind, step, _ in seen] == [
        *(("step", 1), ("step", 2), ("save", 2), ("evaluation", 2)),
        *(("step", 3), ("save", 3), ("evaluation", 3)),
    ]
    assert [exact(found) for kind, _, found in seen if kind == "step"] == list(map(exact, steps))
    assert [found for kind, _, found in seen if kind == "evaluation"] == evaluations
    assert first == result and result.metrics == steps[-1] | evaluations[-1]
    assert (result.step, result.stopped_by) == (3, "a callback")
    assert (result.checkpoint, result.export) == (tmp_path / "run/iter_0000003", tmp_path / "hf")

    assert (tmp_path / "failing/iter_0000002").is_dir() and runs.evaluations_of(tmp_path / "failing") == evaluations
    assert exact(resumed.metrics) == exact(result.metrics) and resumed.stopped_by is None
    torch.testing.assert_close(*map(models.read_tensors, (result.export, resumed.export)), rtol=0, atol=0)


def _after_other_runs(others, cfg):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    with pytest.raises(UserError, match="already training"):
        train(others[0], callbacks=[lambda _: train(cfg)])
    keys = [[name for name in train(other).metrics if name.startswith("eval/")] for other in others]
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is torch.nn.Parameter]
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return keys, thread.submit(train, cfg).result()


def test_a_run_in_a_thread_after_a_failure_and_other_models_equals_a_fresh_process(job, pairs, tmp_path):
    def held_out(name, examples):
        file = rows.write_jsonl(tmp_path / f"{name}.jsonl", examples)
        return {"data": file, "valid_data_path": file, "valid_shares": "prompts"}

    labelled = [{"prompt": each["prompt"], "completion": each["chosen"], "label": True} for each in pairs[:2]]
    rollouts = [{"prompt": pairs[0]["prompt"], "rollouts": [{"text": "red", "reward": n} for n in range(2)]}]
    answered = held_out("answered", [pairs[0] | {"answer": "red"}])
    others = [
        job(None, "qwen3_moe", precision="bf16", moe_aux_loss_coeff=0.1, seed=7, **answered),
        job(None, recipe="sft", rewards=["answer", "format=0.5"], max_new_tokens=2, **answered),
        job(None, recipe="kto", lora_rank=2, **held_out("labelled", labelled)),
        job(None, recipe="grpo", beta=0.1, **held_out("rollouts", rollouts)),
        job(None, recipe="distill", teacher_checkpoint=job().checkpoint.pretrained_checkpoint, **answered),
    ]
    images = rows.write_jsonl(tmp_path / "images.jsonl", rows.pairs(tmp_path, (1, 0, 2, 1) * 2))

    def last(name):
        outputs = {"export_hf": tmp_path / f"{name}-hf", "data_cache_path": tmp_path / f"{name}-cache"}
        return job(name, "qwen3_vl", "mpo", images, num_workers=2, **outputs)

    ((keys, later),), (fresh,) = (
        on_ranks(1, _after_other_runs, others, last("later")),
        on_ranks(1, train, last("fresh")),
    )
    assert exact(later.metrics) == exact(fresh.metrics)
    torch.testing.assert_close(*map(models.read_tensors, (later.export, fresh.export)), rtol=0, atol=0)
    for cfg, found in zip(others, keys, strict=True):  # the names that --metric-for-best-model is checked against
        declared = evaluation_keys(OptionContext("train", cfg, objective=make_objective(cfg)))
        assert set(found) - {"eval/prompts"} == {f"eval/{name}" for name in ("step", "examples", *declared)}


def _from_memory(from_files, from_memory, pairs):
    import datasets

    def in_memory():
        return [pair | {"images": list(map(Image.open, pair["images"]))} for pair in pairs]

    expected = train(from_files)
    stopped = train(from_memory, train_dataset=in_memory(), eval_dataset=pairs[:2])
    assert (stopped.stopped_by, from_memory.dataset.data_path) == ("--exit-interval", [])
    cached = sorted(Path(from_memory.dataset.data_cache_path).glob("*/*"))
    resumed = train(from_memory, train_dataset=in_memory(), eval_dataset=pairs[:2])
    assert sorted(Path(from_memory.dataset.data_cache_path).glob("*/*")) == cached
    with pytest.raises(UserError, match="trained on other examples"):
        train(from_memory, train_dataset=pairs[::-1], eval_dataset=pairs[:2])
    from_files.dataset.data_path = from_files.dataset.valid_data_path = []
    with pytest.raises(UserError, match=rf"train_dataset.jsonl:2: {Path.cwd()}/missing.png does not exist"):
        train(from_files, train_dataset=[pairs[1], pairs[0] | {"images": ["missing.png"]}], eval_dataset=pairs[:2])

    table = datasets.Dataset.from_list(in_memory()[::-1]).cast_column("images", datasets.List(datasets.Image()))
    table = table.select(range(len(pairs))[::-1])
    return expected, resumed, train(from_files, train_dataset=table, eval_dataset=table.select([0, 1]))


def test_a_list_and_a_dataset_train_as_their_file_does_and_resume(job, tmp_path):
    pairs = rows.pairs(tmp_path, (1, 0, 2, 1) * 2)
    data, valid = rows.write_jsonl(tmp_path / "a.jsonl", pairs), rows.write_jsonl(tmp_path / "b.jsonl", pairs[:2])
    from_files = job(None, "qwen3_vl", data=data, valid_data_path=valid, valid_shares="prompts")
    from_memory = job(
        "run", "qwen3_vl", data=[], valid_shares="prompts", exit_interval=1, data_cache_path=tmp_path / "c"
    )
    ((expected, *found),) = on_ranks(1, _from_memory, from_files, from_memory, pairs)
    assert [exact(each.metrics) for each in found] == [exact(expected.metrics)] * 2


def _with_own_order(cfg, pairs):
    train(cfg, train_dataset=pairs[::-1] if os.environ["RANK"] == "1" else pairs)


def test_ranks_with_different_examples_are_refused(job, pairs):
    for outcome in outcomes(2, _with_own_order, job(data=[]), pairs, timeout=60):
        assert "The ranks were given different examples as train_dataset" in outcome.error


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ({"train": []}, "train_dataset is a dict. Give a list"),
        ([], "train_dataset has no examples"),
        ([{"prompt": "a"}, ["b"]], r"train_dataset\[1\] is a list"),
        ([{"prompt": object()}], r"train_dataset\[0\] cannot be read: it holds a object"),
    ],
)
def test_what_is_no_list_of_examples_is_refused_and_leaves_nothing(examples, message, job, tmp_path):
    with pytest.raises(UserError, match=message):
        train(job(data=[], data_cache_path=tmp_path / "cache"), train_dataset=examples)
    assert not list(tmp_path.glob("cache/*/*")) and not torch.distributed.is_initialized()
    with pytest.raises(UserError, match="not both"):
        train(job(), train_dataset=examples)


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF")])
def test_a_pil_image_gives_the_pixels_of_its_file(mode, kind):
    from megatron_mpo.data.readers.in_memory import _lines

    noise, exif = np.random.default_rng(0).integers(0, 256, (5, 9, 4), np.uint8), Image.Exif()
    exif[0x0112] = 6  # to be turned
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), kind, exif=exif)
    (line,) = _lines([{"image": Image.open(file)}], "examples")
    (content,) = MediaResolver(ROOT, allow_remote=False).one({}, "image", json.loads(line)["image"]).files
    assert np.array_equal(decode_image(content), decode_image(file.getvalue()))


def _run_blocks(folder, blocks):
    os.chdir(folder)
    names = {}
    for block in blocks:
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, names)
    return names["result"], names["metrics"]


def test_the_examples_of_the_manual_run(checkpoint, tmp_path):
    (tmp_path / "model").symlink_to(checkpoint())
    rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (1, 0, 0, 0, 0)))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    ((result, metrics),) = on_ranks(1, _run_blocks, tmp_path, blocks)
    assert result.metrics["loss/my_losses.py:dpo_positive"] == pytest.approx(np.log(2))
    assert metrics == json.loads((tmp_path / "scores/metrics.json").read_text())
    assert len(rows.read_jsonl(tmp_path / "scores/examples.jsonl")) == 3
    back = megatron_mpo.export_checkpoint(tmp_path / "native", tmp_path / "back", hf_model=checkpoint())
    torch.testing.assert_close(*map(models.read_tensors, (back, tmp_path / "trained")), rtol=0, atol=0)
