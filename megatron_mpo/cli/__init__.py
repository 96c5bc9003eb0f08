"""The `megatron-mpo` command line. Each command is a subclass of `Command`."""

import os
import signal
import sys
import time
from collections.abc import Sequence

from megatron_mpo.cli import inference, runs
from megatron_mpo.cli.command import Command
from megatron_mpo.console import printable
from megatron_mpo.errors import RankError, UserError
from megatron_mpo.versions import check_versions

_SUMMARIES: dict[type[Command], str] = {
    runs.Train: "Train with preference losses (MPO, DPO and others), SFT, GRPO or distillation, or train a draft.",
    runs.Eval: "Score a checkpoint, an export or an adapter on held-out examples, overall and example by example.",
    runs.CheckData: "Check the examples and report on them, before a run.",
    inference.ConvertCheckpoint: "Convert between Hugging Face folders and Megatron checkpoints, or verify one.",
    inference.EvalDraft: "Measure a draft model's accepted length and speed-up in speculative decoding.",
    inference.Quantize: "Quantize a trained model to FP8 or INT8, for vLLM.",
    inference.SampleRollouts: "Generate responses with transformers or a server, and compute their rewards.",
    inference.ScoreRollouts: "Give stored rollouts new rewards, such as a judge's.",
    inference.BuildPairs: "Build preference pairs from rollouts.",
    runs.Recipes: "List the recipes.",
    runs.Plan: "Suggest parallel layouts for a model and a number of GPUs.",
    runs.Cache: "Show the size of the data cache, and prune it.",
    runs.Report: "Plot the metrics of runs, or write a page with their results and worst examples.",
}
COMMANDS = {command.name: command for command in _SUMMARIES}
_SECONDS_FOR_FIRST_RANK = 20


def main(argv: Sequence[str] | None = None) -> None:
    """Run `megatron-mpo COMMAND ...`. A `UserError` ends the process with its message and no traceback."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: megatron-mpo COMMAND [--help] ...\n")
            print("\n".join(f"  {each.name:<20}{text}" for each, text in _SUMMARIES.items()))
        elif (name := command.replace("_", "-")) in COMMANDS:
            check_versions()
            COMMANDS[name].main(arguments)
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
