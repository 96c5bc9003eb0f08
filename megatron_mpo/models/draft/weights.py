"""A draft's weight table, under DeepSpec's names, and its initial weights."""

import torch

from megatron_mpo.checkpoint.rules import StoredTensor, TensorInfo, WeightMapping, WeightMappings, split, under, whole
from megatron_mpo.checkpoint.store import CopyFrom, FreshStore, RandomInit
from megatron_mpo.models.draft.shape import DraftShape
from megatron_mpo.models.weights import Weights, WeightTable, gated_mlp

INIT_STD = 0.02
BORROWED = {"embedding.weight": "embed_tokens.weight", "head.weight": "lm_head.weight"}
"""The weights that are frozen copies of the target's: from their name in both weight tables to the stored name."""
MARKOV_MATRICES = ("markov_head.markov_w1.weight", "markov_head.markov_w2.weight")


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
    tensors = {each.name: TensorInfo(each.shape, dtype) for rule in rules.values() for each in rule.sources}
    origins: dict[str, RandomInit | CopyFrom] = {
        name: RandomInit(spread=INIT_STD)
        if len(info.shape) == 2
        else RandomInit(centre=1.0 if name.endswith("weight") else 0.0)
        for name, info in tensors.items()
    }
    origins |= {
        stored_name: CopyFrom(target.store, target.table.rules[table_name].sources[0].name)
        for table_name, stored_name in BORROWED.items()
    }
    return Weights(
        FreshStore(tensors, origins, {"config.json": shape.config}, seed=seed), WeightTable(rules, tensors, {})
    )
