"""Build a run's models, and load their weights."""

import dataclasses

from megatron_mpo.models.fake_quantization import FakeQuantization
from megatron_mpo.models.lora.layers import AdaptedModel
from megatron_mpo.models.model import Model, ShardedModel
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.models.weights import Weights
from megatron_mpo.training.batches import load_batches
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.forward_backward import forward_only_pass


def build_policy(context: TrainContext) -> ShardedModel:
    """The model that trains: from the checkpoint if the run resumes, and with its LoRA adapter if it has one."""
    config, weights, quantize = context.config, context.weights, context.config.cfg.model.quantize
    can_train = config.is_training and not weights.adapter
    model = Model(config.spec, weights.pretrained.table, trains=lambda name: can_train and config.trains(name))
    if weights.adapter or quantize or not weights.resume_from:
        model.load(weights.pretrained.store)
    if quantize:
        _fake_quantize(model, context, quantize)
    has_live_reference = config.objective.needs_reference and config.cfg.objective.reference == "model"
    is_reference = has_live_reference and not weights.reference
    policy = _with_adapter(model, context, is_reference=is_reference) if weights.adapter else model
    if trained := weights.resume_from or weights.scored_adapter:
        policy.load(trained)
    return policy


def build_reference(context: TrainContext, policy: ShardedModel | None) -> ShardedModel:
    """--reference-checkpoint, or else the starting model with the adapter that the run began with, frozen."""
    weights = context.weights
    if weights.reference:  # its vision encoder is its own, even where the policy's is frozen
        return build_frozen(context.config.spec, weights.reference)
    model = build_frozen(context.config.spec, weights.pretrained, policy)
    has_adapter = weights.adapter and weights.adapter.initial_weights
    return _with_adapter(model, context, is_reference=True) if has_adapter else model


def build_frozen(spec: ModelSpec, weights: Weights, policy: ShardedModel | None = None) -> Model:
    """A model with no optimizer and no gradient buffers. It shares the frozen vision modules of `policy`."""
    model = Model(dataclasses.replace(spec, moe_aux_loss_coeff=0.0), weights.table, trains=lambda _: False)
    if policy:
        model.share_frozen_vision(policy)
    model.load(weights.store)
    return model


def _with_adapter(model: Model, context: TrainContext, *, is_reference: bool) -> ShardedModel:
    adapter = context.weights.adapter
    assert adapter is not None
    adapted = AdaptedModel(model, adapter)
    adapted.load(context.weights.initial.store)
    if is_reference:
        adapted.keep_as_reference()
    return adapted


def _fake_quantize(model: Model, context: TrainContext, scheme: str) -> None:
    """Add fake quantization, calibrated on the starting weights and the first step's examples.

    A resumed run therefore finds the same ranges.
    """
    quantization = FakeQuantization(model, scheme)
    if not quantization.scheme.per_token:
        with quantization.calibrating(context.world):
            for batch in load_batches(context, [context.batch_source.next(1)]):
                forward_only_pass(model, batch.micro_batches, lambda _: None)
