"""The core attention inside Megatron's `SelfAttention`: RoPE, the context-parallel exchange, and packed attention."""

import functools
from dataclasses import dataclass
from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.kernels.elementwise import rotate
from megatron_mpo.kernels.recurrent_layout import RecurrentLayout
from megatron_mpo.parallel import context_parallel
from megatron_mpo.segments import Segments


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
    """Attention over a packed micro-batch.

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
