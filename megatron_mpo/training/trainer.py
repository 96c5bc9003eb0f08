"""The models and the optimizer of a run, and its training step."""

import math
from collections.abc import Generator

import torch

from megatron_mpo.compat.upstream import NonFiniteGradient
from megatron_mpo.data.batch_source import BatchSource
from megatron_mpo.data.loader import Batch
from megatron_mpo.errors import UserError
from megatron_mpo.models.lora.layers import AdaptedModel
from megatron_mpo.training.batches import OnSkip, load_batches, refuse_to_skip
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.diagnostics import Diagnostics
from megatron_mpo.training.guards import Guard
from megatron_mpo.training.online.sampler import Sampler
from megatron_mpo.training.optimizer import Optimizer
from megatron_mpo.training.tasks import TASKS
from megatron_mpo.training.tasks.task import RankMetrics, mean_metrics

SKIPPED_STEP = "skipped"  # a metric that only a skipped step has


class Trainer:
    def __init__(self, context: TrainContext) -> None:
        cfg = context.config.cfg
        self.context, self.step = context, 0  # the steps taken so far
        self.task = TASKS[type(context.config.objective)](context)
        self.policy, self.objective = self.task.policy, self.task.objective
        self.optimizer = Optimizer(self.policy, cfg.optimizer, cfg.scheduler, steps=context.steps)
        self.guard, self.diagnostics = Guard(cfg.train), Diagnostics(context)
        self.source: BatchSource = context.batch_source  # an online run puts its own here
        self.sampler: Sampler | None = None  # in a run that generates
        self.can_save = True  # false where an exception would leave the ranks' state unfit for a checkpoint

    def batches(self, on_skip: OnSkip = refuse_to_skip) -> Generator[Batch, None, None]:
        """The batch of each step that is left."""
        steps = map(self.source.next, range(self.step + 1, self.context.steps + 1))
        if self.source.is_known_ahead:
            yield from load_batches(self.context, steps, on_skip)
        else:
            for examples in steps:
                yield from load_batches(self.context, [examples], on_skip)

    def train_step(self, batch: Batch) -> dict[str, float]:
        """Update the weights, unless the guard stops or skips the step. Returns the same metrics on all ranks."""
        self.step += 1
        try:
            return self._take_step(batch)
        except BaseException:
            self.step -= 1
            raise

    def _take_step(self, batch: Batch) -> dict[str, float]:
        rates = self.optimizer.begin_step(self.step)
        if not batch.num_examples:  # their media have become unreadable, or an online run has sampled no pair
            return self.source.review(self.step, {}) | rates
        if isinstance(self.policy, AdaptedModel) and self.policy.swaps_weights:
            self.optimizer.gather_weights()  # or an overlapped gather would write the policy's over the reference's
        world = self.context.world
        # NCCL queues its collectives, so ranks that fail in different layers leave some that never end.
        self.can_save = world.size == 1 or world.device.type == "cpu"
        by_rank = world.all_gather(self.task.forward_backward(self.optimizer.stages, batch, step=self.step))
        self.can_save = True
        means = mean_metrics(by_rank, batch.num_examples)
        means |= self.source.review(self.step, means)
        if not (fault := _non_finite_loss(means, by_rank) or self.guard.spike(means["loss"])):
            try:
                return {**means, "grad_norm": self._update(means, batch.num_examples), **rates}
            except NonFiniteGradient:  # it comes before any weight has changed
                self.can_save, fault = True, "the gradient is not finite"
        self.guard.skip(self.step, fault)
        return {**means, SKIPPED_STEP: 1, **rates}

    def _update(self, means: dict[str, float], num_examples: int) -> float:
        self.can_save = False
        norm = self.optimizer.update()
        self.guard.accept(means["loss"])
        self.objective.end_step(means, num_examples)
        self.can_save = True
        return norm

    def weight_checksums(self) -> list[int]:
        """A sum of the bits of each of this rank's trained parameters, to tell whether they change."""
        self.optimizer.gather_weights()
        kind = torch.int32 if self.policy.spec.dtype == torch.float32 else torch.int16
        trained = (shard.parameter for shard in self.policy.shards.values() if shard.parameter.requires_grad)
        return [int(parameter.detach().view(kind).sum(dtype=kind)) for parameter in trained]

    def confirm_finite(self, batch: Batch) -> bool:
        """Raise `UserError` unless the weights give `batch` a finite loss. False if it has no example to tell by."""
        if not batch.num_examples:
            return False
        self.optimizer.gather_weights()
        by_rank = self.context.world.all_gather(self.task.forward_backward(self.optimizer.stages, batch, step=0))
        if fault := _non_finite_loss(mean_metrics(by_rank, batch.num_examples), by_rank):
            raise UserError(f"After step {self.step} {fault}. No older checkpoint has been removed. Lower --lr.")
        return True


def _non_finite_loss(means: dict[str, float], by_rank: list[RankMetrics]) -> str | None:
    if math.isfinite(means["loss"]):
        return None
    origins = list(dict.fromkeys(origin for metrics in by_rank for origin in metrics.non_finite_origins))
    return f"the loss is {means['loss']}, in {len(origins)} examples such as {', '.join(origins[:3])}"
