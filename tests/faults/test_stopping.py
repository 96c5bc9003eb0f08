"""However a run stops, with only --save or only an export, its steps are kept and the same command goes on."""

import json
import math
import os
import re
import shutil
import signal
import sys
import threading
import time
import types
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from megatron_mpo import UserError, train
from megatron_mpo.errors import RankError
from megatron_mpo.training.run_folder import replaced_checkpoints
from tests.faults.test_saving import assert_same_weights, fill_the_disk, train_with_bad_steps
from tests.support import online, rows, runs
from tests.support.faults import exit_status, send, train_with
from tests.support.ranks import on_ranks, outcomes


@pytest.fixture
def job(checkpoint, tmp_path):
    """Five steps of a text model, with no option about saving but the folder."""
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [0] * 6))

    def make(name="run", *, model=None, **options):
        fixed = {"global_batch_size": 2, "train_iters": 5, "lr": 1e-3, "data_cache_path": tmp_path / "cache"}
        fixed |= {"save": tmp_path / name, "tensorboard": False} if name else {}
        return runs.config(model or checkpoint("qwen3"), options.pop("data", data), **fixed | options)

    return make


def train_for_hours(cfg, killed_after=None):
    """Each step takes 20 minutes, by the first rank's clock alone. Returns the steps that were saved."""
    from megatron_mpo.training import saving

    steps, saved, rank = [], [], int(os.environ["RANK"])
    saving.time = types.SimpleNamespace(monotonic=lambda: 0 if rank else 20 * 60 * len(steps))

    def note(event):
        (saved if event.kind == "save" else steps).append(event.step)
        if event.step == killed_after:
            send(signal.SIGKILL)

    train(cfg, [note])
    return saved


def test_a_run_saves_each_half_hour_and_keeps_only_the_latest_of_those(job, saved_steps, tmp_path):
    outcomes(2, train_for_hours, job(train_iters=9), 5)
    assert saved_steps() == [2, 4]  # the second is yet to give a finite loss
    assert on_ranks(2, train_for_hours, job(train_iters=9)) == [[6, 8, 9]] * 2
    assert saved_steps() == [9] and [line["step"] for line in runs.steps_of(tmp_path / "run")] == list(range(1, 10))


@pytest.mark.parametrize(
    ("kinds", "keep", "left"),
    [
        ("ttt", None, "..t"),
        ("atatt", None, "a.a.t"),
        ("aatat", 1, "...at"),
        ("aattt", 2, "aa.tt"),
        ("tbta", 1, ".b.a"),
    ],
)
def test_a_timed_checkpoint_never_displaces_one_that_was_asked_for_or_the_best(kinds, keep, left, tmp_path):
    folders = [tmp_path / f"iter_{step + 1:07d}" for step in range(len(kinds))]
    for folder, kind in zip(folders, kinds, strict=True):
        folder.mkdir()
        (folder / "manifest.json").write_text("{}" if kind == "a" else '{"timed": true}')
        if kind == "b":
            (tmp_path / "best_checkpoint.json").write_text(json.dumps({"checkpoint": folder.name}))
    replaced = replaced_checkpoints(tmp_path, keep=keep)
    assert "".join("." if folder in replaced else kind for folder, kind in zip(folders, kinds, strict=True)) == left


@pytest.mark.parametrize("factor", [math.nan, math.inf], ids=["loss", "gradient"])
@pytest.mark.slow_after(1)
def test_a_step_that_is_not_finite_saves_the_one_before_and_prunes_nothing(factor, job, saved_steps, tmp_path):
    cfg = job(save_interval=2, most_recent_k=1, export_hf=tmp_path / "out")
    with pytest.raises(UserError, match="At step 4 the"):
        on_ranks(2, train_with_bad_steps, cfg, {4: factor})
    assert saved_steps() == [2, 3] and "At step 4" in (tmp_path / "run/failure.txt").read_text()
    on_ranks(2, train, cfg)
    assert not (tmp_path / "run/failure.txt").exists()
    on_ranks(2, train, job("whole", export_hf=tmp_path / "whole-out"))
    assert_same_weights(tmp_path / "out", tmp_path / "whole-out")


