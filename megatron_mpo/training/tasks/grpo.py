"""GRPO: a step's denominator, and the old policy of stored rollouts that have no log-probs."""

import dataclasses
import functools
import statistics

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.grpo import GrpoObjective
from megatron_mpo.records import PackedBatch, TokenLogprobs
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.reference import Reference, cached_reference, examples_to_come
from megatron_mpo.training.tasks.released import is_released_run, lacks_logprobs
from megatron_mpo.training.tasks.scoring import ScoringTask
from megatron_mpo.training.tasks.task import StepFunctions


class GrpoTask(ScoringTask[GrpoObjective]):
    """A stored rollout without log-probs has the starting weights as its old policy, and in `eval` the reference."""

    def __init__(self, context: TrainContext) -> None:
        self._scores_rollouts = lacks_logprobs(context) and not is_released_run(context)
        self._start = _starting_weights(context) if self._scores_rollouts else None
        super().__init__(context)

    def prepare(self, batch: Batch, *, step: int) -> StepFunctions:
        cfg, reference = self.context.config.cfg, self.reference(batch)
        if self._scores_rollouts and (old := self._start(batch) if self._start else reference):
            filled = [_with_old_logprobs(each, old[index]) for index, each in enumerate(batch.micro_batches)]
            batch = dataclasses.replace(batch, micro_batches=filled)
        max_length = cfg.generation.max_new_tokens
        counted = sum(self.objective.denominators(each, max_length).sum() for each in batch.micro_batches)
        loss = functools.partial(
            self.objective, max_length=max_length, batch_std=self._reward_std(batch), is_online=cfg.online.on_policy
        )
        return self.against(reference, batch, loss, self.sum_over_data_ranks(int(counted)))

    def _reward_std(self, batch: Batch) -> float | None:
        """The standard deviation of all the step's rewards, if the loss scales by it."""
        if self.objective.options.scale_rewards != "batch":
            return None
        rollouts = (rollout for example in batch.examples for rollout in example.load()[0].rollouts)
        rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
        return statistics.stdev(rewards) if len(rewards) > 1 else 0.0


def _starting_weights(context: TrainContext) -> Reference | None:
    """Their scores from a cache, so that they take no memory beside the policy. None if the reference gives them."""
    config, weights = context.config, context.weights
    if config.objective.needs_reference and not (config.is_training and weights.reference):
        return None
    if config.is_training:
        context = dataclasses.replace(context, weights=dataclasses.replace(weights, reference=None))
    elif not (weights.reference or weights.adapter):
        raise UserError(
            "Some rollouts have no logprobs, so GRPO's ratio needs the weights that sampled them. Give those as "
            "--reference-checkpoint, with a --beta above 0."
        )
    return cached_reference(context, [examples_to_come(context)], title="Log-probs of the starting weights")


def _with_old_logprobs(micro_batch: PackedBatch, old: TokenLogprobs) -> PackedBatch:
    rollouts = micro_batch.rollouts
    assert rollouts is not None
    logprobs = old.logprobs.where(rollouts.logprobs.isnan(), rollouts.logprobs)
    return dataclasses.replace(micro_batch, rollouts=dataclasses.replace(rollouts, logprobs=logprobs))
