"""Run the policy under router replay: give its micro-batches their experts, count disagreements, record its own."""

import dataclasses
import itertools

import numpy as np
import torch
from megatron.core import parallel_state

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.batching.packing import pack_experts
from megatron_mpo.data.batching.prefix_tree import nodes_of
from megatron_mpo.engine.batches import Key, deliver, is_duplicate_rank
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.parallel.world import World
from megatron_mpo.records import MetricSums, PackedBatch
from megatron_mpo.replay import RouterReplay

LIVE_DIFFERS, SHARED_DIFFERS = "router_replay/live_differs", "router_replay/shared_differs"
_Piece = tuple[int, np.ndarray, list[int], np.ndarray]
"""What one rank has recorded of a sequence: its length, the positions and the layers that it saw, and their experts."""


class Replays:
    """For one pass of the policy over a batch. With `records`, no choice is replayed."""

    def __init__(self, batch: Batch, spec: ModelSpec, *, records: bool = False) -> None:
        self._batch, self._spec, self._records = batch, spec, records
        self._of: dict[int, RouterReplay | None] = {}

    def attach(self, number: int, micro_batch: PackedBatch) -> PackedBatch:
        if number not in self._of:
            experts = None if self._records else pack_experts(self._batch.items[number], len(micro_batch.tokens))
            self._of[number] = RouterReplay(experts) if self._records or experts is not None else None
        return dataclasses.replace(micro_batch, replay=self._of[number])

    def metrics(self) -> MetricSums:
        """This rank's part. Both are shares of the choices, of which each token has one in each MoE layer."""
        counts = [each for replay in self._of.values() if replay for each in replay.counts.values()]
        totals = {LIVE_DIFFERS: torch.stack(counts).sum(0).tolist()} if counts else {}
        if any(self._of.values()) and not (is_duplicate_rank() or parallel_state.get_pipeline_model_parallel_rank()):
            nodes = itertools.chain(*map(nodes_of, self._batch.items))
            totals[SHARED_DIFFERS] = np.sum([node.disagreements for node in nodes], axis=0).tolist()
        return MetricSums(*({name: float(pair[n]) for name, pair in totals.items()} for n in (0, 1)))

    def recorded(self, world: World) -> dict[int, list[tuple[np.ndarray, ...]]]:
        """The `routed_experts` of each rollout, by its example's index in the batch. Only its holder gets it."""
        experts, whole = self._spec.arch.experts, dict[Key, np.ndarray]()
        assert experts
        is_copy = parallel_state.get_tensor_model_parallel_rank() and not self._spec.layout.sequence_parallel
        pieces = [] if is_copy else [piece for number in self._of for piece in self._pieces(number)]
        for key, (length, positions, layers, values) in deliver(self._batch, pieces, world):
            if key not in whole:
                whole[key] = np.empty((length, len(experts.layers), experts.top_k), experts.index_type)
            whole[key][positions[:, None], layers] = values
        found: dict[int, list[tuple[np.ndarray, ...]]] = {}
        for (example, _), keys in itertools.groupby(sorted(whole), key=lambda key: key[:2]):
            found.setdefault(example, []).append(tuple(map(whole.__getitem__, keys)))
        return found

    def _pieces(self, number: int) -> list[tuple[Key, _Piece]]:
        replay, items, pieces = self._of[number], self._batch.items[number], list[tuple[Key, _Piece]]()
        if not (replay and replay.recorded):
            return []
        values, nodes = torch.stack(list(replay.recorded.values()), dim=1).cpu().numpy(), nodes_of(items)
        ends = dict(zip(nodes, itertools.accumulate(node.tokens for node in nodes), strict=True))
        for item in items:
            for sequence, branch in enumerate(item.branches):
                rows = np.concatenate([np.arange(ends[x] - x.tokens, ends[x]) for x in branch.path])
                own = np.flatnonzero((replay.tokens.start <= rows) & (rows < replay.tokens.stop))
                piece = len(rows), own, list(replay.recorded), values[rows[own] - replay.tokens.start]
                pieces.append(((item.example, item.place, sequence), piece))
        return pieces
