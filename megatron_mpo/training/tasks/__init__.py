"""A task joins a model, an optional frozen model and an objective, and turns a batch into sums and gradients."""

from megatron_mpo.objectives.distillation import DistillationObjective
from megatron_mpo.objectives.draft import DraftObjective
from megatron_mpo.objectives.grpo import GrpoObjective
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.objectives.preference import PreferenceObjective
from megatron_mpo.objectives.unpaired import UnpairedObjective
from megatron_mpo.training.tasks.distillation import DistillationTask
from megatron_mpo.training.tasks.draft import DraftTask
from megatron_mpo.training.tasks.grpo import GrpoTask
from megatron_mpo.training.tasks.scoring import PreferenceTask
from megatron_mpo.training.tasks.task import Task
from megatron_mpo.training.tasks.unpaired import UnpairedTask

TASKS: dict[type[Objective], type[Task]] = {
    PreferenceObjective: PreferenceTask,
    UnpairedObjective: UnpairedTask,
    GrpoObjective: GrpoTask,
    DistillationObjective: DistillationTask,
    DraftObjective: DraftTask,
}
