"""The mixture-of-experts (MoE) layer on grouped GEMMs: its router, its load-balancing loss and its token dispatch.

Without Transformer Engine, Megatron's runs the experts one by one, waits for the GPU three times in a pass, and sums a
token's experts with atomics, in an order that differs from one pass to the next.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from megatron_mpo.kernels.gemm import accumulating_linear, float32_linear, grouped_linear
from megatron_mpo.kernels.permutation import permute, unpermute
from megatron_mpo.models.architecture import Experts, SigmoidRouting
from megatron_mpo.models.lora.dropout import Dropout
from megatron_mpo.parallel.exchange import Exchange
from megatron_mpo.replay import Settle

RunExperts = Callable[[Tensor, Tensor], Tensor]
"""Takes rows that are sorted by expert, and as int32 the row at which each of this rank's experts' rows end."""


class GroupedLinear(nn.Module):
    """A linear layer of each of this rank's experts. Their matrices are one parameter, [experts, outputs, inputs]."""

    def __init__(self, *shape: int, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
        self.fuses_accumulation = config.gradient_accumulation_fusion
        self.tp_group = parallel_state.get_expert_tensor_parallel_group()

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        if self.fuses_accumulation and self.weight.requires_grad:
            return accumulating_linear(rows, self.weight, ends=ends)
        return grouped_linear(rows, self.weight, ends)


class GroupedMoE(nn.Module):
    """Takes the place of a `TransformerLayer`'s `mlp`, with the names of Megatron's `MoELayer`."""

    def __init__(self, config: TransformerConfig, experts: Experts, pg_collection: Any) -> None:
        super().__init__()
        self.local_experts = count = experts.count // config.expert_model_parallel_size
        hidden, ffn = config.hidden_size, experts.ffn // config.expert_tensor_parallel_size
        self.router = IndexRouter(config=config, experts=experts, pg_collection=pg_collection)
        self.experts = nn.ModuleDict(
            {
                "linear_fc1": GroupedLinear(count, 2 * ffn, hidden, config=config),
                "linear_fc2": GroupedLinear(count, hidden, ffn, config=config),
            }
        )
        self.dropout = Dropout(0.0)  # of the experts' adapters
        self.shared_experts = None
        if experts.shared_ffn:
            parts = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
            self.shared_experts = SharedExpertMLP(config, parts, gate=experts.gates_shared, pg_collection=pg_collection)

    def forward(self, hidden: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, None]:
        """The output for [tokens, 1, hidden] states, and no bias."""
        weights, choices = self.router(hidden, padding_mask)
        tokens = self.dropout.attach_keys(hidden.squeeze(1)) if self.dropout.is_on else hidden.squeeze(1)
        out = through_experts(tokens, choices, weights, self._run_experts, local_experts=self.local_experts)
        out = out.unsqueeze(1)
        return out if self.shared_experts is None else out + self.shared_experts(hidden), None

    def _run_experts(self, rows: Tensor, ends: Tensor) -> Tensor:
        if self.dropout.is_on:
            rows = self.dropout.detach_keys(rows)
        return self.experts["linear_fc2"](bias_swiglu_impl(self.experts["linear_fc1"](rows, ends), None), ends)


class IndexRouter(TopKRouter):
    """Megatron's router, with our load-balancing loss and with DeepSeek's routing as transformers computes it.

    Megatron's own sigmoid routing scores a group differently, normalises at another point, and updates the bias.
    """

    def __init__(self, *, experts: Experts, **options: Any) -> None:
        super().__init__(**options)
        self.experts = experts
        self.balancer: LoadBalancer | None = None
        self.settle: Settle | None = None  # under router replay, while its layer runs
        if experts.sigmoid:
            # The bias stays as it was stored, so that the policy and its reference differ only by what was trained.
            self.choice_bias = nn.Parameter(torch.empty(experts.count), requires_grad=False)

    def gating(self, hidden: Tensor) -> Tensor:
        return float32_linear(hidden.flatten(0, 1), self.weight).unsqueeze(1)

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's chosen experts, both [tokens, top k]."""
        logits = logits.flatten(0, 1)
        weights, choices = self._choose(logits)
        return self._balanced(weights, logits, choices, padding_mask), choices

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self.experts.sigmoid:
            return self._choose_by_sigmoid(logits, self.experts.sigmoid)
        scores = logits if self.experts.renormalise else logits.softmax(1)
        if self.settle:
            highest = scores.gather(1, choices := self.settle(scores.detach().topk(self.experts.top_k, dim=1).indices))
        else:
            highest, choices = scores.topk(self.experts.top_k, dim=1)
        return highest.softmax(1) if self.experts.renormalise else highest, choices

    def _choose_by_sigmoid(self, logits: Tensor, options: SigmoidRouting) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        biased = (scores.detach() + self.choice_bias).unflatten(1, (options.groups, -1))
        if options.chosen_groups < options.groups:
            group_scores = biased.topk(2, dim=2).values.sum(2)
            is_chosen = _as_mask(group_scores.topk(options.chosen_groups, dim=1).indices, group_scores)
            biased = biased.masked_fill(~is_chosen[..., None], -torch.inf)
        choices = biased.flatten(1).topk(self.experts.top_k, dim=1).indices
        choices = self.settle(choices) if self.settle else choices
        weights = scores.gather(1, choices)
        if self.experts.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * options.gain, choices

    def _balanced(self, weights: Tensor, logits: Tensor, chosen: Tensor, padding_mask: Tensor | None) -> Tensor:
        """`weights`, with the load-balancing loss if there is one. `chosen` is a mask, or the experts' numbers."""
        # Without gradients this is an evaluation, or a first pass that will be recomputed.
        if self.balancer is None or padding_mask is None or not torch.is_grad_enabled():
            return weights
        mask = chosen if chosen.dtype == torch.bool else _as_mask(chosen.long(), logits)
        return self.balancer.add_loss(weights, logits, mask, ~padding_mask.flatten())


class MaskRouter(IndexRouter):
    """The same router for Megatron's own `MoELayer`, which is built around Transformer Engine's experts."""

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        """Each token's weight for each expert, and whether it chose that expert, both [tokens, experts]."""
        flat = logits.flatten(0, 1)
        if self.config.moe_router_fusion:
            weights, chosen = TopKRouter.routing(self, logits, padding_mask=padding_mask, **options)
        else:
            weights, choices = self._choose(flat)
            weights, chosen = torch.zeros_like(flat).scatter(1, choices, weights), _as_mask(choices, flat)
        # For DeepEP, megatron-core 0.21's fused router gives the chosen experts' numbers in place of a mask.
        return self._balanced(weights, flat, chosen, padding_mask), chosen


def _as_mask(indices: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.bool).scatter_(1, indices, True)


class LoadBalancer:
    """Computes the Switch Transformer's loss (arXiv:2101.03961) for each router, and keeps its sum for the log.

    For one micro-batch and layer it is experts x sum(fraction of the choices x mean probability), without padding.
    Megatron's own loss divides by a micro-batch's token count, which is 0 in the empty ones that keep ranks in step.
    """

    def __init__(self, coefficient: float, experts: Experts) -> None:
        self.coefficient, self._experts = coefficient, experts
        self.micro_batch_weight = 1.0  # the step sets it, so that the mean leaves out empty micro-batches
        self.total: Tensor | float = 0.0  # this rank's part of the sum over layers and micro-batches

    def add_loss(self, weights: Tensor, logits: Tensor, chosen: Tensor, is_token: Tensor) -> Tensor:
        """The routing `weights`, with this router's loss attached to their backward pass."""
        choices = (chosen & is_token[:, None]).sum(0).float()
        dist.all_reduce(choices, group=parallel_state.get_tensor_and_context_parallel_group())
        tokens = (choices.sum() / self._experts.top_k).clamp(min=1)
        if self._experts.sigmoid:  # the softmax then makes its scores sum to 1
            logits = torch.nn.functional.logsigmoid(logits)
        probability = (logits.softmax(1) * is_token[:, None]).sum(0) / tokens
        loss = len(choices) * (choices / (tokens * self._experts.top_k) * probability).sum()
        self.total = self.total + loss.detach()
        return MoEAuxLossAutoScaler.apply(weights, self.coefficient * self.micro_batch_weight * loss)


def through_experts(
    tokens: Tensor, choices: Tensor, weights: Tensor, run_experts: RunExperts, *, local_experts: int
) -> Tensor:
    """The weighted sum of each token's experts. `choices` holds their numbers, and is [tokens, top k] like `weights`.

    Each token goes to the ranks that hold its experts, and the results are summed where it came from. Under expert
    tensor parallelism every slice of an expert counts as an expert of its own. One all-to-all each way then serves both
    kinds of parallelism, and the sum over a token's experts is also the sum over their slices.

    The tokens travel in two halves, so that one is on its way while the experts work on the other, in both passes.
    The host waits for the device once, to learn how many rows each rank exchanges. With one rank it never waits.
    """
    group = parallel_state.get_expert_tensor_and_model_parallel_group()
    if group.size() == 1:
        slots, ends = _sort(choices, local_experts)
        return unpermute(run_experts(permute(tokens, slots), ends), slots, weights)

    slices, first_half = parallel_state.get_expert_tensor_parallel_world_size(), len(tokens) // 2
    destinations, count = _with_slices(choices, local_experts, slices).clone(), group.size() * local_experts
    destinations[first_half:] += count  # so that one sort serves both halves
    all_slots, ends = _sort(destinations, 2 * count)
    all_slots[first_half:] -= first_half * destinations.shape[1]
    dist.all_gather_into_tensor(all_ends := ends.new_empty(group.size() * len(ends)), ends, group=group)
    counts = np.diff(all_ends.cpu().numpy().reshape(group.size(), -1), prepend=0)
    counts = counts.reshape(group.size(), 2, group.size(), local_experts)  # [source, half, destination, its experts]

    halves = [first_half, len(tokens) - first_half]
    slots, shares = all_slots.split(halves), (weights.repeat(1, slices) if slices > 1 else weights).split(halves)
    there = []
    for half, own in enumerate(tokens.split(halves)):
        leaving, arriving = counts[group.rank(), half].sum(1), counts[:, half, group.rank()].sum(1)
        there.append(Exchange(permute(own, slots[half]), group, leaving.tolist(), arriving.tolist()))
    back = []
    for half, exchange in enumerate(there):
        ends, arrived_slots = _sorted_by_expert(counts[:, half, group.rank()], tokens.device)
        rows = unpermute(run_experts(permute(exchange.wait(), arrived_slots), ends), arrived_slots)
        back.append(Exchange(rows, group, *reversed(exchange.splits)))
    return torch.cat([unpermute(each.wait(), slots[half], shares[half]) for half, each in enumerate(back)])


def _sort(destinations: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The row of each entry of `destinations` once they are sorted, and where the rows of each of `count` end."""
    in_order, order = destinations.flatten().sort(stable=True)
    numbers = _numbers(max(len(order), count), destinations.device)
    slots = torch.empty_like(order).scatter_(0, order, numbers).view_as(destinations)
    return slots, torch.searchsorted(in_order, numbers[:count], right=True, out_int32=True)


@functools.lru_cache(maxsize=1)  # all the layers of a micro-batch need the same
def _numbers(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


def _with_slices(choices: Tensor, local_experts: int, slices: int) -> Tensor:
    """[tokens, slices x top k]: each destination as its rank x `local_experts` + its index there."""
    if slices == 1:
        return choices
    first_slices = choices + choices // local_experts * (local_experts * (slices - 1))
    return torch.cat([first_slices + number * local_experts for number in range(slices)], dim=1)


def _sorted_by_expert(counts: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """For rows that arrive by rank and then by expert: where each expert's will end, and the slot of each row."""
    arrival_ends, sorted_ends = counts.cumsum(), counts.T.cumsum().reshape(counts.T.shape).T
    shifts = np.repeat(sorted_ends.ravel() - arrival_ends, counts.ravel())
    both = torch.empty(len(shifts) + counts.shape[1], dtype=torch.int32, pin_memory=device.type == "cuda")
    both.numpy()[:] = np.concatenate([shifts + np.arange(len(shifts)), sorted_ends[-1]])
    slots, ends = both.to(device, non_blocking=True).split([len(shifts), counts.shape[1]])
    return ends, slots[:, None]
