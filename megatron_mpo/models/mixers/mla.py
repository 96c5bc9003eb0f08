"""Multi-head latent attention (MLA), as DeepSeek has it."""

from dataclasses import dataclass
from typing import Any

from megatron_mpo.checkpoint.weight_mapping import WeightMapping, WeightMappings, split, whole
from megatron_mpo.models.architecture import Architecture, TokenCounts, TokenMixer
from megatron_mpo.parallel.layout import ParallelDims


@dataclass(frozen=True)
class Latent(TokenMixer):
    """A head of queries or keys is its coordinates without RoPE, and then its `rotary_size` with."""

    query_rank: int | None
    rank: int
    rotary_size: int
    value_size: int
    scale: float
    pairs_adjacent: bool  # whether RoPE pairs each coordinate with its neighbour, and not with one from the other half

    def weight_rules(self, arch: Architecture, hf_layer: str) -> WeightMappings:
        module = f"{hf_layer}.self_attn"

        def by_rows(name: str, *shape: int) -> WeightMapping:
            return split(f"{module}.{name}.weight", *shape, dim=0)

        queries, without_rope = arch.heads * arch.head_size, arch.head_size - self.rotary_size
        rules = {
            "linear_kv_down_proj.weight": by_rows("kv_a_proj_with_mqa", self.rank + self.rotary_size, arch.hidden),
            "kv_layernorm.weight": whole(f"{module}.kv_a_layernorm.weight", self.rank),
            "linear_kv_up_proj.weight": by_rows("kv_b_proj", arch.heads * (without_rope + self.value_size), self.rank),
            "linear_proj.weight": split(f"{module}.o_proj.weight", arch.hidden, arch.heads * self.value_size, dim=1),
        }
        if self.query_rank is None:
            return rules | {"linear_q_proj.weight": by_rows("q_proj", queries, arch.hidden)}
        return rules | {
            "linear_q_down_proj.weight": by_rows("q_a_proj", self.query_rank, arch.hidden),
            "q_layernorm.weight": whole(f"{module}.q_a_layernorm.weight", self.query_rank),
            "linear_q_up_proj.weight": by_rows("q_b_proj", queries, self.query_rank),
        }

    def column_parallel_widths(self, arch: Architecture) -> dict[str, int]:
        return {"query latents": self.query_rank or 0, "latents and rotary coordinates": self.rank + self.rotary_size}

    def per_attended_key(self, arch: Architecture) -> int:
        return arch.heads * (arch.head_size + self.value_size)

    def config_options(self, arch: Architecture) -> dict[str, Any]:
        return {
            "multi_latent_attention": True,
            "q_lora_rank": self.query_rank,
            "kv_lora_rank": self.rank,
            "qk_head_dim": arch.head_size - self.rotary_size,
            "qk_pos_emb_head_dim": self.rotary_size,
            "v_head_dim": self.value_size,
            "rope_type": "rope",  # the layer builds a table that it never reads: the angles come with the micro-batch
        }

    def configure(self, attention_spec: Any) -> None:
        from megatron_mpo.models.mixers.layers import LatentSelfAttention, PackedAttention

        options = {"scale": self.scale, "pairs_adjacent": self.pairs_adjacent}
        attention_spec.module, attention_spec.params = LatentSelfAttention, attention_spec.params | options
        parts = attention_spec.submodules
        parts.core_attention = PackedAttention
        parts.linear_q_down_proj = parts.linear_kv_down_proj = parts.linear_q_proj  # column-parallel in either back end

    def activations(self, arch: Architecture, layout: ParallelDims, tokens: TokenCounts, *, selective: bool) -> float:
        latents = 2 * tokens.between_layers * (self.rank + (self.query_rank or 0))
        # Attention pads the values to the keys' size, so the output projection saves a copy without the padding.
        unpadded = 0 if selective else tokens.in_attention * arch.heads * self.value_size / layout.tensor
        return super().activations(arch, layout, tokens, selective=selective) + latents + unpadded
