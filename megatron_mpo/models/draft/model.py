"""The draft model: from a target's auxiliary hidden states to the factors of the draft tokens' logits.

A block starts at its *anchor*, a token of the context, and has one *slot* for each draft token that it predicts.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor, nn

from megatron_mpo.checkpoint.rules import Shard
from megatron_mpo.kernels.block_attention import BlockAttention, uses_flex
from megatron_mpo.models.configs import decoder_config
from megatron_mpo.models.draft.layers import DraftLayer, MarkovHead
from megatron_mpo.models.draft.shape import DraftShape
from megatron_mpo.models.draft.weights import BORROWED
from megatron_mpo.models.model import Model, ShardedModel
from megatron_mpo.models.modules import Norm, linear_options
from megatron_mpo.models.rope import Angles, RotaryEmbedding
from megatron_mpo.models.spec import ModelSpec, Tuning
from megatron_mpo.models.weights import WeightTable
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.records import Blocks


@dataclass(frozen=True)
class DraftInputs:
    aux_hidden_states: Tensor  # [tokens, 1, target layers x hidden]
    embedded: Tensor  # [blocks x slots, 1, hidden] embeddings of each block's anchor, then of mask tokens
    previous: Tensor  # [blocks, slots] the token before the one that the slot predicts
    positions: Tensor  # [tokens] each token's position within its sample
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
        self.layers = nn.ModuleList(DraftLayer(config) for _ in range(shape.arch.layers))
        self.markov = MarkovHead(config, shape) if shape.markov_rank else None
        self.confidence = None
        if shape.confidence_inputs:
            self.confidence = nn.Linear(shape.confidence_inputs, 1, dtype=config.params_dtype)

    def set_input_tensor(self, _: object) -> None:
        """Do nothing. Megatron's schedule calls this even though there is no earlier stage."""

    def forward(self, inputs: DraftInputs) -> DraftOutputs:
        blocks, device = inputs.blocks, inputs.aux_hidden_states.device
        offsets = (blocks.anchors - blocks.starts)[:, None] + torch.arange(self.shape.slots)
        context = self.read(inputs.aux_hidden_states, inputs.positions)
        attend = self.attention(blocks.starts, blocks.anchors, context=len(inputs.aux_hidden_states), device=device)
        hidden = self.backbone(inputs.embedded, context, offsets.flatten().to(device, non_blocking=True), attend)
        return self.heads(hidden, inputs.previous)

    def read(self, aux_hidden_states: Tensor, positions: Tensor) -> list[Tensor]:
        """Compute each layer's keys and values for these context tokens. Decoding caches nothing else."""
        context, angles = self.hidden_norm(self.fc(aux_hidden_states)[0]), self.rope(positions[None])
        return [layer.keys_and_values(context, angles) for layer in self._layers()]

    def attention(self, starts: Tensor, anchors: Tensor, *, context: int, device: torch.device) -> BlockAttention:
        flex = torch.is_grad_enabled() and uses_flex(device, self.shape.arch.head_size)
        return BlockAttention(starts, anchors, slots=self.shape.slots, context=context, device=device, flex=flex)

    def backbone(self, hidden: Tensor, context: Sequence[Tensor], positions: Tensor, attend: BlockAttention) -> Tensor:
        """Run the layers and the final norm on [blocks x slots, 1, hidden]. Returns [blocks, slots, hidden]."""
        angles = self.rope(positions[None])
        for layer, layer_context in zip(self._layers(), context, strict=True):
            hidden = self._runner(layer, angles, attend)(hidden, layer_context)
        return self.norm(hidden).view(-1, self.shape.slots, self.shape.arch.hidden)

    def heads(self, hidden: Tensor, previous: Tensor) -> DraftOutputs:
        embedded, markov = self.markov(hidden, previous) if self.markov else (None, None)
        if self.confidence is None:
            return DraftOutputs(hidden, markov, None)
        inputs = hidden
        if embedded is not None and self.shape.confidence_inputs > hidden.shape[2]:
            inputs = torch.cat([hidden, embedded], dim=2)
        return DraftOutputs(hidden, markov, self.confidence(inputs).squeeze(2).float())

    def _layers(self) -> list[DraftLayer]:
        return [layer for layer in self.layers if isinstance(layer, DraftLayer)]

    def _runner(self, layer: DraftLayer, angles: Angles, attend: BlockAttention) -> Callable[[Tensor, Tensor], Tensor]:
        # Megatron's activation checkpoint runs a nested backward pass. It would report the gradient of the key and
        # value weights twice, because the context also uses them outside the checkpoint.
        if self.recomputes_layers:
            return lambda *inputs: torch.utils.checkpoint.checkpoint(
                layer, *inputs, angles, attend, use_reentrant=False
            )
        return lambda *inputs: layer(*inputs, angles, attend)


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
