"""Give a reward model's loss one score for each response. There is no reference, and no GEMM with the vocabulary."""

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.engine import Upcoming
from megatron_mpo.engine.task import StepFunctions, Task, build_policy
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.objectives.reward_model import RewardModelObjective
from megatron_mpo.records import LossOutput
from megatron_mpo.resolve.weights import RunWeights


class RewardModelTask(Task[RewardModelObjective]):
    def build(self, weights: RunWeights, upcoming: Upcoming) -> None:
        self.policy = build_policy(self.config, weights)

    def prepare(self, batch: Batch, *, seed: int) -> StepFunctions:
        def loss(_: int, states: LastHiddenStates) -> LossOutput:
            return self.objective.loss(states.micro_batch, states.final_scores())

        return StepFunctions(self.with_columns(batch).__getitem__, loss, batch.num_examples)
