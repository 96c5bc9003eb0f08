"""A draft as DeepSpec stores it: its config.json, which is fitted to a target, its weight table and initial weights."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import transformers

from megatron_mpo.checkpoint.store import CopyFrom, FreshStore, RandomInit
from megatron_mpo.checkpoint.weight_mapping import (
    StoredTensor,
    TensorInfo,
    WeightMapping,
    WeightMappings,
    split,
    under,
    whole,
)
from megatron_mpo.config.schema import DraftConfig
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import qwen3
from megatron_mpo.models.weights import Weights, WeightTable, gated_mlp

ARCHITECTURE = "Qwen3DSparkModel"
DEFAULT_TARGET_LAYERS = 5
INIT_STD = 0.02
BORROWED = {"embedding.weight": "embed_tokens.weight", "head.weight": "lm_head.weight"}
"""The weights that are frozen copies of the target's: from their name in both weight tables to the stored name."""
MARKOV_MATRICES = ("markov_head.markov_w1.weight", "markov_head.markov_w2.weight")


@dataclass(frozen=True)
class DraftShape:
    config: dict[str, Any]
    arch: Architecture  # of its layers, which are those of a dense Qwen3
    slots: int  # draft tokens in a block
    max_anchors: int  # the most blocks for one example; a block's anchor is the token that it starts from
    mask_token: int
    target_layer_ids: tuple[int, ...]  # the target's layers whose output it reads; -1 is the embedding
    markov_rank: int
    markov_type: str | None
    confidence_inputs: int  # input width of the confidence head, or 0 without one

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        if config.get("architectures") != [ARCHITECTURE] or not config.get("sample_from_anchor", True):
            raise UserError(f"it is not a {ARCHITECTURE} whose first slot predicts the token after the anchor.")
        try:
            arch = qwen3.describe(transformers.Qwen3Config.from_dict(dict(config)))
            rank, has_confidence = config["markov_rank"], config["enable_confidence_head"]
            confidence_inputs = 0
            if has_confidence:
                confidence_inputs = arch.hidden + (rank if config["confidence_head_with_markov"] else 0)
            return cls(
                config=dict(config),
                arch=arch,
                slots=config["block_size"],
                max_anchors=config["num_anchors"],
                mask_token=config["mask_token_id"],
                target_layer_ids=tuple(config["target_layer_ids"]),
                markov_rank=rank,
                markov_type=config["markov_head_type"] if rank else None,
                confidence_inputs=confidence_inputs,
            )
        except KeyError as error:
            raise UserError(f"it lacks {error}.") from None


def with_target_defaults(options: DraftConfig, target: Architecture) -> dict[str, Any]:
    """Resolve and check the two options whose defaults depend on the target's shape."""
    layers = options.target_layer_ids or default_target_layers(target)
    if any(a >= b for a, b in itertools.pairwise(layers)) or layers[0] < -1 or layers[-1] > target.layers - 2:
        raise UserError(
            f"--target-layer-ids must be ascending, from -1 (the embedding) to at most {target.layers - 2}: "
            "a draft cannot read the target's last layer."
        )
    # One expert would be far too narrow, so an MoE target's width is that of all the experts that a token uses.
    ffn = target.experts.top_k * target.experts.ffn if target.experts else target.ffn
    return {"target_layer_ids": layers, "draft_ffn_hidden_size": options.draft_ffn_hidden_size or ffn}


def fit_to_target(
    options: DraftConfig, target: Architecture, text: Any, *, has_confidence: bool, dtype: str
) -> DraftShape:
    """Build the shape of the draft that resolved `options` describe. `text` is the target decoder's config."""
    theta = text.rope_parameters["rope_theta"]
    inputs = {"mask_token_id": options.mask_token_id, "target_layer_ids": options.target_layer_ids}
    config = {
        "model_type": "qwen3",
        "architectures": [ARCHITECTURE],
        "dtype": dtype,
        "tie_word_embeddings": False,
        "vocab_size": target.vocab,
        "hidden_size": target.hidden,
        "intermediate_size": options.draft_ffn_hidden_size,
        "num_hidden_layers": options.draft_num_layers,
        "layer_types": ["full_attention"] * options.draft_num_layers,
        "num_attention_heads": target.heads,
        "num_key_value_heads": target.kv_heads,
        "head_dim": target.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_epsilon,
        "attention_bias": False,
        "max_position_embeddings": text.max_position_embeddings,
        **{f"{name}_token_id": getattr(text, f"{name}_token_id", None) for name in ("bos", "eos", "pad")},
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "rope_theta": theta,  # where transformers 4 looks for it
        "num_target_layers": target.layers,
        "block_size": options.block_size,
        "num_anchors": options.num_anchors,
        **inputs,
        "dflash_config": inputs,  # where SpecForge keeps them
        "sample_from_anchor": True,
        "markov_rank": options.markov_rank,
        "enable_confidence_head": has_confidence,
    }
    if options.markov_rank:
        config["markov_head_type"] = options.markov_head_type
    if has_confidence:
        config["confidence_head_with_markov"] = options.confidence_head_with_markov and options.markov_rank > 0
    return DraftShape.read(config)


