"""The base class of objectives: a weighted sum of named terms, and the options and inputs that those terms use."""

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.errors import UserError
from megatron_mpo.records import Example, ExampleKind, LossOutput, PackedBatch, TokenLogprobs

VERSION = 2
"""Of the losses. In 1, kto had no KL term, GRPO no ratio without stored log-probs, and LoRA one dropout mask a step."""


BY_COMPLETION = ("logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected")


def version_of(state: Mapping[str, float]) -> float:
    """The version of the losses that a run began with, from its objective's `state_dict`."""
    return state.get("version", 1)


class Input(enum.Flag):
    """What an objective needs the engine to compute for it."""

    NONE = 0
    LOGPROBS = enum.auto()  # the policy's, of each response token
    REFERENCE = enum.auto()  # the reference's log-probs
    OLD_POLICY = enum.auto()  # the log-probs of the weights that sampled, where a rollout has none
    TEACHER_LOGPROBS = enum.auto()  # a teacher's, of each response token
    MISMATCHED_KL = enum.auto()  # KTO's estimate, from each prompt with another example's response
    TEACHER = enum.auto()  # each token's divergence from a teacher's distribution
    SCORES = enum.auto()  # a reward model's, of each response
    DRAFT = enum.auto()  # a draft model's proposals, in place of the policy's log-probs


@dataclass(frozen=True)
class ObjectiveContext:
    """What an objective must know of its job, beside its own options."""

    has_teacher: bool = False
    is_online: bool = False
    max_new_tokens: int = 0


@dataclass(frozen=True)
class StepTotals:
    """What a micro-batch's loss must know of the whole step."""

    examples: list[Example]
    count: float  # the sum of `LogprobObjective.count` over all ranks' micro-batches
    kl: float  # under `Input.MISMATCHED_KL`
    reward_std: float = 0.0  # over all its rollouts, if the objective `needs_reward_std`


class Objective(ABC):
    """One kind of training. The terms of one subclass can be mixed with each other, but not with another's.

    It declares the examples that it reads, the inputs that it needs and the metrics that it reports.
    """

    terms: ClassVar[Mapping[str, frozenset[str]]]
    """The options that each term reads."""
    inputs: Input

    @property
    @abstractmethod
    def example_kind(self) -> ExampleKind:
        """Which parts of each example the loss reads."""

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        names = options.loss_types
        weights = [1.0] * len(names) if options.loss_weights is None else options.loss_weights
        if len(weights) != len(names):
            raise UserError(
                f"--loss-weights has {len(weights)} values, but --loss-types has {len(names)}. Give one weight each."
            )
        if not any(weights):
            raise UserError(
                "--loss-weights are all 0, so nothing would be trained. Give at least one loss a nonzero weight."
            )
        self.options, self.job = options, job
        self.weights = dict(zip(names, weights, strict=True))
        self.uses = frozenset().union(*map(self.uses_of, names))
        self._version: float = VERSION  # that the run began with

    @classmethod
    def uses_of(cls, term: str) -> frozenset[str]:
        return cls.terms[term]

    @property
    def needs_reference(self) -> bool:
        return Input.REFERENCE in self.inputs

    @property
    def compares_rewards(self) -> bool:
        """Whether it can learn from a prompt's samples only if their rewards differ."""
        return self.example_kind is ExampleKind.PAIRS

    @property
    def trains_reward_model(self) -> bool:
        return Input.SCORES in self.inputs

    @property
    def columns(self) -> Mapping[str, float | None]:
        """The columns of numbers that the loss reads, each with its value for an example that lacks it, if any."""
        return {}

    @property
    def trains_draft(self) -> bool:
        return Input.DRAFT in self.inputs

    @property
    def metric_names(self) -> list[str]:
        """The keys of its metrics. N stands for any number."""
        return ["loss", *(f"loss/{name}" for name in self.weights)]

    @property
    def comparable_metric(self) -> str:
        """The held-out metric that ranks checkpoints by default. It measures against nothing that moves in a run."""
        return "loss"

    def __str__(self) -> str:
        """It goes into exports, so a user's loss is named without its folder."""
        return " + ".join(f"{weight:g} {name.rpartition('/')[2]}" for name, weight in self.weights.items())

    def temperatures(self, micro_batch: PackedBatch) -> Tensor | None:
        """The softmax temperature for each supervised token, or None for 1 everywhere."""
        return None

    def end_step(self, means: Mapping[str, float], examples: int) -> None:  # noqa: B027
        """Update any running state from a training step's metrics, which are averaged over all ranks."""

    def end_evaluation(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's metrics, given their means over all its batches."""
        return means

    def state_dict(self) -> dict[str, float]:
        return {"version": self._version}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore the state that `state_dict` returned."""
        self._version = version_of(state)


class LogprobObjective(Objective):
    """An objective that is a function of the responses' log-probs."""

    inputs = Input.LOGPROBS
    can_fail = False  # whether it runs a user's code, and so needs `raise_if_failed` after each pass
    needs_reward_std = False
    _failure: UserError | None = None

    def count(self, micro_batch: PackedBatch) -> Tensor | None:
        """What each item adds to `StepTotals.count`, if the loss needs a count."""
        return None

    def denominator(self, totals: StepTotals) -> float:
        return len(totals.examples)

    @abstractmethod
    def loss(
        self, micro_batch: PackedBatch, policy: TokenLogprobs, reference: TokenLogprobs | None, totals: StepTotals
    ) -> LossOutput: ...

    def or_nan(self, compute: Callable[[], Tensor], *, like: Tensor) -> Tensor:
        """If a user's code fails in `compute`, the result is NaN, so that the ranks can finish their schedule."""
        try:
            return compute()
        except UserError as error:
            self._failure = self._failure or error
            return like + math.nan

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure


class ShiftedObjective(LogprobObjective):
    """An objective with a BCO term, which measures each reward against the running mean."""

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        super().__init__(options, job)
        if "reference" in self.uses:
            self.inputs |= Input.REFERENCE
        if "beta" in self.uses and not options.beta:
            raise UserError(f"--beta must be above 0 for the loss ({self}).")
        self._reward_sum = 0.0
        self._reward_count = 0

    @property
    def shift(self) -> float:
        """The mean reward over all responses of all earlier steps."""
        return self._reward_sum / max(self._reward_count, 1)

    @property
    def has_running_shift(self) -> bool:
        return "bco_shift" in self.uses and self.options.bco_shift == "running"

    @abstractmethod
    def mean_reward(self, means: Mapping[str, float]) -> float:
        """The mean reward over a step's responses, from its metrics."""

    def end_step(self, means: Mapping[str, float], examples: int) -> None:
        if self.has_running_shift:
            self._reward_sum += examples * self.example_kind.completions * self.mean_reward(means)
            self._reward_count += examples * self.example_kind.completions

    def state_dict(self) -> dict[str, float]:
        return super().state_dict() | {"reward_sum": self._reward_sum, "reward_count": self._reward_count}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        super().load_state_dict(state)
        self._reward_sum, self._reward_count = state["reward_sum"], int(state["reward_count"])
