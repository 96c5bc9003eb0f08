"""Checkpoints and exports when a run is interrupted, repeated, doubled or diverges."""

import json
import math
import os
import resource
import signal
import threading
import time
from functools import partial

import pytest
import torch

from megatron_mpo import UserError, train
from tests.support import models, rows, runs
from tests.support.faults import around_each_step, exit_status, send, train_with
from tests.support.ranks import on_ranks, outcomes

MOE = "qwen3_vl_moe-released"


def assert_same_weights(*folders):
    torch.testing.assert_close(*map(models.read_tensors, folders), rtol=0, atol=0)


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held").mkdir()
    return rows.write_jsonl(tmp_path / "held.jsonl", rows.pairs(tmp_path / "held", [1] * 9, seed=1))


def test_the_checkpoint_comes_before_an_evaluation_that_fails(job, held_out, saved_steps, tmp_path):
    cfg, image = job(valid_data_path=held_out), tmp_path / "held/1-0-0.png"
    with pytest.raises(UserError, match="does not exist"):
        on_ranks(2, partial(train_with, after_step=1), cfg, image.rename, tmp_path / "away")
    assert saved_steps() == [6]
    (tmp_path / "away").rename(image)
    for _ in range(2):
        on_ranks(2, train, cfg)
        assert [line["eval/step"] for line in runs.evaluations_of(tmp_path / "run")] == [6]


def test_an_evaluation_that_loses_its_media_is_not_logged_as_done(job, held_out, tmp_path):
    cfg = job(valid_data_path=held_out, on_bad_row="skip", most_recent_k=1, reference="cache")
    with pytest.raises(UserError, match="9 of the held-out 9 examples have gone bad"):
        on_ranks(1, partial(train_with, after_step=1), cfg, (tmp_path / "held").rename, tmp_path / "away")
    with pytest.raises(UserError, match="9 of the held-out 9 examples have gone bad"):
        on_ranks(1, train, cfg)
    (tmp_path / "away").rename(tmp_path / "held")
    on_ranks(1, train, cfg)
    assert ["eval/loss" in line for line in runs.evaluations_of(tmp_path / "run")] == [True]


def signal_in_the_evaluation(cfg):
    from megatron_mpo.engine.megatron import MegatronEngine

    run, batches = MegatronEngine.forward, []

    def signalling(self, batch):
        batches.append(batch)
        send(signal.SIGTERM)
        return run(self, batch)

    MegatronEngine.forward = signalling
    return exit_status(train, cfg), len(batches)


@pytest.mark.parametrize(("options", "step"), [({}, 6), ({"eval_interval": 4}, 4)])
def test_a_signal_ends_an_evaluation_and_the_resumed_run_takes_it(options, step, job, held_out, saved_steps, tmp_path):
    cfg = job(valid_data_path=held_out, export_hf=tmp_path / "out", **options)
    assert on_ranks(1, signal_in_the_evaluation, cfg) == [(143, 1)]  # one of three batches
    assert saved_steps() == [step] and not runs.evaluations_of(tmp_path / "run") and not (tmp_path / "out").exists()
    on_ranks(1, train, cfg)
    assert [line["eval/step"] for line in runs.evaluations_of(tmp_path / "run")] == sorted({step, 6})


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM], ids=["alone", "as torchrun passes it on"])
def test_ctrl_c_saves_and_stops_and_a_second_ends_the_process(second, job, saved_steps, capsys):
    assert on_ranks(2, exit_status, partial(train_with, after_step=2, rank=1), job(), send, signal.SIGINT) == [130] * 2
    assert saved_steps() == [2] and "Stopped by Ctrl-C" in capsys.readouterr().out
    (result,) = outcomes(1, partial(train_with, after_step=3), job(), send, signal.SIGINT, second)
    assert result.crash == f"exit {-second}" and saved_steps() == [2]


def wait_for(path, own=None):
    if own:
        own.touch()
    deadline = time.monotonic() + 100
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never came"
        time.sleep(0.02)


