"""The `megatron-mpo` command line. Each command is a module with a `run(arguments)` function."""

import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence

from megatron_mpo.console import printable
from megatron_mpo.errors import RankError, UserError
from megatron_mpo.versions import check_versions

COMMANDS = {
    "train": "Train with preference losses (MPO, DPO and others), SFT, GRPO or distillation, or train a draft model.",
    "eval": "Score a checkpoint, an export or an adapter on held-out examples, overall and example by example.",
    "check-data": "Check the examples and report on them, before a run.",
    "convert-checkpoint": "Convert between Hugging Face folders and Megatron checkpoints, or verify one.",
    "eval-draft": "Measure a draft model's accepted length and speed-up in speculative decoding.",
    "quantize": "Quantize a trained model to FP8 or INT8, for vLLM.",
    "sample-rollouts": "Generate responses with transformers or a server, and compute their rewards.",
    "build-pairs": "Build preference pairs from rollouts.",
    "recipes": "List the recipes.",
    "plan": "Suggest parallel layouts for a model and a number of GPUs.",
    "cache": "Show the size of the data cache, and prune it.",
    "report": "Plot the metrics of runs, or write a page with their results and worst examples.",
}
_SECONDS_FOR_FIRST_RANK = 20


def main(argv: Sequence[str] | None = None) -> None:
    """Run `megatron-mpo COMMAND ...`. A `UserError` ends the process with its message and no traceback."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: megatron-mpo COMMAND [--help] ...\n")
            print("\n".join(f"  {name:<20}{text}" for name, text in COMMANDS.items()))
        elif (name := command.replace("_", "-")) in COMMANDS:
            check_versions()
            importlib.import_module(f"{__name__}.{name.replace('-', '_')}").run(arguments)
        else:
            raise UserError(f"There is no command {command}. The commands are {', '.join(COMMANDS)}.")
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0" and not isinstance(error, RankError):
            # Print the error only once: the first rank usually has it too, and torchrun kills this one when it exits.
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
