"""Launchers, and ranks that die, hang or run out of memory."""

import os
import pickle
import shutil
import signal
import sys
import time
from functools import partial
from unittest import mock

import pytest
import torch

from megatron_mpo import UserError, train
from tests.support import runs
from tests.support.faults import send, train_with
from tests.support.ranks import on_ranks, outcomes, run_command, torchrun_command

KILLED_ONCE = """
import os, pickle, signal, sys
from tests.support.faults import send, train_with

signals = [signal.SIGKILL] * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
train_with(pickle.loads(bytes.fromhex(sys.argv[1])), send, *signals, after_step=3, rank=1)
"""


@pytest.mark.slow
def test_torchrun_restarts_a_run_whose_rank_was_killed(job, tmp_path):
    cfg = pickle.dumps(job(save_interval=2, distributed_timeout_minutes=1)).hex()
    done = run_command(
        torchrun_command("--max-restarts", 1, "--no-python", sys.executable, "-c", KILLED_ONCE, cfg), 200
    )
    assert done.returncode == 0, done.stderr
    assert "iter_0000002" in done.stdout.partition("Resume   from")[2]
    assert [line["step"] for line in runs.steps_of(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


def train_as_a_slurm_task(cfg):
    names = {"RANK": "PROCID", "WORLD_SIZE": "NTASKS", "LOCAL_RANK": "LOCALID", "LOCAL_WORLD_SIZE": "TASKS_PER_NODE"}
    os.environ.update({f"SLURM_{theirs}": os.environ.pop(ours) for ours, theirs in names.items()}, SLURM_NNODES="1")
    del os.environ["MASTER_ADDR"]
    train(cfg)


def test_sruns_tasks_form_one_job(job, tmp_path, capsys):
    on_ranks(2, train_as_a_slurm_task, job())
    assert "2 x CPU" in capsys.readouterr().out and len(runs.steps_of(tmp_path / "run")) == 6


def test_slurms_variables_give_the_place_of_a_task_and_a_batch_script_is_no_task():
    from megatron_mpo.parallel.rendezvous import slurm_variables

    task = {"PROCID": "17", "NTASKS": "20", "LOCALID": "1", "NODEID": "2", "TASKS_PER_NODE": "8(x2),4", "JOB_ID": "5"}
    task = {f"SLURM_{name}": value for name, value in task.items()} | {"SLURM_NODELIST": "gpu[07-08,12],other"}
    assert slurm_variables(task) == {
        **{"RANK": "17", "WORLD_SIZE": "20", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"},
        **{"MASTER_ADDR": "gpu07", "MASTER_PORT": "15080"},
    }
    for more in ({"RANK": "0"}, {"ENVIRONMENT": "BATCH"}, {"SLURM_STEP_NUM_TASKS": "1"}):
        assert slurm_variables(task | more) == {}
    with pytest.raises(UserError, match="Set MASTER_ADDR"):
        slurm_variables({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"})


def count_questions_to_the_hub(cfg, cache, commit):
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_CACHE = str(cache)
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # so that any other request fails
    huggingface_hub.HfApi.repo_info = asked = mock.Mock(return_value=mock.Mock(sha=commit))
    runs.open_and_close(cfg)
    return asked.call_count


def test_only_the_first_rank_asks_the_hub_about_a_cached_model(job, checkpoint, tmp_path):
    from huggingface_hub import _tree_cache

    commit, repository = "a" * 40, tmp_path / "hub/models--owner--model"
    snapshot = shutil.copytree(checkpoint(), repository / "snapshots" / commit)
    listing = {path.name: _tree_cache.TreeCacheEntry(size=1, blob_id="b") for path in snapshot.iterdir()}
    _tree_cache.write_tree_cache(str(repository), commit, listing)
    cfg = job(pretrained_checkpoint="owner/model")
    assert on_ranks(2, count_questions_to_the_hub, cfg, tmp_path / "hub", commit) == [1, 0]


def stuck_in_a_driver():
    time.sleep(20)


@pytest.mark.slow
def test_past_the_time_out_each_rank_says_where_it_is_and_leaves_its_stack(job, tmp_path):
    cfg = job(distributed_timeout_minutes=0.25)
    waiting, stuck = outcomes(2, partial(train_with, after_step=2, rank=1), cfg, stuck_in_a_driver)
    assert "Rank 0 waited for the other ranks for --distributed-timeout-minutes 0.25, in step 2" in waiting.error
    assert "Rank 1 has made no progress" in stuck.output and "Rank 1 " in stuck.error
    stacks = [(tmp_path / f"run/stacks/rank-{rank}.txt").read_text() for rank in range(2)]
    assert "all_gather" in stacks[0] and "stuck_in_a_driver" in stacks[1]


def test_a_rank_that_loses_another_says_so(job):
    survivor, _ = outcomes(2, partial(train_with, after_step=2, rank=1), job(), send, signal.SIGKILL)
    assert survivor.error.startswith("Rank 0 lost the other ranks, in step 2.")


def train_with_a_huge_allocation(cfg):
    torch.nn.modules.module.register_module_forward_hook(lambda *_: torch.empty(2**50))
    train(cfg)


def test_running_out_of_memory_names_the_micro_batch_and_what_would_help(job):
    message = r"micro-batch of \d+ tokens, of whose images and clips it encodes 4 .* --seq-length.* --max-pixels"
    with pytest.raises(UserError, match=message):
        on_ranks(1, train_with_a_huge_allocation, job())
