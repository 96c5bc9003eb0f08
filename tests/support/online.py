"""Prompts and rewards for tiny online runs."""

import json
import shutil
import zlib

from tests.support import rows

LENGTH = f"{__name__}:length"
SAMPLING = {"num_generations": 4, "max_new_tokens": 5, "rewards": [LENGTH]}


def length(text, row):
    return len(text) / 10


def varies_if_asked(text, row):
    return zlib.crc32(text.encode()) / 2**32 * row["asked"]


def inverse(text, row):
    return len(text) / row["asked"]


def prompts(folder, images=(1, 0, 2, 1), **columns):
    some = [{"prompt": row["prompt"], "images": row["images"]} for row in rows.pairs(folder, images)]
    some = [row | {name: values[number] for name, values in columns.items()} for number, row in enumerate(some)]
    return rows.write_jsonl(folder / "prompts.jsonl", some)


def terse(source, folder):
    """A copy of a model whose responses are short, because a quarter of its vocabulary are stop tokens."""
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(80))}))
    return folder


def samples(run, step=1):
    return rows.read_jsonl(run / f"samples/step_{step:07d}.jsonl")
