"""Run a function on several ranks, as torchrun would, over loopback and with a time-out."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_mpo import UserError
from megatron_mpo.compat import Platform, prepare_megatron

ROOT = Path(__file__).parents[2]
_RESERVED = []
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Outcome:
    value: object = None
    error: str | None = None  # a UserError's message
    crash: str | None = None  # any other exception, or death
    output: str = ""


def free_port():
    """A port that stays reserved for a server which sets SO_REUSEADDR, as torch's and uvicorn's do."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))  # bound and not listening, so the system gives the port to no one else
    _RESERVED.append(holder)
    if len(_RESERVED) > 16:
        _RESERVED.pop(0).close()
    return holder.getsockname()[1]


def _rank_main(rank, world, environment, folder, function, arguments):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world))
    torch.set_num_threads(1)
    log = (folder / f"{rank}.log").open("w")
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    faulthandler.register(signal.SIGUSR1, log, chain=False)
    if 0 < torch.cuda.device_count() < world:  # NCCL lets ranks share a card if it takes them for separate hosts
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
    try:
        if torch.cuda.is_available():
            prepare_megatron(Platform.detect())
        outcome = Outcome(value=function(*arguments))
    except UserError as error:
        outcome = Outcome(error=str(error))
    except BaseException:
        outcome = Outcome(crash=traceback.format_exc())
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))


def outcomes(world, function, *arguments, timeout=120):
    """What became of each rank. Ranks still running at the time-out are a failure."""
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, world, environment, folder, function, arguments))
            for rank in range(world)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
            for rank in hung:
                os.kill(processes[rank].pid, signal.SIGUSR1)  # it logs where it is
                time.sleep(0.2)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        results = []
        for rank, process in enumerate(processes):
            path = folder / f"{rank}.pickle"
            result = pickle.loads(path.read_bytes()) if path.exists() else Outcome(crash=f"exit {process.exitcode}")
            with contextlib.suppress(FileNotFoundError):
                result.output = (folder / f"{rank}.log").read_text()
            results.append(result)
    assert not hung, f"ranks {hung} hung\n" + "\n".join(f"{r.crash}\n{r.output}" for r in results)
    return results


def on_ranks(world, function, *arguments, timeout=120):
    """Each rank's return value. A UserError must be the same on all ranks, and is raised here."""
    results = outcomes(world, function, *arguments, timeout=timeout)
    print(results[0].output)
    crashes = [f"rank {rank}: {r.crash}\n{r.output}" for rank, r in enumerate(results) if r.crash]
    assert not crashes, "\n".join([*crashes, *(r.error for r in results if r.error)])
    errors = {result.error for result in results}
    assert len(errors) == 1, f"the ranks disagree: {errors}"
    if error := errors.pop():
        raise UserError(error)
    return [result.value for result in results]


def torchrun_command(*arguments, ranks=2, launcher=()):
    address = launcher or ("--master-addr", "127.0.0.1", "--master-port", free_port())
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *arguments]
    return [str(word) for word in command]


def run_command(command, timeout=300):
    return subprocess.run([str(word) for word in command], cwd=ROOT, capture_output=True, text=True, timeout=timeout)
