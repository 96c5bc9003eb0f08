"""The weight table: a mapping from each parameter to stored tensors, under a name that is the same in any layout."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from megatron_mpo.checkpoint.store import WeightStore, refuse_tensors
from megatron_mpo.checkpoint.weight_mapping import (
    Chunk,
    Shape,
    StoredTensor,
    TensorInfo,
    WeightMapping,
    WeightMappings,
    split,
    under,
    whole,
)
from megatron_mpo.models.architecture import Architecture, Experts

Stored = Mapping[str, TensorInfo]
HEAD, SCORE = "lm_head.weight", "score.weight"
DECODER_LINEAR = re.compile(r"layers\..*\.linear_\w+\.weight")  # the table's names for the decoder's linear layers


@dataclass(frozen=True)
class WeightTable:
    rules: WeightMappings
    tensors: dict[str, TensorInfo]  # what an export holds: the source's tensors, in the source's form
    tied_weights: dict[str, str]  # the embedding's name to the head's, if they are tied and the source stores both
    carried: tuple[str, ...] = ()  # those of `tensors` that are no part of the model, and are only copied
    buffers: frozenset[str] = frozenset()  # those that are no parameters of a transformers model
    unrounded: frozenset[str] = frozenset()  # its buffers, and the parameters that it keeps in float32

    @classmethod
    def of(cls, arch: Architecture, store: WeightStore) -> Self:
        """Build the table for `store`, which must hold exactly the tensors that the config calls for."""
        if arch.generic:  # transformers has checked them, and ignores any others
            rules = arch.generic.rules(store)
            others = store.tensors.keys() - {source.name for mapping in rules.values() for source in mapping.sources}
            heads = [name for name in others if arch.tied and name.endswith(HEAD)]
            tied = {rules["embedding.weight"].sources[0].name: heads[0]} if heads else {}
            _check_tied(tied, store)
            carried = tuple(sorted(others.difference(heads)))
            buffers = arch.generic.stored_names(arch.generic.buffers, rules)
            unrounded = buffers | arch.generic.stored_names(arch.generic.in_float32, rules)
            return cls(rules, dict(store.tensors), tied, carried, buffers, unrounded)
        head, unused = arch.stored_names(store.tensors).get(HEAD, HEAD), arch.unused_prefixes
        table = cls.checked(weight_rules(arch, store.tensors), store, unused_prefixes=unused, head=head)
        copied = {name: info for name, info in store.tensors.items() if name.startswith(unused)}
        return replace(table, tensors=table.tensors | copied, carried=tuple(sorted(copied)))

    @classmethod
    def checked(
        cls, rules: WeightMappings, store: WeightStore, *, unused_prefixes: tuple[str, ...] = (), head: str = HEAD
    ) -> Self:
        """Build a table from `rules`, and refuse a store whose tensors do not match them."""
        # Old Llama files hold the rotary frequencies, which transformers does not read either.
        stored = {
            name: info
            for name, info in store.tensors.items()
            if not name.endswith("rotary_emb.inv_freq") and not name.startswith(unused_prefixes)
        }
        shapes = {source.name: source.stored_shape for mapping in rules.values() for source in mapping.sources}
        embedding = rules["embedding.weight"].sources[0].name
        tied_weights = {embedding: head} if head in stored and head not in shapes else {}
        shapes |= {tied_name: shapes[name] for name, tied_name in tied_weights.items()}

        refuse = functools.partial(refuse_tensors, f"{store.path} does not match its config.json")
        refuse(shapes.keys() - stored.keys(), "is missing")
        refuse(stored.keys() - shapes.keys(), "has no place in the model")
        refuse((name for name in shapes if shapes[name] != stored[name].shape), "has the wrong shape")
        _check_tied(tied_weights, store)
        return cls(rules, stored, tied_weights)

    @property
    def parameter_count(self) -> int:
        sizes = {name: info.nbytes // info.dtype.itemsize for name, info in self.tensors.items()}
        return sum(size for name, size in sizes.items() if name not in (*self.tied_weights.values(), *self.carried))

    def trained_in(self, dtype: torch.dtype, *, copied: Iterable[str] = ()) -> dict[str, TensorInfo]:
        """The tensors to export after training in `dtype`.

        Each keeps its source's dtype, or becomes float32 where that dtype would round the updates away. Float16 becomes
        `dtype`, which holds all that training has. The carried and the `copied` tensors stay as they are.
        """
        tensors = {}
        for name, info in self.tensors.items():
            exported = dtype if info.dtype == torch.float16 else torch.promote_types(info.dtype, dtype)
            tensors[name] = TensorInfo(info.shape, exported)
        return tensors | {name: self.tensors[name] for name in (*self.carried, *copied)}

    def rounded_in(self, dtype: torch.dtype) -> list[str]:
        """The tensors whose stored values a model in `dtype` cannot hold."""
        return [name for name, info in self.tensors.items() if torch.promote_types(info.dtype, dtype) != dtype]

    def with_tied(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """`chunks`, and the second copy of those that are of tied weights."""
        for chunk in chunks:
            yield chunk
            if chunk.name in self.tied_weights:
                yield chunk.renamed(self.tied_weights[chunk.name])


def _check_tied(tied_weights: Mapping[str, str], store: WeightStore) -> None:
    for name, tied_name in tied_weights.items():
        vocab, hidden = store.tensors[name].shape
        corners = [Chunk(each, (0, 0), torch.empty(min(64, vocab), hidden)) for each in (name, tied_name)]
        store.fill(corners)
        if not torch.equal(corners[0].data, corners[1].data):
            fault = "differs from the embedding, though tie_word_embeddings is true"
            refuse_tensors(f"{store.path} does not match its config.json", [tied_name], fault)


@dataclass(frozen=True)
class Weights:
    """A store of tensors, and the table that maps them to a model's parameters."""

    store: WeightStore
    table: WeightTable

    @classmethod
    def of(cls, arch: Architecture, store: WeightStore) -> Self:
        return cls(store, WeightTable.of(arch, store))


