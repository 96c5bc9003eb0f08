"""Find the other ranks, under torchrun or Slurm's `srun`, and start the default process group."""

import os
import re
import time
import uuid
from collections.abc import Mapping
from datetime import timedelta

import torch.distributed as dist

from megatron_mpo.errors import RankError, UserError

_POLL_SECONDS = 0.01
# By the launcher's variables. A store is kept between the runs of a process, because rank 0 may be its server.
_STORES: dict[tuple[str | None, ...], tuple[dist.Store, int, int]] = {}


def adopt_slurm_variables() -> None:
    """Give each task of `srun` the variables that torchrun would."""
    os.environ.update(slurm_variables(os.environ))


def slurm_variables(given: Mapping[str, str]) -> dict[str, str]:
    """The variables that are missing. There are none under torchrun, or outside a step of several tasks."""
    size = given.get("SLURM_STEP_NUM_TASKS") or given.get("SLURM_NTASKS") or "1"
    is_batch_script = given.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in given
    if "RANK" in given or "SLURM_PROCID" not in given or size == "1" or is_batch_script:
        return {}
    job, step = (int(given.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    found = {
        "RANK": given["SLURM_PROCID"],
        "WORLD_SIZE": size,
        "LOCAL_RANK": given.get("SLURM_LOCALID", given["SLURM_PROCID"]),
        "LOCAL_WORLD_SIZE": _tasks_on_this_node(given) or size,
        "MASTER_PORT": given.get("MASTER_PORT") or str(15_000 + (16 * job + step) % 15_000),
    }
    return found | {"MASTER_ADDR": given.get("MASTER_ADDR") or _first_node(given)}


def _tasks_on_this_node(given: Mapping[str, str]) -> str | None:
    """Slurm writes the counts of the nodes as in 8(x2),4."""
    listed = given.get("SLURM_STEP_TASKS_PER_NODE") or given.get("SLURM_TASKS_PER_NODE", "")
    counts = [count for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(times or 1))]
    return counts[int(given.get("SLURM_NODEID", "0"))] if counts else None


def _first_node(given: Mapping[str, str]) -> str:
    """The first of a list such as gpu[07-09,12],login1."""
    if (given.get("SLURM_STEP_NUM_NODES") or given.get("SLURM_NNODES")) == "1":
        return "127.0.0.1"
    nodes = given.get("SLURM_STEP_NODELIST") or given.get("SLURM_JOB_NODELIST") or given.get("SLURM_NODELIST")
    if not nodes:
        raise UserError("This is one of several Slurm tasks, and nothing names their nodes. Set MASTER_ADDR.")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def init_process_group(backend: str, timeout: timedelta) -> None:
    """Start the group on the launcher's store, which outlives a run and holds what earlier ones left."""
    launch = tuple(map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")))
    if launch not in _STORES:
        _STORES[launch] = next(dist.rendezvous("env://", timeout=timeout))
    store, rank, size = _STORES[launch]
    store.set_timeout(timeout)
    # Under an old prefix the ranks would find the addresses of an earlier attempt, and hang. torchrun's restart count
    # cannot be the prefix, because each node keeps its own.
    handshake = dist.PrefixStore("megatron_mpo", store)
    attempt = _ask_for_attempt(handshake, rank) if rank else _announce_attempt(handshake, size, timeout)
    store = dist.PrefixStore(f"megatron_mpo/{attempt}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _ask_for_attempt(store: dist.Store, rank: int) -> str:
    store.set(f"question/{rank}", token := uuid.uuid4().hex)
    attempt = store.get(f"answer/{token}").decode()
    store.set(f"joined/{attempt}/{rank}", "1")
    return attempt


def _announce_attempt(store: dist.Store, size: int, timeout: timedelta) -> str:
    """Answer each rank's latest question with a new name, until all have joined under it."""
    attempt, waiting, deadline = uuid.uuid4().hex, list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while waiting := [rank for rank in waiting if not store.check([f"joined/{attempt}/{rank}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"{len(waiting)} of {size} ranks never joined, such as rank {waiting[0]}. See its log.")
        for key in (f"question/{rank}" for rank in waiting):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", attempt)
        time.sleep(_POLL_SECONDS)
    return attempt
