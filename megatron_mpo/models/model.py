"""This rank's part of a model: its stages, and the stored tensors that each of their parameters comes from."""

from collections.abc import Callable, Iterator, Sequence

from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import nn

from megatron_mpo.checkpoint.rules import Shard
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.models.configs import decoder_config
from megatron_mpo.models.layers import table_name
from megatron_mpo.models.load_balancing import LoadBalancer
from megatron_mpo.models.lora.dropout import Dropout
from megatron_mpo.models.routing import IndexRouter
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.models.stage import ModelChunk
from megatron_mpo.models.vision.encoder import VisionEncoder
from megatron_mpo.models.weights import WeightTable


class ShardedModel:
    """A model as the optimizer and the checkpoints see it. Its weights are uninitialized until `load` is called."""

    spec: ModelSpec
    config: TransformerConfig
    stages: Sequence[nn.Module]
    shards: dict[str, Shard]  # by name in the weight table, less the expert's number for a stack of experts
    balancer: LoadBalancer | None = None
    dropout: Dropout | None = None

    @property
    def vision(self) -> VisionEncoder | None:
        """The vision encoder, if this rank holds one."""
        return getattr(self.stages[0], "vision", None)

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
            vars(shard.parameter)["tensor_model_parallel"] = shard.rule.dim is not None


class Model(ShardedModel):
    """This rank's stages of a decoder and its vision encoder. `trains` says by name if a parameter is trained."""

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
            for router in (each for stage in self.stages for each in stage.modules() if isinstance(each, IndexRouter)):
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
        for own_name, parameter in (pair for stage in self.stages for pair in stage.named_parameters()):
            name = table_name(own_name, first_expert=experts.start)
            if ".experts." in name:
                shard = _expert_shard(parameter, name, table, experts)
                # False sends the gradient to the experts' own data-parallel group. Megatron sets it only under
                # expert parallelism, but the groups also differ when experts have their own tensor-parallel size.
                vars(parameter)["allreduce"] = layout.expert == 1 and layout.expert_tensor == layout.tensor
            else:
                shard = Shard(
                    parameter, table.rules[name], parallel_state.get_tensor_model_parallel_rank(), layout.tensor
                )
            shape = parameter.shape[1:] if shard.stacked else parameter.shape
            assert shape == shard.rule.local_shape(shard.ranks), f"{name} is {list(parameter.shape)}"
            yield name, shard


def _expert_shard(parameter: nn.Parameter, name: str, table: WeightTable, experts: range) -> Shard:
    """The shard of one expert's matrix or, if `name` has no expert's number, of all of `experts` stacked."""
    group = parallel_state.get_expert_tensor_parallel_group()
    if name in table.rules:
        return Shard(parameter, table.rules[name], group.rank(), group.size())
    rules = tuple(table.rules[name.replace(".experts.", f".experts.{expert}.")] for expert in experts)
    return Shard(parameter, rules[0], group.rank(), group.size(), rules)
