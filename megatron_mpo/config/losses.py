"""The names that --loss-types takes, so that a wrong one is reported before torch is imported."""

from collections.abc import Iterable, Iterator

from megatron_mpo.config.user_code import FORMS
from megatron_mpo.errors import did_you_mean

NAMES = (
    *("sigmoid", "bco_pair", "sft", "hinge", "ipo", "robust", "sigmoid_norm"),
    *("exo_pair", "nca_pair", "sppo_hard", "apo_zero", "apo_down", "discopop", "udpo"),
    *("simpo", "orpo", "kto", "apo_zero_unpaired", "bco", "grpo", "dapo"),
    *("grpo_per_sequence", "dr_grpo", "cispo", "sapo", "gkd", "draft_ce", "draft_l1"),
    *("draft_confidence", "bradley_terry"),
)


def unknown_losses(names: Iterable[str]) -> Iterator[str]:
    """A complaint about each name that is neither built in nor a user's function."""
    for name in names:
        if name not in NAMES and ":" not in name:
            hint = did_you_mean(name, NAMES)
            yield f"--loss-types has no {name}.{hint} The losses are {', '.join(NAMES)}. Name your own as {FORMS}."
