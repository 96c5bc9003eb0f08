"""One student learns both of the demo's questions, from two teachers that each know one.

Run it with `python -m examples.teachers [FOLDER] [--seeds 0 1 2]`. Nothing is downloaded.
"""

from pathlib import Path

from examples import online, pictures
from examples.commands import folder_and_seeds, read_jsonl, run, write_jsonl
from examples.reward_model import right_answers

TASKS = dict(zip(("colour", "size"), pictures.QUESTIONS, strict=True))
TEACHER = {"global_batch_size": 16, "train_iters": 120, "lr": 1e-3}


def of_task(folder: Path, name: str, task: str) -> Path:
    """Write the examples of a set that ask one of the questions. The file's name chooses their teacher."""
    examples = (
        each for each in read_jsonl(folder / f"data/annotations/{name}.jsonl") if TASKS[task] in each["question"]
    )
    return write_jsonl(folder / f"data/images/{name}/{task}.jsonl", examples)


def prepare(folder: Path) -> None:
    online.prepare(folder)
    pictures.write_set(folder / "data", "lessons", 2400, seed=20)
    for task in TASKS:
        files = {"data_path": of_task(folder, "lessons", task), "export_hf": folder / task}
        run("train", recipe="sft", pretrained_checkpoint=folder / "sft", log_interval=60, **files | TEACHER)


def train(folder: Path, seed: int) -> Path:
    run(
        "train",
        recipe="distill_online",
        pretrained_checkpoint=folder / "sft",
        teacher_checkpoint=[f"{task}={folder / task}" for task in TASKS],
        data_path=[of_task(folder, "prompts", task) for task in TASKS],
        max_new_tokens=online.REWARD["max_new_tokens"],
        seed=seed,
        log_interval=30,
        export_hf=(student := folder / f"student-{seed}"),
        **online.SIZES,
    )
    return student


def main(folder: Path, seeds: list[int]) -> None:
    if not (folder / "size").is_dir():
        prepare(folder)
    models = {"the student before": folder / "sft"} | {f"the teacher of {task}": folder / task for task in TASKS}
    models |= {f"the student, seed {seed}": train(folder, seed) for seed in seeds}
    lines = [f"  {name:<24}{right_answers(folder, model):7.1%}" for name, model in models.items()]
    print(f"\nRight greedy answers to both questions, on {online.HELD_OUT} held-out pictures:", *lines, sep="\n")


if __name__ == "__main__":
    main(*folder_and_seeds("teachers", __doc__))
