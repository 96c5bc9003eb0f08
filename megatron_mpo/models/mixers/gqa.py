"""Grouped-query attention (GQA), its form with an output gate, and the latent attention that `to-mla` makes of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from megatron_mpo.checkpoint.weight_mapping import StoredTensor, WeightMapping, WeightMappings, split, whole
from megatron_mpo.models.architecture import Architecture, TokenCounts, TokenMixer
from megatron_mpo.parallel.layout import ParallelDims


@dataclass(frozen=True)
class GroupedQuery(TokenMixer):
    qk_norm: bool = False  # whether each head's queries and keys pass through an RMSNorm
    qkv_bias: bool = False

    is_fused: ClassVar[bool] = True  # whether one kernel applies those norms and RoPE

    def _projected_heads(self, arch: Architecture) -> dict[str, int]:
        return {"q": arch.heads, "k": arch.kv_heads, "v": arch.kv_heads}

    def weight_rules(self, arch: Architecture, hf_layer: str) -> WeightMappings:
        module, heads = f"{hf_layer}.self_attn", self._projected_heads(arch)

        def qkv(kind: str, *columns: int) -> WeightMapping:
            sources = (StoredTensor(f"{module}.{x}_proj.{kind}", (heads[x] * arch.head_size, *columns)) for x in heads)
            return WeightMapping(tuple(sources), dim=0, groups=arch.kv_heads)

        rules = {
            "linear_qkv.weight": qkv("weight", arch.hidden),
            "linear_proj.weight": split(f"{module}.o_proj.weight", arch.hidden, arch.heads * arch.head_size, dim=1),
        }
        if self.qkv_bias:
            rules["linear_qkv.bias"] = qkv("bias")
        if self.qk_norm:
            rules |= {f"{x}_layernorm.weight": whole(f"{module}.{x}_norm.weight", arch.head_size) for x in "qk"}
        return rules

    def column_parallel_widths(self, arch: Architecture) -> dict[str, int]:
        return {"query, key and value features": sum(self._projected_heads(arch).values()) * arch.head_size}

    def config_options(self, arch: Architecture) -> dict[str, Any]:
        return {"qk_layernorm": self.qk_norm, "add_qkv_bias": self.qkv_bias}

    def configure(self, attention_spec: Any) -> None:
        from megatron_mpo.models.mixers.layers import FusedAttention, PackedAttention
        from megatron_mpo.models.modules import Gain, Norm

        attention_spec.submodules.core_attention = PackedAttention
        if self.is_fused:
            attention_spec.module = FusedAttention
        if self.qk_norm:
            norm = Gain if self.is_fused else Norm
            attention_spec.submodules.q_layernorm = attention_spec.submodules.k_layernorm = norm

    def extra_activations(self, tokens: TokenCounts, *, queries: float, keys: float) -> float:
        return tokens.in_attention * (queries + keys) if self.qk_norm else 0


@dataclass(frozen=True)
class GatedQuery(GroupedQuery):
    """GQA whose output is multiplied by the sigmoid of a gate. `q_proj` gives each head its query and then its gate."""

    is_fused = False

    def _projected_heads(self, arch: Architecture) -> dict[str, int]:
        return super()._projected_heads(arch) | {"q": 2 * arch.heads}

    def config_options(self, arch: Architecture) -> dict[str, Any]:
        return super().config_options(arch) | {"attention_output_gate": True}

    def configure(self, attention_spec: Any) -> None:
        from megatron_mpo.models.mixers.layers import GatedAttention

        super().configure(attention_spec)
        attention_spec.module = GatedAttention

    def extra_activations(self, tokens: TokenCounts, *, queries: float, keys: float) -> float:
        own = tokens.in_attention * 2 * queries  # the gate, and the gated output
        return own + super().extra_activations(tokens, queries=queries, keys=keys)


@dataclass(frozen=True, kw_only=True)
class Bottleneck(GroupedQuery):
    """GQA whose values, and the key coordinates that have lost RoPE, pass through a low-rank latent after the norms."""

    rank: int
    rope_pairs: tuple[tuple[int, ...], ...]  # for each key/value group, the pairs of coordinates that keep RoPE

    is_fused = False

    def weight_rules(self, arch: Architecture, hf_layer: str) -> WeightMappings:
        module, width = f"{hf_layer}.self_attn", arch.kv_heads * 2 * (arch.head_size - len(self.rope_pairs[0]))
        return super().weight_rules(arch, hf_layer) | {
            "core_attention.linear_down.weight": split(f"{module}.kv_down_proj.weight", self.rank, width, dim=1),
            "core_attention.linear_up.weight": split(f"{module}.kv_up_proj.weight", width, self.rank, dim=0),
        }

    def head_counts(self, arch: Architecture, layout: ParallelDims) -> Iterator[tuple[str, int]]:
        yield from super().head_counts(arch, layout)
        yield "key/value groups", arch.kv_heads

    def configure(self, attention_spec: Any) -> None:
        from megatron.core.transformer import ModuleSpec

        from megatron_mpo.models.mixers.layers import BottleneckAttention

        super().configure(attention_spec)
        options = {"pairs": self.rope_pairs, "rank": self.rank}
        attention_spec.submodules.core_attention = ModuleSpec(BottleneckAttention, params=options)

    def extra_activations(self, tokens: TokenCounts, *, queries: float, keys: float) -> float:
        own = tokens.in_attention * (2 * queries + 4 * keys) + tokens.between_layers * self.rank
        return own + super().extra_activations(tokens, queries=queries, keys=keys)
