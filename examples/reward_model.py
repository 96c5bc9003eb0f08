"""Train a reward model on pairs, and then a policy against it, which never sees a ground truth.

The pairs include the starting policy's own samples. Without those, the policy finds malformed answers that no pair
holds, and that the reward model scores highly.

Run it with `python -m examples.reward_model [FOLDER] [--seeds 0 1 2]`. Nothing is downloaded.
"""

import json
from pathlib import Path
from typing import Any

from examples import online, pictures
from examples.commands import folder_and_seeds, read_jsonl, run, write_jsonl

PAIRS = 2400
REWARD_MODEL = {"global_batch_size": 32, "train_iters": 400, "lr": 1e-3}


def prepare(folder: Path) -> None:
    """Write the pairs, and prompts that have no answers."""
    online.prepare(folder)
    pictures.write_set(folder / "data", "pairs", PAIRS, seed=20)
    common = {"pretrained_checkpoint": folder / "sft"}
    samples = folder / "data/samples.jsonl"
    run("sample-rollouts", data_path=folder / "data/pairs.json", output=samples, **common | online.REWARD)
    run("build-pairs", data_path=samples, max_pairs=2, output=folder / "data/sampled_pairs.jsonl", **common)
    prompts = read_jsonl(folder / "data/annotations/prompts.jsonl")
    questions = ({"image": f"images/prompts/{each['image']}", "question": each["question"]} for each in prompts)
    write_jsonl(folder / "data/questions.jsonl", questions)


def evaluate(folder: Path, model: Path, **options: Any) -> dict[str, float]:
    output = model.with_name(f"{model.name}-eval")
    run("eval", pretrained_checkpoint=model, valid_data_path=folder / "data/held_out.json", output=output, **options)
    return json.loads((output / "metrics.json").read_text())["metrics"]


def right_answers(folder: Path, model: Path) -> float:
    return evaluate(folder, model, recipe="grpo_online", **online.REWARD)["generated/accuracy"]


def train(folder: Path, seed: int) -> tuple[float, float]:
    """The reward model's accuracy on the held-out pairs, and that of the policy's greedy answers."""
    common = {"pretrained_checkpoint": folder / "sft", "seed": seed, "log_interval": 30}
    scorer, policy = folder / f"reward-model-{seed}", folder / f"policy-{seed}"
    pairs = [folder / "data/pairs.json", folder / "data/sampled_pairs.jsonl"]
    run("train", recipe="reward_model", data_path=pairs, export_hf=scorer, **common | REWARD_MODEL)
    run(
        "train",
        recipe="grpo_online",
        data_path=folder / "data/questions.jsonl",
        rewards="model",
        reward_model=scorer,
        max_new_tokens=online.REWARD["max_new_tokens"],
        export_hf=policy,
        **common | online.SIZES,
    )
    return evaluate(folder, scorer)["rewards/accuracies"], right_answers(folder, policy)


def main(folder: Path, seeds: list[int]) -> None:
    if not (folder / "sft").is_dir():
        prepare(folder)
    before, results = right_answers(folder, folder / "sft"), [train(folder, seed) for seed in seeds]
    print(f"\nOn {online.HELD_OUT} held-out pictures, for each seed:")
    print("  pairs that the reward model ranks right " + "".join(f"{each:7.1%}" for each, _ in results))
    print(f"  right greedy answers, from {before:.1%}        " + "".join(f"{each:7.1%}" for _, each in results))


if __name__ == "__main__":
    main(*folder_and_seeds("reward-model", __doc__))
