"""What `eval` knows of the weights that it scores: their reference, and what their run has recorded."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.store import EXPORT_NOTE, WeightStore, read_json
from megatron_mpo.config.option_groups import MEDIA_OPTIONS
from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.config.section import flag
from megatron_mpo.models.weights import Weights
from megatron_mpo.training import resume
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.run_weights import RunWeights
from megatron_mpo.training.serving import REQUEST_OPTIONS

_CHANGE_THE_SCORES = (
    *(*MEDIA_OPTIONS, *REQUEST_OPTIONS, "template_plain_rows", "loss_turns", "loss_scale"),
    *(name for name in ObjectiveConfig.model_fields if name != "reference"),
)


def scored_weights(weights: RunWeights) -> WeightStore:
    return weights.scored_adapter or weights.pretrained.store


def reference_weights(weights: RunWeights) -> Weights | None:
    """What the model is compared with, if anything: --reference-checkpoint, or else the base of an adapter."""
    return weights.reference or (weights.pretrained if weights.adapter else None)


def has_running_shift(context: TrainContext) -> bool:
    cfg = context.config.cfg
    return "bco_shift" not in context.config.ignored and cfg.objective.bco_shift == "running"


def objective_state(context: TrainContext) -> dict[str, float]:
    """BCO's running mean of the rewards, if the loss needs it and the weights are a run's checkpoint that has one."""
    store = scored_weights(context.weights)
    state = store.manifest.get("objective", {}) if isinstance(store, DistributedStore) else {}
    return state if has_running_shift(context) and state.get("reward_count") else {}


def warnings_of(context: TrainContext) -> Iterator[str]:
    """The reasons to think that the results are not those that the user means to get."""
    weights, cfg = context.weights, context.config.cfg
    if weights.adapter:
        adapter = dataclasses.replace(weights.adapter, initial_weights=weights.scored_adapter)
        if reason := adapter.other_base(weights.pretrained.store):
            yield f"--lora-adapter may not suit --pretrained-checkpoint: {reason}"
    elif weights.reference and weights.reference.store.fingerprint == weights.pretrained.store.fingerprint:
        yield "--reference-checkpoint has the model's own weights, so every margin and difference is 0"

    store = scored_weights(weights)
    trained = _training_options(store)
    compared = [name for name in _CHANGE_THE_SCORES if name in trained and name not in context.config.ignored]
    now = {name: getattr(cfg.section_of(name), name) for name in compared}
    if changes := [f"{flag(name)} {trained[name]} (here {now[name]})" for name in now if trained[name] != now[name]]:
        yield f"the model was trained with other options: {', '.join(changes)}"
    if scheme := trained.get("quantize"):
        yield f"the model was trained with --quantize {scheme}, and is scored unquantized"
    had_template = trained.get("chat_template") or (store.path / "chat_template.jinja").is_file()
    if weights.adapter and had_template and not cfg.dataset.chat_template:
        yield "the adapter comes with a chat template, and the base's is used. Give it as --chat-template"


def _training_options(store: WeightStore) -> dict[str, Any]:
    """All the options of a run's checkpoint, or the few that an export records."""
    if isinstance(store, DistributedStore) and "step" in store.manifest:
        return resume.saved_options(store)
    return read_json(path) if (path := store.path / EXPORT_NOTE).is_file() else {}
