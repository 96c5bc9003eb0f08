"""Send each token to the ranks that hold its experts, and sum the results where the token came from.

Under expert tensor parallelism every slice of an expert counts as an expert of its own. One all-to-all each way then
serves both kinds of parallelism, and the sum over a token's experts is also the sum over their slices.

The tokens travel in two halves, so that one is on its way while the experts work on the other, in both passes.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_mpo.kernels.permutation import permute, unpermute
from megatron_mpo.parallel.exchange import Exchange

RunExperts = Callable[[Tensor, Tensor], Tensor]
"""Takes rows that are sorted by expert, and as int32 the row at which each of this rank's experts' rows end."""


def through_experts(
    tokens: Tensor, choices: Tensor, weights: Tensor, run_experts: RunExperts, *, local_experts: int
) -> Tensor:
    """The weighted sum of each token's experts. `choices` holds their numbers, and is [tokens, top k] like `weights`.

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
        ends, places = _sorted_by_expert(counts[:, half, group.rank()], tokens.device)
        rows = unpermute(run_experts(permute(exchange.wait(), places), ends), places)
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