def fail_before_step_3(cfg, error, ranks):
    """Returns the exception that `train` raised, and the seconds that it took to come out."""
    from megatron_mpo.training import state
    from megatron_mpo.training.guards import Guards

    admit, times, state._SECONDS_FOR_OTHER_RANKS = Guards.admit, [], 10 if len(ranks) > 1 else 0.5

    def failing(*arguments):
        times.append(time.monotonic())
        if len(times) == 3 and int(os.environ["RANK"]) in ranks:
            raise error
        admit(*arguments)

    Guards.admit = failing
    with pytest.raises(Exception) as raised:
        train(cfg)
    return raised.value, time.monotonic() - times[-1]


@pytest.mark.parametrize(
    ("ranks", "error", "expected"),
    [
        (2, SystemExit(0), "tried to exit: SystemExit: 0"),
        (2, TypeError("a garbage reply"), "a garbage reply"),
        (1, MemoryError("no room"), "no room"),
    ],
)
@pytest.mark.slow_after(1)
def test_any_exception_that_all_ranks_meet_between_steps_saves(ranks, error, expected, job, saved_steps):
    results = on_ranks(ranks, fail_before_step_3, job(), error, range(ranks))
    assert all(expected in str(raised) for raised, _ in results) and saved_steps() == [2]


def test_an_error_of_one_rank_is_its_own_to_print_at_once_and_ends_the_others(job, saved_steps):
    (lost, _), (own, seconds) = on_ranks(2, fail_before_step_3, job(), UserError("Only here."), [1])
    assert isinstance(own, RankError) and str(own) == "On rank 1: Only here." and seconds < 10
    assert "Rank 0 lost the other ranks" in str(lost) and not saved_steps()


def groups_destroyed_on(backend):
    from megatron.core import parallel_state

    from megatron_mpo.parallel import groups, world

    with (
        mock.patch.object(groups, "parallel_state", spec=parallel_state) as state,
        mock.patch.object(groups, "tensor_parallel"),
        mock.patch.object(world, "dist", **{"get_backend.return_value": backend, "get_world_size.return_value": 2}),
    ):
        layout, timeout = mock.Mock(virtual=1), timedelta(minutes=1)
        with pytest.raises(MemoryError), groups.model_parallel(layout, seed=0, timeout=timeout):
            state.reset_mock()
            raise MemoryError
    return state.destroy_model_parallel.called


def test_a_failing_rank_does_not_wait_for_the_others_to_shut_nccl_down():
    """megatron-core 0.21 destroys NCCL's groups too, which needs all their members."""
    assert on_ranks(1, groups_destroyed_on, "nccl") == [False] and on_ranks(1, groups_destroyed_on, "gloo") == [True]


@pytest.mark.parametrize(
    ("export", "number", "step"),
    [("export_hf", signal.SIGTERM, 2), ("export_adapter", signal.SIGHUP, 5), ("export_megatron", signal.SIGINT, 2)],
)
@pytest.mark.slow_after(1)
def test_a_run_with_only_an_export_survives_a_signal_and_leaves_only_the_export(export, number, step, job, tmp_path):
    options = {"lora_rank": 2} if export == "export_adapter" else {}
    cfg = job(None, **options, **{export: tmp_path / "exports/out"})
    (stopped,) = outcomes(1, exit_status, partial(train_with, after_step=step), cfg, send, number)
    assert stopped.value == 128 + number and f"checkpoints in {tmp_path}/exports/out.unfinished" in stopped.output
    assert [path.name for path in tmp_path.glob("exports/*/iter_*")] == [f"iter_{step:07d}"]

    (resumed,) = outcomes(1, train, cfg)
    assert "step 1/5" not in resumed.output and resumed.value.checkpoint is None
    assert [path.name for path in (tmp_path / "exports").iterdir()] == ["out"]
    if export != "export_megatron":
        on_ranks(1, train, job(**options, **{export: tmp_path / "whole"}))
        assert_same_weights(tmp_path / "exports/out", tmp_path / "whole")


