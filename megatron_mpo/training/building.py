"""Build a run's models, and load their weights."""

import dataclasses

from megatron_mpo.models.blueprint import Blueprint
from megatron_mpo.models.model import Model
from megatron_mpo.models.weights import Weights
from megatron_mpo.training.plan import Plan


def build_policy(plan: Plan) -> Model:
    policy = Model(plan.blueprint, plan.pretrained.table, trains=plan.trains)
    policy.load(plan.resume_from or plan.pretrained.store)
    return policy


def build_frozen(blueprint: Blueprint, weights: Weights) -> Model:
    """It has no optimizer and no gradient buffers, and its weights never come from the run's checkpoint."""
    model = Model(dataclasses.replace(blueprint, balance_coefficient=0.0), weights.table, trains=lambda _: False)
    model.load(weights.store)
    return model
