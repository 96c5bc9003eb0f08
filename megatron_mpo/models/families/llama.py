"""Llama, whose decoder the other families build on."""

from collections.abc import Sequence
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture, TokenMixer
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.mixers.gqa import GroupedQuery
from megatron_mpo.models.native_keys import NativeForm
from megatron_mpo.models.rope import Rotary, geometric_frequencies

SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")


def describe(
    config: Any, mixer: TokenMixer | None = None, *, ffn: int | None = None, has_partial_rope: bool = False
) -> Architecture:
    """`mixer` is every layer's attention, by default plain grouped-query attention.

    `ffn` is for a config without `intermediate_size`. `has_partial_rope` says if the model reads its rotary factor.
    """
    if config.hidden_act not in ("silu", "swish"):
        raise UserError(f"hidden_act {config.hidden_act} is not supported, only silu.")
    for name in ("attention_bias", "mlp_bias"):
        if getattr(config, name, False):
            raise UserError(f"{name} is not supported.")
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if getattr(config, "use_sliding_window", False) and "sliding_attention" in layer_types:
        raise UserError("sliding-window attention is not supported.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotated_share = config.rope_parameters.get("partial_rotary_factor", 1)
    if rotated_share != 1 and not has_partial_rope:
        raise UserError("partial_rotary_factor is not supported.")
    return Architecture(
        name=config.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        ffn=ffn or config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        vocab=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        rotary=_rotary(config, int(head_size * rotated_share)),
        pad_token_id=getattr(config, "pad_token_id", None),
        mixers=(mixer or GroupedQuery(),) * config.num_hidden_layers,
    )


def _rotary(config: Any, size: int) -> Rotary:
    kind, axes = config.rope_parameters.get("rope_type", "default"), (0,) * (size // 2)
    if kind == "default":
        return Rotary(geometric_frequencies(config.rope_parameters["rope_theta"], size), axes)
    if kind not in ("linear", "llama3", "yarn"):  # the others change with a sequence's length, and so with packing
        raise UserError(f"rope_type {kind} is not supported, only default, linear, llama3 and yarn.")
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
    return Rotary(tuple(frequencies.tolist()), axes, gain)


def decoder_config(sizes: Sequence[int], *, vocab: int, rope_theta: float) -> dict[str, Any]:
    """transformers' config of a released decoder, from its `SIZES`."""
    rope = {"rope_type": "default", "rope_theta": rope_theta}
    return dict(zip(SIZES, sizes, strict=True), vocab_size=vocab, rms_norm_eps=1e-6, rope_parameters=rope)


def native(arch: Architecture) -> NativeForm:
    """Megatron's `GPTModel` as it is."""
    return NativeForm()


FAMILY = Family(("llama",), describe, converts_to_mla=True, native=native)
