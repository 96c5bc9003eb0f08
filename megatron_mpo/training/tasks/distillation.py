"""Training towards a frozen teacher's distribution at each supervised token."""

import torch

from megatron_mpo.data.loader import Batch
from megatron_mpo.models.head import FinalStates
from megatron_mpo.objectives.distillation import DistillationObjective
from megatron_mpo.parallel import context
from megatron_mpo.records import Terms
from megatron_mpo.training.building import build_frozen, build_policy
from megatron_mpo.training.schedule import run_frozen
from megatron_mpo.training.setting import Setting
from megatron_mpo.training.tasks.task import Passes, Task


class DistillationTask(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        plan = setting.plan
        assert isinstance(plan.objective, DistillationObjective) and plan.teacher and plan.teacher_weights
        self.objective = plan.objective
        self.policy = build_policy(setting)
        self.teacher = build_frozen(plan.teacher, plan.teacher_weights)

    def prepare(self, batch: Batch, *, step: int) -> Passes:
        taught = run_frozen(self.teacher, batch.packs, lambda states: (states.hidden, states.head()))

        def terms(number: int, states: FinalStates) -> Terms:
            labels = states.pack.labels[states.mine]
            zeros, student = torch.zeros_like(labels), [(states.hidden, states.head())]
            found = states.head.compare(
                student, [taught.pop(number)], labels, self.objective.divergence, zeros, zeros + 1
            )
            divergences, nll = states.by_response(torch.stack([found.divergence, found.nll]))
            total = context.sum_for_one_loss(found.total[None])[0]
            return self.objective(total, divergences=divergences, nll=nll, lengths=states.pack.lengths)

        return Passes(
            batch.packs.__getitem__, terms, self.over_data_ranks(sum(len(pack.labels) for pack in batch.packs))
        )
