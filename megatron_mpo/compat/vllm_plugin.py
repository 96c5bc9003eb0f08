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


def _config_class(family: str) -> Any:
    source = getattr(transformers, f"{family}Config")
    return type(f"{family}MLAConfig", (source,), {"__module__": __name__, "model_type": source.model_type + MLA_SUFFIX})


_CONFIGS = {each.__name__: each for each in map(_config_class, FAMILIES)}
globals().update(_CONFIGS)  # where pickle looks for them, when vLLM sends a config to its workers


def register() -> None:
    from vllm import ModelRegistry

    for config in _CONFIGS.values():
        transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
    for family, head in FAMILIES.items():
        ModelRegistry.register_model(f"{family}MLA{head}", f"megatron_mpo.compat.vllm_mla:{family}MLA{head}")
