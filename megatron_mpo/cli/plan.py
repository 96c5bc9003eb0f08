"""Suggest parallel layouts for a recipe or a model on a number of GPUs. Every figure is an estimate.

With --data-path, the examples' lengths are read from the data, which is checked and cached as for a run.
"""

import argparse
from collections.abc import Sequence
from typing import Any

from megatron_mpo.cli.options import TRAINING_OPTIONS, ConfigParser, bounded
from megatron_mpo.config.gpus import GPUS
from megatron_mpo.errors import UserError
from megatron_mpo.recipes.released import GPU_COUNTS

DEFAULT_GPU = "H100"


def add_estimate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("estimates", "What the estimates of memory and time assume.").add_argument
    add(
        "--world-size",
        "--gpus",
        "--cards",
        type=bounded(int, 1),
        metavar="N",
        help="GPUs to plan for. By default the number that the recipe was made for.",
    )
    add("--gpu-type", choices=GPUS, help=f"The GPU to rank layouts for, and to fit them on. (default: {DEFAULT_GPU})")
    add(
        "--gpu-memory-gb",
        "--card-gb",
        type=bounded(float, 1),
        metavar="X",
        help="Each GPU's memory in GiB. By default that of --gpu-type.",
    )
    add(
        "--example-tokens",
        "--row-tokens",
        type=bounded(int, 1),
        metavar="N",
        help="Tokens in a typical example. By default `plan` reads them from --data-path, and otherwise takes 1500.",
    )


def estimate_options(parsed: argparse.Namespace) -> dict[str, Any]:
    gpu = GPUS[parsed.gpu_type or DEFAULT_GPU]
    return {"gpu": gpu, "gpu_gib": parsed.gpu_memory_gb or gpu.memory_gib, "example_tokens": parsed.example_tokens}


def run(arguments: Sequence[str]) -> None:
    parser = ConfigParser("plan", __doc__, only=TRAINING_OPTIONS)
    add_estimate_options(parser)
    parser.add_argument("--top", type=bounded(int, 1), default=5, metavar="N", help="Layouts to list. (default: 5)")
    cfg, parsed = parser.parse_config(arguments)
    if not (gpus := parsed.world_size or GPU_COUNTS.get(parsed.recipe)):
        raise UserError("Give the number of GPUs with --gpus.")
    from megatron_mpo.jobs.plan.report import suggest_layouts

    if harmless := cfg.command_line.harmless:
        print(f"No effect: {', '.join(harmless)}")
    print(*suggest_layouts(cfg, gpus=gpus, top=parsed.top, **estimate_options(parsed)), sep="\n")
