"""Read transformers configs, including those of models converted to MLA."""

import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

MLA_SUFFIX = "_mla"
MLA_MODULE = "modeling_mla"


def read_config(folder: Path) -> Any:
    """Read a model's config, without running any code from its folder."""
    if str(transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type")).endswith(MLA_SUFFIX):
        register_mla()
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def auto_class(config: Any) -> Any:
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


@functools.cache
def register_mla() -> dict[str, Any]:
    """Register the converted MLA models with transformers' Auto classes, and return their classes by `model_type`."""
    from megatron_mpo.compat import modeling_mla

    models = [each for name, each in vars(modeling_mla).items() if "MLAFor" in name]
    for model in models:
        config = model.config_class
        transformers.AutoConfig.register(config.model_type, config)
        auto_class(config()).register(config, model)
    return {model.config_class.model_type: model for model in models}


def classifier_class(config: Any) -> Any:
    """The class of a reward model with this config."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    from megatron_mpo.compat import modeling_reward

    if name := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type):
        return getattr(transformers, name)
    return getattr(modeling_reward, type(config).__name__.removesuffix("Config") + modeling_reward.SUFFIX)


def without_reserving_memory() -> AbstractContextManager[object]:
    """`from_pretrained` first allocates a whole model's worth of GPU memory, even for tensors already there."""
    return mock.patch("transformers.modeling_utils.caching_allocator_warmup")
