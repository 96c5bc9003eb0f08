"""Send each token to the ranks that hold its experts, and sum the results where the token came from.

Under expert tensor parallelism every slice of an expert counts as an expert of its own. One all-to-all each way then
serves both kinds of parallelism, and the sum over a token's experts is also the sum over their slices.
"""

import functools

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from megatron_mpo.kernels.permutation import permute, unpermute


class Dispatch:
    """The routes of one pass through an MoE layer. `choices` is [tokens, top k], and holds experts' numbers.

    The host waits for the device once, to learn how many rows each rank exchanges. With one rank it never waits.
    """

    ends: Tensor  # [this rank's experts] int32: where each one's rows end in what `send` returns

    def __init__(self, choices: Tensor, *, local_experts: int) -> None:
        self._group = parallel_state.get_expert_tensor_and_model_parallel_group()
        self._slices, ranks = parallel_state.get_expert_tensor_parallel_world_size(), self._group.size()
        destinations = _with_slices(choices, local_experts, self._slices)
        in_order, order = destinations.flatten().sort(stable=True)
        numbers = _numbers(max(len(order), ranks * local_experts), choices.device)
        self._slots = torch.empty_like(order).scatter_(0, order, numbers).view_as(destinations)
        self.ends = torch.searchsorted(in_order, numbers[: ranks * local_experts], right=True, out_int32=True)
        self._counts: np.ndarray | None = None  # [source rank, destination rank, its experts] of rows
        if ranks > 1:
            all_ends = self.ends.new_empty(ranks * len(self.ends))
            dist.all_gather_into_tensor(all_ends, self.ends, group=self._group)
            self._counts = np.diff(all_ends.cpu().numpy().reshape(ranks, -1), prepend=0).reshape(ranks, ranks, -1)

    def send(self, tokens: Tensor) -> Tensor:
        """The rows of this rank's experts, sorted by expert."""
        rows = permute(tokens, self._slots)
        if self._counts is None:
            return rows
        arriving = self._counts[:, self._group.rank()]
        self._splits = arriving.sum(1).tolist(), self._counts[self._group.rank()].sum(1).tolist()
        rows = all_to_all(self._group, rows, *self._splits)
        self.ends, self._local_slots = _sorted_by_expert(arriving, tokens.device)  # while the rows are in flight
        return permute(rows, self._local_slots)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return the experts' outputs to their tokens, and sum them with the routing `weights` [tokens, top k]."""
        if self._counts is not None:
            rows = all_to_all(self._group, unpermute(rows, self._local_slots), *reversed(self._splits))
        return unpermute(rows, self._slots, weights.repeat(1, self._slices) if self._slices > 1 else weights)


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
