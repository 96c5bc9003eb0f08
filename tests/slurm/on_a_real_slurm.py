"""The example script under a real Slurm of one node on loopback. Only `make test-slurm` runs it."""

import getpass
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import rows, runs
from tests.support.ranks import ROOT, free_port

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmctldPort={controller}
SlurmdPort={node}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=3,bf_interval=3
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


def wait_until(is_done, seconds, explain):
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline, explain()
        time.sleep(1)


@pytest.fixture(scope="module")
def slurm():
    """A function that runs one of Slurm's commands."""
    assert all(map(shutil.which, ("munged", "slurmctld", "slurmd"))), "Install Debian's slurm-wlm and munge."
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        ports = {"controller": free_port(), "node": free_port()}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, user=getpass.getuser(), **ports))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # it goes unused, and v2 would want systemd
        for name in ("state", "spool"):
            (folder / name).mkdir()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}

        def run(*command, **more):
            settings = environment | {key: str(value) for key, value in more.items()}
            done = subprocess.run(
                list(map(str, command)), env=settings, cwd=ROOT, capture_output=True, text=True, timeout=60
            )
            return done.stdout + done.stderr

        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        munge = ["munged", "--foreground", "--force", *(f"--{flag}={folder / file}" for flag, file in files.items())]
        daemons = []
        with (folder / "log").open("w") as log:
            try:
                for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
                    daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
                    time.sleep(1)
                wait_until(lambda: "idle" in run("sinfo"), 30, (folder / "log").read_text)
                yield run
                run("scancel", "--partition=all")
            finally:
                for daemon in reversed(daemons):
                    daemon.terminate()
                    daemon.wait(30)


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_the_script_saves_before_its_time_limit_and_requeues_itself(launcher, slurm, checkpoint, tmp_path):
    data, log = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [1, 0] * 4)), tmp_path / "log"
    script = tmp_path / "slurm.sbatch"  # without the GPUs, which this node lacks
    script.write_text((ROOT / "examples/launch/slurm.sbatch").read_text().replace("--gpus-per-node=8", ""))
    # Slurm may signal up to a minute early, so this comes between 60 and 120 seconds in.
    job = ["--nodes=1", "--ntasks-per-node=2", "--time=5", "--signal=TERM@180", f"--output={log}"]
    options = ["--train-iters=100000", "--global-batch-size=2", "--num-workers=1"]
    options += ["--tensor-model-parallel-size=1", "--expert-model-parallel-size=1", "--log-interval=10"]
    settings = {"MODEL": checkpoint("qwen3_vl_moe"), "DATA": data, "OUT": tmp_path, "GPUS": 2, "PORT": free_port()}
    settings |= {"LAUNCHER": launcher, "PET_LOCAL_ADDR": "127.0.0.1"}
    number = slurm("sbatch", "--parsable", *job, script, *options, **settings).strip()

    def said():
        return log.read_text() if log.exists() else slurm("scontrol", "show", "job", number) + number

    try:
        wait_until(lambda: "\nstep " in said().partition("Resume   from")[2], 400, said)
        assert "Restarts=1" in slurm("scontrol", "show", "job", number)
    finally:
        slurm("scancel", number)
        wait_until(lambda: not slurm("squeue", "--noheader").strip(), 100, said)
    assert said().count("2 x CPU over gloo") == 2 and "Stopped by SIGTERM" in said().partition("Resume   from")[0]
    steps = [line["step"] for line in runs.steps_of(tmp_path / "run")]
    assert steps == list(range(1, len(steps) + 1))