def default_target_layers(target: Architecture) -> list[int]:
    """The target layers that a draft reads by default, spread evenly over the depth.

    Layers that DeepStack adds to are avoided: servers differ on whether auxiliary hidden states include the addition.
    """
    lowest = max(1, target.vision.injections if target.vision else 0)
    layers = range(lowest, target.layers - 1) or range(-1, target.layers - 1)[-2:]
    layers = layers[:-1] if len(layers) > DEFAULT_TARGET_LAYERS else layers
    return sorted({int(layer) for layer in np.linspace(layers[0], layers[-1], DEFAULT_TARGET_LAYERS)})


def is_draft(config: Mapping[str, Any]) -> bool:
    """Whether the content of a config.json describes a draft model."""
    return "block_size" in config and "markov_rank" in config


def draft_rules(shape: DraftShape) -> WeightMappings:
    arch, hidden, rank = shape.arch, shape.arch.hidden, shape.markov_rank
    rules = {table_name: split(stored_name, arch.vocab, hidden, dim=0) for table_name, stored_name in BORROWED.items()}
    rules["fc.weight"] = split("fc.weight", hidden, len(shape.target_layer_ids) * hidden, dim=0)
    rules |= {f"{name}.weight": whole(f"{name}.weight", hidden) for name in ("hidden_norm", "norm")}
    for layer in (f"layers.{number}" for number in range(arch.layers)):
        keys = (
            StoredTensor(f"{layer}.self_attn.{x}_proj.weight", (arch.kv_heads * arch.head_size, hidden)) for x in "kv"
        )
        width = arch.heads * arch.head_size
        own = {
            "input_layernorm.weight": whole(f"{layer}.input_layernorm.weight", hidden),
            "linear_q.weight": split(f"{layer}.self_attn.q_proj.weight", width, hidden, dim=0),
            "linear_kv.weight": WeightMapping(tuple(keys), dim=0),
            **{f"{x}_layernorm.weight": whole(f"{layer}.self_attn.{x}_norm.weight", arch.head_size) for x in "qk"},
            "linear_proj.weight": split(f"{layer}.self_attn.o_proj.weight", hidden, width, dim=1),
            "pre_mlp_layernorm.weight": whole(f"{layer}.post_attention_layernorm.weight", hidden),
        }
        rules |= under(layer, own | under("mlp", gated_mlp(f"{layer}.mlp", hidden=hidden, ffn=arch.ffn)))

    def linear(name: str, outputs: int, inputs: int) -> WeightMappings:
        return {"weight": whole(f"{name}.weight", outputs, inputs), "bias": whole(f"{name}.bias", outputs)}

    if rank:
        rules["markov.embedding.weight"] = split(MARKOV_MATRICES[0], arch.vocab, rank, dim=0)
        rules["markov.weight"] = split(MARKOV_MATRICES[1], arch.vocab, rank, dim=0)
    if shape.markov_type == "gated":
        rules |= under("markov.mixer", linear("markov_head.gate_proj", rank, hidden + rank))
    if shape.markov_type == "rnn":
        rules |= under("markov.mixer", linear("markov_head.joint_proj", 3 * rank, 2 * rank + hidden))
    if shape.confidence_inputs:
        rules |= under("confidence", linear("confidence_head.proj", 1, shape.confidence_inputs))
    return rules


def fresh_draft(shape: DraftShape, target: Weights, *, dtype: torch.dtype, seed: int) -> Weights:
    """Initial weights: random matrices, unit norms, zero biases, and the target's embedding and output layer."""
    rules = draft_rules(shape)
    tensors = {each.name: TensorInfo(each.shape, dtype) for mapping in rules.values() for each in mapping.sources}
    origins: dict[str, RandomInit | CopyFrom] = {}
    for name, info in tensors.items():
        if len(info.shape) == 2:
            origins[name] = RandomInit(spread=INIT_STD)
        else:
            origins[name] = RandomInit(centre=1.0 if name.endswith("weight") else 0.0)
    for table_name, stored_name in BORROWED.items():
        origins[stored_name] = CopyFrom(target.store, target.table.rules[table_name].sources[0].name)
    store = FreshStore(tensors, origins, {"config.json": shape.config}, seed=seed)
    return Weights(store, WeightTable(rules, tensors, {}))
