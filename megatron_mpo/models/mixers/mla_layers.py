"""The two kinds of multi-head latent attention: the bottleneck of a converted model, and DeepSeek's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from megatron_mpo.kernels.elementwise import rotate
from megatron_mpo.models.mixers.attention_core import AttentionInputs, PackedAttention
from megatron_mpo.models.modules import Norm, linear_options

LATENT_NORM_EPSILON = 1e-6  # whatever the config's rms_norm_eps is


class BottleneckAttention(PackedAttention):
    """The attention core of a model converted to MLA: keys and values pass through a low-rank bottleneck.

    It replaces `core_attention`, so its queries and keys are already normalized.
    """

    order: Tensor

    def __init__(self, config: TransformerConfig, *, pairs: Sequence[Sequence[int]], rank: int, **_: Any) -> None:
        from megatron_mpo.compat import modeling_mla  # slow, so only models that have this layer pay for it

        super().__init__(config)
        size, options = config.kv_channels, linear_options(config)
        self.sizes = [size - 2 * len(pairs[0]), size]  # of a group's unrotated key, and its value
        self.split = functools.partial(modeling_mla.split_heads, pairs=len(pairs[0]))
        shares = modeling_mla.coordinate_order(pairs, size).chunk(config.tensor_model_parallel_size)
        self.register_buffer("order", shares[parallel_state.get_tensor_model_parallel_rank()], persistent=False)
        width = len(pairs) * sum(self.sizes)
        self.linear_down = tensor_parallel.RowParallelLinear(width, rank, input_is_parallel=True, **options)
        self.linear_up = tensor_parallel.ColumnParallelLinear(rank, width, **options)

    def prepare(
        self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply RoPE and the bottleneck. Query and key coordinates are permuted alike, which changes no score."""
        tokens, groups, _ = key.shape
        queries = self.split(query.unflatten(1, (groups, -1)), self.order, inputs.cos, inputs.sin)
        plain, rotary = (part.squeeze(2) for part in self.split(key[:, :, None], self.order, inputs.cos, inputs.sin))
        latent = self.linear_down(torch.cat([plain, value], dim=2).view(tokens, 1, -1))[0]
        plain, value = self.linear_up(latent)[0].view(tokens, groups, -1).split(self.sizes, dim=2)
        return torch.cat(queries, dim=3).flatten(1, 2), torch.cat([plain, rotary], dim=2), value


class LatentSelfAttention(MLASelfAttention):
    """Megatron's MLA layer, with our own computation of queries, keys and values.

    Megatron's method derives the tokens' positions itself, which is wrong for a second response to a shared prompt.
    It also never sums the rotary key's gradient over the tensor-parallel ranks.
    """

    def __init__(self, config: TransformerConfig, *, scale: float, pairs_adjacent: bool, **options: Any) -> None:
        super().__init__(config, **options)
        self.core_attention = _LatentCore(config, scale=scale, pairs_adjacent=pairs_adjacent)
        # Megatron would add these under `qk_layernorm`, but then also sums the query norm's gradient, which is
        # already complete, over the tensor-parallel ranks.
        self.kv_layernorm = Norm(config, config.kv_lora_rank, LATENT_NORM_EPSILON)
        if config.q_lora_rank:
            self.q_layernorm = Norm(config, config.q_lora_rank, LATENT_NORM_EPSILON)

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor | None, ...]:
        """Compute queries, keys and values without RoPE, which the attention core applies."""
        config, heads = self.config, self.num_attention_heads_per_partition
        gather = tensor_parallel.gather_from_tensor_model_parallel_region
        if config.q_lora_rank:
            query = self.linear_q_up_proj(
                self.q_layernorm(self._local_tokens(gather(self.linear_q_down_proj(hidden)[0])))
            )[0]
        else:
            query = self.linear_q_proj(hidden)[0]
        down = gather(self.linear_kv_down_proj(hidden)[0])
        compressed, rotary = down.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], dim=2)
        both = self.linear_kv_up_proj(self.kv_layernorm(self._local_tokens(compressed)))[0].unflatten(2, (heads, -1))
        plain, value = both.split([config.qk_head_dim, config.v_head_dim], dim=3)
        # Each rank's heads use the one rotary key, so its gradient is their sum.
        rotary = tensor_parallel.copy_to_tensor_model_parallel_region(rotary)[:, :, None].expand(-1, -1, heads, -1)
        return query.unflatten(2, (heads, -1)), torch.cat([plain, rotary], dim=3), value, None, None

    def _local_tokens(self, whole: Tensor) -> Tensor:
        return tensor_parallel.scatter_to_sequence_parallel_region(whole) if self.config.sequence_parallel else whole


class _LatentCore(PackedAttention):
    """An attention core that applies RoPE only to the last coordinates of each head."""

    def __init__(self, config: TransformerConfig, *, scale: float, pairs_adjacent: bool) -> None:
        super().__init__(config)
        self.scale, self.pairs_adjacent = scale, pairs_adjacent
        self.sizes = [config.qk_head_dim, config.qk_pos_emb_head_dim]

    def prepare(
        self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor, Tensor]:
        def rotated(heads: Tensor) -> Tensor:
            plain, rotary = heads.split(self.sizes, dim=2)
            if self.pairs_adjacent:
                rotary = rotary.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
            return torch.cat([plain, rotate(rotary, inputs.cos, inputs.sin)], dim=2)

        return rotated(query), rotated(key), value
