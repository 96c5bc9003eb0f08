"""This rank's part of a model: its model chunks, and the stored tensors that each of their parameters comes from.

A model chunk is one (virtual) pipeline stage. It takes a packed micro-batch, and returns hidden states.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Shard
from megatron_mpo.kernels.elementwise import Residual
from megatron_mpo.models.experts import IndexRouter, LoadBalancer
from megatron_mpo.models.head import LastHiddenStates, LMHead
from megatron_mpo.models.layers import build_layer, decoder_config, run_layer, table_name
from megatron_mpo.models.lora.dropout import Dropout
from megatron_mpo.models.mixers.layers import AttentionInputs
from megatron_mpo.models.modules import ResidualNorm, vocab_parallel_embedding
from megatron_mpo.models.rope import RotaryEmbedding
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.models.vision.encoder import VisionEncoder, trains
from megatron_mpo.models.vision.replication import image_features
from megatron_mpo.models.weights import WeightTable
from megatron_mpo.parallel import context_parallel
from megatron_mpo.records import PackedBatch
from megatron_mpo.replay import Settle
from megatron_mpo.uploads import upload


class ModelChunk(MegatronModule):
    """This rank's model chunk for one (virtual) pipeline stage.

    The attributes that it does not use itself are read by Megatron's schedules.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(self, spec: ModelSpec, config: TransformerConfig, vp_stage: int | None) -> None:
        super().__init__(config)
        arch, layout = spec.arch, spec.layout
        number = (vp_stage or 0) * layout.pipeline + parallel_state.get_pipeline_model_parallel_rank()
        self.spec, self.vp_stage = spec, vp_stage
        self.pre_process, self.post_process = number == 0, number == len(spec.stages) - 1
        self.share_embeddings_and_output_weights = arch.tied
        self.input_tensor: Tensor | None = None

        # Modules are made in the order in which they run, which is the order of DDP's overlapped gathers.
        local_vocab = math.ceil(arch.head_rows / layout.tensor)
        if self.pre_process:
            self.embedding = vocab_parallel_embedding(config, vocab=arch.vocab, width=arch.hidden)
        self.vision: VisionEncoder | None = None
        if arch.vision and self.pre_process:
            self.vision = arch.vision.build(
                dtype=spec.dtype, recompute=spec.recompute, fuses_accumulation=spec.tuning.gradient_accumulation_fusion
            )
        self.rope = RotaryEmbedding(arch.rotary)
        self.layers = nn.ModuleDict()  # keyed by global layer number, so that names do not depend on the layout
        for local_index, layer in enumerate(spec.stages[number]):
            self.layers[str(layer)] = build_layer(spec, config, layer=layer, local_index=local_index, vp_stage=vp_stage)
        if self.post_process:
            self.final_layernorm = ResidualNorm(config, arch.hidden, arch.norm_epsilon)
            if arch.tied and self.pre_process:
                self.head = LMHead(self.embedding.weight, arch.vocab)
            else:
                self.head = LMHead(nn.Parameter(torch.empty(local_vocab, arch.hidden, dtype=spec.dtype)), arch.vocab)
        if arch.tied and self.pre_process != self.post_process:
            # The first and last stage each hold a copy. Megatron sums their gradients, and counts one in the norm.
            vars(self.shared_embedding_or_output_weight()).update(shared_embedding=True, shared=self.post_process)

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.embedding.weight if self.pre_process else self.head.weight

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self.input_tensor,) = tensors

    def forward(self, micro_batch: PackedBatch, *, aux_layers: Sequence[int] = ()) -> Tensor | LastHiddenStates:
        """Run the model chunk. The last one returns `LastHiddenStates`, and the others their hidden states.

        `aux_layers` are the layers whose output, as the next layer reads it, is kept as auxiliary hidden states.
        Layer -1 is the embedding.
        """
        local = context_parallel.local_tokens(len(micro_batch.tokens))
        hidden, deepstack = self._embed(micro_batch, local) if self.pre_process else (self.input_tensor, [])
        assert hidden is not None
        self.input_tensor = None  # or the last micro-batch's would stay in memory, with its gradient
        cos, sin = self.rope(micro_batch.positions[:, local])
        attention_inputs = AttentionInputs(segments=micro_batch.segments, cos=cos, sin=sin)
        options = {"padding_mask": self._padding_mask(micro_batch, local)} if self.spec.moe_aux_loss_coeff else {}
        stream, aux_hidden_states, settles = Residual(hidden), [], self._replayed(micro_batch, local)
        for local_index, (number, layer) in enumerate(self.layers.items()):
            if int(number) - 1 in aux_layers:
                aux_hidden_states.append(self._all_tokens(stream.total()))
            recompute, settle = self.spec.recomputes(local_index), settles.get(int(number))
            stream = run_layer(layer, stream, attention_inputs, recompute=recompute, settle=settle, **options)
            if local_index < len(deepstack):
                stream = Residual(stream.total(), deepstack[local_index])
        if not self.post_process:
            return make_viewless_tensor(stream.total(), requires_grad=True, keep_graph=True)
        span = _within(micro_batch.label_indices, local)
        indices = upload(micro_batch.label_indices[span] - local.start, hidden.device)
        final = self._all_tokens(self.final_layernorm(stream)[1]).squeeze(1).index_select(0, indices)
        return LastHiddenStates(micro_batch, span, final, self.head, aux_hidden_states)

    def _embed(self, micro_batch: PackedBatch, local: slice) -> tuple[Tensor, list[Tensor]]:
        """The input embeddings with image features in place, and what DeepStack adds after each of the first layers."""
        tokens = micro_batch.tokens[local, None]
        hidden = self.embedding(tokens)
        if self.spec.arch.pad_token_id is not None:
            hidden = torch.where(tokens[..., None] == self.spec.arch.pad_token_id, hidden.detach(), hidden)
        deepstack = []
        vision = self.spec.arch.vision
        if vision and self.vision and (micro_batch.media or trains(self.vision)):
            span = _within(micro_batch.image_indices, local)
            indices = upload(micro_batch.image_indices[span] - local.start, hidden.device)
            replacement, *additions = image_features(self.vision, vision, micro_batch.media, span).split(1, dim=1)
            hidden = hidden.index_copy(0, indices, replacement)
            deepstack = [torch.zeros_like(hidden).index_copy(0, indices, addition) for addition in additions]
        if self.spec.layout.sequence_parallel:
            # Slicing would give the same values, but the scatter's backward pass gathers: a rank needs the gradient
            # of its own images' tokens, wherever in the sequence they lie.
            hidden, *deepstack = map(tensor_parallel.scatter_to_sequence_parallel_region, (hidden, *deepstack))
        return hidden, deepstack

    def _routed_tokens(self, local: slice) -> slice:
        """Those of this context-parallel rank's tokens that its routers see."""
        if not self.spec.layout.sequence_parallel:
            return local
        size = (local.stop - local.start) // self.spec.layout.tensor
        start = local.start + size * parallel_state.get_tensor_model_parallel_rank()
        return slice(start, start + size)

    def _padding_mask(self, micro_batch: PackedBatch, local: slice) -> Tensor:
        """[1, this rank's tokens], true at padding."""
        own = self._routed_tokens(local)
        return (torch.arange(own.start, own.stop, device=micro_batch.tokens.device) >= micro_batch.used_tokens)[None]

    def _replayed(self, micro_batch: PackedBatch, local: slice) -> dict[int, Settle]:
        """By the number of each MoE layer of this chunk."""
        if not (micro_batch.replay and (experts := self.spec.arch.experts)):
            return {}
        own = {layer: place for place, layer in enumerate(sorted(experts.layers)) if str(layer) in self.layers}
        tokens, device = self._routed_tokens(local), micro_batch.tokens.device
        return dict(zip(own, micro_batch.replay.for_layers(list(own.values()), tokens, device), strict=True))

    def _all_tokens(self, hidden: Tensor) -> Tensor:
        """Gather the hidden states over the sequence-parallel ranks."""
        if not self.spec.layout.sequence_parallel:
            return hidden
        # The head sums its input's gradient over the ranks itself, so the backward pass here only splits it.
        return tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)


