"""Write the random examples of --mock-data. They then go through the same pipeline as a user's, so it is timed too."""

import dataclasses
import hashlib
import json
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache import upkeep
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.readers.sources import find_sources
from megatron_mpo.data.selecting import Sources
from megatron_mpo.errors import UserError
from megatron_mpo.files import cache_root, write_atomically
from megatron_mpo.parallel.world import World
from megatron_mpo.records import ExampleKind

FORMAT_VERSION = 1
STEPS = 16  # in one epoch
# Under Qwen3-VL, a pair is about 1,360 tokens: 812 of the image, and 205 supervised in each response.
PROMPT_WORDS, RESPONSE_WORDS, IMAGE_SIZE = 130, 203, (928, 896)
FULL_SIZE_FROM = 2048  # under a lower --seq-length, the examples shrink with it
IMAGES, ROLLOUTS = 8, 8


def with_mock_examples(
    sources: Sources,
    preprocessor: Preprocessor,
    options: DatasetConfig,
    world: World,
    *,
    example_kind: ExampleKind,
    batch: int,
) -> Sources:
    """`sources` with mock training examples, which are written to the data cache unless they are there already."""
    if example_kind is ExampleKind.TEACHER_TOP_K:
        raise UserError("--mock-data has no teacher's log-probs. Add --teacher-checkpoint.")
    room = options.seq_length // (1 if options.share_prompt else example_kind.completions)  # for each copy of a prompt
    recipe = FORMAT_VERSION, preprocessor.key, example_kind.name, batch, room, options.pairs_per_prompt
    name = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    folder = cache_root(options.data_cache_path) / f"mock-v{FORMAT_VERSION}" / name
    path = folder / "examples.jsonl"
    upkeep.hold(folder)
    with world.sync_errors("Writing the mock examples"), upkeep.writing(folder):
        if os.environ.get("LOCAL_RANK", "0") == "0" and not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            examples = _examples(folder, preprocessor, options, example_kind, count=STEPS * batch, room=room)
            write_atomically(path, "".join(f"{json.dumps(example)}\n" for example in examples).encode())
    found = find_sources(str(path), media_root=None, held_out=False, download=False)
    return dataclasses.replace(sources, train=[found])


def _examples(
    folder: Path,
    preprocessor: Preprocessor,
    options: DatasetConfig,
    example_kind: ExampleKind,
    *,
    count: int,
    room: int,
) -> Iterator[dict[str, Any]]:
    rng, scale = random.Random(0), min(1.0, room / FULL_SIZE_FROM)
    words = _one_token_words(preprocessor.media.tokenizer, rng)
    images = [_write_image(folder, number, scale) for number in range(IMAGES)] if preprocessor.media.options else []

    def text(length: int) -> str:
        return "".join(rng.choices(words, k=max(1, int(length * scale))))

    def answer() -> list[dict[str, str]]:
        return [{"role": "assistant", "content": text(RESPONSE_WORDS)}]

    for number in range(count):
        if number % options.pairs_per_prompt == 0:
            own_images = rng.sample(images, 1) if images else []
            content = [*({"type": "image"} for _ in own_images), {"type": "text", "text": text(PROMPT_WORDS)}]
            prompt = {"prompt": [{"role": "user", "content": content}], "images": own_images}
        if example_kind is ExampleKind.REWARDED:
            yield prompt | {"rollouts": [{"text": text(RESPONSE_WORDS), "reward": n % 2} for n in range(ROLLOUTS)]}
        elif example_kind is ExampleKind.UNPAIRED:
            yield prompt | {"completion": answer(), "label": number % 2 == 0}
        else:
            yield prompt | {"chosen": answer(), "rejected": answer()}


def _one_token_words(tokenizer: Any, rng: random.Random) -> list[str]:
    """Words from all over the vocabulary, so that routers have much to choose from. Each begins with a space."""
    texts = tokenizer.batch_decode([[rng.randrange(len(tokenizer))] for _ in range(4096)])
    words = sorted({f" {text.strip()}" for text in texts if text.isascii() and text.strip().isalpha()})
    lengths = list(map(len, tokenizer(words, add_special_tokens=False)["input_ids"]))
    shortest = min(lengths)  # 2 for a tokenizer that gives the leading space a token of its own
    return [word for word, length in zip(words, lengths, strict=True) if length == shortest]


def _write_image(folder: Path, number: int, scale: float) -> str:
    blotches = Image.fromarray(np.random.default_rng(number).integers(0, 256, (24, 24, 3), np.uint8))
    width, height = (max(1, int(side * scale**0.5)) for side in IMAGE_SIZE)
    blotches.resize((width, height)).save(folder / (name := f"{number}.jpg"))
    return name
