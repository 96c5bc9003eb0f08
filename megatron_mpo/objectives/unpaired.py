"""Losses on single responses that are labelled desirable or undesirable."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch.nn.functional import logsigmoid

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.objectives.objective import BY_COMPLETION, Input, ObjectiveContext, ShiftedObjective, StepTotals
from megatron_mpo.records import ExampleKind, LossOutput, PackedBatch, TokenLogprobs

_BOTH = frozenset({"reference", "beta", "desirable_weight", "undesirable_weight", "truncate_responses"})


class UnpairedObjective(ShiftedObjective):
    """KTO (arXiv:2402.01306), unpaired APO (arXiv:2408.06266) and BCO (arXiv:2404.04656).

    Each measures a reward against its own reference point: the policy's KL divergence, 0, or the mean reward.
    """

    terms: ClassVar = {"kto": _BOTH, "apo_zero_unpaired": _BOTH, "bco": _BOTH | {"bco_shift"}}
    example_kind = ExampleKind.UNPAIRED

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        super().__init__(options, job)
        if "kto" in self.weights:
            self.inputs |= Input.MISMATCHED_KL

    @property
    def metric_names(self) -> list[str]:
        kl = ["kl"] if "kto" in self.weights else []
        return [*dict.fromkeys([*super().metric_names, "loss/apo_zero_unpaired"]), *kl, *BY_COMPLETION, "rewards/mean"]

    @property
    def comparable_metric(self) -> str:
        return "loss/apo_zero_unpaired" if self.has_running_shift or "kto" in self.weights else "loss"

    def loss(
        self, micro_batch: PackedBatch, policy: TokenLogprobs, reference: TokenLogprobs | None, totals: StepTotals
    ) -> LossOutput:
        assert reference is not None
        logps, is_desirable = policy.logprobs.sum((1, 2)), micro_batch.is_desirable
        rewards = self.options.beta * (logps - reference.logprobs.sum((1, 2)))
        sign = torch.where(is_desirable, 1.0, -1.0)
        scale = torch.where(is_desirable, self.options.desirable_weight, self.options.undesirable_weight)
        formulas = {
            "kto": (sign * (self.options.beta * totals.kl - rewards)).sigmoid(),
            "apo_zero_unpaired": (-sign * rewards).sigmoid(),
            "bco": -logsigmoid(sign * (rewards - self.shift)),
        }
        terms = {f"loss/{name}": scale * formulas[name] for name in (*self.weights, "apo_zero_unpaired")}
        loss = torch.stack([weight * terms[f"loss/{name}"] for name, weight in self.weights.items()]).sum(0)
        sums, counts = {"loss": loss, **terms, "rewards/mean": rewards}, {}
        if "kto" in self.weights:
            sums["kl"] = torch.full_like(rewards, totals.kl)
        for completion, mask in (("chosen", is_desirable), ("rejected", ~is_desirable)):
            for name, values in (("logps", logps), ("rewards", rewards)):
                sums[f"{name}/{completion}"], counts[f"{name}/{completion}"] = values * mask, mask
        return LossOutput(loss.sum(), sums, counts)

    def mean_reward(self, means: Mapping[str, float]) -> float:
        return means["rewards/mean"]
