"""The keys that a run's evaluations will have, so that a wrong --metric-for-best-model is refused before any work."""

import re
from collections.abc import Collection

from megatron_mpo.config import Config
from megatron_mpo.errors import UserError, did_you_mean
from megatron_mpo.objectives.distillation import DistillationObjective
from megatron_mpo.objectives.draft import DraftObjective
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.objectives.preference import CHOSEN_LONGER, LONGER_PREFERRED
from megatron_mpo.records import ExampleKind
from megatron_mpo.resolve.resolved import make_objective

_COMPLETIONS = ("logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected")
_BY_DATA = {
    ExampleKind.CHOSEN: ("logps/chosen",),
    ExampleKind.PAIRS: (
        *_COMPLETIONS,
        "logps/accuracies",
        "rewards/margins",
        "rewards/accuracies",
        CHOSEN_LONGER,
        LONGER_PREFERRED,
    ),
    ExampleKind.UNPAIRED: (*_COMPLETIONS, "rewards/mean"),
    ExampleKind.REWARDED: (
        *("reward", "reward_std", "frac_reward_zero_std", "clip_ratio"),
        *("completions/mean_length", "completions/clipped_ratio"),
    ),
}


def check_best_metric(cfg: Config, sources: Collection[str] | None = None) -> None:
    """`sources` names those that have metrics of their own. Until they are known, any name passes."""
    if not (metric := cfg.validation.best_metric) or not (cfg.dataset.valid_data_path or cfg.dataset.valid_fraction):
        return
    names, key = evaluation_keys(cfg), re.sub(r"(?<=accept_rate/)\d+$", "N", metric)
    if names and not cfg.validation.metric_for_best_model:  # the default, which resolving chooses among them
        return
    if sources is None:
        key = re.sub(r"^sources/[^/]+/", "", key)
    if key not in {*names, *(f"sources/{source}/{name}" for source in sources or () for name in names)}:
        raise no_such_metric(metric, [*names, *(f"sources/{source}/KEY" for source in sources or ())])


def no_such_metric(metric: str, names: Collection[str]) -> UserError:
    hint = did_you_mean(metric, names)
    if not names:
        return UserError("An online run ranks its checkpoints by the rewards of held-out prompts. Give --rewards.")
    if "generated/" in metric and not any("generated/" in name for name in names):
        hint = " An evaluation generates only with --rewards."
    elif metric.startswith("sources/"):
        hint = " A source has metrics of its own only where several are evaluated."
    return UserError(
        f"This run's evaluations have no {metric}.{hint} Give --metric-for-best-model one of: {', '.join(names)}."
    )


def evaluation_keys(cfg: Config) -> list[str]:
    keys = [] if cfg.online.on_policy else _keys_of_loss(make_objective(cfg))
    if rewards := [each.partition("=")[0] for each in cfg.generation.rewards]:
        generated = ["reward", *(f"rewards/{name}/mean" for name in rewards), "mean_length", "clipped_ratio"]
        keys += [f"generated/{name}" for name in (["accuracy", *generated] if "answer" in rewards else generated)]
    return keys


def _keys_of_loss(objective: Objective) -> list[str]:
    terms = [*objective.weights, *(["apo_zero_unpaired"] if objective.example_kind is ExampleKind.UNPAIRED else [])]
    keys = ["loss", *(f"loss/{name}" for name in dict.fromkeys(terms))]
    if isinstance(objective, DraftObjective):
        return [*keys, "accept_rate", "accept_rate/N", "tau"] if objective.needs_teacher else keys
    if isinstance(objective, DistillationObjective):
        return [*keys, "nll"]
    if "kto" in terms or (objective.example_kind is ExampleKind.REWARDED and objective.needs_reference):
        keys.append("kl")
    return [*keys, *_BY_DATA[objective.example_kind]]
