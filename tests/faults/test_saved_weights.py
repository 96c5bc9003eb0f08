"""Checkpoints without the optimizer's state, and with safetensors."""

import shutil
from functools import partial

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.jobs import convert
from tests.faults.test_saving import assert_same_weights, fill_the_disk
from tests.support import models, oracle, runs
from tests.support.faults import train_with
from tests.support.native import read_entries
from tests.support.ranks import on_ranks


def test_each_checkpoint_has_its_own_steps_safetensors_and_still_resumes(job, saved_steps, tmp_path):
    options = {"train_iters": 3, "save_interval": 1, "save_safetensors": True, "most_recent_k": 2}
    on_ranks(2, train, job(**options, async_save=True, tp=2, export_hf=tmp_path / "final"))
    assert saved_steps() == [2, 3] and not list(tmp_path.glob("run/**/.*partial"))
    second, third = tmp_path / "run/iter_0000002", tmp_path / "run/iter_0000003"
    assert_same_weights(third / "safetensors", tmp_path / "final")
    on_ranks(1, convert.export_model, second, tmp_path / "second")
    assert_same_weights(second / "safetensors", tmp_path / "second")
    heads = [oracle.load_model(each / "safetensors").lm_head.weight for each in (second, third)]
    assert not torch.equal(*heads)
    shutil.rmtree(third / "safetensors")
    assert runs.open_and_close(job(**options)).weights.steps_done == 3


def test_a_checkpoint_whose_safetensors_fail_does_not_appear(job, saved_steps, tmp_path):
    cfg = job(train_iters=2, save_interval=1, save_safetensors=True)
    with pytest.raises(UserError, match=r"Writing .*safetensors failed: .*too large"):
        on_ranks(1, partial(train_with, after_step=2), cfg, fill_the_disk)
    assert saved_steps() == [1] and not list(tmp_path.glob("run/.*partial"))


def test_without_the_optimizer_a_checkpoint_starts_a_run_but_resumes_none(job, tmp_path):
    options = {"train_iters": 1, "lora_rank": 2, "save_optim": False}
    on_ranks(1, train, job(**options, save_safetensors=True, export_adapter=tmp_path / "adapter"))
    last = tmp_path / "run/iter_0000001"
    tensors = read_entries(last)[0]
    assert len(tensors) == len(models.read_tensors(tmp_path / "adapter")) and all(".lora_" in key for key in tensors)
    assert_same_weights(last / "safetensors", tmp_path / "adapter")
    with pytest.raises(UserError, match=r"saved with --no-save-optim.* give it as --lora-adapter"):
        runs.open_and_close(job(**options))
    store = runs.open_and_close(job("next", lora_adapter=last)).weights.initial.store
    torch.testing.assert_close({name: store.read(name) for name in store.tensors}, tensors, rtol=0, atol=0)
