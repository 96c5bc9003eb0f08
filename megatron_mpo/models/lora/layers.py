"""LoRA modules, attached to plain linear layers and to Megatron's parallel ones.

Each rank holds a site's A and B whole, and uses the slice that matches its shard of the weight. Wherever a rank then
computes only a partial gradient, the matrix passes through `_reduce_grad`, whose backward pass sums over the ranks.
"""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import mappings
from torch import Tensor, nn

from megatron_mpo.checkpoint.weight_mapping import Shard, StoredTensor
from megatron_mpo.kernels.gemm import grouped_linear
from megatron_mpo.models.experts import GroupedMoE
from megatron_mpo.models.lora.adapter import Adapter, Settings
from megatron_mpo.models.lora.dropout import Dropout, random_keys
from megatron_mpo.models.lora.targets import Site
from megatron_mpo.models.model import Model, ShardedModel


class LowRank(nn.Module):
    """Adds the low-rank update to the output of a linear layer that every rank holds whole."""

    dropout: Dropout  # the model's
    feature_keys: Tensor  # [sites, inputs], for dropout

    def __init__(self, base: Shard, sites: Sequence[Site], settings: Settings) -> None:
        super().__init__()
        self.scale, stack = settings.scale, base.parameter.shape[:-2]
        shapes = ((*stack, *mapping.local_shape(1)) for site in sites for mapping in site.rules(settings.rank))
        # Registered here, as an overlapped parameter gather finishes only when the module that holds them is called.
        for number, shape in enumerate(shapes):
            self.register_parameter(f"{'ab'[number % 2]}{number // 2}", nn.Parameter(base.parameter.new_empty(shape)))
        self.initial_matrices: list[Tensor] | None = None  # the matrices of an adapter that the run began with
        self.is_reference = False
        self.is_in_vision = sites[0].part == "vision"
        if settings.dropout:
            keys = torch.stack([random_keys(site.name.encode(), self.matrices[0].shape[-1]) for site in sites])
            self.register_buffer("feature_keys", keys.to(base.parameter.device), persistent=False)

    @property
    def matrices(self) -> list[Any]:
        """Each site's A and B, alternating."""
        return list(self.parameters())

    def _applied_matrices(self) -> list[Any] | None:
        """The matrices of this pass, if any."""
        return self.initial_matrices if self.is_reference else self.matrices

    def attach(self, linear: Any) -> None:
        linear.lora = self
        linear.register_forward_hook(lambda _, inputs, output: self(inputs[0], output))

    def forward(self, inputs: Tensor, output: Tensor) -> Tensor:
        if not (matrices := self._applied_matrices()):
            return output
        low_rank, b = self._factors(inputs, torch.cat(matrices[::2]), torch.block_diag(*matrices[1::2]))
        return torch.addmm(output.flatten(0, -2), low_rank.flatten(0, -2), b.T, alpha=self.scale).view_as(output)

    def _factors(self, inputs: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs times A, and the rows of B that this rank's output needs."""
        return self._times_a(inputs, a), b

    def _times_a(self, inputs: Tensor, a: Tensor, columns: slice = slice(None)) -> Tensor:
        """`inputs` are these `columns` of the layer's. As in PEFT, each site drops its own."""
        if not self.dropout.is_on:
            return F.linear(inputs, a[:, columns])
        keys, count = self.dropout.keys, inputs.shape[:-1].numel()
        rows = keys.of_patches(count) if self.is_in_vision else keys.of_tokens(count)
        sites = zip(a[:, columns].chunk(len(self.feature_keys)), self.feature_keys[:, columns], strict=True)
        return torch.cat([self.dropout.before(F.linear, inputs, own, rows, features) for own, features in sites], -1)


class ParallelLowRank(LowRank):
    """`LowRank` for one of Megatron's parallel linear layers.

    A layer that fuses several of transformers' layers, such as QKV, has a site for each of them.
    """

    rows: Tensor

    def __init__(self, linear: Any, base: Shard, sites: Sequence[Site], settings: Settings) -> None:
        super().__init__(base, sites, settings)
        self.group, self.column_parallel = linear.tp_group, base.mapping.dim == 0
        self.sequence_parallel = getattr(linear, "sequence_parallel", False)
        self.columns = slice(base.rank * base.parameter.shape[-1], (base.rank + 1) * base.parameter.shape[-1])
        self.register_buffer("rows", _rows_of_b(base, sites) if self.column_parallel else None, persistent=False)

    def attach(self, linear: Any) -> None:
        linear.lora = self
        linear.register_forward_hook(lambda _, inputs, output: (self(inputs[0], output[0]), output[1]))

    def _factors(self, inputs: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if self.column_parallel:
            low_rank = self._times_a(inputs, self._reduce_grad(a) if self.sequence_parallel else a)
            b = F.pad(self._reduce_grad(b), (0, 0, 0, 1))[self.rows]
        else:
            low_rank = self._times_a(inputs, self._reduce_grad(a), self.columns)
            b = self._reduce_grad(b) if self.sequence_parallel else b
        return self._exchange(low_rank), b

    def _exchange(self, low_rank: Tensor) -> Tensor:
        """Run the collective that the base layer applies to its input or output, on the activations between A and B."""
        if self.column_parallel and self.sequence_parallel:
            return mappings.gather_from_sequence_parallel_region(low_rank, group=self.group)
        if self.column_parallel:
            return self._reduce_grad(low_rank)
        if self.sequence_parallel:
            return mappings.reduce_scatter_to_sequence_parallel_region(low_rank, group=self.group)
        return mappings.reduce_from_tensor_model_parallel_region(low_rank, group=self.group)

    def _reduce_grad(self, tensor: Tensor) -> Tensor:
        return mappings.copy_to_tensor_model_parallel_region(tensor, group=self.group)


class GroupedLowRank(ParallelLowRank):
    """`LowRank` for a stack of experts. A and B are stacks too, and each is one grouped GEMM."""

    expert_keys: Tensor  # [this rank's experts], so that each of a token's experts drops other inputs

    def __init__(self, linear: Any, base: Shard, sites: Sequence[Site], settings: Settings) -> None:
        """`sites` has one site for each of this rank's experts, in order."""
        super().__init__(linear, base, sites[:1], settings)
        keys = torch.cat([random_keys(repr(site.expert).encode(), 1) for site in sites])
        self.register_buffer("expert_keys", keys.to(base.parameter.device), persistent=False)

    def attach(self, linear: Any) -> None:
        linear.lora = self
        linear.register_forward_hook(lambda _, inputs, output: self(inputs, output))

    def forward(self, inputs: Any, output: Tensor) -> Tensor:
        """`inputs` are those of `GroupedLinear`: the rows, and where each expert's end."""
        if not (matrices := self._applied_matrices()):
            return output
        (rows, ends), (a, b) = inputs, matrices
        columns = slice(None) if self.column_parallel else self.columns
        linear = functools.partial(grouped_linear, ends=ends)
        if self.group.size() > 1:  # an expert's result stays partial on each rank, until its token's are summed
            a, b = self._reduce_grad(a), self._reduce_grad(b)
            a, b = (a, b[:, self.rows]) if self.column_parallel else (a[..., columns], b)
        if self.dropout.is_on:
            experts = torch.searchsorted(ends, torch.arange(len(rows), device=ends.device), right=True)
            keys = self.dropout.expert_rows * self.expert_keys[experts]
            low_rank = self.dropout.before(linear, rows, a, keys, self.feature_keys[0, columns])
        else:
            low_rank = linear(rows, a)
        return output.add(linear(low_rank, b), alpha=self.scale)


def _rows_of_b(base: Shard, sites: Sequence[Site]) -> Tensor:
    """For each of this rank's rows of the weight, its row in the sites' stacked B, or -1 if no site covers it."""
    starts, end = {}, 0
    for source in (source for site in sites for source in site.sources):
        starts[source.name], end = end, end + source.shape[0]
    outputs = tuple(StoredTensor(each.name, each.shape[:1], each.parts) for each in base.mapping.sources)
    rows = torch.full((base.parameter.shape[-2],), -1)
    for chunk in dataclasses.replace(base.mapping, sources=outputs).chunks(rows, rank=base.rank, ranks=base.ranks):
        if chunk.name in starts:
            chunk.data.copy_(starts[chunk.name] + chunk.offsets[0] + torch.arange(len(chunk.data)))
    return rows.to(base.parameter.device)


def _adapt_linear(linear: Any, base: Shard, sites: Sequence[Site], settings: Settings) -> tuple[LowRank, list[Shard]]:
    is_whole = isinstance(linear, nn.Linear)
    layer = LowRank(base, sites, settings) if is_whole else ParallelLowRank(linear, base, sites, settings)
    rules = (mapping for site in sites for mapping in site.rules(settings.rank))
    return layer, [
        Shard(matrix, mapping, rank=0, ranks=1) for matrix, mapping in zip(layer.matrices, rules, strict=True)
    ]


def _adapt_experts(linear: Any, base: Shard, sites: Sequence[Site], settings: Settings) -> tuple[LowRank, list[Shard]]:
    layer, shards = GroupedLowRank(linear, base, sites, settings), []
    stacks = zip(*(site.rules(settings.rank) for site in sites), strict=True)
    for matrix, rules in zip(layer.matrices, stacks, strict=True):
        shards.append(Shard(matrix, rules[0], rank=0, ranks=1, stacked=rules))
        # Megatron counts an unsplit parameter in the gradient norm only on the first tensor-parallel rank, but other
        # ranks may hold other experts. So these are marked as split, and real copies as shared.
        allreduce = vars(base.parameter)["allreduce"]
        vars(matrix).update(allreduce=allreduce, tensor_model_parallel=True, shared=base.rank > 0)
    return layer, shards


class AdaptedModel(ShardedModel):
    """A frozen model with LoRA modules.

    Its shards are their matrices and any weights that train whole, so only those are loaded, trained and saved.
    """

    def __init__(self, base: Model, adapter: Adapter) -> None:
        self.spec, self.config, self.stages, self.balancer = base.spec, base.config, base.stages, base.balancer
        self.base_shards, owners = base.shards, self.owners()
        by_weight = collections.defaultdict(list)
        for site in adapter.sites:
            name = re.sub(r"experts\.\d+", "experts", site.parameter)
            if name in base.shards and (site.expert is None or site.expert[0] in base.local_experts):
                by_weight[name].append(site)
        self.shards, self._layers, self.dropout = {}, [], Dropout(adapter.settings.dropout)
        for name, sites in by_weight.items():
            weight = base.shards[name]
            adapt = _adapt_experts if weight.stacked else _adapt_linear
            layer, shards = adapt(owners[weight.parameter], weight, sites, adapter.settings)
            layer.attach(owners[weight.parameter])
            layer.dropout = self.dropout
            self._layers.append(layer)
            self.shards |= {f"{name} {number}": shard for number, shard in enumerate(shards)}
        for moe in (each for each in self.modules() if isinstance(each, GroupedMoE)):
            if any(isinstance(each, GroupedLowRank) for each in moe.experts.modules()):
                moe.dropout = self.dropout
        whole = {
            name: dataclasses.replace(base.shards[name], mapping=mapping)
            for name, mapping in adapter.whole.rules.items()
            if name in base.shards
        }
        self.shards |= whole
        self._adapter, self._whole = adapter, [shard.parameter.requires_grad_() for shard in whole.values()]
        self._set_aside: dict[Tensor, Tensor] = {}  # for each of those, its values in the reference or in the policy

    @property
    def is_own_reference(self) -> bool:
        return True

    @property
    def swaps_weights(self) -> bool:
        """Whether `as_reference` gives trained parameters other values."""
        return bool(self._set_aside)

    def keep_as_reference(self) -> None:
        """Copy what will train, for the reference model. That has no matrices of a new adapter, whose B is 0."""
        self._set_aside = {parameter: parameter.detach().clone() for parameter in self._whole}
        if self._adapter.initial_weights:
            for layer in self._layers:
                layer.initial_matrices = [matrix.detach().clone() for matrix in layer.matrices]

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Run as the reference model in this context."""
        self._swap_with_reference()
        try:
            yield
        finally:
            self._swap_with_reference()

    def _swap_with_reference(self) -> None:
        for layer in self._layers:
            layer.is_reference = not layer.is_reference
        for parameter, values in self._set_aside.items():
            parameter.data, self._set_aside[parameter] = values, parameter.data