@dataclass(frozen=True)
class VllmForm:
    """Where vLLM needs a model's tensors or config in another form than transformers may save them in."""

    transposed: frozenset[str]  # the stacks of experts that are stored the other way round
    settings: Mapping[str, Any]  # of the text config, which vLLM reads and transformers 5 no longer saves

    @classmethod
    def of(cls, arch: Architecture, table: WeightTable) -> Self:
        if not (experts := arch.experts):
            return cls(frozenset(), {})
        stacks = (source for mapping in table.rules.values() for source in mapping.sources if source.expert)
        transposed = frozenset(each.name for each in stacks if each.transposed != experts.released_transposed)
        return cls(transposed, {"norm_topk_prob": experts.renormalise} if experts.released_transposed else {})

    def tensor(self, name: str, stored: Tensor) -> Tensor:
        return stored.transpose(1, 2).contiguous() if name in self.transposed else stored

    def config(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | ({"text_config": stored["text_config"] | self.settings} if self.settings else {})

    def differs_from(self, stored_config: dict[str, Any]) -> bool:
        return bool(self.transposed) or self.config(stored_config) != stored_config


def weight_rules(arch: Architecture, stored: Stored) -> WeightMappings:
    """The mapping of each parameter. The `stored` tensors decide between the forms that a config leaves open."""
    arch.refuse_if_generic("This")
    names = arch.stored_names(stored)
    rules = _rules_by_names_in_memory(arch, {own: stored[name] for own, name in names.items()})
    return {name: mapping.renamed(names) for name, mapping in rules.items()} if arch.saved_prefixes else rules


def _rules_by_names_in_memory(arch: Architecture, stored: Stored) -> WeightMappings:
    embedding = f"{arch.prefix}.embed_tokens.weight"
    if arch.tied and embedding not in stored and HEAD in stored:
        embedding = HEAD
    rules = {
        "embedding.weight": split(embedding, arch.vocab, arch.hidden, dim=0),
        "final_layernorm.weight": whole(f"{arch.prefix}.norm.weight", arch.hidden),
        "head.weight": split(embedding if arch.tied else HEAD, arch.vocab, arch.hidden, dim=0),
    }
    if arch.is_reward_model:
        rules["head.weight"] = whole(SCORE, 1, arch.hidden)
    for layer, mixer in enumerate(arch.mixers):
        hf_layer = f"{arch.prefix}.layers.{layer}"
        own = under("self_attention", mixer.weight_rules(arch, hf_layer))
        own["input_layernorm.weight"] = whole(f"{hf_layer}.input_layernorm.weight", arch.hidden)
        own["pre_mlp_layernorm.weight"] = whole(f"{hf_layer}.post_attention_layernorm.weight", arch.hidden)
        if arch.experts and arch.is_sparse(layer):
            own |= under("mlp", _experts(arch.experts, arch.hidden, f"{hf_layer}.mlp", stored))
        else:
            own |= under("mlp", gated_mlp(f"{hf_layer}.mlp", hidden=arch.hidden, ffn=arch.ffn))
        rules |= under(f"layers.{layer}", own)
    if arch.vision:
        rules |= under("vision", arch.vision.weight_rules)
    return rules


def gated_mlp(mlp: str, *, hidden: int, ffn: int) -> WeightMappings:
    gate_and_up = tuple(StoredTensor(f"{mlp}.{x}_proj.weight", (ffn, hidden)) for x in ("gate", "up"))
    return {
        "linear_fc1.weight": WeightMapping(gate_and_up, dim=0),
        "linear_fc2.weight": split(f"{mlp}.down_proj.weight", hidden, ffn, dim=1),
    }


def stacked_experts(arch: Architecture) -> dict[str, Shape]:
    """The experts' tensors in a Hugging Face checkpoint that holds them stacked and transposed."""
    if not (experts := arch.experts):
        return {}
    shapes = {"gate_up_proj": (arch.hidden, 2 * experts.ffn), "down_proj": (experts.ffn, arch.hidden)}
    return {
        f"{arch.prefix}.layers.{layer}.mlp.experts.{name}": (experts.count, *shape)
        for layer in experts.layers
        for name, shape in shapes.items()
    }


def _experts(experts: Experts, hidden: int, mlp: str, stored: Stored) -> WeightMappings:
    def stacked(name: str, expert: int, shape: tuple[int, int], *, parts: int, dim: int) -> WeightMapping:
        name = f"{mlp}.experts.{name}"
        # The released files hold each matrix transposed. As in transformers, this is detected from the shape.
        transposed = name in stored and stored[name].shape[1:] != shape
        return WeightMapping((StoredTensor(name, shape, parts, (expert, experts.count), transposed),), dim)

    rules = {"router.weight": whole(f"{mlp}.gate.weight", experts.count, hidden)}
    if experts.sigmoid:
        rules["router.choice_bias"] = whole(f"{mlp}.gate.e_score_correction_bias", experts.count)
    if experts.shared_ffn:
        shared = f"{mlp}.shared_expert" if experts.gates_shared else f"{mlp}.shared_experts"  # as transformers has it
        rules |= under("shared_experts", gated_mlp(shared, hidden=hidden, ffn=experts.shared_ffn))
        if experts.gates_shared:
            rules["shared_experts.gate_weight"] = whole(f"{shared}_gate.weight", 1, hidden)
    for expert in range(experts.count):
        if f"{mlp}.experts.gate_up_proj" in stored:
            own = {
                "linear_fc1.weight": stacked("gate_up_proj", expert, (2 * experts.ffn, hidden), parts=2, dim=0),
                "linear_fc2.weight": stacked("down_proj", expert, (hidden, experts.ffn), parts=1, dim=1),
            }
        else:
            own = gated_mlp(f"{mlp}.experts.{expert}", hidden=hidden, ffn=experts.ffn)
        rules |= under(f"experts.{expert}", own)
    return rules
