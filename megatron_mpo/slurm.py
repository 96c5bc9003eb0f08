"""Let the tasks of Slurm's `srun` form one job, by giving each the variables that torchrun would."""

import os
import re
from collections.abc import Mapping

from megatron_mpo.errors import UserError


def adopt_slurm_variables() -> None:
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
