"""The vLLM plug-in for models that `to-mla` has converted.

vLLM calls `register` in each of its processes, whatever it serves. So this module is quick to import, and it needs
nothing that vLLM does not install.
"""

from typing import Any

import transformers

from megatron_mpo.compat.huggingface import MLA_SUFFIX

_TEXT, _VISION = "ForCausalLM", "ForConditionalGeneration"
FAMILIES = dict.fromkeys(("Llama", "Qwen2", "Qwen3", "Qwen3Moe"), _TEXT)
FAMILIES |= dict.fromkeys(("InternVL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe"), _VISION)
HEAD_SIZES = (32, 64, 128, 256, 512)  # vLLM has a back end for each, on a GPU and on a CPU


def shared_head_size(latent: int, *, key: int) -> int | None:
    """The size of the one head that holds `latent` numbers, or None if it would be no smaller than the source's `key`.

    vLLM caches it twice, as a key and as a value.
    """
    return next((size for size in HEAD_SIZES if latent <= size < key), None)


def _config_class(family: str) -> Any:
    source = getattr(transformers, f"{family}Config")
    settings = {"__module__": __name__, "model_type": source.model_type + MLA_SUFFIX}
    if family == "Qwen2":  # it is built as a Llama, from which it differs only in this
        settings["qkv_bias"] = True
    return type(f"{family}MLAConfig", (source,), settings)


_CONFIGS = {each.__name__: each for each in map(_config_class, FAMILIES)}
globals().update(_CONFIGS)  # where pickle looks for them, when vLLM sends a config to its workers


def register() -> None:
    from vllm import ModelRegistry

    for config in _CONFIGS.values():
        transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
    for family, head in FAMILIES.items():
        ModelRegistry.register_model(f"{family}MLA{head}", f"megatron_mpo.compat.vllm_mla:{family}MLA{head}")
