"""The work of an online run. A *round* takes one batch of the policy's own rollouts, and some steps on it."""

import collections
import itertools
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.config import Config
from megatron_mpo.data.batch_source import BatchOrder, BatchSource, LoadBatches, Work
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.errors import between_steps
from megatron_mpo.files import write_json_lines
from megatron_mpo.objectives.grpo import normalized_then_summed
from megatron_mpo.records import Example, ExampleKind, MetricSums, PolicyScores
from megatron_mpo.rollout.group_sampler import Draw, GroupSampler
from megatron_mpo.rollout.groups import LENGTH
from megatron_mpo.rollout.prompts import seed_of
from megatron_mpo.rollout.rounds import Group, GroupsForLoss, RolloutBatch, read_round

SAMPLES = "samples"
DRAWN, PENDING = "prompt_batches_drawn", "prompts_pending"  # keys of the manifest


@dataclass(frozen=True, kw_only=True)
class RolloutWork(Work):
    rollouts: RolloutBatch
    position: dict[str, Any]  # in the prompts, once its round has been taken


@dataclass
class _Taken:
    """What has become of the groups that one round has looked at."""

    kept: list[Group] = field(default_factory=list)
    equal: list[Group] = field(default_factory=list)  # dropped by --dynamic-sample
    stale: list[Group] = field(default_factory=list)
    lost: list[SkippedExample] = field(default_factory=list)


