"""Each script in examples/launch, on a tiny model. Slurm's commands and vLLM are stand-ins."""

import functools
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from examples import pictures
from tests.support import oracle, rows, runs
from tests.support.ranks import ROOT, free_port

TINY = ["--train-iters", "1", "--global-batch-size", "2", "--tensor-model-parallel-size", "1", "--num-workers", "1"]
STAND_INS = {
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "scontrol": "echo 127.0.0.1",
    "vllm": 'printf "%s\\n" "$@"',
}


@pytest.fixture
def launch(checkpoint, tmp_path):
    (tmp_path / "bin").mkdir()
    for name, line in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    port, data = free_port(), pictures.write_set(tmp_path, "set", 4, seed=0)
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {
        "PATH": path,
        "MODEL": checkpoint(),
        "DATA": data,
        "PROMPTS": data,
        "OUT": tmp_path / "out",
        "GPUS": 1,
        "TOKENS": 3,
    }
    settings |= {"PORT": port, "PET_MASTER_PORT": port, "PET_LOCAL_ADDR": "127.0.0.1"}
    settings |= {"SLURM_JOB_NODELIST": "x", "SLURM_NNODES": 1, "SLURM_JOB_ID": 1, "SLURM_CPUS_ON_NODE": 2}

    def run(script, *arguments, status=0, **more):
        environment = os.environ | {name: str(value) for name, value in (settings | more).items()}
        command = [ROOT / "examples/launch" / script, *arguments]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr
        return result.stdout

    return run


def test_mpo_on_mmpr_and_serving_its_export(launch, checkpoint, tmp_path):
    launch("mpo_mmpr.sh", *TINY)
    assert (tmp_path / "out/report.png").is_file()
    served = launch("serve_vllm.sh", MODEL=tmp_path / "out/export").splitlines()
    assert oracle.load_processor(tmp_path / "out/export").image_processor.size["longest_edge"] == 1280 * 32 * 32
    assert served[-2:] == ["--chat-template-content-format", "openai"]
    assert launch("serve_vllm.sh", MODEL=checkpoint()).split()[-1] == "openai"  # it has no megatron_mpo.json
    (tmp_path / "megatron_mpo.json").write_text("{}")  # as a text model's has no sizes
    assert launch("serve_vllm.sh", MODEL=tmp_path).split() == ["serve", str(tmp_path), "--host", "127.0.0.1"]


@pytest.mark.parametrize(
    ("script", "written", "printed"),
    [
        ("dpo_lora.sh", "adapter/adapter_config.json", "rank 16"),
        ("draft.sh", "export/config.json", "Accepted length"),
        ("mla.sh", "export/modeling_mla.py", "50.0% saved"),
        ("slurm.sbatch", "export/config.json", "Exported"),
    ],
)
@pytest.mark.slow_after(1)
def test_a_script_runs(script, written, printed, launch, tmp_path):
    assert printed in launch(script, *TINY)
    assert (tmp_path / "out" / written).is_file()


@pytest.mark.parametrize(("ending", "requeues"), [("", True), ("touch $OUT/run/failure.txt", False)])
def test_slurms_script_requeues_a_run_that_has_saved_unless_it_has_failed(ending, requeues, launch, tmp_path):
    saving = "mkdir -p $OUT/run; echo 7 > $OUT/run/latest_checkpointed_iteration.txt"
    (tmp_path / "bin/srun").write_text(f"#!/bin/sh\n{saving}\n{ending}\n")
    (tmp_path / "bin/scontrol").write_text('#!/bin/sh\necho "$@"\n')
    assert ("requeue 1" in launch("slurm.sbatch")) == requeues


@pytest.mark.parametrize(("gpus", "expected"), [("", "8"), ("4", "4")])
def test_the_gpu_count_comes_from_gpus(gpus, expected, launch, tmp_path):
    (tmp_path / "bin/torchrun").write_text('#!/bin/sh\necho "$2"\n')
    (tmp_path / "bin/torchrun").chmod(0o755)
    assert launch("video.sh", GPUS=gpus).strip() == expected


@pytest.mark.slow
def test_video(launch, tmp_path):
    frames = [rows.noise_image(tmp_path / f"{n}.png", (64, 64), n).name for n in range(4)]
    data = rows.write_jsonl(
        tmp_path / "a.jsonl", [{"video": frames, "question": "what", "chosen": "red", "rejected": "a"}]
    )
    assert "1 to score" in launch("video.sh", *TINY, DATA=data)


LISTENER = """
import os, signal, socket, sys, time
signal.signal(signal.SIGTERM, lambda *_: (print("vLLM ends", flush=True), os._exit(0)))
print(os.environ["VLLM_SERVER_DEV_MODE"], *sys.argv[1:], flush=True)
listener = socket.create_server(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])))
time.sleep(100)
"""


@pytest.mark.parametrize(
    ("trainer", "status"),
    [
        ("echo saved", 0),
        ("echo saved; exit 3", 3),
        ("trap 'sleep 1; echo saved; exit 143' TERM; kill $PPID; sleep 9 >&- 2>&- & wait", 143),
    ],
    ids=["ends", "fails", "is signalled"],
)
def test_one_script_starts_vllm_and_the_trainer_and_ends_vllm_last(trainer, status, launch, checkpoint, tmp_path):
    (tmp_path / "bin/vllm").write_text(f"#!{sys.executable}\n{LISTENER}")
    (tmp_path / "bin/torchrun").write_text(f'#!/bin/sh\necho "$@"; sleep 0.2; {trainer}\n')
    (tmp_path / "bin/torchrun").chmod(0o755)
    served, trained, *ending = launch("colocated.sh", MODEL=checkpoint("qwen3_vl_moe"), status=status).splitlines()
    assert served.startswith("1 serve") and {"--enable-sleep-mode", "--enable-return-routed-experts"} < {
        *served.split()
    }
    assert runs.parsed(trained.partition(" train ")[2]).weight_sync.server_sleep and ending == ["saved", "vLLM ends"]


@pytest.mark.parametrize(("launcher", "program"), [("torchrun", "torchrun"), ("srun", "python")])
def test_slurms_script_gives_srun_its_flags_and_downloads_nothing(launcher, program, launch, tmp_path):
    (tmp_path / "bin/srun").write_text('#!/bin/sh\necho "offline=$HF_HUB_OFFLINE $*"\n')
    flags = "--container-image=x.sqsh --container-mounts=/a:/a"
    line = launch("slurm.sbatch", SRUN_FLAGS=flags, LAUNCHER=launcher)
    assert line.startswith("offline=1 --ntasks") and f" {flags} {program} " in line and "--data-cache-path" not in line
    assert "--data-cache-path c --valid-data-path v " in launch("slurm.sbatch", CACHE="c", VALID="v")


def test_the_containers_install_lines_have_every_dependency_but_torch_and_triton():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    others, alone = runpy.run_path(ROOT / "tools/install_beside_torch.py")["install_lines"]()
    assert [each[:5] for each in listed if each not in others + alone] == ["torch", "trito"]
    assert alone[0] == "--no-deps" and "tools/install_beside_torch.py" in (ROOT / "Dockerfile").read_text()


def test_the_package_can_be_built_from_what_docker_is_sent(tmp_path):
    for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        copy = functools.partial(shutil.copytree, symlinks=True) if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, tmp_path / name)
    command = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", "built"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "built/megatron_mpo/recipes/__init__.py").is_file()
