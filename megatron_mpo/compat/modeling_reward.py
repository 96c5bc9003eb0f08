"""Reward models for the families that transformers has no sequence classifier of. An export carries this file.

`Qwen3VLForSequenceClassification` and the like are made when they are asked for. Load one with
`AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)`.
"""

import functools

import transformers
from transformers.modeling_layers import GenericForSequenceClassification

SUFFIX = "ForSequenceClassification"


@functools.cache
def __getattr__(name: str) -> type:
    if not name.endswith(SUFFIX):
        raise AttributeError(name)
    config = getattr(transformers, f"{name.removesuffix(SUFFIX)}Config")
    base = getattr(transformers, f"{name.removesuffix(SUFFIX).removesuffix('Text')}PreTrainedModel")
    return type(name, (GenericForSequenceClassification, base), {"config_class": config, "__module__": __name__})
