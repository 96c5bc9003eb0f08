"""Megatron's attention layer for GQA: with the norms and RoPE fused into the split of the heads, or with a gate."""

from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from megatron_mpo.kernels.elementwise import split_heads
from megatron_mpo.models.mixers.attention_core import AttentionInputs


class _GroupedAttention(SelfAttention):
    @property
    def _sharing(self) -> int:
        """How many tensor-parallel ranks have the same key/value head."""
        return max(1, self.config.tensor_model_parallel_size // self.config.num_query_groups)

    def _own_groups(self, hidden: Tensor) -> Tensor:
        """The projection for this rank's key/value heads and all their queries: [tokens, groups, heads, size]."""
        mixed = self.linear_qkv(hidden)[0]
        if self._sharing > 1:
            mixed = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed)
            group = parallel_state.get_tensor_model_parallel_rank() // self._sharing
            mixed = mixed.chunk(self.config.num_query_groups, dim=2)[group].contiguous()
        return mixed.view(len(mixed), self.num_query_groups_per_partition, -1, self.config.kv_channels)

    def _own_heads(self, queries: Tensor) -> Tensor:
        """This rank's share of [tokens, heads, size]."""
        if self._sharing == 1:
            return queries
        return queries.chunk(self._sharing, dim=1)[parallel_state.get_tensor_model_parallel_rank() % self._sharing]


class FusedAttention(_GroupedAttention):
    """Its `q_layernorm` and `k_layernorm` are each a `Gain`, if the model has those norms."""

    def forward(self, hidden: Tensor, *, packed_seq_params: AttentionInputs, **_: Any) -> tuple[Tensor, None]:
        """The output for [tokens, 1, hidden] states, and no bias."""
        inputs, eps = packed_seq_params, self.config.layernorm_epsilon

        def attend(mixed: Tensor) -> Tensor:
            gains = (self.q_layernorm(), self.k_layernorm()) if self.config.qk_layernorm else None
            query, key, value = split_heads(mixed, inputs.cos, inputs.sin, gains=gains, eps=eps)
            return self.core_attention.attend(self._own_heads(query), key, value, inputs)

        mixed = self._own_groups(hidden)
        is_recomputed = self.checkpoint_core_attention and mixed.requires_grad
        return self.linear_proj(tensor_parallel.checkpoint(attend, False, mixed) if is_recomputed else attend(mixed))


class GatedAttention(_GroupedAttention):
    """Each head's query is followed by its gate, as in transformers.

    Megatron's method wants a group's gates after all its queries, and in 0.16 does not cut them when there are more
    tensor-parallel ranks than key/value heads.
    """

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """Queries, keys, values and gates, each [tokens, 1, heads, size]."""
        mixed = self._own_groups(hidden)
        heads, key, value = mixed.split([mixed.shape[2] - 2, 1, 1], dim=2)
        query, gate = (self._own_heads(each.flatten(1, 2)) for each in heads.unflatten(2, (-1, 2)).unbind(3))
        query, key = self.q_layernorm(query), self.k_layernorm(key.squeeze(2))
        return tuple(each.contiguous().unsqueeze(1) for each in (query, key, value.squeeze(2), gate))

    def _apply_output_gate(self, out: Tensor, gate: Tensor) -> Tensor:
        """Megatron's is compiled, and again for a new length."""
        return out * gate.view_as(out).sigmoid()
