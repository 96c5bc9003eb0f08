"""Invented rows, in TRL's message format."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

WORDS = "red green blue round square small large left right the a is of in and what which where shape colour".split()  # noqa: SIM905


def sentence(rng, least, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))


def noise_image(path, size, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)).save(path)
    return path


def user(text, images=0):
    return {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def pairs(folder, image_counts, *, seed=0):
    """A pair for each count, with that many images of differing shapes."""
    rng = random.Random(seed)
    rows = []
    for number, count in enumerate(image_counts):
        sizes = [(32 * rng.randint(1, 4), 32 * rng.randint(1, 3) + 5) for _ in range(count)]
        names = [f"{seed}-{number}-{n}.png" for n in range(count)]
        images = [
            str(noise_image(folder / name, size, rng.randrange(999))) for name, size in zip(names, sizes, strict=True)
        ]
        sides = {side: [assistant(sentence(rng, 1, 9))] for side in ("chosen", "rejected")}
        rows.append({"prompt": [user(sentence(rng, 2, 8), count)], **sides, "images": images})
    return rows


def with_relative_images(rows):
    """For a file beside the images. A prompt's columns seed its samples, which must not vary with the test's folder."""
    return [row | {"images": [Path(image).name for image in row["images"]]} for row in rows]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
