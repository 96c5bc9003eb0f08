"""What the examples share: a folder to work in, and the package's commands called from Python."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_mpo.cli import main

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def new_folder(prefix: str) -> Path:
    """The folder named on the command line, or a new one under runs/."""
    if len(sys.argv) > 1:
        Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
        return Path(sys.argv[1])
    return folder_under_runs(prefix)


def folder_under_runs(prefix: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(os.path.relpath(tempfile.mkdtemp(prefix=f"{prefix}-", dir="runs")))


def folder_and_seeds(prefix: str, description: str | None) -> tuple[Path, list[int]]:
    """Read a command line of the form `[FOLDER] [--seeds 0 1 2]`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    return arguments.folder or folder_under_runs(prefix), arguments.seeds


def run(command: str, **options: Any) -> None:
    """Show a `megatron-mpo` command line, and carry it out. Each keyword is a flag, and True is one with no value."""
    words = [*command.split(), *_flags(options)]
    print("\n$ megatron-mpo", shlex.join(words), flush=True)
    main(words)


def torchrun(**options: Any) -> None:
    """Train on two CPU ranks over loopback, with keywords as `run` takes them. So it needs no GPU, or only one."""
    arguments = [os.path.relpath(Path(__file__).parents[1] / "tools/pretrain_mpo.py"), *_flags(options)]
    print("$ torchrun --nproc-per-node 2", shlex.join(arguments), end="\n\n", flush=True)
    launcher = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), *arguments]
    subprocess.run(command, env=environment, check=True)


def _flags(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        values = value if isinstance(value, list) else [value]
        words += ["--" + name.replace("_", "-"), *(str(each) for each in values if each is not True)]
    return words


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