def _within(ascending: Tensor, span: slice) -> slice:
    """The slice of `ascending` whose values lie in `span`."""
    start, stop = torch.searchsorted(ascending, torch.tensor([span.start, span.stop])).tolist()
    return slice(start, stop)


class ShardedModel:
    """A model as the optimizer and the checkpoints see it. Its weights are uninitialized until `load` is called."""

    spec: ModelSpec
    config: TransformerConfig
    stages: Sequence[nn.Module]
    shards: dict[str, Shard]  # by name in the weight table, less the expert's number for a stack of experts
    balancer: LoadBalancer | None = None
    dropout: Dropout | None = None
    base_shards: dict[str, Shard]  # under LoRA, where `shards` are the adapter's
    holds_master_weights = False  # whether what trains is in float32, and rounded for each pass

    @property
    def is_own_reference(self) -> bool:
        """Whether `as_reference` gives the model that the run began with."""
        return False

    def as_reference(self) -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def vision(self) -> VisionEncoder | None:
        """The vision encoder, if this rank holds one."""
        return getattr(self.stages[0], "vision", None)

    def modules(self) -> Iterator[nn.Module]:
        for stage in self.stages:
            yield from stage.modules()

    def owners(self) -> dict[Tensor, nn.Module]:
        """The module that holds each parameter."""
        return {parameter: module for module in self.modules() for parameter in module.parameters(recurse=False)}

    def load(self, store: WeightStore) -> None:
        """Read only this rank's shards of the stored tensors."""
        for shard in self.shards.values():
            if shard.is_padded:  # rows that pad the vocabulary are not stored
                shard.parameter.data.zero_()
        store.fill(chunk for shard in self.shards.values() for chunk in shard.chunks())

    def _mark_split_parameters(self) -> None:
        """Mark the tensor-parallel parameters, which Megatron does only when it initializes them itself.

        Only the first shard of an unmarked parameter would count in the gradient norm.
        """
        for shard in self.shards.values():
            vars(shard.parameter)["tensor_model_parallel"] = shard.mapping.dim is not None


