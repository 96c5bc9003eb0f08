"""A task builds the models that an objective's inputs need, and says how a batch goes through them."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.batching.prefix_tree import LossItem
from megatron_mpo.engine import Upcoming
from megatron_mpo.engine.batches import RankLoader
from megatron_mpo.models.generic.model import TransformersModel
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.models.lora.layers import AdaptedModel
from megatron_mpo.models.model import Model, ShardedModel
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.models.weights import Weights
from megatron_mpo.objectives.grpo import mismatch_metrics
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.records import LossOutput, PackedBatch
from megatron_mpo.resolve.resolved import ResolvedConfig, make_objective
from megatron_mpo.resolve.weights import RunWeights
from megatron_mpo.uploads import upload

AnObjective = TypeVar("AnObjective", bound=Objective)


@dataclass(frozen=True)
class StepFunctions:
    """How one batch goes through the policy. Both functions take a micro-batch's index."""

    inputs: Callable[[int], Any]  # gives the policy's input
    loss: Callable[[int, Any], LossOutput]  # also takes the last pipeline stage's output, and gives the loss
    denominator: float  # of the loss, over all ranks


class Task(ABC, Generic[AnObjective]):
    """There is one for each thing that a policy can be asked for: log-probs, divergences, or a draft's proposals."""

    policy: ShardedModel

    def __init__(self, config: ResolvedConfig, weights: RunWeights, loader: RankLoader, upcoming: Upcoming) -> None:
        self.config, self.loader, self.world = config, loader, loader.world
        self.objective = cast(AnObjective, make_objective(config.cfg))
        self.build(weights, upcoming)

    @abstractmethod
    def build(self, weights: RunWeights, upcoming: Upcoming) -> None:
        """Build the policy and the frozen models."""

    @abstractmethod
    def prepare(self, batch: Batch, *, seed: int) -> StepFunctions:
        """Do what comes before the policy runs, such as scoring with the reference. `seed` is for any random draw."""

    def end_pass(self) -> None:
        """Raise what could not be raised in the middle of the pipeline's schedule."""

    def with_columns(self, batch: Batch) -> list[PackedBatch]:
        """The micro-batches, with the columns that the loss reads."""
        if not (columns := self.objective.columns):
            return batch.micro_batches

        def table(items: list[LossItem]) -> dict[str, Tensor]:
            rows = [batch.examples[item.example].numbers(columns) for item in items]
            values = upload(torch.tensor(rows, dtype=torch.float32).view(len(rows), len(columns)), self.world.device)
            return dict(zip(columns, values.T, strict=True))

        return [
            dataclasses.replace(x, columns=table(own)) for x, own in zip(batch.micro_batches, batch.items, strict=True)
        ]

    def with_mismatch_metrics(
        self, output: LossOutput, states: LastHiddenStates, logprobs: Tensor | None, *, is_tempered: bool = False
    ) -> LossOutput:
        """In an online run, add the metrics that compare the policy with the sampler. `logprobs` may save a pass."""
        rollouts = states.micro_batch.rollouts
        if not (self.objective.job.is_online and rollouts):
            return output
        if logprobs is None or (not is_tempered and self.config.cfg.generation.temperature != 1):
            with torch.no_grad():
                logprobs = states.scores(rollouts.temperatures).logprobs
        sums = mismatch_metrics(logprobs, states.micro_batch)
        counts = dict.fromkeys(sums, states.micro_batch.lengths.sum(1))
        return LossOutput(output.loss, output.sums | sums, output.counts | counts)

    def sum_over_data_ranks(self, part: float) -> float:
        """Sum a number that is equal on all the ranks which compute the same micro-batches."""
        parts = dict(self.world.all_gather((parallel_state.get_data_parallel_rank(), part)))
        return sum(parts.values())


def build_policy(config: ResolvedConfig, weights: RunWeights) -> ShardedModel:
    """The model that trains, with its LoRA adapter if it has one. The engine loads what a resumed run has trained."""
    can_train = config.is_training and not weights.adapter
    if config.spec.arch.generic:
        return _of_transformers(config, config.spec, weights.pretrained, weights, trains=can_train)
    model = Model(config.spec, weights.pretrained.table, trains=lambda name: can_train and config.trains(name))
    if weights.adapter or config.cfg.model.quantize or not weights.resume_from:
        model.load(weights.pretrained.store)
    if not weights.adapter:
        return model
    return _with_adapter(model, weights, is_reference=config.has_live_reference and not weights.reference)


def build_reference(config: ResolvedConfig, weights: RunWeights, policy: ShardedModel | None) -> ShardedModel:
    """--reference-checkpoint, or else the starting model with the adapter that the run began with, frozen."""
    if weights.reference:  # its vision encoder is its own, even where the policy's is frozen
        return build_frozen(config, config.spec, weights.reference)
    has_adapter = weights.adapter and weights.adapter.initial_weights
    if has_adapter and config.spec.arch.generic:
        return _of_transformers(config, config.spec, weights.pretrained, weights)
    model = build_frozen(config, config.spec, weights.pretrained, policy)
    return _with_adapter(cast(Model, model), weights, is_reference=True) if has_adapter else model


def build_frozen(
    config: ResolvedConfig, spec: ModelSpec, weights: Weights, policy: ShardedModel | None = None
) -> ShardedModel:
    """A model with no optimizer and no gradient buffers. It shares the frozen vision modules of `policy`."""
    if spec.arch.generic:
        return _of_transformers(config, spec, weights)
    model = Model(dataclasses.replace(spec, moe_aux_loss_coeff=0.0), weights.table, trains=lambda _: False)
    if policy:
        model.share_frozen_vision(policy)
    model.load(weights.store)
    return model


def _of_transformers(
    config: ResolvedConfig, spec: ModelSpec, base: Weights, run: RunWeights | None = None, *, trains: bool = False
) -> ShardedModel:
    """Build transformers' own model on `base`. With `run`, add that run's adapter as it began."""
    media, adapter = config.model.media_processor(config.cfg.dataset), run.adapter if run else None
    model = TransformersModel(
        spec, base.store, media, trains=lambda role: trains and config.trains(role), adapter=adapter
    )
    if run and adapter:
        model.load(run.initial.store)
    return model


def _with_adapter(model: Model, weights: RunWeights, *, is_reference: bool) -> ShardedModel:
    assert weights.adapter is not None
    adapted = AdaptedModel(model, weights.adapter)
    adapted.load(weights.initial.store)
    if is_reference:
        adapted.keep_as_reference()
    return adapted
