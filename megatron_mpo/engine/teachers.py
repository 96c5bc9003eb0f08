"""A run's teachers: frozen models on the student's layout, and servers. Each micro-batch has one."""

from collections.abc import Callable
from typing import TypeVar

import torch
from megatron.core import parallel_state

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.engine import Upcoming
from megatron_mpo.engine.batches import forward_only_pass, is_duplicate_rank
from megatron_mpo.engine.task import build_frozen
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.parallel.world import World
from megatron_mpo.records import LossOutput, TeacherScores
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights

T = TypeVar("T")


class Teachers:
    """All ranks make the same calls. The results are by micro-batch, and only the last pipeline stage has any."""

    def __init__(self, config: ResolvedConfig, weights: RunWeights, upcoming: Upcoming, world: World) -> None:
        self._names, self._served, self._world = list(config.cfg.checkpoint.teachers), upcoming.served_teachers, world
        self._is_last = parallel_state.get_pipeline_model_parallel_rank() == config.spec.layout.pipeline - 1
        self.local = {
            name: build_frozen(config, spec, weights.teachers[name]) for name, spec in config.teachers.items()
        }
        # The rows that a teacher and the student both have.
        self.vocab = {name: min(config.spec.arch.vocab, spec.arch.vocab) for name, spec in config.teachers.items()}

    def run(self, batch: Batch, read: Callable[[LastHiddenStates], T]) -> dict[int, T]:
        """`read` of each local teacher's output for its micro-batches."""
        found: dict[int, T] = {}
        inputs = batch.teacher_micro_batches or batch.micro_batches
        for name, model in self.local.items():
            if own := [index for index, teacher in enumerate(batch.teachers) if teacher == name]:
                results = forward_only_pass(
                    model, [inputs[index].within_vocab(self.vocab[name]) for index in own], read
                )
                found |= {own[place]: result for place, result in results.items()}
        return found

    def ask(self, batch: Batch, *, top_k: int) -> dict[int, TeacherScores]:
        """The served teachers' scores. One rank asks for all those that compute the same micro-batches."""
        if not self._served:
            return {}
        own: dict[int, TeacherScores] = {}
        self._world.watchdog.note("the wait for a served teacher")
        with self._world.interruptible("Asking the teacher"):
            for name, ask in self._served.items() if self._is_last and not is_duplicate_rank() else ():
                indices = [index for index, teacher in enumerate(batch.teachers) if teacher == name]
                own |= zip(indices, ask([batch.items[index] for index in indices], top_k), strict=True)
        here = parallel_state.get_data_parallel_rank()
        parts = [part for rank, part in self._world.all_gather((here, own)) if rank == here and self._is_last]
        return {index: each.to(self._world.device) for part in parts for index, each in part.items()}

    def with_own_metric(self, output: LossOutput, key: str, teacher: str) -> LossOutput:
        """Copy the metric `key` to `teachers/NAME/divergence` for the micro-batch's `teacher`. Others get zeros."""
        sums, counts = dict(output.sums), dict(output.counts)
        for name in filter(None, self._names):
            for table in (sums, counts):
                table[f"teachers/{name}/divergence"] = table[key] if name == teacher else torch.zeros_like(table[key])
        return LossOutput(output.loss, sums, counts)
