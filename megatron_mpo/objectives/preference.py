"""A weighted mix of the preference losses and the user's own, and its metrics."""

import functools
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.config.user_code import import_function
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.losses import LIKE_DPO, LOSSES, Formula, Loss, Pairs, difference
from megatron_mpo.objectives.objective import BY_COMPLETION, ObjectiveContext, ShiftedObjective, StepTotals
from megatron_mpo.objectives.users import checked
from megatron_mpo.records import ExampleKind, LossOutput, PackedBatch, TokenLogprobs

_ALWAYS = frozenset({"truncate_responses"})
CHOSEN_LONGER, LONGER_PREFERRED = "lengths/chosen_longer", "lengths/longer_preferred"
_PAIR_METRICS = (
    *BY_COMPLETION,
    "logps/accuracies",
    "rewards/margins",
    "rewards/accuracies",
    CHOSEN_LONGER,
    LONGER_PREFERRED,
)


_USABLE = frozenset().union(*(each.uses for each in LOSSES.values() if "rejected" in each.uses))


def _uses(loss: Loss) -> frozenset[str]:
    return loss.uses | _ALWAYS | ({"use_weighting"} if "rejected" in loss.uses else set())


def is_users(name: str) -> bool:
    return ":" in name


class PreferenceObjective(ShiftedObjective):
    """Maps a micro-batch's scores to per-example metrics. `loss` is trained on, and all are averaged and logged."""

    terms: ClassVar = {name: _uses(loss) for name, loss in LOSSES.items()}

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        super().__init__(options, job)
        if "exo_pair" in self.weights and not options.label_smoothing:
            raise UserError("exo_pair needs a --label-smoothing above 0, such as 0.001.")
        self._losses = {name: user_loss(name) if is_users(name) else LOSSES[name] for name in self.weights}
        self.can_fail = any(map(is_users, self.weights))
        self.uses |= {"pair_columns"} if self.can_fail else set()

    @classmethod
    def uses_of(cls, term: str) -> frozenset[str]:
        return _uses(user_loss(term)) if is_users(term) else cls.terms[term]

    @property
    def example_kind(self) -> ExampleKind:
        return ExampleKind.PAIRS if "rejected" in self.uses else ExampleKind.CHOSEN

    @property
    def columns(self) -> Mapping[str, float | None]:
        return dict.fromkeys(self.options.pair_columns)

    @property
    def metric_names(self) -> list[str]:
        return [*super().metric_names, *(_PAIR_METRICS if self.example_kind is ExampleKind.PAIRS else ["logps/chosen"])]

    @property
    def comparable_metric(self) -> str:
        if not self.has_running_shift:
            return "loss"
        return "loss/sigmoid" if "sigmoid" in self.weights else "rewards/accuracies"

    def __call__(
        self,
        policy: TokenLogprobs,
        reference: TokenLogprobs | None,
        ties: Tensor | None = None,
        *,
        mean_length: float | None = None,
        columns: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """`ties` marks the pairs with identical completions, which rounding must not count as ranked correctly.

        With `mean_length`, that of the global batch's chosen responses, `sft` averages to a mean over their tokens.
        """
        pairs = Pairs(
            logps=self._summed_logprobs(policy),
            plain_logps=policy.logprobs.sum(2),
            reference_logps=None if reference is None else self._summed_logprobs(reference),
            lengths=policy.lengths,
            mean_length=mean_length,
            shift=self.shift,
            options=self.options,
            columns=columns or {},
        )
        scale = _wpo_weights(policy) if self.options.use_weighting else 1
        terms = {name: scale * self._term(name, pairs) for name in self.weights}
        return {
            "loss": torch.stack([weight * terms[name] for name, weight in self.weights.items()]).sum(0),
            **{f"loss/{name}": term for name, term in terms.items()},
            **self._metrics(pairs, True if ties is None else ~ties),
        }

    def count(self, micro_batch: PackedBatch) -> Tensor | None:
        return micro_batch.lengths[:, 0] if self.options.calculate_per_token_loss else None

    def loss(
        self, micro_batch: PackedBatch, policy: TokenLogprobs, reference: TokenLogprobs | None, totals: StepTotals
    ) -> LossOutput:
        mean_length = totals.count / len(totals.examples) if totals.count else None
        values, counts = (
            self(policy, reference, micro_batch.ties, mean_length=mean_length, columns=micro_batch.columns),
            {},
        )
        if mean_length:
            values["loss/sft"], counts["loss/sft"] = values["loss/sft"] * mean_length, policy.lengths[:, 0]
        return LossOutput(values["loss"].sum(), values, counts)

    def _term(self, name: str, pairs: Pairs) -> Tensor:
        return self.or_nan(lambda: self._losses[name].formula(pairs), like=pairs.logps.sum(1))

    def mean_reward(self, means: Mapping[str, float]) -> float:
        return (means["rewards/chosen"] + means["rewards/rejected"]) / 2

    def end_evaluation(self, means: dict[str, float]) -> dict[str, float]:
        if not (means and self.options.calculate_per_token_loss):
            return means
        # Each batch's loss has its own count of tokens, and loss/sft has that of them all.
        return means | {"loss": sum(weight * means[f"loss/{name}"] for name, weight in self.weights.items())}

    def _summed_logprobs(self, scores: TokenLogprobs) -> Tensor:
        if self.options.ld_alpha is None:
            return scores.logprobs.sum(2)
        position = torch.arange(scores.logprobs.shape[2], device=scores.logprobs.device)
        shorter = scores.lengths.amin(1)[:, None, None]
        return (scores.logprobs * torch.where(position < shorter, 1.0, self.options.ld_alpha)).sum(2)

    def _metrics(self, pairs: Pairs, completions_differ: Tensor | bool) -> dict[str, Tensor]:
        if self.example_kind is ExampleKind.CHOSEN:
            return {"logps/chosen": pairs.logps[:, 0]}
        if self.needs_reference:
            rewards = pairs.rewards
        else:
            rewards = pairs.logps / pairs.lengths * (self.options.beta if "beta" in self.uses else 1)
        return {
            "logps/chosen": pairs.logps[:, 0],
            "logps/rejected": pairs.logps[:, 1],
            "logps/accuracies": (difference(pairs.plain_logps) > 0) & completions_differ,
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/margins": difference(rewards),
            "rewards/accuracies": (difference(rewards) > 0) & completions_differ,
            **length_metrics(pairs.lengths, difference(rewards)),
        }


def length_metrics(lengths: Tensor, margins: Tensor) -> dict[str, Tensor]:
    """In these two shares, a tie counts as a half."""
    longer = difference(lengths).sign()
    return {CHOSEN_LONGER: (1 + longer) / 2, LONGER_PREFERRED: (1 + longer * margins.sign()) / 2}


def _wpo_weights(policy: TokenLogprobs) -> Tensor:
    """Each pair's weight under WPO, arXiv:2406.11827."""
    aligned = (policy.logprobs.detach() - policy.log_sum_p2).sum(2) / policy.lengths
    return aligned.sum(1).exp()


def user_loss(name: str) -> Loss:
    """Wrap a user's function as a loss term, whose formula raises `UserError` for whatever is wrong with it."""
    formula = import_function(name, kind="loss")
    uses = frozenset(getattr(formula, "uses", LIKE_DPO))
    if unknown := uses - _USABLE:
        raise UserError(f"The loss {name} lists {min(unknown)!r} in @loss, which takes {', '.join(sorted(_USABLE))}.")
    if "bco_shift" in uses and "rejected" not in uses:
        raise UserError(
            f"The loss {name} lists 'bco_shift' in @loss, which is a mean over both completions. Add 'rejected'."
        )
    return Loss(functools.partial(_checked, name, formula), uses)


def _checked(name: str, formula: Formula, pairs: Pairs) -> Tensor:
    if not len(like := pairs.logps.sum(1)):  # a micro-batch that only keeps its rank in step
        return like
    return checked(f"The loss {name}", formula, pairs, like, each="pair", trains=("logps", "plain_logps"))