def test_a_second_job_on_a_folder_is_refused_and_a_dead_one_blocks_nothing(job, tmp_path):
    cfg, holding, go = job(), tmp_path / "holding", tmp_path / "go"
    first = threading.Thread(target=outcomes, args=(1, partial(train_with, after_step=1), cfg, wait_for, go, holding))
    first.start()
    try:
        wait_for(holding)
        with pytest.raises(UserError, match=r"Another job is writing .*run, as process \d+ on"):
            on_ranks(2, train, cfg)
    finally:
        go.touch()
        first.join()
    assert [line["step"] for line in runs.steps_of(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]

    outcomes(1, partial(train_with, after_step=1), job("killed"), send, signal.SIGKILL)
    on_ranks(1, train, job("killed"))
    assert len(runs.steps_of(tmp_path / "killed")) == 6


@pytest.mark.slow
def test_a_finished_run_writes_the_exports_that_are_missing_and_checks_the_others(job, tmp_path, capsys):
    outputs = {"export_hf": tmp_path / "model", "export_adapter": tmp_path / "adapter", "lora_rank": 2}
    cfg = job(**outputs)
    on_ranks(2, train, cfg)
    (tmp_path / "model").rename(tmp_path / "first")
    for _ in range(2):
        on_ranks(2, train, cfg)
        assert_same_weights(tmp_path / "model", tmp_path / "first")
    assert capsys.readouterr().out.count("already holds this run's export") == 3

    with pytest.raises(UserError, match="already holds an export, and this run has 2 steps to go"):
        on_ranks(1, train, job(train_iters=8, load=tmp_path / "run", **outputs))
    on_ranks(2, train, job("other", lr=2e-3, lora_rank=2))
    for name in ("export_hf", "export_adapter"):
        with pytest.raises(UserError, match="with other weights than this run's"):
            on_ranks(2, train, job("other", lr=2e-3, lora_rank=2, **{name: outputs[name]}))
    os.truncate(next((tmp_path / "model").glob("*.safetensors")), 5000)
    with pytest.raises(UserError, match="cannot be read"):
        on_ranks(2, train, cfg)


def export_slowly(cfg, seconds):
    """Returns the number of shards that this rank wrote."""
    from megatron_mpo.checkpoint import huggingface

    save, written = huggingface.save_file, []

    def slow(tensors, *arguments, **options):
        time.sleep(seconds * sum(each.nbytes for each in tensors.values()))
        written.append(save(tensors, *arguments, **options))

    huggingface.save_file = slow
    train(cfg)
    return len(written)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.slow_after(1)
def test_the_ranks_share_an_export_that_takes_longer_than_the_time_out(lora_rank, job, checkpoint, tmp_path):
    options = {"model": MOE, "train_iters": 1, "lora_rank": lora_rank}
    on_ranks(1, train, job(export_hf=tmp_path / "alone", **options))
    size = sum(each.nbytes for each in models.read_tensors(checkpoint(MOE)).values())
    options |= {"export_shard_gb": size / 12e9, "distributed_timeout_minutes": 0.25, "tp": 2, "ep": 2}
    written = on_ranks(2, export_slowly, job(export_hf=tmp_path / "out", **options), 32 / size)
    assert min(written) >= 6 and max(written) - min(written) <= 1
    assert_same_weights(tmp_path / "out", tmp_path / "alone")


def fill_the_disk(size=20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def train_with_a_full_disk_at_the_export(cfg):
    train(cfg, [lambda event: event.kind == "save" and fill_the_disk()])


def test_a_failed_export_is_every_ranks_error_and_the_same_command_makes_it_up(job, tmp_path):
    cfg = job(save=None, export_hf=tmp_path / "out")
    with pytest.raises(UserError, match=r"Writing .*out failed: .*too large"):
        on_ranks(2, train_with_a_full_disk_at_the_export, cfg)
    assert [path.name for path in tmp_path.glob("*out*")] == ["out.unfinished"]
    on_ranks(2, train, cfg)
    assert [path.name for path in tmp_path.glob("*out*")] == ["out"]


def test_an_fp16_source_that_trains_in_bf16_is_exported_in_bf16(job, checkpoint, tmp_path):
    source = checkpoint(dtype=torch.float16)
    on_ranks(1, train, job(pretrained_checkpoint=source, precision="bf16", train_iters=1, export_hf=tmp_path / "out"))
    assert {each.dtype for each in models.read_tensors(tmp_path / "out").values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"


def test_merging_reports_the_tensors_that_it_writes(job, checkpoint, tmp_path):
    from megatron_mpo.jobs.convert import export_model

    on_ranks(1, train, job(lora_rank=2, train_iters=1))
    (said,) = on_ranks(1, partial(export_model, base=str(checkpoint())), tmp_path / "run", tmp_path / "out")
    assert f"Wrote {len(models.read_tensors(tmp_path / 'out'))} tensors" in said


def test_a_longer_run_says_what_becomes_of_the_learning_rate(job, tmp_path, capsys):
    on_ranks(1, train, job(epochs=2, exit_interval=3))
    on_ranks(1, train, job(epochs=2))
    assert "schedule has changed" not in capsys.readouterr().out
    on_ranks(1, train, job(epochs=4, load=tmp_path / "run"))
    before, now = (1e-3 * (1 + math.cos(math.pi * share)) / 2 for share in (5 / 6, 6 / 12))
    assert f"The learning rate was {before:.3g} at step 6, and is {now:.3g} at the next" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"async_save": True}, {"train_iters": 3}], ids=str)
@pytest.mark.slow_after(1)
def test_a_checkpoint_is_pruned_only_once_a_later_one_has_given_a_finite_loss(options, job, saved_steps, tmp_path):
    options = {"save_interval": 1, "most_recent_k": 1, "lr_decay_style": "constant", **options}
    options["load"] = tmp_path / "run"
    on_ranks(1, train, job(exit_interval=2, **options))
    assert saved_steps() == [2]
    with pytest.raises(UserError, match=r"the loss is (nan|inf)|is not finite"):
        on_ranks(1, train, job(lr=1e30, clip_grad=0, **options))
    with pytest.raises(UserError, match=r"the loss is (nan|inf)|is not finite"):  # nor does a second try export them
        on_ranks(1, train, job(lr=1e30, clip_grad=0, export_hf=tmp_path / "out", **options))
    assert len(saved_steps()) == 2
    on_ranks(1, train, job("again", **options | {"load": tmp_path / f"run/iter_{saved_steps()[0]:07d}"}))


