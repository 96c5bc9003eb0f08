"""Evaluate the policy on the held-out examples, as it trains."""

import contextlib
from collections.abc import Callable

from megatron_mpo.data.batch_source import FileBatchSource
from megatron_mpo.training.batches import OnSkip, load_batches, refuse_to_skip
from megatron_mpo.training.online.held_out import generate_held_out, generated_metrics
from megatron_mpo.training.tasks.task import mean_metrics
from megatron_mpo.training.trainer import Trainer


def evaluate(
    trainer: Trainer, on_skip: OnSkip = refuse_to_skip, *, should_stop: Callable[[], object] = lambda: False
) -> dict[str, float] | None:
    """The metrics of the held-out examples, or None if `should_stop`, which all ranks must answer alike."""
    values = {} if trainer.context.config.cfg.online.on_policy else _losses(trainer, on_skip, should_stop)
    if values is None or not trainer.sampler:
        return values
    generated = generate_held_out(trainer.context, trainer.sampler, on_skip, should_stop=should_stop)
    return None if generated is None else values | generated_metrics(generated.values())


def _losses(trainer: Trainer, on_skip: OnSkip, should_stop: Callable[[], object]) -> dict[str, float] | None:
    context, cfg = trainer.context, trainer.context.config.cfg
    source = FileBatchSource(context.data.valid, batch_size=cfg.train.global_batch_size, seed=None)
    trainer.optimizer.gather_weights()
    found, examples, steps = [], 0, range(1, source.steps_per_epoch + 1)[: cfg.validation.eval_iters]
    with contextlib.closing(load_batches(context, map(source.next, steps), on_skip)) as batches:
        for _ in steps:
            if should_stop():
                return None
            if (batch := next(batches)).num_examples:
                found.append(trainer.task.forward_backward(trainer.optimizer.stages, batch, step=0))
                examples += batch.num_examples
    parts = [metrics for of_rank in context.world.all_gather(found) for metrics in of_rank]
    return trainer.objective.end_evaluation(mean_metrics(parts, examples))
