"""The same as `megatron-mpo eval`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a checkout that is not installed

from megatron_mpo.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
