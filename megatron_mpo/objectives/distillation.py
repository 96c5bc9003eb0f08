"""Distillation by the generalised Jensen-Shannon divergence of GKD, arXiv:2306.13649."""

from typing import ClassVar

import torch
from torch import Tensor

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.kernels.head_tiles import Divergence
from megatron_mpo.objectives.objective import Input, Objective, ObjectiveContext
from megatron_mpo.records import ExampleKind, LossOutput


class DistillationObjective(Objective):
    """The divergence from a teacher, averaged over all the supervised tokens of a step."""

    terms: ClassVar = {"gkd": frozenset({"gkd_lambda", "teacher_checkpoint", "teacher_column", "teacher_top_k"})}
    inputs = Input.TEACHER

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        super().__init__(options, job)
        self.divergence = Divergence.generalised(options.gkd_lambda)

    @property
    def example_kind(self) -> ExampleKind:
        return ExampleKind.RESPONSES if self.job.has_teacher else ExampleKind.TEACHER_TOP_K

    @property
    def metric_names(self) -> list[str]:
        return [*super().metric_names, "nll"]

    def top_k_divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """The divergence [tokens] from the student's and teacher's log-probs [tokens, k] of the teacher's top-k tokens.

        `teacher` has NaN where it gave fewer than k. The rest of the vocabulary is lumped into one bucket, so this is a
        lower bound that approaches the full divergence as k grows.
        """

        def with_rest(logprobs: Tensor) -> Tensor:
            logprobs = logprobs.where(~teacher.isnan(), -1e30).double()
            rest = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=torch.finfo(torch.float32).eps)
            return torch.cat([logprobs, rest.log()], dim=1)

        return self.divergence.terms(with_rest(student), with_rest(teacher))[0].sum(1).float()

    def __call__(self, total: Tensor, *, divergences: Tensor, nll: Tensor, lengths: Tensor) -> LossOutput:
        """The loss and metrics of a micro-batch, whose summed divergence is `total`.

        `divergences` and `nll` are [items, 1, longest], and are only logged.
        """
        weight, summed = self.weights["gkd"], divergences.sum((1, 2))
        sums = {"loss": weight * summed, "loss/gkd": summed, "nll": nll.sum((1, 2))}
        return LossOutput(weight * total, sums, dict.fromkeys(sums, lengths.sum(1)))
