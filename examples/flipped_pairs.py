"""Flip 5% of the demo's pairs, train on them all, and count the flipped ones among the report's worst pairs.

Run it with `python -m examples.flipped_pairs [FOLDER]`. Nothing is downloaded.
"""

import random
import re
from pathlib import Path

from examples import demo, pictures
from examples.commands import new_folder, read_jsonl, run, write_jsonl

FLIPPED = demo.TRAINING_PAIRS // 20
FLIPPED_LINES = frozenset(random.Random(0).sample(range(1, demo.TRAINING_PAIRS + 1), FLIPPED))


def write_data(folder: Path) -> None:
    pictures.write_set(folder, "train", demo.TRAINING_PAIRS, seed=0)
    pictures.write_set(folder, "held_out", demo.HELD_OUT_PAIRS, seed=1)
    pairs = read_jsonl(path := folder / "annotations/train.jsonl")
    for pair in (pairs[line - 1] for line in FLIPPED_LINES):
        pair["chosen"], pair["rejected"] = pair["rejected"], pair["chosen"]
    write_jsonl(path, pairs)


def train(folder: Path) -> None:
    run(
        "train",
        recipe="mpo",
        pretrained_checkpoint=demo.make_checkpoint(folder / "start"),
        data_path=folder / "data/train.json",
        valid_data_path=folder / "data/held_out.json",
        global_batch_size=32,
        train_iters=300,
        lr=1e-3,
        eval_interval=100,
        log_interval=20,
        data_cache_path=folder / "cache",
        save=folder / "run",
    )


def find_flipped(folder: Path) -> None:
    run(
        "eval",
        recipe="mpo",
        pretrained_checkpoint=folder / "run",
        reference_checkpoint=folder / "start",
        valid_data_path=folder / "data/train.json",
        valid_shares="prompts",
        data_cache_path=folder / "cache",
        output=folder / "eval",
    )
    run("report", html=[folder / "run", folder / "eval"], output=folder / "report.html")
    ranked = sorted(read_jsonl(folder / "eval/examples.jsonl"), key=lambda example: example["rewards/margins"])
    on_page = re.findall(r"train\.jsonl:(\d+)", (folder / "report.html").read_text(encoding="utf-8"))
    found = {"lowest margins": [each["line"] for each in ranked[:FLIPPED]], "pairs on the page": [*map(int, on_page)]}
    for what, lines in found.items():
        flipped = len(FLIPPED_LINES.intersection(lines))
        print(f"Of the {len(lines)} {what}, {flipped} were flipped: a precision of {flipped / len(lines):.1%}")


if __name__ == "__main__":
    folder = new_folder("flipped")
    write_data(folder / "data")
    train(folder)
    find_flipped(folder)
