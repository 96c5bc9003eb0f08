"""A scalar reward model, trained on pairs by the Bradley-Terry loss."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import logsigmoid

from megatron_mpo.objectives.losses import difference
from megatron_mpo.objectives.objective import Input, Objective
from megatron_mpo.objectives.preference import CHOSEN_LONGER, LONGER_PREFERRED, length_metrics
from megatron_mpo.records import ExampleKind, LossOutput, PackedBatch


class RewardModelObjective(Objective):
    terms: ClassVar = {"bradley_terry": frozenset({"rejected", "center_rewards_coefficient"})}
    inputs = Input.SCORES
    example_kind = ExampleKind.PAIRS

    @property
    def columns(self) -> Mapping[str, float | None]:
        return {"margin": 0.0}

    @property
    def metric_names(self) -> list[str]:
        of_scores = [f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies")]
        return [*super().metric_names, *of_scores, CHOSEN_LONGER, LONGER_PREFERRED]

    def loss(self, micro_batch: PackedBatch, scores: Tensor) -> LossOutput:
        """`scores` is [pairs, 2], chosen then rejected."""
        margins, differ = difference(scores), ~micro_batch.ties
        term = -logsigmoid(margins - micro_batch.columns["margin"])
        loss = self.weights["bradley_terry"] * term + self.options.center_rewards_coefficient * scores.sum(1).square()
        values = {"loss": loss, "loss/bradley_terry": term, "rewards/margins": margins}
        values |= {"rewards/chosen": scores[:, 0], "rewards/rejected": scores[:, 1]}
        values |= {"rewards/accuracies": (margins > 0) & differ} | length_metrics(micro_batch.lengths, margins)
        return LossOutput(loss.sum(), values, {})
