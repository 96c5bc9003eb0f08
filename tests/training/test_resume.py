"""A run that stops and resumes is the run that did not, and a checkpoint is whole or is not there."""

import json
import os
import resource
import shutil
import signal

import pytest
import torch

from megatron_mpo import UserError, train
from tests.support import models, rows, runs
from tests.support.faults import around_each_step, exit_status
from tests.support.offload import train_anywhere
from tests.support.ranks import on_ranks, outcomes

TIMINGS = ("step_seconds", "tokens_per_second", "data_wait_seconds", "tflops", "peak_memory_gb")
MOE = "qwen3_vl_moe-released-tied"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return rows.write_jsonl(folder / "pairs.jsonl", rows.pairs(folder, (1, 0, 2, 1, 1) * 2))


@pytest.fixture
def job(checkpoint, data, tmp_path):
    """Five steps, shuffled, that cross into a second epoch. The BCO shift and the schedule are both moving."""

    def make(name="run", model="qwen3_vl", **options):
        fixed = {"global_batch_size": 4, "train_iters": 5, "lr": 1e-3, "adam_eps": 1e-6, "tensorboard": False}
        fixed |= {"save": tmp_path / name, "load": tmp_path / name}
        return runs.config(checkpoint(model), data, **fixed | options)

    return make


def curve(run):
    return [{name: value for name, value in line.items() if name not in TIMINGS} for line in runs.steps_of(run)]


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl", 1, {}),
        ("qwen3_vl", 2, {"precision": "bf16", "overlap_param_gather": True, "freeze_vision_model": True}),
        (MOE, 4, {"pp": 2, "ep": 2}),
    ],
    ids=["one rank", "dp2 in bf16", "pp2 ep2"],
)
@pytest.mark.slow_after(1)
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(model, ranks, options, job, tmp_path):
    on_ranks(ranks, train, job("whole", model, export_hf=tmp_path / "whole-hf", **options))
    broken = job("broken", model, export_hf=tmp_path / "broken-hf", exit_interval=2, **options)
    for steps in (2, 4, 5):
        assert not (tmp_path / "broken-hf").exists()
        on_ranks(ranks, train, broken)
        assert len(curve(tmp_path / "broken")) == steps

    assert curve(tmp_path / "broken") == curve(tmp_path / "whole")
    assert abs(curve(tmp_path / "broken")[2]["rewards/margins"]) > 0.01, "the reference must not become the policy"
    torch.testing.assert_close(
        *(models.read_tensors(tmp_path / f"{name}-hf") for name in ("broken", "whole")), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        pytest.param("qwen3_vl-tied", (2, {"tp": 2}), (2, {}), marks=pytest.mark.anywhere),
        ("qwen3_vl-tied", (3, {}), (2, {"pp": 2, "vpp": 2})),
        ("qwen3_vl", (2, {"pp": 2}), (4, {"tp": 4, "sp": True})),
        pytest.param(MOE, (2, {"ep": 2}), (1, {}), marks=pytest.mark.anywhere),
        ("qwen3_vl_moe", (2, {"tp": 2}), (4, {"ep": 4, "cp": 2})),
        pytest.param("qwen3_vl", (1, {"optimizer_cpu_offload": True}), (1, {}), marks=pytest.mark.anywhere),
        pytest.param("qwen3_vl", (1, {}), (2, {"optimizer_cpu_offload": True}), marks=pytest.mark.anywhere),
    ],
    ids=["tp2 to dp2", "dp3 to pp2 vpp2", "pp2 to tp4", "ep2 to ep1", "tp2 to ep4 cp2", "from offload", "to offload"],
)
@pytest.mark.slow_after(2)
def test_a_run_resumed_on_another_layout_agrees_within_rounding(model, first, second, job, tmp_path):
    on_ranks(1, train, job("whole", model))
    on_ranks(first[0], train_anywhere, job("moved", model, exit_interval=2, **first[1]))
    on_ranks(second[0], train_anywhere, job("moved", model, **second[1]))
    for moved, whole in zip(curve(tmp_path / "moved"), curve(tmp_path / "whole"), strict=True):
        if whole["step"] <= 2:  # until the weights move, it compares rounding errors
            del moved["rewards/accuracies"], whole["rewards/accuracies"]
        assert moved == pytest.approx(whole, rel=1e-4, abs=2e-5)


