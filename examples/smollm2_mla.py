"""Halve SmolLM2-135M-Instruct's cache with latent attention, and recover some of its quality by distillation.

Run it with `python -m examples.smollm2_mla [FOLDER]`. It downloads 270 MB, and takes minutes on two cores. The text is
the language reference that comes with Python.
"""

import math
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import megatron_mpo
from examples.commands import SMOLLM2, new_folder, run, write_rows

WORDS_A_ROW, PROMPT_WORDS, HELD_OUT_ROWS = 120, 4, 32


def make_rows() -> list[dict[str, str]]:
    """The topics repeat each other, so a paragraph is taken only the first time."""
    paragraphs = dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    words = " ".join(paragraph for paragraph in paragraphs if paragraph.endswith(".")).split()
    runs = [words[start : start + WORDS_A_ROW] for start in range(0, len(words) - WORDS_A_ROW, WORDS_A_ROW)]
    random.Random(0).shuffle(runs)
    return [{"prompt": " ".join(run[:PROMPT_WORDS]), "completion": " " + " ".join(run[PROMPT_WORDS:])} for run in runs]


@torch.no_grad()
def perplexity(checkpoint: Path | str, rows: list[dict[str, str]]) -> float:
    """By transformers' model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    texts = [tokenizer(row["prompt"] + row["completion"], return_tensors="pt").input_ids for row in rows]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in texts)
    return math.exp(nats / sum(ids.numel() - 1 for ids in texts))


def main(folder: Path) -> None:
    rows = make_rows()
    data = write_rows(folder / "text.jsonl", rows[HELD_OUT_ROWS:])
    run("convert-checkpoint to-mla", hf_path=SMOLLM2, output=folder / "converted", data_path=data, samples=128)
    run(
        "train",
        recipe="distill",
        pretrained_checkpoint=folder / "converted",
        teacher_checkpoint=SMOLLM2,
        train_only_attention=True,
        data_path=data,
        global_batch_size=4,
        train_iters=40,
        lr=2e-4,
        log_interval=10,
        export_hf=folder / "recovered",
    )
    megatron_mpo.register_mla()
    print(f"\nPerplexity on {HELD_OUT_ROWS} held-out rows:")
    for name, checkpoint in (
        ("source", SMOLLM2),
        ("converted", folder / "converted"),
        ("recovered", folder / "recovered"),
    ):
        print(f"  {name:<10}{perplexity(checkpoint, rows[:HELD_OUT_ROWS]):.2f}")


if __name__ == "__main__":
    main(new_folder("smollm2-mla"))
