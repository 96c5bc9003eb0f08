"""Small checkpoints with random weights, made with transformers' own classes. Nothing is downloaded."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from megatron_mpo.compat.huggingface import auto_class

MARKERS = [
    "<|pad|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]

# ChatML, with images and videos written as Qwen3-VL reads them. The tests use the released templates instead.
# vLLM passes a turn's parts only to a template in which it finds a plain loop over them.
CHAT_TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\n' + (tools | tojson) + '<|im_end|>\\n' }}{% endif %}
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\\n' }}
    {%- if turn.content is string %}{{ turn.content }}{% else %}
        {%- for part in turn.content %}
            {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
        {%- endfor %}
    {%- endif %}
    {%- for call in turn.tool_calls or [] %}
        {{- '<tool_call>\\n' + (call.function | tojson) + '\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def make_tokenizer(texts: Iterable[str], size: int, markers: Sequence[str] = MARKERS) -> Any:
    """A byte-level BPE like Qwen's, of at most `size` tokens, with merges trained on `texts`."""
    alphabet = {character: number for number, character in enumerate(sorted(ByteLevel.alphabet()))}
    seed = transformers.Qwen2Tokenizer(vocab=alphabet, merges=[])
    tokenizer = seed.train_new_from_iterator(
        [*texts, "system user assistant"], size - len(markers), show_progress=False
    )
    tokenizer.add_special_tokens({"additional_special_tokens": list(markers)})
    tokenizer.eos_token, tokenizer.pad_token, tokenizer.chat_template = "<|im_end|>", "<|pad|>", CHAT_TEMPLATE
    return tokenizer


def qwen3_vl_config(tokenizer: Any, *, text: Mapping[str, Any], vision: Mapping[str, Any], tied: bool) -> Any:
    """A Qwen3-VL config. It is for an MoE model if `text` has `num_experts`."""
    pairs = text["head_dim"] // 2
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True}
    rope["mrope_section"] = [pairs - 2 * (5 * pairs // 16), 5 * pairs // 16, 5 * pairs // 16]
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    kind = transformers.Qwen3VLMoeConfig if "num_experts" in text else transformers.Qwen3VLConfig
    return kind(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, "eos_token_id": end, **text},
        vision_config={"out_hidden_size": text["hidden_size"], **vision},
        tie_word_embeddings=tied,
        **media_token_ids(tokenizer),
    )


def qwen3_5_config(tokenizer: Any, *, text: Mapping[str, Any], vision: Mapping[str, Any] | None, tied: bool) -> Any:
    """A Qwen3.5 config. It is for an MoE model if `text` has `num_experts`, and for text alone without `vision`."""
    pairs = text["head_dim"] // 8  # a quarter of each head is rotated
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [(pairs + 2 - axis) // 3 for axis in range(3)]}
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    kind = "qwen3_5_moe" if "num_experts" in text else "qwen3_5"
    text = {"vocab_size": len(tokenizer), "rope_parameters": rope, "eos_token_id": end, **text}
    if vision is None:
        return transformers.AutoConfig.for_model(f"{kind}_text", **text, tie_word_embeddings=tied)
    parts = {"text_config": text, "vision_config": {"out_hidden_size": text["hidden_size"], **vision}}
    return transformers.AutoConfig.for_model(kind, **parts, tie_word_embeddings=tied, **media_token_ids(tokenizer))


def media_token_ids(tokenizer: Any) -> dict[str, int]:
    """The entries of a Qwen3-VL config that name the tokenizer's markers."""
    markers = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{text}|>") for name, text in markers.items()}


def make_model(config: Any, *, seed: int = 0) -> Any:
    torch.manual_seed(seed)
    return auto_class(config).from_config(config)


def save_checkpoint(folder: Path, model: Any, tokenizer: Any, **options: Any) -> Path:
    """Save a model, its tokenizer and, for Qwen3-VL and Qwen3.5, its processors."""
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    if model.config.model_type.startswith("qwen3_") and hasattr(model.config, "vision_config"):
        save_grid_processors(folder)
    return folder


def save_grid_processors(folder: Path) -> None:
    """Write Qwen3-VL's released pixel settings, with a lower minimum size."""
    common = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    common |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image = {"image_processor_type": "Qwen2VLImageProcessorFast", "size": _areas(1024, 2**24)}
    video = {"video_processor_type": "Qwen3VLVideoProcessor", "size": _areas(4096, 3 * 2**23)}
    (folder / "preprocessor_config.json").write_text(json.dumps(common | image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(common | video))


def _areas(least: int, most: int) -> dict[str, int]:
    return {"shortest_edge": least, "longest_edge": most}
