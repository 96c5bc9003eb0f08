"""Megatron's attention with an output gate, on transformers' order of the rows."""

from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor


class GatedAttention(SelfAttention):
    """Each head's query is followed by its gate.

    Megatron's method wants a group's gates after all its queries, and in 0.16 does not cut them when there are more
    tensor-parallel ranks than key/value heads.
    """

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """Queries, keys, values and gates, each [tokens, 1, heads, size]."""
        config, mixed = self.config, self.linear_qkv(hidden)[0]
        size, per_group = config.kv_channels, config.num_attention_heads // config.num_query_groups
        sharing = config.tensor_model_parallel_size // config.num_query_groups  # ranks for each key/value head
        rank = parallel_state.get_tensor_model_parallel_rank()
        if sharing > 1:
            mixed = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed)
            mixed = mixed.chunk(config.num_query_groups, dim=2)[rank // sharing]
        heads, key, value = mixed.unflatten(2, (-1, 2 * (per_group + 1), size)).split([2 * per_group, 1, 1], dim=3)
        if sharing > 1:
            heads = heads.chunk(sharing, dim=3)[rank % sharing]
        query, gate = (each.flatten(2, 3) for each in heads.unflatten(3, (-1, 2)).unbind(4))
        return self.q_layernorm(query), self.k_layernorm(key.squeeze(3)), value.squeeze(3), gate.contiguous()
