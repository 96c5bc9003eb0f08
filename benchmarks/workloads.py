"""Random checkpoints, and examples of realistic lengths to train them on."""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.harness import DEVICE
from examples import random_models

WORDS = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]  # one token each
CPU_SEQ_LENGTH = 1664  # room for the longest pair
GPU_SEQ_LENGTH = 7168  # the 2B model and its whole optimizer must fit on one GPU of 80 GB
ANSWERS = {1: (1, 1), 4: (2, 3), 12: (3, 4)}  # the chosen and the rejected answers that a prompt's pairs are made of


def _shape(
    text: tuple[int, ...], vision: tuple[int, ...], deepstack_layers: list[int], **more_text: int
) -> dict[str, Any]:
    text_names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    vision_names = "depth hidden_size intermediate_size num_heads"
    return {
        "text": dict(zip([*text_names.split(), "vocab_size"], text, strict=True), **more_text),
        "vision": dict(zip(vision_names.split(), vision, strict=True), deepstack_visual_indexes=deepstack_layers),
    }


def _experts(count: int, top_k: int, width: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


SHAPES = {
    "tiny": _shape((3, 64, 96, 4, 2, 16, 512), (3, 32, 64, 2), [0, 1, 2]),
    "tiny MoE": _shape((4, 64, 96, 4, 2, 16, 512), (2, 32, 64, 2), [0], **_experts(8, 2, 24)),
    "small": _shape((8, 512, 1536, 8, 4, 64, 12_288), (6, 256, 1024, 4), [1, 2, 3]),
    # Qwen3.5-9B's decoder at an eighth of its width and a quarter of its depth, with the released sizes of heads.
    "Qwen3.5": _shape(
        (8, 512, 1536, 2, 1, 256, 12_288), (6, 256, 1024, 4), [], linear_num_key_heads=2, linear_num_value_heads=4
    ),
    "300M": _shape((24, 1024, 3072, 16, 8, 64, 12_288), (6, 256, 1024, 4), [1, 2, 3]),
    "2B": _shape((28, 2048, 6144, 16, 8, 128, 151_936), (24, 1024, 4096, 16), [5, 11, 17]),
    "2B, a quarter deep": _shape((7, 2048, 6144, 16, 8, 128, 151_936), (6, 1024, 4096, 16), [1, 2, 4]),
    # The released sizes of heads, and little enough else to send between ranks over loopback.
    "small MoE": _shape((4, 512, 256, 8, 2, 128, 12_288), (2, 288, 1024, 4), [0], **_experts(8, 2, 256)),
    # The widths of 30B-A3B, whose vision encoder has heads of 72, with few layers and a quarter of the experts.
    "MoE": _shape((4, 2048, 768, 32, 4, 128, 151_936), (4, 1152, 4304, 16), [1], **_experts(32, 8, 768)),
}


@dataclass(frozen=True)
class Workload:
    checkpoint: Path
    data: Path
    batch_size: int  # examples in a step
    steps: int
    dtype: torch.dtype
    recipe: Literal["mpo", "grpo", "grpo_online"] = "mpo"
    has_tools: bool = False  # whether an online run plays the episodes of `benchmarks.calling`
    profiled_steps: int = 0  # the last of `steps`, which are not timed

    @property
    def timed_steps(self) -> int:
        """The first step warms up, unless it is the only one."""
        return max(1, self.steps - self.profiled_steps - 1)

    @property
    def examples(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.data.read_text().splitlines()]


def make_checkpoint(folder: Path, shape: str, dtype: torch.dtype) -> Path:
    tokenizer = random_models.make_tokenizer([" " + " ".join(WORDS)] * 3, 512)
    has_delta_nets = "linear_num_key_heads" in SHAPES[shape]["text"]
    config = random_models.qwen3_5_config if has_delta_nets else random_models.qwen3_vl_config
    with DEVICE:
        model = random_models.make_model(config(tokenizer, **SHAPES[shape], tied=True))
    return random_models.save_checkpoint(folder, model.to(dtype), tokenizer)


@dataclass(frozen=True)
class Lengths:
    """Bounds of uniform draws."""

    sides: tuple[int, int] | None = (512, 896)  # of an image, in pixels
    prompts: tuple[int, int] = (60, 200)  # in words
    responses: tuple[int, int] = (60, 300)

    def divided_by(self, scale: int) -> Self:
        return type(self)(*(bounds and (bounds[0] // scale, bounds[1] // scale) for bounds in vars(self).values()))


def make_pairs(path: Path, count: int, lengths: Lengths, *, per_prompt: int = 1) -> Path:
    """Write `count` pairs in TRL's conversational format, with those of a prompt next to each other."""
    chosen, rejected = ANSWERS[per_prompt]
    pairs = (
        prompt
        | {
            "chosen": _turn("assistant", texts[n % chosen]),
            "rejected": _turn("assistant", texts[chosen + n % rejected]),
        }
        for prompt, texts in _prompts(path, count // per_prompt, lengths, answers=chosen + rejected)
        for n in range(per_prompt)
    )
    return _write(path, pairs)


def make_groups(path: Path, count: int, lengths: Lengths, *, size: int, checkpoint: Path) -> Path:
    """Write `count` groups of `size` rollouts, with rewards of 0 and 1 in turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)

    def rollout(number: int, text: str) -> dict[str, Any]:
        token_ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        return {"text": text, "token_ids": token_ids, "reward": float(number % 2)}

    prompts = _prompts(path, count, lengths, answers=size)
    return _write(path, (prompt | {"rollouts": list(map(rollout, range(size), texts))} for prompt, texts in prompts))


def make_prompts(path: Path, count: int, lengths: Lengths) -> Path:
    return _write(path, (prompt for prompt, _ in _prompts(path, count, lengths, answers=0)))


def any_reward(text: str, _: object = None) -> float:
    """A reward that differs within a group. A step's cost does not depend on which."""
    return len(text) % 7


def _prompts(path: Path, count: int, lengths: Lengths, *, answers: int) -> Iterable[tuple[dict[str, Any], list[str]]]:
    """Each prompt's columns, and its answers. Images are written beside `path`."""
    rng, noise = random.Random(0), np.random.default_rng(0)

    def text(bounds: tuple[int, int]) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(*bounds)))

    for number in range(count):
        images = [path.with_name(f"{path.stem}-{number}.jpg")] if lengths.sides else []
        if lengths.sides:
            blotches = Image.fromarray(noise.integers(0, 256, (24, 24, 3), np.uint8))
            blotches.resize((rng.randint(*lengths.sides), rng.randint(*lengths.sides))).save(images[0])
        texts = [text(lengths.responses) for _ in range(answers)]
        yield {"prompt": _turn("user", text(lengths.prompts), len(images)), "images": list(map(str, images))}, texts


def _turn(role: str, text: str, images: int = 0) -> list[dict[str, Any]]:
    return [{"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}]


def _write(path: Path, examples: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(f"{json.dumps(example)}\n" for example in examples))
    return path
