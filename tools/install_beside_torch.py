"""Install this checkout with pyproject.toml's dependencies, and leave a container's own torch and Triton alone."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROVIDED = ("torch", "triton")
NEEDING_TORCH = ("accelerate", "megatron-core")  # pip would replace a pre-release of torch to satisfy them


def install_lines() -> list[list[str]]:
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    by_name = {re.split(r"[^\w-]", each)[0]: each for each in listed}
    others = [each for name, each in by_name.items() if name not in PROVIDED + NEEDING_TORCH]
    return [others, ["--no-deps", str(ROOT), *(by_name[name] for name in NEEDING_TORCH)]]


if __name__ == "__main__":
    for line in install_lines():
        subprocess.run([sys.executable, "-m", "pip", "install", *line], check=True)
