"""The commands: a module each, with a `run(arguments)`."""

import importlib
import os
import sys
import time
from collections.abc import Sequence

from megatron_mpo.errors import UserError

COMMANDS = {
    "train": "Train with MPO, DPO, another preference loss, SFT, GRPO or distillation, or train a draft.",
    "check-data": "Check rows and report on them, before a run.",
    "convert-checkpoint": "Convert between Hugging Face folders and Megatron checkpoints, or verify one.",
    "eval-draft": "Measure a speculative draft against its target.",
    "quantize": "Quantize a trained model to FP8 or INT8, for vLLM.",
    "sample-rollouts": "Sample and score answers, from transformers or a server.",
    "build-pairs": "Make preference pairs of rollouts.",
    "recipes": "List the recipes.",
    "plan": "Suggest layouts for a model and a number of cards.",
    "report": "Draw the curves of one or several runs.",
}
_SECONDS_FOR_FIRST_RANK = 20


def main(argv: Sequence[str] | None = None) -> None:
    """Run `megatron-mpo COMMAND ...`. A `UserError` ends the process with its message alone."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: megatron-mpo COMMAND [--help] ...\n")
            print("\n".join(f"  {name:<20}{text}" for name, text in COMMANDS.items()))
        elif (name := command.replace("_", "-")) in COMMANDS:
            importlib.import_module(f"{__name__}.{name.replace('-', '_')}").run(arguments)
        else:
            raise UserError(f"There is no command {command}. The commands are {', '.join(COMMANDS)}.")
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first rank usually has the same message, and torchrun ends this one once that has left.
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        sys.exit(f"error: {error}")
