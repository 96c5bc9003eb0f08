"""Training on the log-probs of responses, beside a reference's."""

from megatron_mpo.data.dataset import Selection
from megatron_mpo.data.loader import Batch
from megatron_mpo.models.head import FinalStates
from megatron_mpo.objectives.preference import PreferenceObjective
from megatron_mpo.parallel.world import World
from megatron_mpo.records import Scores, Terms
from megatron_mpo.training.building import build_frozen, build_policy
from megatron_mpo.training.plan import Plan
from megatron_mpo.training.schedule import run_frozen
from megatron_mpo.training.tasks.task import Passes, Task


class ScoringTask(Task):
    def __init__(self, plan: Plan, world: World, data: Selection) -> None:
        super().__init__(plan, world, data)
        assert isinstance(plan.objective, PreferenceObjective)
        self.objective = plan.objective
        self.policy = build_policy(plan)
        self.reference = build_frozen(plan.blueprint, plan.pretrained) if plan.objective.needs_reference else None

    def prepare(self, batch: Batch, *, step: int) -> Passes:
        frozen: dict[int, Scores] = (
            run_frozen(self.reference, batch.packs, FinalStates.scores) if self.reference else {}
        )

        def terms(number: int, states: FinalStates) -> Terms:
            values = self.objective(states.scores(), frozen.pop(number, None))
            return Terms(values["loss"].sum(), values, {})

        return Passes(batch.packs.__getitem__, terms, batch.items)
