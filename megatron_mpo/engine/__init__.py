"""The engine: the policy, the frozen models and the optimizer, behind one interface. It keeps no step counter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megatron_mpo.checkpoint.stateful import Stateful
from megatron_mpo.data.batch_source import BatchOrder, OnSkip
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.batching.prefix_tree import LossItem
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.dataset import Selection
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.records import BatchOutput, Example, MetricSums, PolicyScores, TeacherScores

if TYPE_CHECKING:  # it imports Megatron, which must be prepared first
    from megatron_mpo.engine.weights import EngineWeights


ServedScores = Callable[[Sequence[Sequence[LossItem]], int], list[TeacherScores]]
"""Asks a served teacher about the items of some micro-batches, and for that many of its likeliest tokens."""


@dataclass(frozen=True)
class Upcoming:
    """The examples that an engine will be given, for what it computes in advance."""

    data: Selection
    order: BatchOrder
    steps: range  # to the run's last. Empty if the engine is only to evaluate
    held_out: list[list[int]]  # the batches of an evaluation, as indices into the catalog
    served_teachers: Mapping[str, ServedScores] = field(default_factory=dict)


class Engine(Stateful, ABC):
    """Runs batches through a policy, and updates it. Every rank must make the same calls, and gets the same results."""

    objective: Objective
    weights: "EngineWeights"
    can_save = True  # false while an exception would leave the ranks' state unfit for a checkpoint

    @abstractmethod
    def load(self, steps: Iterable[list[Example]], on_skip: OnSkip) -> Generator[Batch, None, None]:
        """Pack each list of examples into this rank's micro-batches."""

    @abstractmethod
    def forward_backward(self, batch: Batch, *, step: int) -> BatchOutput:
        """Compute the batch's gradient, in place of any earlier one. `step` seeds dropout and a draft's anchors."""

    @abstractmethod
    def optim_step(self, step: int, output: BatchOutput) -> float | None:
        """Update the weights, and the objective's running state from `output`.

        Returns the gradient's norm before clipping. If that is not finite, nothing is updated and None is returned.
        """

    @abstractmethod
    def learning_rates(self, step: int) -> dict[str, float]:
        """The rates of `step`, as metrics."""

    @abstractmethod
    def forward(self, batch: Batch) -> list[MetricSums]:
        """The loss and metrics of each of the batch's examples, with no gradient and no dropout."""

    @abstractmethod
    def logprobs(self, batch: Batch, *, records_experts: bool = False) -> dict[int, PolicyScores]:
        """What the policy makes of each example, by its index in the batch. Only an example's holder gets that."""


def lacks_logprobs(data: Selection) -> bool:
    """Whether any stored rollout lacks its log-probs."""
    return any(dataset.count(ExampleFlags.NO_LOGPROBS) for dataset in (data.train, data.valid))