def test_a_run_with_only_an_export_needs_no_room_for_a_checkpoint_and_deletes_nothing_of_the_users(
    job, checkpoint, tmp_path, capsys
):
    cfg, notes = job(None, export_hf=tmp_path / "out", train_iters=2), tmp_path / "out.unfinished/notes.txt"
    notes.parent.mkdir()
    notes.touch()
    with pytest.raises(UserError, match=r"out\.unfinished, which holds other files"):
        runs.open_and_close(cfg)
    notes.unlink()
    size = sum(file.stat().st_size for file in checkpoint("qwen3").iterdir())  # a checkpoint has Adam's moments too
    on_ranks(1, partial(train_with, after_step=1), cfg, take_notes_and_fill_the_disk, notes, 2 * size)
    assert "Warning: step 2 is not saved" in capsys.readouterr().out and list(notes.parent.iterdir()) == [notes]
    shutil.rmtree(notes.parent)
    with pytest.raises(UserError, match="holds a finished export"):
        runs.open_and_close(cfg)


def take_notes_and_fill_the_disk(notes, size):
    notes.touch()
    fill_the_disk(size)


def lose_the_reader_of_the_output():
    """Ctrl-C on `train | tee log` does this."""
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    os.close(reading)
    send(signal.SIGINT)


def test_ctrl_c_saves_though_it_has_ended_the_pipes_reader(job, saved_steps):
    assert (
        on_ranks(2, exit_status, partial(train_with, after_step=2), job(), lose_the_reader_of_the_output) == [130] * 2
    )
    assert saved_steps() == [2]


def train_with_dying_mirrors(cfg):
    from torch.utils.tensorboard import SummaryWriter

    wandb = sys.modules["wandb"] = mock.Mock(__spec__=mock.Mock())
    wandb.init.return_value.log.side_effect = [None, ConnectionResetError("wandb-core has gone")]
    SummaryWriter.add_scalar = mock.Mock(side_effect=OSError("no space"))
    return train(cfg).step


def test_a_dead_wandb_or_tensorboard_is_a_warning(job, tmp_path, capsys):
    assert on_ranks(1, train_with_dying_mirrors, job(wandb_project="p", tensorboard=True)) == [5]
    assert re.findall("Warning: (.*) has failed", capsys.readouterr().out) == ["TensorBoard", "Weights & Biases"]
    assert len(runs.steps_of(tmp_path / "run")) == 5


