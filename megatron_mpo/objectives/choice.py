"""Choose the objective, and so the kind of training, from the losses that --loss-types names."""

from megatron_mpo.config.losses import unknown_losses
from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.errors import ConfigErrors, UserError
from megatron_mpo.objectives.distillation import DistillationObjective
from megatron_mpo.objectives.draft import DraftObjective
from megatron_mpo.objectives.grpo import GrpoObjective
from megatron_mpo.objectives.objective import Objective, ObjectiveContext
from megatron_mpo.objectives.preference import PreferenceObjective, is_users
from megatron_mpo.objectives.reward_model import RewardModelObjective
from megatron_mpo.objectives.unpaired import UnpairedObjective

KINDS: tuple[type[Objective], ...] = (
    PreferenceObjective,
    UnpairedObjective,
    GrpoObjective,
    DistillationObjective,
    DraftObjective,
    RewardModelObjective,
)
KIND_OF = {name: kind for kind in KINDS for name in kind.terms}


def choose_objective(options: ObjectiveConfig, job: ObjectiveContext) -> Objective:
    names = options.loss_types
    ConfigErrors(unknown_losses(names)).raise_if_any()
    kind_of = KIND_OF | dict.fromkeys(filter(is_users, names), PreferenceObjective)
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"--loss-types lists {name} twice. List it once, and set its weight with --loss-weights.")
        if kind_of[name] is not kind_of[names[0]]:
            raise UserError(f"--loss-types cannot mix {names[0]} with {name}: they are different kinds of training.")
    own, replaced = next(filter(is_users, names), None), options.replaced_loss
    if own and replaced in KIND_OF and KIND_OF[replaced] is not PreferenceObjective:
        raise UserError(
            f"The loss {own} cannot take the place of {replaced}: a loss of your own is a loss on pairs, which is "
            "another kind of training. To train on pairs, start from --recipe dpo, or online from --recipe mpo_online. "
            "GRPO takes a loss of your own as --policy-loss."
        )
    return kind_of[names[0]](options, job)
