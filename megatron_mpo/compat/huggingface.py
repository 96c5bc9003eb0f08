"""Read transformers configs, including those of models converted to MLA."""

import copy
import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

from megatron_mpo.errors import UserError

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


def has_generative_class(model_type: object) -> bool:
    from transformers.models.auto import modeling_auto

    tables = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return any(model_type in list(table) for table in tables)


def loaded_on_meta(config: Any, tensors: dict[str, torch.Tensor], *, what: object) -> Any:
    """The model, as it would load `tensors` that have no values in bf16. It records the conversions they needed."""
    transformers.logging.disable_progress_bar()
    kind, options = auto_class(config)._model_mapping[type(config)], {"device_map": "meta", "output_loading_info": True}
    options |= {"dtype": torch.bfloat16}
    with mock.patch.object(kind, "set_use_kernels", create=True):  # the `kernels` package refuses the meta device
        model, report = kind.from_pretrained(
            None, config=copy.deepcopy(config), state_dict=dict(tensors), ignore_mismatched_sizes=True, **options
        )
    faults = {"is missing": report["missing_keys"], "has no place in the model": report["unexpected_keys"]}
    for fault, names in (faults | {"has the wrong shape": [name for name, *_ in report["mismatched_keys"]]}).items():
        if names:
            raise UserError(f"{what} does not match its config.json: {min(names)} {fault}.")
    return model


class without_copies(TorchFunctionMode):
    """Within it `clone` and `contiguous` give a tensor back as it is, so that a conversion's results stay views."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = getattr(function, "__name__", "") in ("clone", "contiguous")
        return args[0] if is_copy else function(*args, **kwargs or {})
