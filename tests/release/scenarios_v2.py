"""The commands whose results are pinned in `v2/`. They run in a copy of it, beside the model and the data of `v1/`."""

import shutil
from pathlib import Path

from tests.release.scenarios import MODEL, PAIRS, SHORT, V1

V2 = Path(__file__).parent / "v2"
INPUTS = ("model", "images", "pairs.jsonl", "chats.jsonl")
SMALL = "--lora-rank 1 --lora-targets q_proj down_proj"
REWARD = "--rewards reward.py:letters --max-new-tokens 6"
REWARD_CODE = "def letters(text, row):\n    return sum(map(ord, text)) % 7 / 7\n"

RUNS = {
    "full": f"{PAIRS} --valid-fraction 0.2 --eval-interval 1 --load-best-model-at-end --export-hf full-export",
    "lora": f"{PAIRS} --recipe dpo --lora-rank 1",
    "dropout": f"{PAIRS} --recipe dpo {SMALL} --lora-dropout 0.25",
    "kto": f"{MODEL} {SHORT} --data-path labelled.jsonl --recipe kto {SMALL}",
    "draft": f"{PAIRS} --recipe dspark --draft-num-layers 1 --block-size 3 --markov-rank 4",
    "online": f"{PAIRS} --recipe grpo_online {SMALL} {REWARD} -n 4 --num-iterations 3",
    "grpo": f"{MODEL} {SHORT} --data-path rollouts.jsonl --recipe grpo {SMALL}",
    "no_ratio": f"{MODEL} {SHORT} --data-path no_logprobs.jsonl --recipe grpo {SMALL}",
}
"""Each was stopped after step 2, which for `online` is in the middle of a round."""
CACHED = f"train {PAIRS} --reference cache {SMALL} --data-cache-path cache"

SAMPLE = f"sample-rollouts {MODEL} --data-path pairs.jsonl --output rollouts.jsonl -n 4 --seed 3 {REWARD}"
BUILD_PAIRS = f"build-pairs {MODEL} --data-path rollouts.jsonl --output built.jsonl --method reward --max-pairs 2"
EVAL = f"eval {MODEL} --recipe dpo --lora-adapter adapter --valid-data-path pairs.jsonl {REWARD} --output evaluation"
"""Its `adapter` is the export of `lora`, after the last step."""


def copy_inputs(folder):
    folder.mkdir(exist_ok=True)
    for name in INPUTS:
        (shutil.copytree if (V1 / name).is_dir() else shutil.copyfile)(V1 / name, folder / name)
    (folder / "reward.py").write_text(REWARD_CODE)
    return folder
