"""Training on the log-probs of responses, beside a reference's."""

from megatron_mpo.data.loader import Batch
from megatron_mpo.models.head import FinalStates
from megatron_mpo.objectives.preference import PreferenceObjective
from megatron_mpo.records import Terms
from megatron_mpo.training.building import build_policy
from megatron_mpo.training.references import cached_reference, live_reference
from megatron_mpo.training.setting import Setting
from megatron_mpo.training.tasks.task import Passes, Task


class ScoringTask(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        plan = setting.plan
        assert isinstance(plan.objective, PreferenceObjective)
        self.objective = plan.objective
        is_cached = plan.objective.needs_reference and plan.cfg.objective.reference == "cache"
        self.reference = cached_reference(setting) if is_cached else None
        self.policy = build_policy(setting)
        if plan.objective.needs_reference and not is_cached:
            self.reference = live_reference(setting, self.policy)

    def prepare(self, batch: Batch, *, step: int) -> Passes:
        frozen = self.reference(batch) if self.reference else {}

        def terms(number: int, states: FinalStates) -> Terms:
            values = self.objective(states.scores(), frozen.pop(number, None))
            return Terms(values["loss"].sum(), values, {})

        return Passes(batch.packs.__getitem__, terms, batch.items)
