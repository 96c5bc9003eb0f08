"""The modules that the token mixers put into Megatron's `self_attention`, all of which take a packed micro-batch.

This imports Megatron, so a mixer imports it only in `configure`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig, build_module
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.kernels.delta_net import causal_convolution, gated_delta_rule
from megatron_mpo.kernels.elementwise import rms_norm, rotate, split_heads
from megatron_mpo.kernels.recurrent_layout import RecurrentLayout
from megatron_mpo.models.modules import Norm, linear_options
from megatron_mpo.parallel import context_parallel
from megatron_mpo.segments import Segments

LATENT_NORM_EPSILON = 1e-6  # whatever the config's rms_norm_eps is


@dataclass(kw_only=True)
class AttentionInputs(PackedSeqParams):
    """What every layer needs to know of a micro-batch. With `qkv_format` unset, Megatron passes it on untouched."""

    segments: Segments  # of the whole micro-batch
    cos: Tensor  # [this context-parallel rank's tokens, pairs of rotated coordinates] float32
    sin: Tensor

    @functools.cached_property
    def recurrent_layout(self) -> RecurrentLayout:
        """The segments as recurrent layers need them."""
        return RecurrentLayout(self.segments)


class PackedAttention(nn.Module):
    """The core attention over a packed micro-batch: RoPE, the context-parallel exchange, and attention itself.

    Like Megatron's `core_attention`, it takes [tokens, 1, heads, size] and returns [tokens, 1, heads x size].
    """

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.scale = config.kv_channels**-0.5
        self.is_context_parallel = config.context_parallel_size > 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: AttentionInputs, **__: Any
    ) -> Tensor:
        inputs = packed_seq_params
        query, key, value = self.prepare(query.squeeze(1), key.squeeze(1), value.squeeze(1), inputs)
        return self.attend(query, key, value.contiguous(), inputs)  # a view would keep the whole projection alive

    def attend(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs) -> Tensor:
        """Attention for heads that have been prepared, each [tokens, heads, size]."""
        if self.is_context_parallel:
            query, key, value = context_parallel.tokens_to_heads(query, key, value)
        out = segment_attention(query, key, value, inputs.segments, scale=self.scale)
        if self.is_context_parallel:
            out = context_parallel.heads_to_tokens(out)
        return out.reshape(len(out), 1, -1)

    def prepare(
        self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply RoPE to this context-parallel rank's tokens before they attend. Each is [tokens, heads, size]."""
        return rotate(query, inputs.cos, inputs.sin), rotate(key, inputs.cos, inputs.sin), value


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
    """GQA with the norms and RoPE fused into the split of the heads. Its q and k norms, if any, are each a `Gain`."""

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
    """GQA with an output gate. Each head's query is followed by its gate, as in transformers.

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
    """DeepSeek's attention: Megatron's MLA layer, with our own computation of queries, keys and values.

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
            latent = self._local_tokens(gather(self.linear_q_down_proj(hidden)[0]))
            query = self.linear_q_up_proj(self.q_layernorm(latent))[0]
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


class DeltaNetLayer(nn.Module):
    """Takes the place of a `TransformerLayer`'s `self_attention`, and builds the same two kinds of linear layer.

    Megatron's own gated delta net takes no state in, and gives none out. The sizes are those of `delta_net.DeltaNet`.
    """

    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        projected: Sequence[int],
        convolved: Sequence[int],
        key_size: int,
        value_size: int,
        convolution_width: int,
        **_: Any,
    ) -> None:
        super().__init__()
        self.config, self.key_size, self.value_size = config, key_size, value_size
        ranks, hidden = config.tensor_model_parallel_size, config.hidden_size
        self.projected = [width // ranks for width in projected]
        self.convolved = [width // ranks for width in convolved]

        def parameter(*size: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, dtype=config.params_dtype))

        self.conv_weight = parameter(sum(self.convolved), 1, convolution_width)
        value_heads = self.convolved[2] // value_size
        self.A_log, self.dt_bias = parameter(value_heads), parameter(value_heads)
        self.norm_weight = parameter(value_size)
        linear = functools.partial(build_module, is_expert=False, **linear_options(config))
        self.linear_qkv = linear(
            submodules.linear_qkv, hidden, sum(projected), gather_output=False, tp_comm_buffer_name="qkv"
        )
        self.linear_proj = linear(
            submodules.linear_proj, convolved[2], hidden, input_is_parallel=True, tp_comm_buffer_name="proj"
        )

    def forward(self, hidden: Tensor, *, packed_seq_params: AttentionInputs, **_: Any) -> tuple[Tensor, None]:
        """The output for [tokens, 1, hidden] states, and no bias."""
        qkv, gate, b, a = self.linear_qkv(hidden)[0].squeeze(1).split(self.projected, dim=1)
        g = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        mix = functools.partial(self._mix, packed_seq_params.recurrent_layout)
        inputs = qkv, g, b.float().sigmoid(), self.conv_weight.squeeze(1)
        is_recomputed = self.config.recompute_granularity == "selective" and any(each.requires_grad for each in inputs)
        out = tensor_parallel.checkpoint(mix, False, *inputs) if is_recomputed else mix(*inputs)
        # All heads share the gain, so its gradient is a sum over the ranks, with or without sequence parallelism.
        gain = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight)
        out = rms_norm(out, gain, self.config.layernorm_epsilon).flatten(1) * F.silu(gate)
        return self.linear_proj(out.unsqueeze(1))

    def _mix(self, layout: RecurrentLayout, qkv: Tensor, g: Tensor, beta: Tensor, weight: Tensor) -> Tensor:
        """The convolution and the recurrence. Under context parallelism, a rank runs some heads over all tokens."""
        ranks = self.config.context_parallel_size
        if ranks > 1:
            qkv, weight = self._by_context_rank(qkv, dim=1), self._by_context_rank(weight, dim=0)
            weight = weight.chunk(ranks)[parallel_state.get_context_parallel_rank()]
            (qkv,), (g, beta) = context_parallel.scatter_heads(qkv), context_parallel.scatter_heads(g, beta)
        query, key, value = causal_convolution(qkv, weight, layout).split([each // ranks for each in self.convolved], 1)
        query, key = (each.unflatten(1, (-1, self.key_size)) for each in (query, key))
        out = gated_delta_rule(query, key, value.unflatten(1, (-1, self.value_size)), g, beta, layout)
        return context_parallel.heads_to_tokens(out) if ranks > 1 else out

    def _by_context_rank(self, channels: Tensor, *, dim: int) -> Tensor:
        """Reorder the channels, so that each context-parallel rank's queries, keys and values lie together."""
        shares = (part.chunk(self.config.context_parallel_size, dim) for part in channels.split(self.convolved, dim))
        return torch.cat([part for of_rank in zip(*shares, strict=True) for part in of_rank], dim)
