"""What the examples share: a folder to work in, and the package's commands called from Python."""

import json
import os
import shlex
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
    Path("runs").mkdir(exist_ok=True)
    return Path(os.path.relpath(tempfile.mkdtemp(prefix=f"{prefix}-", dir="runs")))


def run(command: str, **options: Any) -> None:
    """Show a `megatron-mpo` command line, and carry it out. Each keyword is a flag, and True is one with no value."""
    words = command.split()
    for name, value in options.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += ["--" + name.replace("_", "-"), *map(str, values)]
    print("\n$ megatron-mpo", shlex.join(words), flush=True)
    main(words)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