@pytest.mark.anywhere
def test_an_offloaded_bf16_run_resumes_and_follows_the_plain_one(job, tmp_path):
    on_ranks(1, train, job("plain", precision="bf16"))
    for _ in range(2):
        on_ranks(1, train_anywhere, job("offloaded", precision="bf16", optimizer_cpu_offload=True, exit_interval=3))
    for ours, plain in zip(curve(tmp_path / "offloaded"), curve(tmp_path / "plain"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((plain["loss"], plain["grad_norm"]), rel=2e-2)


def _train_with_fault(cfg, fault):
    """Rank 1 meets `fault` while it writes its part of the second checkpoint."""
    from megatron_mpo.checkpoint import dcp

    write, calls = dcp.write_chunks, []

    def faulty(*arguments, **options):
        calls.append(None)
        if len(calls) == 2 and os.environ["RANK"] == "1":
            # A file may grow to this size. Past it a write fails as on a full disk, or the signal kills the rank.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN if fault == "full disk" else signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        write(*arguments, **options)

    dcp.write_chunks = faulty
    train(cfg)


@pytest.mark.parametrize("fault", ["killed", "full disk"])
@pytest.mark.slow_after(1)
def test_a_failed_save_ends_the_job_and_leaves_the_last_checkpoint_whole(fault, job, tmp_path):
    cfg = job(save_interval=2, most_recent_k=1)
    results = outcomes(2, _train_with_fault, cfg, fault)

    if fault == "killed":
        assert results[1].crash == f"exit {-signal.SIGXFSZ}" and (results[0].crash or results[0].error)
    else:
        assert all(
            "iter_0000004 failed: on rank 1" in result.error and "too large" in result.error for result in results
        )
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == ["iter_0000002"]
    on_ranks(2, train, cfg)
    on_ranks(2, train, job("whole"))
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")
    assert [path.name for path in (tmp_path / "run").glob("*iter_*")] == ["iter_0000005"]
    assert [line["step"] for line in rows.read_jsonl(tmp_path / "run/metrics.superseded.jsonl")] == [3, 4]


def _train_until_signalled(cfg):

    around_each_step(
        before=lambda step: step == 3 and os.environ["RANK"] == "1" and os.kill(os.getpid(), signal.SIGTERM)
    )
    return exit_status(train, cfg)


def test_sigterm_to_one_rank_makes_all_save_and_stop(job, tmp_path, capsys):
    assert on_ranks(2, _train_until_signalled, job()) == [128 + signal.SIGTERM] * 2
    assert "Stopped by SIGTERM" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == ["iter_0000003"]


def test_a_time_limit_saves_and_stops(job, tmp_path, capsys):
    on_ranks(2, train, job(exit_duration_in_mins=1e-6))
    said = capsys.readouterr().out
    assert "starting afresh" in said and "Stopped by --exit-duration-in-mins" in said
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == ["iter_0000001"]


@pytest.fixture(scope="module")
def two_checkpoints(checkpoint, data, tmp_path_factory):
    run = tmp_path_factory.mktemp("saved") / "run"
    options = {"global_batch_size": 4, "train_iters": 5, "lr": 1e-3, "save_interval": 1, "exit_interval": 2}
    on_ranks(1, train, runs.config(checkpoint(), data, save=run, **options))
    return run


@pytest.fixture
def saved(two_checkpoints, tmp_path):
    return shutil.copytree(two_checkpoints, tmp_path / "run")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda last: os.truncate(last / "__0_0.distcp", 1000),
            "damaged: __0_0.distcp is missing, or has the wrong size",
        ),
        (lambda last: flip_a_bit(last / "__0_0.distcp"), "damaged: __0_0.distcp does not match its checksum"),
        (lambda last: flip_a_bit(last / ".metadata"), "damaged: .metadata does not match"),
        (lambda last: (last / "manifest.json").unlink(), "damaged"),
        (lambda last: rewrite(last / "manifest.json", step=1), "damaged: manifest.json has been changed"),
        (lambda last: rewrite(last / "manifest.json", format_version=2), "format version 2"),
        (shutil.rmtree, "saved step 2, but that checkpoint is gone"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_nothing_is_touched(damage, message, saved, job):
    damage(saved / "iter_0000002")
    with pytest.raises(UserError, match=message):
        on_ranks(1, train, job())
    assert len(curve(saved)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved, _: {"load": None, "lr": 2e-3}, "other options: --lr was 0.001 and is 0.002.* --load"),
        (lambda _, checkpoint: {"load": checkpoint()}, "already holds a run"),
        (lambda saved, _: {"load": None, "save": saved / "iter_0000002"}, "is a checkpoint"),
        (lambda saved, _: {"load": saved / "iter_0000001"}, "holds later checkpoints"),
        (lambda saved, _: {"load": saved.parent / "nowhere", "save": None}, "is not a folder"),
        (lambda _, checkpoint: {"load": checkpoint(), "save": None}, "use --pretrained-checkpoint"),
        (lambda _, checkpoint: {"pretrained_checkpoint": checkpoint(drift=0.1)}, "trained from other weights"),
        (lambda saved, _: {"pretrained_checkpoint": saved}, "trained from other weights"),
        (lambda *_: {"global_batch_size": 2}, "--global-batch-size 4, and cannot resume with 2"),
        (lambda *_: {"max_pixels": 1024}, "trained on other examples"),
    ],
)
def test_what_would_not_be_the_same_run_is_refused(change, message, saved, job, checkpoint):
    with pytest.raises(UserError, match=message):
        on_ranks(1, train, job(**change(saved, checkpoint)))


def test_an_earlier_checkpoint_can_branch_into_a_new_folder_and_changes_are_announced(saved, job, tmp_path, capsys):
    on_ranks(1, train, job("branch", load=saved / "iter_0000001", train_iters=3))
    assert "train_iters 5 -> 3" in capsys.readouterr().out
    assert [line["step"] for line in curve(tmp_path / "branch")] == [2, 3]
    assert curve(tmp_path / "branch")[0]["loss"] == curve(saved)[1]["loss"]
    on_ranks(1, train, job("branch", load=saved / "iter_0000001", train_iters=3))
    assert "at step 3, so there is nothing left to train" in capsys.readouterr().out


def test_a_checkpoint_can_be_the_start_and_the_reference_of_a_new_run(saved, job, tmp_path):
    on_ranks(2, train, job("next", pretrained_checkpoint=saved, train_iters=1, tp=2))
    (first,) = curve(tmp_path / "next")
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0
