"""The timed sections: real runs beside the planner's estimates for them, and the benchmarks."""

import contextlib
import dataclasses
import io
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import megatron_mpo
from benchmarks import attention, contenders, harness, head, profiles, workloads
from benchmarks.gpu_check.checks import Check, Setting, table_of
from benchmarks.workloads import ANSWERS, GPU_SEQ_LENGTH, Lengths, Workload
from megatron_mpo import recipes
from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.config.gpus import GIB, GPUS, known_gpu
from megatron_mpo.config.overrides import override
from megatron_mpo.jobs.plan.estimate import Estimate
from megatron_mpo.jobs.plan.report import seconds_a_step
from megatron_mpo.jobs.plan.workload import assumed_workload
from megatron_mpo.resolve.flops import FlopCount
from megatron_mpo.resolve.resolved import resolve

STEPS, WARM_UP = 5, 2
PAIRS, TIMED_STEPS = 48, 2  # in a step beside TRL; for each number of pairs a prompt
TRL_MICRO_BATCH = 4  # pairs


def mock_run(setting: Setting, shape: str, save: Path) -> Config:
    """MPO on --mock-data."""
    cfg = recipes.mpo_config()
    size = {"global_batch_size": 4, "seq_length": 128} if setting.is_rehearsal else {"global_batch_size": 24}
    options = {"mock_data": True, "train_iters": STEPS, "seq_length": GPU_SEQ_LENGTH, "precision": "bf16"}
    paths = {"pretrained_checkpoint": setting.checkpoint(shape), "data_cache_path": setting.scratch, "save": save}
    override(cfg, options | size | paths | setting.options | {"save_optim": False, "tensorboard": False})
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
        seconds = seconds_a_step(estimate, gpu)
        rate = " to ".join(f"{flops / time.seconds / 1e12:.0f}" for time in reversed(estimate.step_times(gpu)))
    memory = f"{mean['peak_memory_gb']:.1f}", f"{estimate.ranks[0].total / GIB:.1f}"
    waiting = f"{mean['data_wait_seconds'] / mean['step_seconds']:.0%}"
    return [f"{mean['step_seconds']:.2f}", seconds, f"{mean['tflops']:.0f}", rate, *memory, waiting]


def attention_on_trees(setting: Setting) -> Iterator[str]:
    scale, repeats = (50, 1) if setting.is_rehearsal else (1, attention.REPEATS)
    for version in setting.flash_attentions:
        yield attention.run(attention.patterns(scale), [version], repeats)


def heads(setting: Setting) -> Iterator[str]:
    size = head.Size(8192, 2048, torch.bfloat16, repeats=5)
    if setting.is_rehearsal:
        size = head.Size(512, 32, torch.float32, vocab=1001, repeats=1)
    yield head.run(size, tuple(name for name in head.CONTENDERS if name != "torch.compile"))  # that takes a minute


def against_trl(setting: Setting) -> Iterator[str]:
    """Whole steps of MPO on the 2B. Each contender is one run, which goes through the numbers of pairs a prompt."""
    work = _rising_sharing(setting)
    ours = harness.isolated(contenders.ours, work, {"seq_length": GPU_SEQ_LENGTH} | setting.options)
    yield _steps_table(f"ours, on {ours.attention}", work, ours, ours)
    yield harness.table(
        "Our costliest kernels at 1 pair a prompt", ["", "ms", "Launches"], ours.profiles[0].costliest(30)
    )
    # TRL's work does not depend on the sharing, so one profile tells all.
    work = dataclasses.replace(work, steps=work.steps - work.profiled_steps + 1, profiled_steps=1)
    for name, package in {"TRL": "trl", "TRL with Liger": "liger_kernel"}.items():
        if not (harness.installed("trl") and harness.installed(package)):
            yield f"{name} was not run: {package} is not installed.\n"
        elif package == "liger_kernel" and harness.DEVICE.type == "cpu":
            yield f"{name} was not run: it needs a GPU.\n"
        else:
            yield from _beside(name, work, ours, use_liger=package != "trl")


def _beside(name: str, work: Workload, ours: contenders.Result, *, use_liger: bool) -> Iterator[str]:
    def run() -> Iterator[Check]:
        theirs = harness.isolated(contenders.theirs, work, TRL_MICRO_BATCH, use_liger)
        timings.append(_steps_table(name, work, theirs, ours))
        for metric in contenders.COMPARED["mpo"]:
            yield (
                metric,
                harness.relative_error(ours.first_step[metric], theirs.first_step[metric]),
                contenders.tolerance(work),
            )

    timings: list[str] = []
    checks = table_of(f"Checks of our first step against {name}", {name: run})
    yield from (*timings, checks)


def _rising_sharing(setting: Setting) -> Workload:
    """A step to warm up, then the timed steps of each number of pairs a prompt, then a step of each to profile."""
    pairs, timed, scale = (12, 1, 16) if setting.is_rehearsal else (PAIRS, TIMED_STEPS, 1)
    steps = {}
    for per_prompt in ANSWERS:
        path = setting.scratch / f"pairs-{per_prompt}.jsonl"
        workloads.make_pairs(path, pairs * (timed + 2), Lengths().divided_by(scale), per_prompt=per_prompt)
        lines = path.read_text().splitlines(keepends=True)
        steps[per_prompt] = ["".join(lines[start : start + pairs]) for start in range(0, len(lines), pairs)]
    order = [steps[1][0], *(step for each in steps.values() for step in each[1:-1]), *(x[-1] for x in steps.values())]
    (data := setting.scratch / "pairs.jsonl").write_text("".join(order))
    dtype = torch.float32 if setting.is_rehearsal else torch.bfloat16
    return Workload(setting.checkpoint("2B"), data, pairs, len(order), dtype, profiled_steps=len(steps))


def _steps_table(name: str, work: Workload, result: contenders.Result, ours: contenders.Result) -> str:
    rows, timed = [], work.timed_steps // len(ANSWERS)
    for number, per_prompt in enumerate(ANSWERS):
        span = slice(number * timed, (number + 1) * timed)
        seconds, our_seconds = (sum(each.step_seconds[span]) for each in (result, ours))
        last = (
            f"{sum(ours.step_flops[span]) / seconds / 1e12:.0f}" if result is ours else f"{seconds / our_seconds:.2f}"
        )
        row = [str(per_prompt), ", ".join(f"{each:.3f}" for each in result.step_seconds[span]), last]
        kinds = result.profiles[number].by_kind().values() if number < len(result.profiles) else ()
        rows.append(row + ([f"{each * 1e3:.0f}" for each in kinds] or [""] * len(profiles.KINDS)))
    header = ["Pairs a prompt", "Seconds of each step", "TFLOP/s" if result is ours else "Our rate over this"]
    title = f"MPO on the 2B, {work.batch_size} pairs a step: {name}, with a peak of {result.memory / 1024:.1f} GiB"
    return harness.table(title, [*header, *(f"{kind}, ms" for kind in profiles.KINDS)], rows)
