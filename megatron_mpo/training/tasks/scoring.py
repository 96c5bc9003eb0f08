"""Training on the log-probs of responses, against a reference's: what all such tasks share, and the pair losses."""

from collections.abc import Callable, Sequence

from torch import nn

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.objectives.preference import PreferenceObjective
from megatron_mpo.records import LossOutput, PackedBatch, TokenLogprobs
from megatron_mpo.training.building import build_policy
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.reference import Needed, Reference, cached_reference, examples_to_come, live_reference
from megatron_mpo.training.tasks.task import AnObjective, RankMetrics, StepFunctions, Task


class ScoringTask(Task[AnObjective]):
    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        needs_reference = self.objective.needs_reference
        is_cached = needs_reference and context.config.cfg.objective.reference == "cache"
        self.reference: Reference = cached_reference(context, self.needed_scores()) if is_cached else lambda _: {}
        self.policy = build_policy(context)
        if needs_reference and not is_cached:
            self.reference = live_reference(context, self.policy)

    def needed_scores(self) -> list[Needed]:
        """What --reference cache must hold."""
        return [examples_to_come(self.context)]

    def against(
        self,
        reference: dict[int, TokenLogprobs],
        batch: Batch,
        loss: Callable[[PackedBatch, TokenLogprobs, TokenLogprobs | None], LossOutput],
        denominator: float,
    ) -> StepFunctions:
        """A step in which `loss` compares the policy's scores with `reference`, the reference's of the same batch."""

        def score_and_compare(index: int, states: LastHiddenStates) -> LossOutput:
            temperatures = self.objective.temperatures(states.micro_batch)
            policy = states.scores(temperatures)
            output = loss(states.micro_batch, policy, reference.pop(index, None))
            return self.with_sampler_gap(output, states, policy.logprobs, is_tempered=temperatures is not None)

        return StepFunctions(batch.micro_batches.__getitem__, score_and_compare, denominator)


class PreferenceTask(ScoringTask[PreferenceObjective]):
    def forward_backward(self, stages: Sequence[nn.Module], batch: Batch, *, step: int) -> RankMetrics:
        metrics = super().forward_backward(stages, batch, step=step)
        if self.objective.can_fail:  # a user's loss, which only the last pipeline stage has run
            with self.context.world.sync_errors("The loss"):
                self.objective.raise_if_failed()
        return metrics

    def prepare(self, batch: Batch, *, step: int) -> StepFunctions:
        mean_length = None
        if self.objective.options.calculate_per_token_loss:
            tokens = sum(branch.labels for items in batch.items for item in items for branch in item.completions[0])
            mean_length = self.sum_over_data_ranks(tokens) / batch.num_examples

        def loss(micro_batch: PackedBatch, policy: TokenLogprobs, reference: TokenLogprobs | None) -> LossOutput:
            values, counts = self.objective(policy, reference, micro_batch.ties, mean_length=mean_length), {}
            if mean_length:
                values["loss/sft"], counts["loss/sft"] = values["loss/sft"] * mean_length, policy.lengths[:, 0]
            return LossOutput(values["loss"].sum(), values, counts)

        return self.against(self.reference(batch), batch, loss, batch.num_examples)
