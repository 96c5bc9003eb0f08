"""Check each kind of parallelism on two GPUs, against the same steps on one. It is also the program of those ranks."""

import contextlib
import functools
import io
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import megatron_mpo
from benchmarks import harness
from benchmarks.gpu_check import speed
from benchmarks.gpu_check.checks import Check, NotRun, Setting, table_of
from megatron_mpo.config.overrides import override

LAYOUTS = {
    "DP2, overlapped": {"overlap_param_gather": True},
    "TP2 with SP": {"tensor_model_parallel_size": 2},
    "CP2, overlapped": {"context_parallel_size": 2, "overlap_param_gather": True},
    "EP2, overlapped": {"expert_model_parallel_size": 2, "overlap_param_gather": True},
    "PP2, with overlapped virtual stages": {
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 2,
        "overlap_p2p_comm": True,
    },
}
TOLERANCES = {"logps/chosen": 1e-3, "grad_norm": 3e-2}
ALONE, SECONDS = "one rank", 150


def check(setting: Setting) -> Iterator[str]:
    yield table_of(
        "Checks of the MoE model's second step on two ranks", {"two ranks": functools.partial(_all, setting)}
    )


def _train(setting: Setting, name: str) -> None:
    """Two steps, so that the second reads the weights that the first has updated."""
    cfg = speed.mock_run(setting, "MoE", setting.scratch / name)
    override(cfg, {"train_iters": 2, "lr_warmup_iters": 0, "lr": 1e-4, **LAYOUTS.get(name, {})})
    with contextlib.redirect_stdout(io.StringIO()):
        megatron_mpo.train(cfg)


def _all(setting: Setting) -> Iterator[Check]:
    if torch.cuda.device_count() == 1:
        raise NotRun("it needs two GPUs")
    harness.isolated(_train, setting, ALONE)
    expected, failure = speed.metrics_of(setting.scratch / ALONE)[1], _on_two_ranks(setting)
    for name in LAYOUTS:
        if not (setting.scratch / name / "latest_checkpointed_iteration.txt").exists():
            raise RuntimeError(f"{name} did not finish.\n{failure}")
        found = speed.metrics_of(setting.scratch / name)[1]
        for metric, limit in TOLERANCES.items():
            yield f"{name}: {metric}", harness.relative_error(found[metric], expected[metric]), limit


def _on_two_ranks(setting: Setting) -> str:
    """Run all the layouts in turn, and return the end of what the ranks printed. No rank outlives this call."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, "-m", __name__, str(setting.scratch), *(["rehearsal"] if setting.is_rehearsal else [])]
    with (log := setting.scratch / "ranks.log").open("w") as file:
        environments = (os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01")
        ranks = [subprocess.Popen(command, env=each, stdout=file, stderr=file) for each in environments]
        try:
            ranks[0].wait(SECONDS)
        except subprocess.TimeoutExpired:
            file.write(f"The ranks were stopped after {SECONDS} s.\n")
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    return log.read_text()[-4000:]


if __name__ == "__main__":
    for layout in LAYOUTS:
        _train(Setting(Path(sys.argv[1]), is_rehearsal=len(sys.argv) > 2), layout)