@dataclass(kw_only=True)
class RolloutSource(BatchSource):
    """The prompts come in the order of an offline run. A response's seed is --seed and its prompt's place in that."""

    order: BatchOrder
    groups: GroupSampler
    for_loss: GroupsForLoss
    load: LoadBatches
    score: Callable[[Batch], dict[int, PolicyScores]]  # with the policy, and under R2 with its experts
    cfg: Config

    def __post_init__(self) -> None:
        self._world, self._options, self._timeline = self.groups.world, self.cfg.online, self.groups.prompts.timeline
        self._size = self._options.steps_per_generation * self.order.batch_size  # the groups of a round
        self._drawn = 0  # global batches of prompts
        self._waiting = collections.deque[Draw]()  # drawn, and not yet submitted
        self._ready: list[Group] = []  # finished, and not yet taken
        self._step, self._rollouts, self._position = 0, RolloutBatch(0, [[]], {}), self._where()  # of the last step

    def steps(self, steps: range) -> Generator[Work, None, None]:
        rollouts, position, is_fresh = self._rollouts, self._position, False
        for step in steps:
            began, is_first = time.perf_counter(), (step - 1) % self._options.round_steps == 0
            if is_first:
                with between_steps():
                    rounds_left = len(range(step, steps.stop, self._options.round_steps))
                    rollouts, position, is_fresh = self._take_round(step, rounds_left), self._where(), True
            sampled, groups, unreadable = time.perf_counter(), rollouts.groups(step), list[SkippedExample]()
            with self._timeline.doing("training"):
                (batch,) = self.load([self.for_loss.examples(groups, self.order.dataset)], unreadable.append)
                staleness = {"sampling/staleness": step - 1 - min(x.summary.version for x in groups)} if groups else {}
                yield RolloutWork(
                    step=step,
                    batch=batch,
                    lost=unreadable + (rollouts.lost if is_first else []),
                    kept=rollouts.sampled if is_first else 0,
                    wait_seconds=time.perf_counter() - sampled,
                    metrics=rollouts.metrics | staleness | {"sampling_seconds": sampled - began},
                    is_fresh=is_fresh,
                    rollouts=rollouts,
                    position=position,
                )
            is_fresh = is_fresh and not batch.num_examples
            del batch

    def examples_of_last(self, step: int) -> list[Example]:
        """A checkpoint at the end of a round has none."""
        return self.for_loss.examples(self._rollouts.groups(step), self.order.dataset)

    def end_step(self, work: Work) -> None:
        assert isinstance(work, RolloutWork)
        self._step, self._rollouts, self._position = work.step, work.rollouts, work.position

    def state_dict(self) -> dict[str, Any]:
        return {"data": self.order.dataset.fingerprint, **self._position}

    def files(self) -> dict[str, bytes]:
        """In the middle of a round, its rollouts are saved. The weights that sampled them are gone by then."""
        return self._rollouts.index_file() if self._step % self._options.round_steps else {}

    def rank_files(self) -> dict[str, bytes]:
        return self._rollouts.holders_file(self._world.rank) if self._step % self._options.round_steps else {}

    def restore(self, checkpoint: DistributedStore) -> None:
        """The groups that were in flight are sampled again."""
        self._step, self._drawn = checkpoint.manifest["step"], checkpoint.manifest[DRAWN]
        is_bad = self.order.dataset.catalog.summaries["bad"]
        self._waiting.extend(Draw(*each) for each in checkpoint.manifest.get(PENDING, ()) if not is_bad[each[0]])
        self._position = self._where()
        if self._step % self._options.round_steps:
            self._rollouts = read_round(checkpoint, self.groups.prompts, self.for_loss, self._world)

    def _where(self) -> dict[str, Any]:
        begun = {each.number: each.draw for each in self._ready} | {n: x for n, (x, _) in self.groups.running.items()}
        pending = [list(draw) for draw in (*map(begun.__getitem__, sorted(begun)), *self._waiting)]
        return {DRAWN: self._drawn} | ({PENDING: pending} if pending else {})

    def _take_round(self, step: int, rounds_left: int) -> RolloutBatch:
        taken, version = _Taken(), step - 1
        self._world.watchdog.note(f"the sampling for step {step}")
        with self.groups.sampler.holding(version):
            if self._options.max_staleness:
                self._take_first_to_finish(taken, version, self._groups_left(step, rounds_left))
            else:
                self._take_whole_draws(taken, version)
        sampled = sorted((*taken.kept, *taken.equal, *taken.stale), key=lambda group: group.number)
        self._write_samples(step, sampled[: self._options.log_prompts])
        kept = self._with_advantages(taken.kept[: self._size])
        shares = np.array_split(np.arange(len(kept)), self._options.steps_per_generation)
        batches = [[kept[number] for number in share] for share in shares]
        if self.for_loss.example_kind is ExampleKind.REWARDED:
            # The policy of the round's first step is the old policy, so a batch that only that step takes needs none.
            first = 0 if self._options.num_iterations > 1 else 1
            with self._timeline.doing("training"):
                batches[first:] = map(self._with_old_logprobs, batches[first:])
        metrics = _means(sampled)
        if self._options.max_staleness and (fresh := _means([*taken.kept, *taken.equal])):
            metrics["sampling/stale/dropped_ratio"] = len(taken.stale) / len(sampled)
            metrics["sampling/stale/length_bias"] = fresh[LENGTH] / metrics[LENGTH] - 1
        return RolloutBatch(step, batches, metrics, taken.lost, len(sampled), [each.summary for each in taken.equal])

    def _take_whole_draws(self, taken: _Taken, version: int) -> None:
        """Sample a round's worth of prompts and wait for them all, until the round is full."""
        for _ in range(1 + self._options.max_resample_times if self._options.dynamic_sample else 1):
            has_leftovers = bool(self._waiting)  # of a run that had --max-staleness
            for _ in range(self._options.steps_per_generation):
                if not has_leftovers or len(self._waiting) < self._size:
                    self._draw(taken)
            count = min(len(self._waiting), self._size)
            self._submit(count, taken, version)
            for group in self.groups.collect(self.for_loss.summarize, taken.lost.append, for_all=True):
                (taken.equal if self._is_dropped(group) else taken.kept).append(group)
            if len(taken.kept) >= self._size:
                return

    def _take_first_to_finish(self, taken: _Taken, version: int, left: int) -> None:
        """Keep a fixed number of groups in flight, and take those that have finished, the oldest first."""
        oldest = version - self._options.max_staleness * self._options.round_steps
        most_misses = self._size * (self._options.max_resample_times if self._options.dynamic_sample else 1)

        def top_up(needed: int) -> None:
            count = min(self.cfg.groups_in_flight, needed) - len(self.groups.running) - len(self._ready)
            if len(taken.equal) + len(taken.lost) > most_misses:  # the round trains on what it has
                return
            for _ in range(self.order.steps_per_epoch):
                if len(self._waiting) < count:
                    self._draw(taken)
            if count > 0:
                self._submit(min(count, len(self._waiting)), taken, version)

        while True:
            for group in [each for each in self._ready if each.summary.version < oldest or self._is_dropped(each)]:
                (taken.stale if group.summary.version < oldest else taken.equal).append(group)
            dropped = {each.number for each in (*taken.stale, *taken.equal)}
            self._ready = [each for each in self._ready if each.number not in dropped]
            top_up(left)
            if len(self._ready) >= self._size or not self.groups.running:
                break
            self._ready += self.groups.collect(self.for_loss.summarize, taken.lost.append, for_all=False)
        self._ready.sort(key=lambda group: (group.summary.version, group.number))
        taken.kept, self._ready = self._ready[: self._size], self._ready[self._size :]
        top_up(left - self._size)

    def _groups_left(self, step: int, rounds_left: int) -> int:
        """How many the run has yet to train on. Rounds are full, except for a last one that ends an epoch."""
        batches = ((step - 1) // self._options.round_steps + rounds_left) * self._options.steps_per_generation
        short = 0 if batches % self.order.steps_per_epoch else -len(self.order.dataset) % self.order.batch_size
        return rounds_left * self._size - short

    def _is_dropped(self, group: Group) -> bool:
        return self._options.dynamic_sample and not group.summary.has_signal

    def _draw(self, taken: _Taken) -> None:
        """Add the next global batch of prompts to those that wait."""
        self._drawn += 1
        indices = self.order.indices(self._drawn).tolist()
        self._waiting += (Draw(index, seed_of(self.cfg.train.seed, self._drawn, n)) for n, index in enumerate(indices))
        taken.lost += self.order.lost(self._drawn)

    def _submit(self, count: int, taken: _Taken, version: int) -> None:
        self.groups.submit([self._waiting.popleft() for _ in range(count)], taken.lost.append, version)

    def _with_advantages(self, groups: list[Group]) -> list[Group]:
        if self.cfg.objective.multi_objective_aggregation != "normalize_then_sum":
            return groups
        rewards = [[None if x.reward is None else x.rewards for x in each.summary.scores] for each in groups]
        advantages = normalized_then_summed(rewards, self.groups.prompts.rewards.weights)
        return [_with_values(group, advantage=own) for group, own in zip(groups, advantages, strict=True)]

    def _with_old_logprobs(self, groups: list[Group]) -> list[Group]:
        """Score the groups with the policy, for the ratio of the steps that come after it has moved."""
        examples, scored = self.for_loss.examples(groups, self.order.dataset), list(groups)
        places = {id(example): place for place, example in enumerate(examples)}
        # An example whose media cannot be read here is left out of its step too, which reports it.
        (batch,) = self.load([examples], lambda _: None)
        for number, scores in self.score(batch).items():
            group = groups[place := places[id(batch.examples[number])]]
            assert group.group
            ends = np.cumsum([len(np.asarray(each.token_ids)) for each in group.group.trajectories])
            experts = {"routed_experts": scores.experts} if scores.experts else {}
            scored[place] = _with_values(group, logprobs=np.split(scores.logprobs, ends[:-1]), **experts)
        return scored

    def _write_samples(self, step: int, groups: list[Group]) -> None:
        if not (self.cfg.checkpoint.save and groups):
            return
        path, options = Path(self.cfg.checkpoint.save, SAMPLES, f"step_{step:07d}.jsonl"), self.groups.prompts.options
        own = [(each.number, each.group.line(path.parent, options)) for each in groups if each.group]
        arrived = self._world.exchange([own] + [[]] * (self._world.size - 1))

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json_lines(path, (line for _, line in sorted(itertools.chain(*arrived), key=lambda pair: pair[0])))

        self._world.on_main(f"Writing to {path.parent}", write)


def _means(groups: list[Group]) -> dict[str, float]:
    return MetricSums.of(each.summary.sums for each in groups).means(len(groups))


def _with_values(group: Group, **values: Any) -> Group:
    """Give each of its trajectories a value for each of these fields, on the rank that holds them."""
    if not group.group:
        return group
    own = [
        replace(x, **{name: each[n] for name, each in values.items()}) for n, x in enumerate(group.group.trajectories)
    ]
    return replace(group, group=replace(group.group, trajectories=own))
