"""The gated delta net: linear attention with a state of fixed size, in the place of a layer's attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_mpo.checkpoint.weight_mapping import StoredTensor, WeightMapping, WeightMappings, split, whole
from megatron_mpo.models.architecture import Architecture, TokenCounts, TokenMixer
from megatron_mpo.parallel.layout import ParallelDims


@dataclass(frozen=True, kw_only=True)
class DeltaNet(TokenMixer):
    """A tensor-parallel rank holds whole key heads, with the value heads that they serve."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution_width: int

    is_recurrent = True

    @property
    def convolved(self) -> tuple[int, int, int]:
        """The widths of the queries, the keys and the values."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size

    @property
    def projected(self) -> tuple[int, int, int, int]:
        """The widths of the input projection: what is convolved, the output's gate, and the inputs of beta and g."""
        return sum(self.convolved), self.convolved[2], self.value_heads, self.value_heads

    def weight_rules(self, arch: Architecture, hf_layer: str) -> WeightMappings:
        module, (channels, *widths) = f"{hf_layer}.linear_attn", self.projected
        projections = [StoredTensor(f"{module}.in_proj_qkv.weight", (channels, arch.hidden), self.convolved)]
        for x, width in zip("zba", widths, strict=True):
            projections.append(StoredTensor(f"{module}.in_proj_{x}.weight", (width, arch.hidden)))
        weight = StoredTensor(f"{module}.conv1d.weight", (channels, 1, self.convolution_width), self.convolved)
        return {
            "linear_qkv.weight": WeightMapping(tuple(projections), dim=0),
            "conv_weight": WeightMapping((weight,), dim=0),
            **{name: split(f"{module}.{name}", self.value_heads, dim=0) for name in ("A_log", "dt_bias")},
            "norm_weight": whole(f"{module}.norm.weight", self.value_size),
            "linear_proj.weight": split(f"{module}.out_proj.weight", arch.hidden, self.convolved[2], dim=1),
        }

    def column_parallel_widths(self, arch: Architecture) -> dict[str, int]:
        return {"features in a delta net's input projection": sum(self.projected)}

    def head_counts(self, arch: Architecture, layout: ParallelDims) -> Iterator[tuple[str, int]]:
        yield self.context_parallel_heads(arch)

    def context_parallel_heads(self, arch: Architecture) -> tuple[str, int]:
        return "key heads in a delta net", self.key_heads

    def exchanged_width(self, arch: Architecture, layout: ParallelDims) -> float:
        return sum(self.projected) / layout.tensor  # the output returns, and its gate never travels

    def per_attended_key(self, arch: Architecture) -> int:
        return 0

    def per_token(self) -> int:
        """The state is read for the key, updated, and read for the query."""
        return 3 * self.value_heads * self.key_size * self.value_size + sum(self.convolved) * self.convolution_width

    def config_options(self, arch: Architecture) -> dict[str, Any]:
        return {}

    def configure(self, attention_spec: Any) -> None:
        from megatron_mpo.models.mixers.layers import DeltaNetLayer

        sizes = ("projected", "convolved", "key_size", "value_size", "convolution_width")
        attention_spec.module, attention_spec.params = DeltaNetLayer, {name: getattr(self, name) for name in sizes}

    def activations(self, arch: Architecture, layout: ParallelDims, tokens: TokenCounts, *, selective: bool) -> float:
        values = sum(self.projected) + 4 * self.convolved[2]  # the norm's input and output, its gate, and their product
        if not selective:  # the scan's inputs, and up to a value's width of its own. The torch scan saves more
            values += sum(self.convolved) * (2 if layout.context > 1 else 1) + self.convolved[2]
        return tokens.in_attention * values / layout.tensor
