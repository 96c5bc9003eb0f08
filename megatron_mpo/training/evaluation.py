"""Evaluate a policy on the held-out examples. Training and `eval` take the same passes, and the same means."""

import collections
import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np
from torch import nn

from megatron_mpo.errors import between_steps
from megatron_mpo.generation.generator import Sampling
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.records import Example, Generated, MetricSums
from megatron_mpo.training.batches import OnSkip, load_batches, refuse_to_skip
from megatron_mpo.training.held_out_set import HeldOutSet
from megatron_mpo.training.online.held_out import generate_held_out, generated_metrics
from megatron_mpo.training.tasks.task import Task
from megatron_mpo.training.trainer import Trainer

PROMPTS_AT_ONCE = 1024  # a signal is heeded between two such parts


def evaluate(
    trainer: Trainer, on_skip: OnSkip = refuse_to_skip, *, should_stop: Callable[[], object] = lambda: False
) -> dict[str, float] | None:
    """The metrics of the held-out examples, or None if `should_stop`, which all ranks must answer alike.

    With several sources, each has its own too, as `sources/NAME/KEY`.
    """
    context, cfg, held_out = trainer.context, trainer.context.config.cfg, HeldOutSet(trainer.context)
    scores: dict[int, MetricSums] = {}
    generated: dict[int, Generated] = {}
    if not cfg.online.on_policy:
        trainer.optimizer.gather_weights()
        with contextlib.closing(score(trainer.task, trainer.optimizer.stages, held_out.batches, on_skip)) as batches:
            for _ in held_out.batches:
                if should_stop():
                    return None
                scores |= next(batches)
    if trainer.sampler:
        greedy = Sampling(cfg.generation.max_new_tokens, 0.0, 1.0)
        for start in range(0, len(held_out.prompts), PROMPTS_AT_ONCE):
            if should_stop():
                return None
            prompts = held_out.prompts[start : start + PROMPTS_AT_ONCE]
            with between_steps():
                generated |= generate_held_out(context, trainer.sampler, greedy, prompts, on_skip)

    def metrics(indices: list[int], *, is_all: bool = False) -> dict[str, float]:
        losses = loss_metrics(trainer.objective, scores, indices, keeps_empty=is_all)
        return losses | generated_metrics(held_out.responses_to(indices, generated).values())

    values = metrics(held_out.indices, is_all=True)
    for name, indices in held_out.by_source().items() if len(held_out.sources) > 1 else ():
        values |= {f"sources/{name}/{key}": value for key, value in metrics(indices).items()}
    return values


def score(
    task: Task, stages: Sequence[nn.Module], batches: Sequence[list[int]], on_skip: OnSkip
) -> Generator[dict[int, MetricSums], None, None]:
    """Run each batch of the catalog's indices forward, and give every rank the sums of each example, by its index."""
    context, index_of = task.context, dict[Example, int]()

    def examples_of(indices: list[int]) -> list[Example]:
        examples = context.data.valid.examples(np.array(indices))
        index_of.update(zip(examples, indices, strict=True))
        return examples

    with contextlib.closing(load_batches(context, map(examples_of, batches), on_skip)) as loaded:
        for batch in loaded:
            items = collections.defaultdict(list)
            if batch.num_examples:
                for of_rank in context.world.all_gather(task.forward_backward(stages, batch, step=0)):
                    for number, sums in of_rank.items:
                        items[number].append(sums)
            yield {index_of.pop(example): MetricSums.of(items[n]) for n, example in enumerate(batch.examples)}


def loss_metrics(
    objective: Objective, scores: Mapping[int, MetricSums], indices: Sequence[int], *, keeps_empty: bool = False
) -> dict[str, float]:
    """The metrics of those of `indices` that have scores.

    A metric that none of them has, such as `rewards/rejected` of desirable responses, is 0 with `keeps_empty`, as it
    is in a training step. Otherwise it is left out.
    """
    parts = [scores[index] for index in indices if index in scores]
    total = MetricSums.of(parts)
    means = objective.end_evaluation(total.means(len(parts)))
    return {name: value for name, value in means.items() if keeps_empty or total.counts.get(name, 1)}
