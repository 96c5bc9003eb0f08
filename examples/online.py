"""Online training on the demo's pictures: GRPO, MPO and distillation each improve the answers of a model after SFT.

Run it with `python -m examples.online [FOLDER] [--seeds 0 1 2 3 4]`. Nothing is downloaded. It runs the demo first, for
its teacher, unless FOLDER is one that the demo filled.
"""

from pathlib import Path
from typing import Any

from examples import demo, pictures
from examples.commands import folder_and_seeds, read_jsonl, run

RECIPES = ("grpo_online", "mpo_online", "distill_online")
HELD_OUT = 240
REWARD = {"rewards": "answer", "answer_column": "chosen", "max_new_tokens": 6}
SIZES = {"global_batch_size": 16, "train_iters": 60, "lr": 3e-4}


def prepare(folder: Path) -> None:
    """Write the prompts, and a model to start from: a short SFT teaches it the form of an answer, and little more."""
    for seed, (name, count) in enumerate({"first": 600, "prompts": 960, "held_out": HELD_OUT}.items(), start=10):
        pictures.write_set(folder / "data", name, count, seed=seed)
    run(
        "train",
        recipe="sft",
        pretrained_checkpoint=demo.make_checkpoint(folder / "random"),
        data_path=folder / "data/first.json",
        global_batch_size=16,
        train_iters=60,
        lr=1e-3,
        lr_decay_style="constant",
        lr_warmup_iters=5,
        log_interval=100,
        export_hf=folder / "sft",
    )


def train(folder: Path, recipe: str, seed: int, **options: Any) -> list[float]:
    """Train online, and return the accuracy of the greedy answers to the held-out prompts at each evaluation."""
    save = folder / f"{recipe}-{seed}"
    run(
        "train",
        recipe=recipe,
        pretrained_checkpoint=folder / "sft",
        data_path=folder / "data/prompts.json",
        valid_data_path=folder / "data/held_out.json",
        seed=seed,
        log_interval=10,
        save=save,
        **REWARD | SIZES | options,
    )
    return [line["eval/generated/accuracy"] for line in read_jsonl(save / "metrics.jsonl") if "eval/step" in line]


def main(folder: Path, seeds: list[int]) -> None:
    if not (folder / "export").is_dir():
        demo.main(folder)
    prepare(folder / "online")
    lines = []
    for recipe in RECIPES:
        teacher = {"teacher_checkpoint": folder / "export"} if recipe == "distill_online" else {}
        results = [train(folder / "online", recipe, seed, eval_at_start=seed == seeds[0], **teacher) for seed in seeds]
        lines.append(f"  {recipe:<15}{results[0][0]:7.1%} ->" + "".join(f"{each[-1]:7.1%}" for each in results))
    print(
        f"\nRight greedy answers on {HELD_OUT} held-out pictures, before and after each seed's run:", *lines, sep="\n"
    )


if __name__ == "__main__":
    main(*folder_and_seeds("online", __doc__))
