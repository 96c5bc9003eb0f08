"""A file for each family, which reads transformers' config into an `Architecture`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_mpo.checkpoint.store import ADAPTER_CONFIG, read_json
from megatron_mpo.compat.huggingface import MLA_SUFFIX, read_config
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import deepseek_v3, llama, mla, qwen2, qwen3, qwen3_vl

CONVERTIBLE: dict[str, Callable[[Any], Architecture]] = {
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3.describe,
    "qwen3_vl": qwen3_vl.describe,
    "qwen3_vl_moe": qwen3_vl.describe,
}
FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    **CONVERTIBLE,
    **{name + MLA_SUFFIX: functools.partial(mla.describe, describe) for name, describe in CONVERTIBLE.items()},
    "deepseek_v3": deepseek_v3.describe,
}


def read_architecture(folder: Path) -> Architecture:
    """From config.json, as transformers 4.57 or 5 writes it."""
    path = folder / "config.json"
    if (folder / ADAPTER_CONFIG).is_file() and not path.exists():
        raise UserError(
            f"{folder} holds an adapter. Give it as --lora-adapter, and its base as --pretrained-checkpoint."
        )
    raw = read_json(path)
    if (model_type := raw.get("model_type")) not in list(FAMILIES):
        raise UserError(f"{path}: the architecture {model_type} is not supported. These are: {', '.join(FAMILIES)}.")
    if "block_size" in raw and "markov_rank" in raw:
        raise UserError(f"{path} is a draft's. Name its target instead.")
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "?") if isinstance(quantization, dict) else quantization
        raise UserError(
            f"{path}: weights quantized to {method} cannot be trained. Start from a bf16 copy of the model."
        )
    try:
        config = read_config(folder)
    except Exception as error:  # transformers' validators raise classes of several libraries
        raise UserError(f"{path}: transformers does not accept it: {error}") from error
    try:
        return FAMILIES[model_type](config)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
