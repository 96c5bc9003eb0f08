"""Check each kind of parallelism on two ranks over NCCL, against the same steps on one. It is the ranks' program too.

With one GPU the ranks share it. NCCL refuses that on one host, so each rank is given a host's name of its own, and they
talk over loopback.
"""

import contextlib
import dataclasses
import functools
import io
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

import megatron_mpo
from benchmarks import harness
from benchmarks.gpu_check import speed
from benchmarks.gpu_check.checks import Check, Setting, table_of
from megatron_mpo.config.overrides import override

SHAPE, STEPS = "small MoE", 3
RESUMED = "saved under TP2 after a step, resumed under EP2"
FSDP = "FSDP2, on --engine transformers"
LAYOUTS = {
    "EP2, overlapped": {"expert_model_parallel_size": 2, "overlap_param_gather": True},
    "TP2 with SP": {"tensor_model_parallel_size": 2},
    "CP2, overlapped": {"context_parallel_size": 2, "overlap_param_gather": True},
    "DP2, overlapped": {"overlap_param_gather": True},
    "PP2, with overlapped virtual stages": {
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 2,
        "overlap_p2p_comm": True,
    },
    RESUMED: {"expert_model_parallel_size": 2, "recompute_granularity": "full"},
    FSDP: {"engine": "transformers"},
}
TOLERANCES = {"logps/chosen": 1e-3, "grad_norm": 3e-2}
ALONE, SECONDS = "one rank", 300
JOBS_AT_ONCE = 3  # on a GPU, where most of a job's time goes on imports and compilation


def check(setting: Setting) -> Iterator[str]:
    setting.checkpoint(SHAPE)
    names, jobs = list(LAYOUTS), 1 if setting.is_rehearsal else JOBS_AT_ONCE
    logs = {name: setting.scratch / f"ranks-{number % jobs}.log" for number, name in enumerate(names)}
    with contextlib.ExitStack() as stack:
        first_ranks = [
            stack.enter_context(two_ranks(__name__, setting, names[n::jobs], logs[names[n]])) for n in range(jobs)
        ]
        deadline = time.monotonic() + SECONDS
        harness.isolated(_train, setting, ALONE)
        while time.monotonic() < deadline and any(rank.poll() is None for rank in first_ranks):
            time.sleep(0.2)
    groups = {name: functools.partial(_compare, setting, name, logs[name]) for name in names}
    yield table_of(f"Checks of step {STEPS} of the model {SHAPE!r} on two ranks, against one rank", groups)


def _train(setting: Setting, name: str) -> None:
    """Several steps, so that the last reads weights which depend on the optimizer's state."""

    def run(**options: object) -> None:
        cfg = speed.mock_run(setting, SHAPE, setting.scratch / name)
        schedule = {"train_iters": STEPS, "lr_warmup_iters": 0, "lr": 1e-4, "lr_decay_style": "constant"}
        size = {} if setting.is_rehearsal else {"global_batch_size": 8, "seq_length": 4096, "num_workers": 2}
        override(cfg, schedule | size | {"save_optim": True} | options)
        if name == FSDP:  # it repeats each prompt, and mock examples would shrink to make room for that
            cfg.dataset.seq_length *= 2
        with contextlib.redirect_stdout(io.StringIO()):
            megatron_mpo.train(cfg)

    if name == RESUMED:
        run(tensor_model_parallel_size=2, exit_interval=1)
        run(load=setting.scratch / name, **LAYOUTS[name])
    else:
        run(**LAYOUTS.get(name, {}))


def _compare(setting: Setting, name: str, log: Path) -> Iterator[Check]:
    marker = setting.scratch / name / "latest_checkpointed_iteration.txt"
    if not marker.exists() or int(marker.read_text()) != STEPS:
        raise RuntimeError(f"It or the layout before failed, or took over {SECONDS} s:\n{log.read_text()[-4000:]}")
    found, expected = (speed.metrics_of(setting.scratch / each)[-1] for each in (name, ALONE))
    for metric, limit in TOLERANCES.items():
        yield f"{name}: {metric}", harness.relative_error(found[metric], expected[metric]), limit


@contextlib.contextmanager
def two_ranks(module: str, setting: Setting, names: Sequence[str], log: Path) -> Iterator[subprocess.Popen]:
    """Start two ranks of `module` that run the cases `names`, and give the first. Neither outlives the block."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def environment(rank: str) -> dict[str, str]:
        own = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"}
        if torch.cuda.device_count() == 1:
            own = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"}
        return os.environ | shared | own | {"RANK": rank}

    command = [sys.executable, "-m", module, json.dumps(dataclasses.asdict(setting), default=str), *names]
    with log.open("w") as file:
        ranks = [subprocess.Popen(command, env=environment(rank), stdout=file, stderr=file) for rank in "01"]
        try:
            yield ranks[0]
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_a_rank(run: Callable[[Setting, str], None]) -> None:
    """Run the cases that `two_ranks` has named on the command line."""
    fields = json.loads(sys.argv[1])
    for name in sys.argv[2:]:
        run(Setting(**fields | {"scratch": Path(fields["scratch"])}), name)


if __name__ == "__main__":
    as_a_rank(_train)
