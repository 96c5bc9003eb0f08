"""The timed sections: real runs beside the planner's estimates for them, and the benchmarks."""

import contextlib
import io
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import megatron_mpo
from benchmarks import draft_head, harness, head, sharing, step
from benchmarks.gpu_check.checks import Setting
from benchmarks.workloads import GPU_SEQ_LENGTH
from megatron_mpo import recipes
from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.config.gpus import GPUS, known_gpu
from megatron_mpo.config.overrides import override
from megatron_mpo.jobs.plan import tables
from megatron_mpo.jobs.plan.estimate import GIB, Estimate
from megatron_mpo.jobs.plan.workload import assumed_workload
from megatron_mpo.resolve import resolve
from megatron_mpo.resolve.flops import FlopCount

STEPS, WARM_UP = 6, 2


def mock_run(setting: Setting, shape: str, save: Path) -> Config:
    """MPO on --mock-data."""
    cfg = recipes.mpo_config()
    size = {"global_batch_size": 4, "seq_length": 128} if setting.is_rehearsal else {"global_batch_size": 24}
    options = {"mock_data": True, "train_iters": STEPS, "seq_length": GPU_SEQ_LENGTH, "precision": "bf16"}
    paths = {"pretrained_checkpoint": setting.checkpoint(shape), "data_cache_path": setting.scratch, "save": save}
    override(cfg, options | size | paths | {"save_optim": False, "tensorboard": False})
    return cfg


def metrics_of(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def measured_and_modelled(setting: Setting) -> Iterator[str]:
    figures = ("Seconds a step", "TFLOP/s", "Peak GiB")
    header = [*(f"{figure}: {kind}" for figure in figures for kind in ("measured", "modelled")), "Wait for data"]
    for shape in ("2B", "MoE"):
        title = f"Measured beside modelled: the {shape} model on one GPU, with --mock-data"
        yield harness.table(title, header, [harness.isolated(_one_run, setting, shape)])


def _one_run(setting: Setting, shape: str) -> list[str]:
    with tempfile.TemporaryDirectory(dir=setting.scratch) as run, contextlib.redirect_stdout(io.StringIO()):
        megatron_mpo.train(cfg := mock_run(setting, shape, Path(run)))
        steps = metrics_of(Path(run))[WARM_UP:]
    mean = {name: statistics.mean(line[name] for line in steps) for name in steps[0]}
    config = resolve(cfg, Platform.detect(), world_size=1)
    workload = assumed_workload(config, round(mean["tokens"] / cfg.train.global_batch_size))
    estimate, seconds, rate = Estimate(config, workload), "no model of this GPU", ""
    if gpu := GPUS["H100"] if setting.is_rehearsal else known_gpu(torch.cuda.get_device_name()):
        flops = FlopCount(config)(workload.example).total * cfg.train.global_batch_size
        seconds = tables.seconds_a_step(estimate, gpu)
        rate = " to ".join(f"{flops / time.seconds / 1e12:.0f}" for time in reversed(estimate.step_times(gpu)))
    memory = f"{mean['peak_memory_gb']:.1f}", f"{estimate.ranks[0].total / GIB:.1f}"
    waiting = f"{mean['data_wait_seconds'] / mean['step_seconds']:.0%}"
    return [f"{mean['step_seconds']:.2f}", seconds, f"{mean['tflops']:.0f}", rate, *memory, waiting]


def heads(setting: Setting) -> Iterator[str]:
    if setting.is_rehearsal:
        yield head.run(head.Size(512, 32, torch.float32, vocab=1001, repeats=1))
        yield draft_head.run(head.Size(64, 32, torch.float32, vocab=1001, repeats=1))
    else:
        yield from head.run_all()
        yield from draft_head.run_all()


def against_trl(setting: Setting) -> Iterator[str]:
    checkpoint = setting.checkpoint("2B")
    if setting.is_rehearsal:
        yield from sharing.run_all("tiny", checkpoint, pairs=4, steps=2, dtype=torch.float32, scale=8)
        yield from step.run_all(checkpoint, pairs=2, steps=2, dtype=torch.float32, scale=8)
    else:
        yield from sharing.run_all("2B", checkpoint, pairs=24, steps=3, dtype=torch.bfloat16)
        yield from step.run_all(checkpoint, pairs=32, steps=4, dtype=torch.bfloat16)
