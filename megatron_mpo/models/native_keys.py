"""Derive the keys of a native Megatron checkpoint from the weight table.

The table's names are those of Megatron's local layers. Transformer Engine's layers fold some norms into the linear
layer after them, so such a norm has two names: both are written, and either is read.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from megatron_mpo.checkpoint.native import MegatronKey, MegatronKeys
from megatron_mpo.checkpoint.weight_mapping import WeightMapping, WeightMappings
from megatron_mpo.models.architecture import Architecture

_ENDS = {
    "embedding.weight": "embedding.word_embeddings.weight",
    "head.weight": "output_layer.weight",
    "final_layernorm.weight": "decoder.final_layernorm.weight",
}
_LAYER_NORMS = {"input_layernorm.weight": "self_attention.linear_qkv", "pre_mlp_layernorm.weight": "mlp.linear_fc1"}
_LINEAR_AFTER = {
    **_LAYER_NORMS,
    "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj",
}
_HAS_EXTRA_STATE = re.compile(r"(.*\.)?(linear_\w+|\w*norm)\.(weight|bias)")


@dataclass(frozen=True, kw_only=True)
class NativeForm:
    """What the frameworks on Megatron add to `GPTModel`'s keys for a family."""

    prefix: str = ""  # of the decoder's keys
    vision: Callable[[str, WeightMapping], Iterable[MegatronKey]] = lambda name, mapping: ()
    """The keys of a parameter of the vision encoder, by its name below the backbone or the projector."""
    numbers_layers: bool = False
    """Whether they list each layer's kind, so that the keys are numbered even if all layers are alike."""
    stacks_experts: bool = False
    """Whether its released Hugging Face files hold a layer's experts stacked and transposed, and not one by one."""


def megatron_keys(arch: Architecture, form: NativeForm, rules: WeightMappings) -> MegatronKeys:
    keys: MegatronKeys = {}
    are_alike = len(set(map(arch.is_sparse, range(arch.layers)))) == 1
    forms = {"stacked": are_alike, "numbered": form.numbers_layers or not are_alike}
    for name, mapping in rules.items():
        if name.startswith("vision."):
            keys[name] = list(form.vision(name.split(".", 2)[2], mapping))
        elif name.startswith("layers."):
            _, layer, within = name.split(".", 2)
            keys[name] = [
                each
                for key in _within_layer(arch, rules, f"layers.{layer}", within)
                for each in in_list(key, f"{form.prefix}decoder.layers", int(layer), arch.layers, **forms)
            ]
        elif not (name == "head.weight" and arch.tied):
            is_norm = name == "final_layernorm.weight"
            keys[name] = [
                MegatronKey(form.prefix + _ENDS[name], mapping, has_extra_state=is_norm, is_vocabulary=not is_norm)
            ]
    return keys


def in_module(name: str, mapping: WeightMapping) -> MegatronKey:
    """A key in one of Megatron's modules. Its linear layers have an extra state, as Transformer Engine's norms do."""
    return MegatronKey(name, mapping, has_extra_state=bool(_HAS_EXTRA_STATE.fullmatch(name)))


def in_list(
    key: MegatronKey, modules: str, number: int, count: int, *, stacked: bool = True, numbered: bool = False
) -> list[MegatronKey]:
    """Put `key` in one of `count` modules. Megatron stacks their tensors if they are alike, or else numbers the keys.

    Both forms are read, and the flags say which are written.
    """
    index, stack, writes = (number, *key.index), (count, *key.stack), key.is_written
    return [
        replace(key, name=f"{modules}.{key.name}", index=index, stack=stack, is_written=writes and stacked),
        replace(key, name=f"{modules}.{number}.{key.name}", is_written=writes and numbered),
    ]


def _within_layer(arch: Architecture, rules: WeightMappings, layer: str, name: str) -> Iterator[MegatronKey]:
    mapping = rules[f"{layer}.{name}"]
    if arch.experts and (expert := re.fullmatch(r"mlp\.experts\.(\d+)\.(.+)", name)):
        key = in_module(f"mlp.experts.experts.{expert[2]}", mapping)
        yield replace(key, index=(int(expert[1]),), stack=(arch.experts.count,))
        return
    own = in_module(name.replace("router.choice_bias", "router.expert_bias"), mapping)
    linear = _LINEAR_AFTER.get(name)
    engine_folds = f"{layer}.{linear}.weight" in rules
    # With fused queries, keys and values, the local spec stores both of a layer's norms as if they were folded too.
    local_folds = name in _LAYER_NORMS and f"{layer}.self_attention.linear_qkv.weight" in rules
    if engine_folds or local_folds:
        yield MegatronKey(f"{linear}.layer_norm_weight", mapping)
    yield replace(own, is_written=not (engine_folds and local_folds))
