"""The gated delta net on Megatron's parallel linear layers. Megatron's own takes no state in, and gives none out."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig, build_module
from torch import Tensor, nn

from megatron_mpo.kernels.delta_net import causal_convolution, gated_delta_rule
from megatron_mpo.kernels.elementwise import rms_norm
from megatron_mpo.kernels.recurrent_layout import RecurrentLayout
from megatron_mpo.models.mixers.attention_core import AttentionInputs
from megatron_mpo.models.modules import linear_options
from megatron_mpo.parallel import context_parallel


class DeltaNetLayer(nn.Module):
    """Takes the place of a `TransformerLayer`'s `self_attention`, and builds the same two kinds of linear layer.

    The sizes are those of `delta_net.DeltaNet`.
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