def overlap_saves_with_steps(cfg):
    """Each checkpoint is written only once the next step has changed the weights."""

    from megatron_mpo.checkpoint import dcp

    write, latest = dcp.write_chunks, [0]
    around_each_step(after=latest.append)

    def late(folder, *arguments, **options):
        own, deadline = int(folder.name.split(".")[1][5:]), time.monotonic() + 60
        while latest[-1] == own < cfg.train.train_iters:
            assert time.monotonic() < deadline, "training waits for the save"
            time.sleep(0.01)
        write(folder, *arguments, **options)

    dcp.write_chunks = late
    train(cfg)


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [("qwen3_vl", 2, {"precision": "bf16", "overlap_param_gather": True}), (MOE, 4, {"pp": 2, "ep": 2})],
)
@pytest.mark.slow_after(1)
def test_an_asynchronous_checkpoint_holds_its_own_step(model, ranks, options, job, saved_steps, tmp_path):
    options = {"model": model, "save_interval": 2, **options}
    on_ranks(ranks, overlap_saves_with_steps, job(async_save=True, export_hf=tmp_path / "out", **options))
    assert saved_steps() == [2, 4, 6]
    resumed = job("again", load=tmp_path / "run/iter_0000004", export_hf=tmp_path / "again-out", **options)
    on_ranks(ranks, train, resumed)
    assert_same_weights(tmp_path / "out", tmp_path / "again-out")


def test_a_failed_background_write_stops_the_run_with_its_cause_and_prunes_nothing(job, saved_steps, tmp_path):
    cfg = job(async_save=True, save_interval=2, most_recent_k=1, train_iters=40)
    on_ranks(2, train, job(exit_interval=2, train_iters=40))
    with pytest.raises(UserError, match=r"iter_0000004 failed: on rank 1, .*too large"):
        on_ranks(2, partial(train_with, after_step=3, rank=1), cfg, fill_the_disk)
    assert saved_steps() == [2] and len(runs.steps_of(tmp_path / "run")) <= 6


def train_with_bad_steps(cfg, factors):
    """On the last rank, the loss of each step in `factors` is multiplied by its value."""
    import dataclasses

    from megatron_mpo.engine.scoring import ScoringTask

    prepare = ScoringTask.prepare

    def spoiled(self, batch, *, seed):
        functions, factor = prepare(self, batch, seed=seed), factors.get(seed, 1)

        def loss(index, output):
            result = functions.loss(index, output)
            sums = result.sums | {"loss": result.sums["loss"] * (1 if factor == math.inf else factor)}
            return dataclasses.replace(result, loss=result.loss * factor, sums=sums)

        is_last = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])
        return dataclasses.replace(functions, loss=loss) if is_last else functions

    ScoringTask.prepare = spoiled
    train(cfg)


@pytest.mark.parametrize("layout", [{"overlap_param_gather": True}, {"pp": 2}], ids=str)
@pytest.mark.parametrize(
    ("factor", "fault"), [(math.nan, "loss is nan"), (math.inf, "gradient is not finite"), (100, "--loss-spike-factor")]
)
@pytest.mark.slow_after(1)
def test_a_bounded_number_of_bad_steps_is_skipped_on_all_ranks(factor, fault, layout, job, tmp_path, capsys):
    options, run = {"train_iters": 9, "loss_spike_factor": 5, "save_interval": 1, **layout}, tmp_path / "run"
    with pytest.raises(UserError, match=f"At step 6 the .*{fault}"):
        on_ranks(2, train_with_bad_steps, job(**options), {6: factor})
    with pytest.raises(UserError, match=r"At step 8 .* already skipped 1"):
        on_ranks(2, train_with_bad_steps, job(max_skipped_steps=1, **options), {6: factor, 8: factor})
    on_ranks(2, train_with_bad_steps, job(max_skipped_steps=2, **options), {8: factor})

    assert "The run skipped 2 steps." in capsys.readouterr().out
    assert [line["step"] for line in runs.steps_of(run) if "skipped" in line] == [6, 8]
    assert sum("step 6 was skipped" in each["detail"] for each in rows.read_jsonl(run / "skipped_rows.jsonl")) == 4
    five, six, nine = (read_weights(run / f"iter_000000{step}") for step in (5, 6, 9))
    torch.testing.assert_close(five, six, rtol=0, atol=0)
    assert all(each.isfinite().all() for each in nine.values())


def read_weights(path):
    from megatron_mpo.checkpoint.locate import open_weights

    store = open_weights(str(path))
    return {name: store.read(name) for name in store.tensors}
