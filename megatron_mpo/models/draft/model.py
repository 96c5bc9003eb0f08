"""The draft model on Megatron's layers: from a target's auxiliary hidden states to the factors of the draft's logits.

A draft predicts a block of tokens at once. A block starts at its *anchor*, a token of the context, and has one *slot*
for each draft token that it predicts.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_mpo.checkpoint.weight_mapping import Shard
from megatron_mpo.kernels.block_attention import BlockAttention, uses_flex
from megatron_mpo.kernels.elementwise import rotate
from megatron_mpo.models.draft.shape import BORROWED, DraftShape
from megatron_mpo.models.layers import decoder_config
from megatron_mpo.models.model import Model, ShardedModel
from megatron_mpo.models.modules import Norm, linear_options, vocab_parallel_embedding
from megatron_mpo.models.rope import Angles, RotaryEmbedding
from megatron_mpo.models.spec import ModelSpec, Tuning
from megatron_mpo.models.weights import WeightTable
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.records import Blocks
from megatron_mpo.uploads import upload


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
        attended = checkpoint(attend, *heads, use_reentrant=False) if self.recomputes else attend(*heads)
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


@dataclass(frozen=True)
class DraftInputs:
    aux_hidden_states: Tensor  # [tokens, 1, target layers x hidden]
    embedded: Tensor  # [blocks x slots, 1, hidden] embeddings of each block's anchor, then of mask tokens
    previous: Tensor  # [blocks, slots] the token before the one that the slot predicts
    blocks: Blocks


@dataclass(frozen=True)
class DraftOutputs:
    """The draft's outputs for each slot.

    A slot's logits are `hidden` times the target's head, plus `markov` times the Markov head's weight.
    """

    hidden: Tensor  # [blocks, slots, hidden]
    markov: Tensor | None  # [blocks, slots, rank]
    confidence: Tensor | None  # [blocks, slots] float32, before the sigmoid


class Draft(MegatronModule):
    """The draft's own modules. It uses the target's embedding and output layer, so it does not hold them."""

    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True
    share_embeddings_and_output_weights = False

    def __init__(self, shape: DraftShape, config: TransformerConfig, *, recomputes_layers: bool = False) -> None:
        super().__init__(config)
        hidden, eps = shape.arch.hidden, shape.arch.norm_epsilon
        self.shape, self.recomputes_layers = shape, recomputes_layers
        self.rope = RotaryEmbedding(shape.arch.rotary)
        self.fc = tensor_parallel.ColumnParallelLinear(
            len(shape.target_layer_ids) * hidden, hidden, gather_output=True, **linear_options(config)
        )
        self.hidden_norm, self.norm = Norm(config, hidden, eps), Norm(config, hidden, eps)
        self.layers: Any = nn.ModuleList(DraftLayer(config) for _ in range(shape.arch.layers))
        self.markov = MarkovHead(config, shape) if shape.markov_rank else None
        self.confidence = None
        if shape.confidence_inputs:
            self.confidence = nn.Linear(shape.confidence_inputs, 1, dtype=config.params_dtype)

    def set_input_tensor(self, _: object) -> None:
        """Do nothing. Megatron's schedule calls this even though there is no earlier stage."""

    def forward(self, inputs: DraftInputs) -> DraftOutputs:
        blocks, device = inputs.blocks, inputs.aux_hidden_states.device
        offsets = blocks.positions[blocks.anchors][:, None] + torch.arange(self.shape.slots)
        # The draft's positions count tokens. The target's M-RoPE positions fall behind those after an image.
        context = self.read(inputs.aux_hidden_states, upload(blocks.positions, device))
        tokens, ends = len(inputs.aux_hidden_states), blocks.subtree_ends
        attend = self.attention(blocks.starts, blocks.anchors, context=tokens, device=device, subtree_ends=ends)
        hidden = self.backbone(inputs.embedded, context, upload(offsets.flatten(), device), attend)
        return self.heads(hidden, inputs.previous)

    def read(self, aux_hidden_states: Tensor, positions: Tensor) -> list[Tensor]:
        """Compute each layer's keys and values for these context tokens. Decoding caches nothing else."""
        context, angles = self.hidden_norm(self.fc(aux_hidden_states)[0]), self.rope(positions[None])
        return [layer.keys_and_values(context, angles) for layer in self.layers]

    def attention(
        self, starts: Tensor, anchors: Tensor, *, context: int, device: torch.device, subtree_ends: Tensor | None = None
    ) -> BlockAttention:
        flex = torch.is_grad_enabled() and uses_flex(device, self.shape.arch.head_size)
        return BlockAttention(
            starts,
            anchors,
            slots=self.shape.slots,
            context=context,
            device=device,
            flex=flex,
            subtree_ends=subtree_ends,
        )

    def backbone(self, hidden: Tensor, context: Sequence[Tensor], positions: Tensor, attend: BlockAttention) -> Tensor:
        """Run the layers and the final norm on [blocks x slots, 1, hidden]. Returns [blocks, slots, hidden]."""
        angles = self.rope(positions[None])
        for layer, layer_context in zip(self.layers, context, strict=True):
            if self.recomputes_layers:
                # Megatron's activation checkpoint runs a nested backward pass. It would report the gradient of the key
                # and value weights twice, because the context also uses them outside the checkpoint.
                hidden = checkpoint(layer, hidden, layer_context, angles, attend, use_reentrant=False)
            else:
                hidden = layer(hidden, layer_context, angles, attend)
        return self.norm(hidden).view(-1, self.shape.slots, self.shape.arch.hidden)

    def heads(self, hidden: Tensor, previous: Tensor) -> DraftOutputs:
        embedded, markov = self.markov(hidden, previous) if self.markov else (None, None)
        if self.confidence is None:
            return DraftOutputs(hidden, markov, None)
        inputs = hidden
        if embedded is not None and self.shape.confidence_inputs > hidden.shape[2]:
            inputs = torch.cat([hidden, embedded], dim=2)
        return DraftOutputs(hidden, markov, self.confidence(inputs).squeeze(2).float())


class DraftModel(ShardedModel):
    """This rank's part of a draft. With `target`, its shards also cover that model's embedding and output layer."""

    def __init__(self, spec: ModelSpec, shape: DraftShape, table: WeightTable, target: Model | None) -> None:
        # The draft's tokens are few, and are not those of the micro-batch, so it uses only tensor parallelism.
        layout = ParallelDims(world=spec.layout.world, tensor=spec.layout.tensor)
        # A layer that torch recomputes gets its weights back without the attributes that the fusion needs.
        fuses = spec.tuning.gradient_accumulation_fusion and spec.recompute != "full" and target is not None
        tuning = Tuning(gradient_accumulation_fusion=fuses)
        self.spec = dataclasses.replace(spec, arch=shape.arch, layout=layout, transformer_engine=False, tuning=tuning)
        self.config = decoder_config(self.spec)
        self.draft = Draft(shape, self.config, recomputes_layers=spec.recompute == "full").to(spec.platform.device)
        self.stages = [self.draft]
        rank = parallel_state.get_tensor_model_parallel_rank()
        parameters = dict(self.draft.named_parameters())
        for stage in target.stages if target else ():
            parameters |= dict(zip(BORROWED, (stage.embedding.weight, stage.head.weight), strict=True))
        self.shards = {name: Shard(each, table.rules[name], rank, layout.tensor) for name, each in parameters.items()}
        self._mark_split_parameters()
