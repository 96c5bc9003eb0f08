"""Teach a tiny Qwen3-VL where to look, on a drawn task that cannot be solved without zooming.

Each quarter of a picture has a checkerboard of single pixels in two opposite colours. The model sees the picture at
half its size, where every quarter is the same grey. One quarter has a white frame, and the question is its colour.
A short SFT teaches the model to say where the frame is, to zoom, and to read a crop. But its zooms are on a random
quarter, so GRPO must find where to look.

Run it with `python -m examples.zoom [FOLDER] [--seeds 0 1 2]`. Nothing is downloaded.
"""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from examples import demo, random_models
from examples.commands import folder_and_seeds, read_jsonl, run, write_jsonl
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.models.families import read_model
from megatron_mpo.rollout.zoom import NAME, zoom_schema

COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1)}  # of every other pixel, around grey
QUARTER, FRAME = 64, 6  # in pixels
BOXES = [[left, top, left + 500, top + 500] for top in (0, 500) for left in (0, 500)]
QUESTION, WHERE = "What colour is in the white frame?", "Where is the white frame?"
HELD_OUT = 240
READING = {"max_pixels": QUARTER**2, "num_workers": 1}
SFT = {"global_batch_size": 16, "train_iters": 250, "lr": 1e-3, "lr_warmup_iters": 5}
GRPO = {"global_batch_size": 8, "train_iters": 60, "lr": 3e-4, "max_new_tokens": 48, "concurrency": 64}


def draw_quarter(colour: str, *, is_framed: bool, rng: np.random.Generator) -> np.ndarray:
    """The checkerboard fades towards the edges, where shrinking would otherwise leave a trace of its colour."""
    wave = np.hanning(QUARTER) * (-1) ** np.arange(QUARTER)
    pixels = 128 + 110 * np.outer(wave, wave)[..., None] * COLOURS[colour] + rng.normal(0, 4, (QUARTER, QUARTER, 3))
    if is_framed:
        pixels[:FRAME] = pixels[-FRAME:] = pixels[:, :FRAME] = pixels[:, -FRAME:] = 255
    return pixels.clip(0, 255).astype(np.uint8)


def write_set(folder: Path, name: str, count: int, *, seed: int, tools: Any = None) -> Path:
    """Prompts with their answers or, given the `tools`, the chats of the SFT."""
    (folder / name).mkdir(parents=True, exist_ok=True)
    rng, noise, lines = random.Random(seed), np.random.default_rng(seed), []
    for number in range(count):
        colours, framed, looked_at = rng.choices(list(COLOURS), k=4), rng.randrange(4), rng.randrange(4)
        quarters = [draw_quarter(colour, is_framed=n == framed, rng=noise) for n, colour in enumerate(colours)]
        picture = np.vstack([np.hstack(quarters[:2]), np.hstack(quarters[2:])])
        Image.fromarray(picture).save(folder / (image := f"{name}/{number}.png"))
        asked = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}
        answered = {"role": "assistant", "content": f"It is {colours[looked_at]}."}
        if not tools:
            lines.append({"prompt": [asked], "answer": f"It is {colours[framed]}."})
        elif number % 4 == 1:
            asked["content"] = [{"type": "image", "image": image}, {"type": "text", "text": WHERE}]
            lines.append({"messages": [asked, {"role": "assistant", "content": str(BOXES[framed])}], "tools": tools})
        elif number % 8 == 0:
            lines.append({"messages": [asked, answered]})
        else:
            Image.fromarray(quarters[looked_at]).save(folder / (crop := f"{name}/{number}-crop.png"))
            called = {"role": "assistant", "tool_calls": [{"name": NAME, "arguments": {"bbox_2d": BOXES[looked_at]}}]}
            shown = {"role": "tool", "content": [{"type": "image", "image": crop}]}
            lines.append({"messages": [asked, called, shown, answered], "tools": tools})
    return write_jsonl(folder / f"{name}.jsonl", lines)


def make_checkpoint(folder: Path, texts: list[str]) -> Path:
    tokenizer = random_models.make_tokenizer(
        [QUESTION, WHERE, *(f"It is {each}." for each in COLOURS), *texts] * 4, 640
    )
    tokenizer.add_tokens(texts)  # one token each, since so small a model would need long to learn to spell them
    vision = demo.VISION | {"deepstack_visual_indexes": [0, 1]}
    config = random_models.qwen3_vl_config(tokenizer, text=demo.TEXT | demo.HEADS, vision=vision, tied=True)
    return random_models.save_checkpoint(folder, random_models.make_model(config), tokenizer)


def prepare(folder: Path) -> None:
    """Write the data, and a model that has had the SFT."""
    tools = [zoom_schema(read_model(make_checkpoint(folder / "random", [])).preprocessor(DatasetConfig()).media)]
    call = f'<tool_call>\n{{"name": "{NAME}", "arguments": {{"bbox_2d": '
    pieces = [json.dumps(tools), call, *map(str, BOXES), "}}\n</tool_call>"]
    write_set(folder, "prompts", 800, seed=11)
    write_set(folder, "held_out", HELD_OUT, seed=12)
    run(
        "train",
        recipe="sft",
        pretrained_checkpoint=make_checkpoint(folder / "random", pieces),
        data_path=write_set(folder, "chats", 2400, seed=10, tools=tools),
        log_interval=50,
        export_hf=folder / "sft",
        **READING | SFT,
    )


def train(folder: Path, name: str, seed: int, **options: Any) -> list[float]:
    """Train online, and return the accuracy of the greedy answers to the held-out prompts, before and after."""
    run(
        "train",
        recipe="grpo_online",
        pretrained_checkpoint=folder / "sft",
        data_path=folder / "prompts.jsonl",
        valid_data_path=folder / "held_out.jsonl",
        eval_at_start=True,
        seed=seed,
        log_interval=10,
        save=(save := folder / f"{name}-{seed}"),
        **READING | GRPO | options,
    )
    return [line["eval/generated/accuracy"] for line in read_jsonl(save / "metrics.jsonl") if "eval/step" in line]


def main(folder: Path, seeds: list[int]) -> None:
    if not (folder / "sft").is_dir():
        prepare(folder)
    lines = []
    for name, options in {"zoom": {"tools": "zoom", "max_turns": 2}, "no-tool": {}}.items():
        results = [train(folder, name, seed, **options) for seed in seeds]
        lines.append(f"  {name:<10}{results[0][0]:7.1%} ->" + "".join(f"{each[-1]:7.1%}" for each in results))
    print(
        f"\nRight greedy answers on {HELD_OUT} held-out pictures, before and after each seed's run:", *lines, sep="\n"
    )


if __name__ == "__main__":
    main(*folder_and_seeds("zoom", __doc__))