def train_under_an_impatient_torchrun(cfg):
    os.environ.update(TORCHELASTIC_RUN_ID="1", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0.001")
    train(cfg)


@pytest.mark.slow
def test_a_run_says_once_that_torchrun_would_not_wait_for_its_save(job, capsys):
    on_ranks(1, train_under_an_impatient_torchrun, job(save_interval=1))
    assert capsys.readouterr().out.count("torchrun may kill its workers 0.001 seconds after a signal") == 1


def train_on_own_disks(cfg, folder):
    from megatron_mpo.training import run_folder

    (own := folder / os.environ["RANK"]).mkdir()
    os.chdir(own)
    run_folder._SECONDS_TO_APPEAR = 0
    train(cfg)


def test_a_folder_that_a_rank_does_not_see_is_refused_before_the_first_step(job, tmp_path):
    with pytest.raises(UserError, match=r"Rank 1 does not see .*out.unfinished.* Give a --save"):
        on_ranks(2, train_on_own_disks, job(None, export_hf="out"), tmp_path)
    assert not list(tmp_path.glob("[01]/*"))


REWARD = """
import os, signal, sys, threading, time
calls = []

def reward(text, row):
    calls.append(text)
    if len(calls) > 2 * 8 // int(os.environ["WORLD_SIZE"]) and os.environ["RANK"] == "0":
        {fault}
    return len(text) / 10
"""


@pytest.fixture
def online_job(job, tmp_path):
    """Its reward meets `fault` in the third step."""

    def make(fault, **options):
        (tmp_path / "mine.py").write_text(REWARD.format(fault=fault))
        options |= online.SAMPLING | {"rewards": [f"{tmp_path}/mine.py:reward"], "train_iters": 3}
        return job(recipe="grpo_online", data=online.prompts(tmp_path, [0] * 4), **options)

    return make


def test_a_mended_reward_is_refused_with_the_flag_that_lets_the_run_go_on(online_job, saved_steps):
    with pytest.raises(UserError, match=r"mine\.py:reward"):
        on_ranks(1, train, online_job("sys.exit(0)"))
    assert saved_steps() == [2]
    with pytest.raises(UserError, match=r"The code of .*mine\.py:reward has changed") as refusal:
        runs.open_and_close(online_job("pass"))
    number = int(re.search(r"add --accept-code (\d+)", str(refusal.value))[1])
    with pytest.raises(UserError, match="has changed"):  # the number stands for that one edit
        runs.open_and_close(online_job("return 0", accept_code=number))
    on_ranks(1, train, online_job("pass", accept_code=number))
    assert runs.open_and_close(online_job("pass")).weights.steps_done == 3


HANG = "threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start(); time.sleep(9999)"
CATCH_ALL = "try: signal.raise_signal(signal.SIGTERM)\n        except: return 0"


@pytest.mark.parametrize(("ranks", "fault"), [(1, HANG), (2, HANG), (1, CATCH_ALL)], ids=["one", "two", "caught"])
@pytest.mark.slow_after(1)
def test_a_signal_cuts_a_reward_short_and_its_step_is_not_taken(ranks, fault, online_job, saved_steps):
    cfg = online_job(fault)
    assert on_ranks(ranks, exit_status, train, cfg) == [143] * ranks and saved_steps() == [2]


def train_until_the_sampler_hangs(cfg):
    from megatron_mpo.rollout.local import TransformersGenerator

    def hang(*_):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        threading.Event().wait()

    train_with(cfg, setattr, TransformersGenerator, "attempt", hang, after_step=2, rank=1)


@pytest.mark.slow
def test_a_signal_stops_a_run_whose_sampler_hangs_on_one_rank(online_job, saved_steps):
    assert on_ranks(2, exit_status, train_until_the_sampler_hangs, online_job("pass")) == [143] * 2
    assert saved_steps() == [2]


def test_a_run_of_one_rank_says_where_it_hangs(capsys):
    from megatron_mpo.compat import CPU
    from megatron_mpo.parallel.world import join_world

    with join_world(CPU, timedelta(seconds=1)) as world:
        world.watchdog.note("the sampling for step 3")
        time.sleep(2)
    assert re.search("(?s)no progress .* in the sampling for step 3.*says_where_it_hangs", capsys.readouterr().err)


def test_a_model_that_differs_in_a_late_row_or_in_its_config_resumes_no_run(job, checkpoint, tmp_path):
    on_ranks(1, train, job(train_iters=1))
    model = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    assert runs.open_and_close(job(model=model, train_iters=1)).weights.steps_done == 1

    config = (model / "config.json").read_text()
    (model / "config.json").write_text(json.dumps(json.loads(config) | {"rms_norm_eps": 0.1}))
    with pytest.raises(UserError, match="trained from another config"):
        runs.open_and_close(job(model=model, train_iters=1))

    (model / "config.json").write_text(config)
    file = min(model.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    max(tensors.values(), key=len)[-1] += 1
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(UserError, match="trained from other weights"):
        runs.open_and_close(job(model=model, train_iters=1))
