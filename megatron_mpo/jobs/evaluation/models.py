"""What `eval` knows of the weights that it scores: their reference, and what their run has recorded."""

import dataclasses
from collections.abc import Iterator

from megatron_mpo.config.option_groups import READING_OPTIONS, RECORDED_OPTIONS, SPLIT_OPTIONS
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError
from megatron_mpo.models.weights import Weights
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.run_record import RunRecord
from megatron_mpo.training.run_weights import RunWeights


def reference_weights(weights: RunWeights) -> Weights | None:
    """What the model is compared with, if anything: --reference-checkpoint, or else the base of an adapter."""
    return weights.reference or (weights.pretrained if weights.adapter else None)


def has_running_shift(context: TrainContext) -> bool:
    cfg = context.config.cfg
    return "bco_shift" not in context.config.ignored and cfg.objective.bco_shift == "running"


def objective_state(context: TrainContext, record: RunRecord | None) -> dict[str, float]:
    """BCO's running mean of the rewards, if the loss needs it and the run has recorded one."""
    state = record.objective_state if record else {}
    return state if has_running_shift(context) and state.get("reward_count") else {}


def check_frozen_models(context: TrainContext, record: RunRecord | None) -> None:
    """Refuse a reference or a teacher taken from the run if it has changed since."""
    if not (record and record.checkpoint):
        return
    frozen = record.checkpoint.manifest["frozen"]
    for name in ("reference_checkpoint", "teacher_checkpoint"):
        store = context.weights.read_only.get(name)
        is_taken = not context.config.cfg.checkpoint.given(name)
        if store and is_taken and not store.has_fingerprint(frozen.get(name, frozen["pretrained_checkpoint"])):
            raise UserError(f"{store.path} has changed since the run in {record.path} used it. Give {flag(name)}.")


def changed_options(context: TrainContext, record: RunRecord) -> Iterator[str]:
    """The renames, which decide what is scored, and the options that the user has given otherwise than the run."""
    cfg, run = context.config.cfg, record.options()
    passed_over = {*READING_OPTIONS, *SPLIT_OPTIONS, *context.config.ignored, "global_batch_size", "rewards"}
    if run.get("rename_columns") or cfg.dataset.rename_columns:
        yield f"--rename-columns {' '.join(cfg.dataset.rename_columns)}"
    for name in sorted(RECORDED_OPTIONS.intersection(run) - passed_over):
        if run[name] != (now := getattr(cfg.section_of(name), name)):
            yield f"{flag(name)} {now} (the run's: {run[name]})"


def warnings_of(context: TrainContext, record: RunRecord | None) -> Iterator[str]:
    """The reasons to think that the results are not those that the user means to get."""
    weights, cfg = context.weights, context.config.cfg
    if weights.adapter:
        adapter = dataclasses.replace(weights.adapter, initial_weights=weights.scored_adapter)
        if reason := adapter.other_base(weights.pretrained.store):
            yield f"--lora-adapter may not suit --pretrained-checkpoint: {reason}"
    elif weights.reference and weights.reference.store.has_fingerprint(weights.pretrained.store.fingerprint):
        yield "--reference-checkpoint has the model's own weights, so every margin and difference is 0"
    if record and not record.is_complete and "beta" not in context.config.ignored and not cfg.objective.given("beta"):
        yield f"an export of an earlier release does not record its --beta, and {cfg.objective.beta:g} is assumed"
