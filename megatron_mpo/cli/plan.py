"""Suggest parallel layouts for a recipe or a model on a number of GPUs. The memory figures are estimates."""

import argparse
from collections.abc import Sequence

from megatron_mpo.cli.options import TRAINING_OPTIONS, ConfigParser, bounded
from megatron_mpo.errors import UserError
from megatron_mpo.recipes.qwen3_vl import GPU_COUNTS


def add_estimate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("estimates", "What the estimate of GPU memory assumes.").add_argument
    add(
        "--world-size",
        "--gpus",
        "--cards",
        type=bounded(int, 1),
        metavar="N",
        help="GPUs to plan for. By default the number that the recipe was made for.",
    )
    add(
        "--gpu-memory-gb",
        "--card-gb",
        type=bounded(float, 1),
        metavar="X",
        help="Each GPU's memory in GiB. (default: 80)",
    )
    add(
        "--example-tokens",
        "--row-tokens",
        type=bounded(int, 1),
        metavar="N",
        help="Tokens in a typical example, to count micro-batches for the pipeline bubble. (default: 1500)",
    )


def estimate_options(parsed: argparse.Namespace) -> dict[str, int]:
    return {"gpu_gib": parsed.gpu_memory_gb or 80, "example_tokens": parsed.example_tokens or 1500}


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
