"""Any model that transformers has, as its own class and processor compute it. No code here names a family."""

from typing import Any

from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.generic.structure import Structure
from megatron_mpo.models.rope import Rotary


def describe(config: Any) -> Architecture:
    text, structure = config.get_text_config(), Structure(config)
    return Architecture(
        name=config.model_type,
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        vocab=text.vocab_size,
        tied=structure.is_tied,
        **dict.fromkeys(("ffn", "heads", "kv_heads", "head_size", "norm_epsilon"), 0),  # type: ignore[arg-type]
        rotary=Rotary((), ()),
        pad_token_id=None,
        mixers=(),
        max_positions=_max_positions(text),
        generic=structure,
    )


def _max_positions(text: Any) -> int | None:
    """Past these, the longest sequence of a padded batch would choose RoPE's frequencies for all the others."""
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *(own for own in rope.values() if isinstance(own, dict))):  # each type of layer may have its own
        if each.get("rope_type") == "longrope":
            return each.get("original_max_position_embeddings", text.max_position_embeddings)
        if each.get("rope_type") == "dynamic":
            return text.max_position_embeddings
    return None
