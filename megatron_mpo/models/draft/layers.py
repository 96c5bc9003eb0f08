"""A draft's layers and its Markov head, built on Megatron's tensor-parallel layers.

A draft predicts a block of tokens at once. The block has one *slot* for each of them.
"""

import math

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor, nn

from megatron_mpo.kernels.block_attention import BlockAttention
from megatron_mpo.kernels.elementwise import rotate
from megatron_mpo.models.draft.shape import DraftShape
from megatron_mpo.models.modules import Norm, linear_options, vocab_parallel_embedding
from megatron_mpo.models.rope import Angles


class DraftLayer(nn.Module):
    """A Qwen3 decoder layer that attends to the context's keys and values as well as to its own input's."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden, size, eps = config.hidden_size, config.kv_channels, config.layernorm_epsilon
        width, options = config.num_attention_heads * size, linear_options(config)
        self.head_size, self.recomputes = size, config.recompute_granularity == "selective"
        self.input_layernorm, self.pre_mlp_layernorm = Norm(config, hidden, eps), Norm(config, hidden, eps)
        # Each rank normalizes its own heads. Megatron sums the gradients of norms with these names.
        self.q_layernorm, self.k_layernorm = Norm(config, size, eps), Norm(config, size, eps)
        self.linear_q = ColumnParallelLinear(hidden, width, **options)
        self.linear_kv = ColumnParallelLinear(hidden, 2 * config.num_query_groups * size, **options)
        self.linear_proj = RowParallelLinear(width, hidden, input_is_parallel=True, **options)
        self.mlp = MLP(config, MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear))

    def keys_and_values(self, states: Tensor, angles: Angles) -> Tensor:
        """Project [tokens, 1, hidden] states to rotated keys and to values, stacked as [2, tokens, heads, size]."""
        key, value = self.linear_kv(states)[0].view(len(states), 2, -1, self.head_size).unbind(1)
        return torch.stack([rotate(self.k_layernorm(key), *angles), value])

    def forward(self, hidden: Tensor, context: Tensor, angles: Angles, attend: BlockAttention) -> Tensor:
        """Run the layer. `context` is `keys_and_values` of the context, which no layer normalizes or updates."""
        normed = self.input_layernorm(hidden)
        query = rotate(self.q_layernorm(self.linear_q(normed)[0].view(len(hidden), -1, self.head_size)), *angles)
        heads = query, *torch.cat([context, self.keys_and_values(normed, angles)], dim=1)
        attended = (
            torch.utils.checkpoint.checkpoint(attend, *heads, use_reentrant=False)
            if self.recomputes
            else attend(*heads)
        )
        hidden = hidden + self.linear_proj(attended.reshape(len(hidden), 1, -1))[0]
        return hidden + self.mlp(self.pre_mlp_layernorm(hidden))[0]


class MarkovHead(nn.Module):
    """A low-rank bias on the logits that depends on the previous token: `weight` times the factor from `forward`."""

    def __init__(self, config: TransformerConfig, shape: DraftShape) -> None:
        super().__init__()
        rank, ranks, dtype = shape.markov_rank, config.tensor_model_parallel_size, config.params_dtype
        local_vocab, self.kind = math.ceil(shape.arch.vocab / ranks), shape.markov_type
        self.embedding = vocab_parallel_embedding(config, vocab=shape.arch.vocab, width=rank)
        self.weight = nn.Parameter(torch.empty(local_vocab, rank, dtype=dtype))
        if self.kind == "gated":
            self.mixer = nn.Linear(config.hidden_size + rank, rank, dtype=dtype)
        elif self.kind == "rnn":
            self.mixer = nn.Linear(2 * rank + config.hidden_size, 3 * rank, dtype=dtype)

    def forward(self, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the `previous` tokens, and the low-rank factor of the bias.

        `hidden` is [blocks, slots, hidden], and `previous` is [blocks, slots]. A slot does not depend on later ones,
        so decoding calls this with only as many slots as it has tokens for.
        """
        embedded = self.embedding(previous)
        if self.kind == "vanilla":
            return embedded, embedded
        if self.kind == "gated":
            return embedded, self.mixer(torch.cat([hidden, embedded], dim=2)).sigmoid() * embedded
        state, outputs = torch.zeros_like(embedded[:, 0]), []
        for inputs in torch.cat([embedded, hidden], dim=2).unbind(1):
            gate, candidate, output = self.mixer(torch.cat([state, inputs], dim=1)).chunk(3, dim=1)
            state = torch.lerp(candidate.tanh(), state, gate.sigmoid())
            outputs.append(output.tanh())
        return embedded, torch.stack(outputs, dim=1)
