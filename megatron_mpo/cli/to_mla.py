"""Convert a Hugging Face model to multi-head latent attention (MLA). Calibrate on examples like those it will serve."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.cli.options import CALIBRATION_OPTIONS, ConfigParser, bounded, inference_helps, refuse_several_ranks
from megatron_mpo.errors import UserError


def run(arguments: Sequence[str]) -> None:
    parser = ConfigParser(
        "convert-checkpoint to-mla", __doc__, only=CALIBRATION_OPTIONS, helps=inference_helps("The model to convert")
    )
    add, count = parser.add_argument, bounded(int, 1)
    add("--hf-path", metavar="DIR", help="The model to convert. --pretrained-checkpoint is another name for it.")
    add("--output", required=True, type=Path, metavar="DIR", help="A new folder for the converted model.")
    add(
        "--kv-lora-rank",
        type=count,
        metavar="N",
        help="Size of the KV latent. By default it halves transformers' KV cache. vLLM's shrinks only at lower ranks.",
    )
    add(
        "--rope-pairs",
        type=count,
        metavar="N",
        help="Pairs of coordinates in each key/value head that keep RoPE. (default: 8)",
    )
    add(
        "--samples",
        type=count,
        default=256,
        metavar="N",
        help="Maximum number of examples to calibrate on. (default: 256)",
    )
    add(
        "--balance",
        action=argparse.BooleanOptionalAction,
        help="Scale keys to the magnitude of values before compressing both. By default on if the model has a QK norm.",
    )
    cfg, parsed = parser.parse_config(arguments)
    refuse_several_ranks("to-mla")
    if bool(parsed.hf_path) == bool(cfg.checkpoint.pretrained_checkpoint):
        raise UserError("Name the model to convert once, with --hf-path.")
    cfg.checkpoint.pretrained_checkpoint = parsed.hf_path or cfg.checkpoint.pretrained_checkpoint
    from megatron_mpo.jobs.to_mla import to_mla

    sizes = {"pairs": parsed.rope_pairs, "rank": parsed.kv_lora_rank, "balance": parsed.balance}
    to_mla(cfg, parsed.output, samples=parsed.samples, **sizes)
