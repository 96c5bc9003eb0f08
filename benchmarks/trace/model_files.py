"""Write a small tokenizer and the released pixel settings for a config of any family that has recipes."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORDS
from examples import random_models
from megatron_mpo.compat.huggingface import MLA_SUFFIX
from megatron_mpo.errors import UserError

Settings = Mapping[str, Any]

# TRL has no copy of InternVL's template. This one gives the same text as that of transformers' converter.
INTERNVL_TEMPLATE = """\
{%- set media = {'image': '<IMG_CONTEXT>\\n', 'video': '<video>\\n'} %}
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\\n' }}
    {%- for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}
        {{- part.text if part.type == 'text' else media[part.type] }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
_INTERNVL_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}


def write_model_files(folder: Path, config: Settings) -> Path:
    """Everything of a model but its weights."""
    family = config["model_type"].removesuffix(MLA_SUFFIX).removesuffix("_moe")
    if family not in PROCESSORS:
        raise UserError(f"There are no processor files to trace {family} with, only for {', '.join(PROCESSORS)}.")
    texts = [" " + " ".join(WORDS)] * 3
    if family == "internvl":
        tokenizer = internvl_tokenizer(texts, 512)
        token_ids = {"image_token_id": tokenizer.context_image_token_id}
    else:
        tokenizer = random_models.make_tokenizer(texts, 512)
        token_ids = random_models.media_token_ids(tokenizer)
    tokenizer.save_pretrained(folder)
    PROCESSORS[family](folder, config)
    _write(folder, config={**config, **token_ids})
    return folder


def internvl_tokenizer(texts: Iterable[str], size: int) -> Any:
    tokenizer = random_models.make_tokenizer(texts, size, [*random_models.MARKERS[:3], *_INTERNVL_TOKENS.values()])
    tokenizer._set_model_specific_special_tokens(_INTERNVL_TOKENS)
    tokenizer.chat_template = INTERNVL_TEMPLATE
    return tokenizer


def _internvl(folder: Path, config: Settings) -> None:
    tile, _ = config["vision_config"].get("image_size", (448, 448))
    pixels = {"size": {"height": tile, "width": tile}, "image_mean": [0.485, 0.456, 0.406]}
    pixels |= {"image_std": [0.229, 0.224, 0.225], "processor_class": "InternVLProcessor"}
    _write(
        folder,
        preprocessor_config=pixels | {"image_processor_type": "GotOcr2ImageProcessorFast", "crop_to_patches": False},
        video_preprocessor_config=pixels | {"video_processor_type": "InternVLVideoProcessor"},
        processor_config={
            "processor_class": "InternVLProcessor",
            "image_seq_length": config.get("image_seq_length", 256),
        },
    )


def _qwen2_5_vl(folder: Path, _: Settings) -> None:
    """As released, one file serves images and video."""
    pixels = {"min_pixels": 3136, "max_pixels": 12_845_056, "patch_size": 14, "temporal_patch_size": 2, "merge_size": 2}
    classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    _write(folder, preprocessor_config=pixels | classes)


def _qwen3_vl(folder: Path, _: Settings) -> None:
    random_models.save_grid_processors(folder)


def _write(folder: Path, **files: Settings) -> None:
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


PROCESSORS: dict[str, Callable[[Path, Settings], None]] = {
    "internvl": _internvl,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen2": lambda *_: None,
    "qwen3": lambda *_: None,
    "qwen3_5": _qwen3_vl,
    "qwen3_vl": _qwen3_vl,
}
