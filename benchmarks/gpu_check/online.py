"""Check online GRPO of an MoE on two ranks: router replay, weights from GPU to GPU, and a vLLM that sleeps.

The checks with a server need vLLM in this environment. It is the ranks' program too.
"""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import megatron_mpo
from benchmarks import harness, workloads
from benchmarks.gpu_check import speed
from benchmarks.gpu_check.checks import Check, NotRun, Setting, table_of
from benchmarks.gpu_check.layouts import SHAPE, as_a_rank, free_port, two_ranks
from megatron_mpo import recipes
from megatron_mpo.config.overrides import override
from megatron_mpo.objectives.grpo import LOGPROB_DIFFERENCE

STEPS, SECONDS, GAP = 3, 200, 0.05
REPLAYED, FREE, NCCL, ASLEEP = "built in, replayed", "built in, not replayed", "vLLM, over NCCL", "vLLM, asleep"
CASES: dict[str, dict[str, Any]] = {
    REPLAYED: {},
    FREE: {"router_replay": "off"},
    NCCL: {"weight_sync_mode": "nccl"},
    ASLEEP: {"server_sleep": True},
}


def check(setting: Setting) -> Iterator[str]:
    setting.checkpoint(SHAPE)
    workloads.make_prompts(setting.scratch / "prompts.jsonl", 4 * STEPS, workloads.Lengths().divided_by(8))
    groups = {"the built-in sampler": _built_in, "vLLM": _served}
    yield table_of(
        f"Checks of {STEPS} online steps of the model {SHAPE!r} under EP2. The errors are log-prob differences",
        {name: functools.partial(each, setting) for name, each in groups.items()},
    )


def _built_in(setting: Setting) -> Iterator[Check]:
    gaps = _gaps(setting, [REPLAYED, FREE])
    yield f"{REPLAYED}, against {FREE}", gaps[REPLAYED], min(GAP, gaps[FREE])


def _served(setting: Setting) -> Iterator[Check]:
    """Each update moves the weights by far more than rounding does, so a server that missed one would show."""
    if harness.DEVICE.type != "cuda" or not harness.installed("vllm"):
        raise NotRun("it needs a GPU, and vLLM")
    (setting.scratch / "server").write_text(f"http://127.0.0.1:{(port := free_port())}/v1")
    flags = f"--host 127.0.0.1 --port {port} --enforce-eager --max-model-len 2048 --kv-cache-memory-bytes 1000000000"
    flags += " --gpu-memory-utilization 0.1 --enable-sleep-mode --enable-return-routed-experts"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(setting.checkpoint(SHAPE))]
    command += [*flags.split(), "--weight-transfer-config", json.dumps({"backend": "nccl"})]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_NO_USAGE_STATS": "1"}
    variables |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "NCCL_HOSTID": "server",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    inherited = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    with subprocess.Popen(command, env=inherited | variables) as server:
        try:
            gaps = _gaps(setting, [NCCL, ASLEEP])
        finally:
            server.send_signal(signal.SIGTERM)
    yield NCCL, gaps[NCCL], GAP
    yield f"{ASLEEP}, against one that never slept", gaps[ASLEEP], min(GAP, 2 * gaps[NCCL])


def _gaps(setting: Setting, names: list[str]) -> dict[str, float]:
    """The largest mean difference of any step, in each case."""
    with two_ranks(__name__, setting, names, log := setting.scratch / "online.log") as first:
        with contextlib.suppress(subprocess.TimeoutExpired):
            first.wait(SECONDS)
        if first.returncode != 0:
            raise RuntimeError(f"It failed, or took over {SECONDS} s:\n{log.read_text()[-4000:]}")
    return {name: max(x[LOGPROB_DIFFERENCE] for x in speed.metrics_of(setting.scratch / name)) for name in names}


def _train(setting: Setting, name: str) -> None:
    cfg, scratch = recipes.grpo_online_config(), setting.scratch
    options = {"pretrained_checkpoint": setting.checkpoint(SHAPE), "data_path": scratch / "prompts.jsonl"}
    options |= {"data_cache_path": scratch, "save": scratch / name, "save_optim": False, "tensorboard": False}
    options |= {"global_batch_size": 4, "num_generations": 4, "max_new_tokens": 16, "train_iters": STEPS, "lr": 1e-3}
    options |= {"rewards": "benchmarks.workloads:any_reward", "precision": "bf16", "expert_model_parallel_size": 2}
    server = {"server": (scratch / "server").read_text()} if name in (NCCL, ASLEEP) else {}
    override(cfg, options | setting.options | CASES[name] | server)
    megatron_mpo.train(cfg)


if __name__ == "__main__":
    as_a_rank(_train)
