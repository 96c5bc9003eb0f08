"""What all tasks do alike: run the micro-batches, divide by the step's denominator, and add up the metrics."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.objectives import mismatch
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.records import LossOutput, MetricSums
from megatron_mpo.resolve.resolved import make_objective
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.forward_backward import run_micro_batches
from megatron_mpo.training.tasks.released import check_released_run

AnObjective = TypeVar("AnObjective", bound=Objective)


@dataclass(frozen=True)
class RankMetrics(MetricSums):
    """One rank's part of a batch's metrics. Over all ranks, each example counts once."""

    non_finite_origins: list[str]  # of the items whose loss is not finite
    # In an evaluation, each item's own sums, with its example's index in the batch.
    items: list[tuple[int, MetricSums]] = field(default_factory=list)


@dataclass(frozen=True)
class StepFunctions:
    """How one batch goes through the policy. Both functions take a micro-batch's index."""

    inputs: Callable[[int], Any]  # gives the policy's input
    loss: Callable[[int, Any], LossOutput]  # also takes the last pipeline stage's output, and gives the loss
    denominator: float  # of the loss, over all ranks


class Task(ABC, Generic[AnObjective]):
    """One kind of training: its models and its objective. Making a task builds the models and loads their weights."""

    policy: ShardedModel

    def __init__(self, context: TrainContext) -> None:
        check_released_run(context)
        self.context, self.objective = context, cast(AnObjective, make_objective(context.config.cfg))

    @abstractmethod
    def prepare(self, batch: Batch, *, step: int) -> StepFunctions:
        """Do what comes before the policy runs, such as scoring with the reference. `step` is 0 in an evaluation."""

    def forward_backward(self, stages: Sequence[nn.Module], batch: Batch, *, step: int) -> RankMetrics:
        """Run the batch through `stages`, the policy's model chunks in DDP, and accumulate their gradients.

        A `step` of 0 is an evaluation, which runs forward only.
        """
        functions, layout = self.prepare(batch, step=step), self.context.config.spec.layout
        found: dict[int, LossOutput] = {}

        def loss_share(index: int, output: Any) -> Tensor:
            result = functions.loss(index, output)
            sums = {name: value.detach() for name, value in result.sums.items()}
            found[index] = LossOutput(result.loss.detach(), sums, result.counts)
            return result.loss / (functions.denominator or 1)  # with nothing supervised, the loss is 0

        if balancer := self.policy.balancer:
            balancer.total = 0.0
            balancer.micro_batch_weight = len(batch.micro_batches) * layout.data / batch.nonempty_micro_batches
        with contextlib.ExitStack() as stack:
            inputs, dropout, seed = functions.inputs, self.policy.dropout, self.context.config.cfg.train.seed
            if step and dropout and dropout.probability:
                inputs = stack.enter_context(dropout.drawn(batch, inputs, seed=seed, step=step))
            run_micro_batches(stages, batch.micro_batches, layout, loss_share, train=step > 0, inputs=inputs)

        metrics = _add_up(batch, found, keeps_items=not step)
        if step and balancer and (experts := self.policy.spec.arch.experts):
            mean = float(balancer.total) / batch.nonempty_micro_batches / len(experts.layers)
            metrics.sums["moe_aux_loss"] = mean * batch.num_examples
        return metrics

    def with_sampler_gap(
        self, output: LossOutput, states: LastHiddenStates, logprobs: Tensor | None, *, is_tempered: bool = False
    ) -> LossOutput:
        """In an online run, add the metrics that compare the policy with the sampler. `logprobs` may save a pass."""
        cfg, rollouts = self.context.config.cfg, states.micro_batch.rollouts
        if not (cfg.online.on_policy and rollouts):
            return output
        if logprobs is None or (not is_tempered and cfg.generation.temperature != 1):
            with torch.no_grad():
                logprobs = states.scores(rollouts.temperatures).logprobs
        sums = mismatch.metrics(logprobs, states.micro_batch)
        counts = dict.fromkeys(sums, states.micro_batch.lengths.sum(1))
        return LossOutput(output.loss, output.sums | sums, output.counts | counts)

    def sum_over_data_ranks(self, part: float) -> float:
        """Sum a number that is equal on all the ranks which compute the same micro-batches."""
        parts = dict(self.context.world.all_gather((parallel_state.get_data_parallel_rank(), part)))
        return sum(parts.values())


def _add_up(batch: Batch, found: dict[int, LossOutput], *, keeps_items: bool) -> RankMetrics:
    # Tensor- and context-parallel ranks all hold the same values, so only the first reports them.
    is_duplicate = parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank()
    if is_duplicate or not found:
        return RankMetrics({}, {}, [])

    def joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        columns = [torch.cat([part[name] for part in parts]).double() for name in parts[0]]
        return dict(zip(parts[0], torch.stack(columns).cpu(), strict=True)) if columns else {}

    sums, counts = joined([each.sums for each in found.values()]), joined([each.counts for each in found.values()])
    owners = [item.example for index in found for item in batch.items[index]]

    def at(item: int) -> MetricSums:
        return MetricSums(*({name: float(values[item]) for name, values in each.items()} for each in (sums, counts)))

    is_finite = sums["loss"].isfinite().tolist()
    return RankMetrics(
        {name: float(values.sum()) for name, values in sums.items()},
        {name: float(values.sum()) for name, values in counts.items()},
        [batch.examples[owner].origin for owner, finite in zip(owners, is_finite, strict=True) if not finite],
        [(owner, at(item)) for item, owner in enumerate(owners)] if keeps_items else [],
    )


def mean_metrics(parts: Iterable[RankMetrics], examples: int) -> dict[str, float]:
    """The metrics of `examples` examples, from every rank's part."""
    return MetricSums.of(parts).means(examples)
