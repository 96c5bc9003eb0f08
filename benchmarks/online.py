"""Benchmark a step of online GRPO against TRL's GRPOTrainer. Each samples for itself, on transformers' model.

The model and the images are those of `benchmarks.step`. Run it with `python -m benchmarks.online`.
"""

import argparse
import importlib.metadata
import shutil
import tempfile
from pathlib import Path

import torch

from benchmarks import calling, harness, workloads
from benchmarks.contenders import GROUP, NEW_TOKENS, ours, theirs
from benchmarks.harness import DEVICE
from benchmarks.workloads import Lengths, Workload

PROMPTS = 2


def run(checkpoint: Path, *, steps: int, dtype: torch.dtype, has_tools: bool) -> str:
    on_gpu = DEVICE.type == "cuda"
    data = workloads.make_prompts(checkpoint.parent / "prompts.jsonl", PROMPTS * steps, Lengths())
    work = Workload(checkpoint, data, PROMPTS, steps, dtype, recipe="grpo_online", has_tools=has_tools)
    room = 8192 if has_tools else 2048
    # A micro-batch has room for a whole group.
    results = {
        "TRL": harness.isolated(theirs, work, 4 if on_gpu else 1),
        "ours": harness.isolated(ours, work, {"seq_length": workloads.GPU_SEQ_LENGTH if on_gpu else room}),
    }
    lengths = (each.first_step["completions/mean_length"] for each in results.values())
    harness.check("The responses' mean length", *lengths, tolerance=0.1)  # they draw different samples
    if has_tools:
        harness.check("The calls", *(each.first_step["tools/call_frequency"] for each in results.values()), tolerance=0)
    times = {name: (each.sampling, each.seconds - each.sampling, each.seconds) for name, each in results.items()}
    rows = [[name, *(f"{part:.2f}" for part in times[name]), f"{each.memory:,.0f}"] for name, each in results.items()]
    rows.append(["Speed-up", *(f"{slow / fast:.2f}" for slow, fast in zip(*times.values(), strict=True)), ""])
    turns = f"{calling.TURNS} turns of {calling.TURN_TOKENS} tokens" if has_tools else f"{NEW_TOKENS} new tokens"
    title = f"Seconds a step of online GRPO: {PROMPTS} prompts, groups of {GROUP}, {turns}"
    return harness.table(title, ["", "Sampling", "Training", "Whole step", "Peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="the first of several is not timed")
    parser.add_argument("--turns", type=int, nargs="+", choices=(1, calling.TURNS), default=(1, calling.TURNS))
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        shape, dtype = ("2B", torch.bfloat16) if DEVICE.type == "cuda" else ("small", torch.float32)
        checkpoint = workloads.make_checkpoint(Path(scratch) / "model", shape, dtype)
        for turns in sorted(arguments.turns):
            if turns > 1:  # TRL parses calls only under a template that it knows
                template = importlib.metadata.distribution("trl").locate_file("trl/chat_templates/qwen3_vl.jinja")
                shutil.copy(str(template), checkpoint / "chat_template.jinja")
            run(checkpoint, steps=arguments.steps, dtype=dtype, has_tools=turns > 1)
