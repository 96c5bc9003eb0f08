"""Training on the log-probs of responses, against a reference's: the preference losses, SFT, KTO and GRPO."""

import functools
import statistics
from collections.abc import Callable, Sequence

from torch import nn

from megatron_mpo.data.loader import Batch
from megatron_mpo.models.head import FinalStates
from megatron_mpo.objectives.grpo import GrpoObjective
from megatron_mpo.objectives.preference import PreferenceObjective
from megatron_mpo.objectives.unpaired import UnpairedObjective
from megatron_mpo.records import LossOutput, PackedBatch, Scores
from megatron_mpo.training.building import build_policy
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.reference import cached_reference, live_reference
from megatron_mpo.training.tasks.task import AnObjective, RankMetrics, StepFunctions, Task


class _ScoringTask(Task[AnObjective]):
    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        needs_reference = self.objective.needs_reference
        is_cached = needs_reference and context.config.cfg.objective.reference == "cache"
        self.reference = cached_reference(context) if is_cached else None
        self.policy = build_policy(context)
        if needs_reference and not is_cached:
            self.reference = live_reference(context, self.policy)

    def _against_reference(
        self, batch: Batch, loss: Callable[[PackedBatch, Scores, Scores | None], LossOutput], denominator: float
    ) -> StepFunctions:
        """Score the batch with the reference now, so that `loss` can compare the policy's scores with those."""
        reference = self.reference(batch) if self.reference else {}

        def score_and_compare(index: int, states: FinalStates) -> LossOutput:
            temperatures = self.objective.temperatures(states.micro_batch)
            policy = states.scores(temperatures)
            output = loss(states.micro_batch, policy, reference.pop(index, None))
            return self.with_sampler_gap(output, states, policy.logprobs, is_tempered=temperatures is not None)

        return StepFunctions(batch.micro_batches.__getitem__, score_and_compare, denominator)


class PreferenceTask(_ScoringTask[PreferenceObjective]):
    def forward_backward(self, stages: Sequence[nn.Module], batch: Batch, *, step: int) -> RankMetrics:
        metrics = super().forward_backward(stages, batch, step=step)
        if self.objective.can_fail:  # a user's loss, which only the last pipeline stage has run
            with self.context.world.sync_errors("The loss"):
                self.objective.raise_if_failed()
        return metrics

    def prepare(self, batch: Batch, *, step: int) -> StepFunctions:
        mean_length = None
        if self.objective.options.calculate_per_token_loss:
            tokens = sum(branch.labels for units in batch.units for unit in units for branch in unit.sides[0])
            mean_length = self.sum_over_data_ranks(tokens) / batch.num_examples

        def loss(micro_batch: PackedBatch, policy: Scores, reference: Scores | None) -> LossOutput:
            values, counts = self.objective(policy, reference, micro_batch.ties, mean_length=mean_length), {}
            if mean_length:
                values["loss/sft"], counts["loss/sft"] = values["loss/sft"] * mean_length, policy.lengths[:, 0]
            return LossOutput(values["loss"].sum(), values, counts)

        return self._against_reference(batch, loss, batch.num_examples)


class UnpairedTask(_ScoringTask[UnpairedObjective]):
    def prepare(self, batch: Batch, *, step: int) -> StepFunctions:
        return self._against_reference(batch, self.objective, batch.num_examples)


class GrpoTask(_ScoringTask[GrpoObjective]):
    def prepare(self, batch: Batch, *, step: int) -> StepFunctions:
        max_length = self.context.config.cfg.generation.max_new_tokens
        counted = sum(self.objective.denominators(each, max_length).sum() for each in batch.micro_batches)
        loss = functools.partial(
            self.objective,
            max_length=max_length,
            batch_std=self._reward_std(batch),
            is_online=self.context.config.cfg.online.on_policy,
        )
        return self._against_reference(batch, loss, self.sum_over_data_ranks(int(counted)))

    def _reward_std(self, batch: Batch) -> float | None:
        """The standard deviation of all the step's rewards, if the loss scales by it."""
        if self.objective.options.scale_rewards != "batch":
            return None
        rewards = [rollout.reward or 0.0 for example in batch.examples for rollout in example.load()[0].rollouts]
        return statistics.stdev(rewards) if len(rewards) > 1 else 0.0
