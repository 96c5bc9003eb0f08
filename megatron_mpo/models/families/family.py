"""The interface between a `model_type` and the code that all models share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_mpo.compat.huggingface import MLA_SUFFIX
from megatron_mpo.data.media.processor import MediaProcessor, TextOnly
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.mixers.gqa import Bottleneck
from megatron_mpo.models.native_keys import NativeForm


def _no_native_form(arch: Architecture) -> NativeForm:
    raise UserError(f"Megatron has no model for {arch.name}, and so no keys for it. Use the Hugging Face format.")


@dataclass(frozen=True)
class Family:
    """A family of models. Any module of this package that defines one as `FAMILY` is found automatically."""

    model_types: tuple[str, ...]
    describe: Callable[[Any], Architecture]
    """Reads transformers' config. It names the weights, and picks the token mixers and the vision encoder."""
    media_processor: type[MediaProcessor] = TextOnly
    converts_to_mla: bool = False
    """Whether compat/modeling_mla.py has a class for it."""
    released_config: Callable[[str], dict[str, Any] | None] = lambda name: None
    """The config of a released model by its Hub name, where it is known. The planner then needs no network."""
    native: Callable[[Architecture], NativeForm] = _no_native_form
    """How a native Megatron checkpoint holds it. It raises `UserError` for a model that none can hold."""
    ties_unless_stored: bool = False
    """Whether its config says `tie_word_embeddings` by default, so that only a missing output layer shows a tie."""
    other_forms: Mapping[str, Callable[[Mapping[str, Any]], str]] = field(default_factory=dict)
    """For each `model_type` of the same models that is not read: from its config, what to do instead."""


def converted(family: Family) -> Family:
    """The family of what `to-mla` makes of `family`, which has grouped-query attention."""
    model_types = tuple(name + MLA_SUFFIX for name in family.model_types)
    describe = functools.partial(_describe_converted, family.describe)
    return Family(model_types, describe, family.media_processor, ties_unless_stored=family.ties_unless_stored)


def _describe_converted(source: Callable[[Any], Architecture], config: Any) -> Architecture:
    arch, text = source(config), config.get_text_config()
    rank, listed = getattr(text, "kv_lora_rank", None), getattr(text, "mla_rope_pairs", None)
    try:
        pairs = tuple(tuple(tuple(group) for group in layer) for layer in listed or ())
        groups = [group for layer in pairs for group in layer]
        is_valid = (
            [len(layer) for layer in pairs] == [arch.kv_heads] * arch.layers
            and all(list(group) == sorted(set(group) & set(range(arch.head_size // 2))) for group in groups)
            and {len(group) for group in groups} == {len(groups[0]) or None}
        )
    except TypeError:
        is_valid = False
    if not is_valid:
        raise UserError("mla_rope_pairs must list, for each layer and group, equally many ascending rotary pairs.")
    if not isinstance(rank, int) or rank < 1:
        raise UserError("kv_lora_rank must be a whole number above 0.")
    mixers = (Bottleneck(**vars(gqa), rank=rank, rope_pairs=own) for gqa, own in zip(arch.mixers, pairs, strict=True))
    return dataclasses.replace(arch, mixers=tuple(mixers))
