"""The engine on megatron-core: its pipeline schedules, its DDP and its distributed optimizer.

Under --engine transformers the model is transformers' own, and FSDP2 takes the place of the last two.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.compat.upstream import NonFiniteGradient
from megatron_mpo.data.batch_source import OnSkip
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.engine import Engine, Upcoming
from megatron_mpo.engine.batches import (
    RankLoader,
    gather_logprobs,
    is_duplicate_rank,
    refuse_to_skip,
    run_micro_batches,
)
from megatron_mpo.engine.distillation import DistillationTask
from megatron_mpo.engine.draft import DraftTask
from megatron_mpo.engine.fsdp import FsdpOptimizer
from megatron_mpo.engine.optimizer import Optimizer
from megatron_mpo.engine.reference import token_logprobs
from megatron_mpo.engine.replaying import Replays
from megatron_mpo.engine.reward_model import RewardModelTask
from megatron_mpo.engine.scoring import ScoringTask
from megatron_mpo.engine.task import Task
from megatron_mpo.engine.weights import EngineWeights
from megatron_mpo.models.fake_quantization import FakeQuantization
from megatron_mpo.models.lora.layers import AdaptedModel
from megatron_mpo.models.model import Model
from megatron_mpo.objectives.objective import Input
from megatron_mpo.records import BatchOutput, Example, LossOutput, MetricSums, PolicyScores
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights

TASKS: dict[Input, type[Task]] = {
    Input.LOGPROBS: ScoringTask,
    Input.TEACHER: DistillationTask,
    Input.SCORES: RewardModelTask,
    Input.DRAFT: DraftTask,
}
_Items = tuple[list[int], dict[str, Tensor], dict[str, Tensor]]
"""This rank's loss items: each one's example in the batch, and the `sums` and `counts` of `LossOutput`, on the host."""


class MegatronEngine(Engine):
    """Making it builds the models and loads their weights. For `eval` it has no optimizer."""

    def __init__(self, config: ResolvedConfig, stored: RunWeights, loader: RankLoader, upcoming: Upcoming) -> None:
        cfg = config.cfg
        self.loader, self._world, self._seed = loader, loader.world, cfg.train.seed
        kind = next(kind for needed, kind in TASKS.items() if needed in config.objective.inputs)
        self.task = kind(config, stored, loader, upcoming)
        self.policy, self.objective = self.task.policy, self.task.objective
        self._stages: Sequence[nn.Module] = self.policy.stages
        self._gather_weights: Callable[[], None] = lambda: None
        if scheme := cfg.model.quantize:
            self._fake_quantize(scheme, upcoming.order.examples(1))
        if trained := stored.resume_from or stored.scored_adapter:
            self.policy.load(trained)
        if config.is_training:
            optimizer: Any = FsdpOptimizer if config.spec.arch.generic else Optimizer
            self.optimizer: Optimizer = optimizer(
                self.policy, cfg.optimizer, cfg.scheduler, steps=upcoming.steps.stop - 1
            )
            self._stages, self._gather_weights = self.optimizer.stages, self.optimizer.gather_weights
            self.weights = EngineWeights(config, stored, self.policy, self.optimizer, self._world)
            if not stored.resume_from:
                self.weights.load_master_copy(stored.initial.store)

    def load(self, steps: Iterable[list[Example]], on_skip: OnSkip = refuse_to_skip) -> Generator[Batch, None, None]:
        return self.loader.load(steps, on_skip)

    def forward_backward(self, batch: Batch, *, step: int) -> BatchOutput:
        self.optimizer.zero_grad()
        if isinstance(self.policy, AdaptedModel) and self.policy.swaps_weights:
            self._gather_weights()  # or an overlapped gather would write the policy's over the reference's
        # NCCL queues its collectives, so ranks that fail in different layers leave some that never end.
        self.can_save = self._world.size == 1 or self._world.device.type == "cpu"
        replays = (
            Replays(batch, self.policy.spec) if self.objective.job.is_online and self.policy.spec.arch.experts else None
        )
        owners, sums, counts = self._run(batch, seed=step, train=True, replays=replays)
        own = MetricSums(*({name: float(each.sum()) for name, each in part.items()} for part in (sums, counts)))
        if replays:
            own = MetricSums.of([own, replays.metrics()])
        if (balancer := self.policy.balancer) and (experts := self.policy.spec.arch.experts):
            mean = float(balancer.total) / batch.nonempty_micro_batches / len(experts.layers)
            own.sums["moe_aux_loss"] = mean * batch.num_examples
        losses = sums["loss"].tolist() if sums else []
        faulty = [batch.examples[n].origin for n, loss in zip(owners, losses, strict=True) if not math.isfinite(loss)]
        parts, origins = zip(*self._world.all_gather((own, faulty)), strict=True)
        self.can_save = True
        metrics = MetricSums.of(parts).means(batch.num_examples)
        return BatchOutput(metrics, batch.num_examples, list(dict.fromkeys(itertools.chain(*origins))))

    def optim_step(self, step: int, output: BatchOutput) -> float | None:
        self.optimizer.set_rates(step)
        self.can_save = False
        try:
            norm = self.optimizer.update()
        except NonFiniteGradient:  # it comes before any weight has changed
            norm = None
        else:
            self.objective.end_step(output.metrics, output.num_examples)
        self.can_save = True
        return norm

    def learning_rates(self, step: int) -> dict[str, float]:
        return self.optimizer.set_rates(step)

    def forward(self, batch: Batch) -> list[MetricSums]:
        if not batch.num_examples:
            return []
        self._gather_weights()
        owners, *columns = self._run(batch, seed=0, train=False)
        own = [
            (owner, MetricSums(*({name: float(each[item]) for name, each in part.items()} for part in columns)))
            for item, owner in enumerate(owners)
        ]
        by_example: list[list[MetricSums]] = [[] for _ in batch.examples]
        for owner, sums in itertools.chain(*self._world.all_gather(own)):
            by_example[owner].append(sums)
        return list(map(MetricSums.of, by_example))

    def logprobs(self, batch: Batch, *, records_experts: bool = False) -> dict[int, PolicyScores]:
        if not batch.num_examples:
            return {}
        self._gather_weights()
        replays = Replays(batch, self.policy.spec, records=records_experts)
        routed = dataclasses.replace(
            batch, micro_batches=list(itertools.starmap(replays.attach, enumerate(batch.micro_batches)))
        )
        logprobs = gather_logprobs(batch, token_logprobs(self.policy, routed, self.objective), self._world)
        experts = replays.recorded(self._world) if records_experts else {}
        return {number: PolicyScores(each, experts.get(number, ())) for number, each in logprobs.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.optimizer.updates, "objective": self.objective.state_dict(), "ranks": self._world.size}

    def restore(self, checkpoint: DistributedStore) -> None:
        """Restore all but the weights, which were loaded when the engine was made."""
        self.weights.restore_state(checkpoint)
        self.optimizer.set_updates(checkpoint.manifest["updates"])
        self.objective.load_state_dict(checkpoint.manifest["objective"])

    def _run(self, batch: Batch, *, seed: int, train: bool, replays: Replays | None = None) -> _Items:
        functions, layout = self.task.prepare(batch, seed=seed), self.policy.spec.layout
        found: dict[int, LossOutput] = {}

        def loss_share(index: int, output: Any) -> Tensor:
            result = functions.loss(index, output)
            sums = {name: value.detach() for name, value in result.sums.items()}
            found[index] = LossOutput(result.loss.detach(), sums, result.counts)
            return result.loss / (functions.denominator or 1)  # with nothing supervised, the loss is 0

        if balancer := self.policy.balancer:
            balancer.total = 0.0
            balancer.micro_batch_weight = len(batch.micro_batches) * layout.data / batch.nonempty_micro_batches
        with contextlib.ExitStack() as stack:
            inputs, dropout = functions.inputs, self.policy.dropout
            if replays:
                inputs = lambda number: replays.attach(number, functions.inputs(number))  # noqa: E731
            if train and dropout and dropout.probability:
                inputs = stack.enter_context(dropout.drawn(batch, inputs, seed=self._seed, step=seed))
            run_micro_batches(self._stages, batch.micro_batches, layout, loss_share, train=train, inputs=inputs)
        self.task.end_pass()
        if is_duplicate_rank() or not found:
            return [], {}, {}
        owners = [item.example for index in found for item in batch.items[index]]
        return (
            owners,
            _joined([each.sums for each in found.values()]),
            _joined([each.counts for each in found.values()]),
        )

    def _fake_quantize(self, scheme: str, examples: list[Example]) -> None:
        """Calibrate on the starting weights and the first step's examples, so a resumed run finds the same ranges."""
        quantization = FakeQuantization(cast(Model, self.policy), scheme)
        if not quantization.scheme.per_token:
            with quantization.calibrating(self._world):
                self.logprobs(*self.load([examples]))


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The micro-batches' values end to end, copied to the host at once."""
    columns = [torch.cat([part[name] for part in parts]).double() for name in parts[0]]
    return dict(zip(parts[0], torch.stack(columns).cpu(), strict=True)) if columns else {}
