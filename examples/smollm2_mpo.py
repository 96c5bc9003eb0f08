"""MPO on real weights, from Python: teach SmolLM2-135M-Instruct to say which of two numbers is the larger.

Run it with `python -m examples.smollm2_mpo [FOLDER]`. It downloads 270 MB, and takes minutes on two cores.
"""

import itertools
import random
from pathlib import Path

from examples.commands import SMOLLM2, new_folder, write_rows
from examples.judge import Judge
from megatron_mpo import train
from megatron_mpo.recipes import mpo_config

HELD_OUT_PAIRS = 100


def make_rows() -> list[dict[str, str]]:
    """No two numbers are compared twice, so the held-out questions are new."""
    rng = random.Random(0)
    rows = []
    for smaller, larger in rng.sample(list(itertools.combinations(range(10, 100), 2)), 1000):
        question = "Which is larger, {} or {}?".format(*rng.sample([smaller, larger], 2))
        rows.append({"question": question, "chosen": f"{larger} is larger.", "rejected": f"{smaller} is larger."})
    return rows


def main(folder: Path) -> None:
    rows = make_rows()
    held_out = rows[:HELD_OUT_PAIRS]
    write_rows(folder / "pairs.jsonl", rows[HELD_OUT_PAIRS:])

    cfg = mpo_config()
    cfg.checkpoint.pretrained_checkpoint = SMOLLM2
    cfg.checkpoint.export_hf = str(folder / "export")
    cfg.dataset.data_path = [str(folder / "pairs.jsonl")]
    cfg.train.global_batch_size = 8
    cfg.train.train_iters = 20
    cfg.optimizer.lr = 1e-5
    cfg.logger.log_interval = 5
    train(cfg)

    for name, judge in (("Before", Judge(SMOLLM2)), ("After", Judge(folder / "export"))):
        right = sum(judge.prefers(row["question"], row["chosen"], row["rejected"]) for row in held_out)
        print(f"\n{name}: the right answer is the likelier in {right} of {len(held_out)} held-out pairs.")
        for question in (held_out[0]["question"], "What is the capital of France?", "Why do leaves fall in autumn?"):
            print(f"  {question} {judge.answer(question, tokens=32)!r}")


if __name__ == "__main__":
    main(new_folder("smollm2"))