class Model(ShardedModel):
    """This rank's model chunks of a decoder and its vision encoder. `trains` says by name if a parameter is trained."""

    stages: list[ModelChunk]

    def __init__(self, spec: ModelSpec, table: WeightTable, *, trains: Callable[[str], bool]) -> None:
        self.spec, self.config = spec, decoder_config(spec)
        vp_stages = range(spec.layout.virtual) if spec.layout.virtual > 1 else [None]
        self.stages = [ModelChunk(spec, self.config, vp_stage).to(spec.platform.device) for vp_stage in vp_stages]
        self.shards = dict(self._shards(table))
        self._mark_split_parameters()
        for name, shard in self.shards.items():
            shard.parameter.requires_grad_(shard.parameter.requires_grad and trains(name))
        if spec.moe_aux_loss_coeff and spec.arch.experts:
            self.balancer = LoadBalancer(spec.moe_aux_loss_coeff, spec.arch.experts)
            for router in (each for each in self.modules() if isinstance(each, IndexRouter)):
                router.balancer = self.balancer

    def share_frozen_vision(self, policy: ShardedModel) -> None:
        """Make this reference model use the frozen vision modules of `policy` instead of its own copies."""
        if self.vision and policy.vision:
            self.vision.share_frozen_parts(policy.vision)
            held = {parameter for stage in self.stages for parameter in stage.parameters()}
            self.shards = {name: shard for name, shard in self.shards.items() if shard.parameter in held}

    @property
    def local_experts(self) -> range:
        """The numbers of the experts that this rank holds in each MoE layer."""
        count = self.spec.arch.experts.count // self.spec.layout.expert if self.spec.arch.experts else 0
        first = count * parallel_state.get_expert_model_parallel_rank()
        return range(first, first + count)

    def _shards(self, table: WeightTable) -> Iterator[tuple[str, Shard]]:
        layout, experts = self.spec.layout, self.local_experts
        tensor_rank = parallel_state.get_tensor_model_parallel_rank()
        for own_name, parameter in (pair for stage in self.stages for pair in stage.named_parameters()):
            name = table_name(own_name, first_expert=experts.start)
            if ".experts." in name:
                shard = _expert_shard(parameter, name, table, experts)
                # False sends the gradient to the experts' own data-parallel group. Megatron sets it only under
                # expert parallelism, but the groups also differ when experts have their own tensor-parallel size.
                vars(parameter)["allreduce"] = layout.expert == 1 and layout.expert_tensor == layout.tensor
            else:
                shard = Shard(parameter, table.rules[name], tensor_rank, layout.tensor)
            shape = parameter.shape[1:] if shard.stacked else parameter.shape
            assert shape == shard.mapping.local_shape(shard.ranks), f"{name} is {list(parameter.shape)}"
            yield name, shard


def _expert_shard(parameter: nn.Parameter, name: str, table: WeightTable, experts: range) -> Shard:
    """The shard of one expert's matrix or, if `name` has no expert's number, of all of `experts` stacked."""
    group = parallel_state.get_expert_tensor_parallel_group()
    if name in table.rules:
        return Shard(parameter, table.rules[name], group.rank(), group.size())
    rules = tuple(table.rules[name.replace(".experts.", f".experts.{expert}.")] for expert in experts)
    return Shard(parameter, rules[0], group.rank(), group.size(), rules)
