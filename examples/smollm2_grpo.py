"""Online GRPO on real weights: reward SmolLM2-135M-Instruct for naming the larger of two numbers, and nothing else.

Run it with `python -m examples.smollm2_grpo [FOLDER]`. It downloads 270 MB, and takes minutes on two cores.
"""

import itertools
import random
from pathlib import Path

from examples.commands import SMOLLM2, new_folder, run, write_jsonl

HELD_OUT = 64


def main(folder: Path) -> None:
    rng = random.Random(0)
    question = "Which is larger, {} or {}? Answer with the number only."
    prompts = [
        {"question": question.format(*rng.sample(numbers, 2)), "answer": max(numbers)}
        for numbers in rng.sample(list(itertools.combinations(range(10, 100), 2)), 400)
    ]
    run(
        "train",
        recipe="grpo_online",
        pretrained_checkpoint=SMOLLM2,
        data_path=write_jsonl(folder / "prompts.jsonl", prompts[HELD_OUT:]),
        valid_data_path=write_jsonl(folder / "held_out.jsonl", prompts[:HELD_OUT]),
        system_prompt="Be brief.",
        max_new_tokens=6,
        seq_length=2048,
        global_batch_size=4,
        train_iters=24,
        lr=1e-5,
        eval_at_start=True,
        eval_interval=12,
        save=folder / "run",
    )


if __name__ == "__main__":
    main(new_folder("smollm2-grpo"))
