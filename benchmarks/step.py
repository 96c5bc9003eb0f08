"""Benchmark a whole MPO step, with a live reference and a trainable vision encoder, against TRL's DPOTrainer.

MFU is relative to this machine's measured GEMM rate, not to its nominal peak. Run it with `python -m benchmarks.step`.
"""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import harness, workloads
from benchmarks.contenders import compare, ours
from benchmarks.harness import DEVICE
from benchmarks.workloads import Lengths, Workload


def run_all(checkpoint: Path, *, pairs: int, steps: int, dtype: torch.dtype, scale: int = 1) -> Iterator[str]:
    """Yield the table of each workload. `scale` divides every length, for a rehearsal."""

    def workload(name: str, count: int, lengths: Lengths) -> Workload:
        data = workloads.make_pairs(checkpoint.parent / f"{name}.jsonl", count * steps, lengths.divided_by(scale))
        return Workload(checkpoint, data, count, steps, dtype)

    on_gpu = DEVICE.type == "cuda"
    # A GPU needs long micro-batches to stay busy. A CPU is as fast on short ones, which take less memory.
    length = {"seq_length": workloads.GPU_SEQ_LENGTH if on_gpu else workloads.CPU_SEQ_LENGTH}
    sizes = (4, 8) if on_gpu else (1, pairs)
    unshared = {"seq_length": max(length["seq_length"], 2 * workloads.CPU_SEQ_LENGTH), "share_prompt": False}
    generic = {"ours, --engine transformers": {"seq_length": unshared["seq_length"], "engine": "transformers"}}
    variants = {"ours": length, "ours, --no-share-prompt": unshared} | generic
    images, text = workload("images", pairs, Lengths()), workload("text", 10 * pairs, Lengths(None, (20, 40)))
    short = 704 if on_gpu else 2048  # with ten times that, the 2B model still fits in 80 GB
    micro_batches = {"ours": {"seq_length": short}, "ours, micro-batches ten times as long": {"seq_length": 10 * short}}
    # The first run with the cache fills it, which is not timed. Its peak would count, so the second is the one shown.
    harness.isolated(ours, images, length | {"reference": "cache"})
    variants |= {"ours, warm --reference cache": length | {"reference": "cache"}}
    variants |= {"ours, LoRA on every linear layer": length | {"lora_rank": 16, "lora_targets": ["all-linear"]}}
    yield compare("an image in every prompt", images, variants, sizes)
    few = dataclasses.replace(text, batch_size=pairs)
    yield compare("text, with short prompts", few, {"ours": length} | generic, (8, 16) if on_gpu else sizes)
    yield compare("text, by micro-batch length", dataclasses.replace(text, steps=2), micro_batches, ())


if __name__ == "__main__":
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        shape, size = ("2B", {"pairs": 32, "steps": 6, "dtype": torch.bfloat16})
        if DEVICE.type == "cpu":
            shape, size = ("small", {"pairs": 4, "steps": 3, "dtype": torch.float32})
        list(run_all(workloads.make_checkpoint(Path(scratch) / "model", shape, size["dtype"]), **size))
