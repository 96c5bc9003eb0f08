"""Any family with grouped-query attention, after `to-mla`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from megatron_mpo.compat.huggingface import MLA_SUFFIX
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.mixers.gqa import Bottleneck


def converted(family: Family) -> Family:
    model_types = tuple(name + MLA_SUFFIX for name in family.model_types)
    describe = functools.partial(_describe, family.describe)
    return Family(model_types, describe, family.media_processor, ties_unless_stored=family.ties_unless_stored)


def _describe(source: Callable[[Any], Architecture], config: Any) -> Architecture:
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
