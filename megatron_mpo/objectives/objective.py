"""The base class of objectives: a weighted sum of named terms, and the options and inputs that those terms use."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.errors import UserError
from megatron_mpo.records import ExampleKind, PackedBatch

VERSION = 2
"""Of the losses. In 1, kto had no KL term, GRPO no ratio without stored log-probs, and LoRA one dropout mask a step."""


def version_of(state: Mapping[str, float]) -> float:
    """The version of the losses that a run began with, from its objective's `state_dict`."""
    return state.get("version", 1)


class Objective(ABC):
    """One kind of training. The terms of one subclass can be mixed with each other, but not with another's."""

    terms: ClassVar[Mapping[str, frozenset[str]]]
    """The options that each term reads, plus "rejected", "reference" or "draft" if it needs that input."""

    @property
    @abstractmethod
    def example_kind(self) -> ExampleKind:
        """Which parts of each example the loss reads."""

    def __init__(self, options: ObjectiveConfig, *, has_teacher: bool = False) -> None:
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
        self.options = options
        self.weights = dict(zip(names, weights, strict=True))
        self.uses = frozenset().union(*map(self.uses_of, names))
        self.has_teacher = has_teacher
        self._version: float = VERSION  # that the run began with

    @classmethod
    def uses_of(cls, term: str) -> frozenset[str]:
        return cls.terms[term]

    @property
    def needs_reference(self) -> bool:
        return "reference" in self.uses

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


class ShiftedObjective(Objective):
    """An objective with a BCO term, which measures each reward against the running mean."""

    def __init__(self, options: ObjectiveConfig, *, has_teacher: bool = False) -> None:
        super().__init__(options, has_teacher=has_teacher)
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
