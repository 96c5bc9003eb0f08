"""Benchmark steps in which examples share prompts, as MMPR's pairs and GRPO's groups do, against TRL.

The reference is live and the vision encoder trains. Run it with `python -m benchmarks.sharing`.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import transformers

from benchmarks import harness, workloads
from benchmarks.contenders import GROUP, compare
from benchmarks.harness import DEVICE
from benchmarks.workloads import ANSWERS, Lengths, Workload

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = ("small", "Qwen3.5", "SmolVLM")
ROWS = (*map(str, ANSWERS), "grpo")


def run_all(
    model: str,
    checkpoint: Path,
    *,
    pairs: int,
    steps: int,
    dtype: torch.dtype,
    scale: int = 1,
    rows: Sequence[str] = ROWS,
) -> Iterator[str]:
    """Yield a table for each number of pairs a prompt, and one for GRPO. `scale` divides every length, for a rehearsal.

    A step has `pairs` pairs, or one prompt's if those are more. A step of GRPO has as many responses.
    """
    lengths, on_gpu = Lengths().divided_by(scale), DEVICE.type == "cuda"
    variants = {"ours": {"seq_length": workloads.GPU_SEQ_LENGTH if on_gpu else workloads.CPU_SEQ_LENGTH}}
    sizes = (4,) if on_gpu else (1,)  # TRL's fastest in benchmarks.step on a CPU
    for per_prompt, (chosen, rejected) in ANSWERS.items():
        if str(per_prompt) not in rows:
            continue
        count = max(pairs, per_prompt)
        own_steps = min(steps, max(2, steps * pairs // count))  # longer steps, and fewer of them
        data = checkpoint.parent / f"{model}-{per_prompt}.jsonl"
        workloads.make_pairs(data, count * own_steps, lengths, per_prompt=per_prompt)
        title = f"{model}; pairs a prompt: {per_prompt}, of {chosen} chosen and {rejected} rejected"
        yield compare(title, Workload(checkpoint, data, count, own_steps, dtype), variants, sizes)
    if "grpo" not in rows:
        return
    count, data = max(1, 2 * pairs // GROUP), checkpoint.parent / f"{model}-groups.jsonl"
    workloads.make_groups(data, count * steps, lengths, size=GROUP, checkpoint=checkpoint)
    work = Workload(checkpoint, data, count, steps, dtype, recipe="grpo")
    yield compare(f"{model}; GRPO in groups of {GROUP}", work, variants, sizes)


def smolvlm_with_one_tile(folder: Path) -> Path:
    """The released weights. With its processor's 17 tiles an image, TRL would take hours on a CPU."""
    transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 512}).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="numbers of pairs a prompt, and grpo")
    parser.add_argument("--steps", type=int, default=4, help="of a random model. The first of several is not timed")
    options = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            if name == "SmolVLM":
                checkpoint, pairs, steps = smolvlm_with_one_tile(Path(scratch) / name), 2, 1
            else:
                checkpoint = workloads.make_checkpoint(Path(scratch) / name, name, torch.float32)
                pairs, steps = 4, options.steps
            list(run_all(name, checkpoint, pairs=pairs, steps=steps, dtype=torch.float32, rows=options.rows))
