"""The work of an online run. A *round* samples one batch of rollouts from the policy, and takes some steps on it."""

import itertools
import json
import random
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.config.schema import OnlineConfig
from megatron_mpo.data.batch_source import BatchOrder, BatchSource, LoadBatches, Work
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.chat.transcript import with_rollout
from megatron_mpo.data.dataset import Dataset
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError, between_steps, check_format
from megatron_mpo.files import write_json_lines
from megatron_mpo.records import Example, ExampleKind, Trajectory
from megatron_mpo.rollout.groups import (
    GroupSampler,
    TrajectoryGroup,
    from_fields,
    group_metrics,
    ranked_pairs,
    to_fields,
)
from megatron_mpo.rollout.prompts import seed_of

SAMPLES, FILE, FORMAT_VERSION = "samples", "round.json", 2


@dataclass(frozen=True)
class GroupsForLoss:
    """Turns a group into the examples that a loss takes: the group whole, or pairs of its responses."""

    example_kind: ExampleKind
    max_pairs: int

    def examples(self, group: TrajectoryGroup, dataset: Dataset) -> list[Example]:
        """They share one prompt and their common responses in the step's prefix tree."""
        (handle,) = dataset.examples(np.array([group.prompt.index]))

        def example(trajectories: Sequence[Trajectory]) -> Example:
            if trajectories[0].episode:
                parts = (with_rollout(each.episode.sequences, each) for each in trajectories if each.episode)
                samples = tuple(itertools.chain(*parts))
                return replace(handle, load=lambda: samples)
            responses = tuple(np.asarray(each.token_ids) for each in trajectories)
            sample = replace(group.prompt.encoded, responses=responses, rollouts=tuple(trajectories))
            return replace(handle, load=lambda: (sample,))

        if self.example_kind is ExampleKind.PAIRS:
            return [example(pair) for pair in self._pairs(group)]
        return [example(group.trajectories)]

    def has_reward_signal(self, group: TrajectoryGroup) -> bool:
        """Whether the loss has a better and a worse response of the group to compare."""
        if self.example_kind is ExampleKind.PAIRS:
            return bool(self._pairs(group))
        return len(set(group.rewards)) > 1

    def _pairs(self, group: TrajectoryGroup) -> list[tuple[Trajectory, ...]]:
        return ranked_pairs(group.trajectories, self.max_pairs, random.Random(group.seed))


@dataclass(frozen=True)
class RolloutBatch:
    """The groups of one round."""

    first_step: int
    batches: list[list[TrajectoryGroup]]  # one for each step of a pass over the round
    metrics: dict[str, float]  # of all the groups that were sampled, also those that were dropped
    drawn: int  # the global batches of prompts that the run has used, with this round's
    lost: list[SkippedExample] = field(default_factory=list)  # the prompts that could not be sampled
    sampled: int = 0  # how many could
    dropped: list[TrajectoryGroup] = field(default_factory=list)  # by --dynamic-sample, for equal rewards

    def groups(self, step: int) -> list[TrajectoryGroup]:
        return self.batches[(step - self.first_step) % len(self.batches)]


@dataclass(frozen=True, kw_only=True)
class RolloutWork(Work):
    rollouts: RolloutBatch


@dataclass(frozen=True)
class _Draw:
    """One round's worth of prompts that are being sampled."""

    wait: Callable[[int], list[TrajectoryGroup]]
    lost: list[SkippedExample]  # complete once `wait` has returned


@dataclass(kw_only=True)
class RolloutSource(BatchSource):
    """The prompts come in the order of an offline run. A response's seed is --seed and its prompt's place in that."""

    order: BatchOrder
    groups: GroupSampler
    for_loss: GroupsForLoss
    load: LoadBatches
    logprobs: Callable[[Batch], dict[int, np.ndarray]]  # the engine's
    options: OnlineConfig
    seed: int
    save: str | None  # the run's folder

    def __post_init__(self) -> None:
        self._world = self.groups.world
        self._step = 0  # the last that has finished
        self._rollouts = RolloutBatch(0, [[]], {}, drawn=0)  # of that step
        self._ahead: _Draw | None = None  # of the next round, under --max-staleness

    def steps(self, steps: range) -> Generator[Work, None, None]:
        rollouts, is_fresh = self._rollouts, False
        for step in steps:
            began, is_first = time.perf_counter(), (step - 1) % self.options.round_steps == 0
            if is_first:
                with between_steps():
                    is_last = step + self.options.round_steps not in steps
                    rollouts, is_fresh = self._sample_round(step, rollouts.drawn, is_last=is_last), True
            sampled, groups, unreadable = time.perf_counter(), rollouts.groups(step), list[SkippedExample]()
            (batch,) = self.load([self._examples(groups)], unreadable.append)
            versions = [each.weight_version or 0 for group in groups for each in group.trajectories]
            staleness = {"sampling/staleness": step - 1 - min(versions)} if versions else {}
            yield RolloutWork(
                step=step,
                batch=batch,
                lost=unreadable + (rollouts.lost if is_first else []),
                kept=rollouts.sampled if is_first else 0,
                wait_seconds=time.perf_counter() - sampled,
                metrics=rollouts.metrics | staleness | {"sampling_seconds": sampled - began},
                is_fresh=is_fresh,
                rollouts=rollouts,
            )
            is_fresh = is_fresh and not batch.num_examples
            del batch

    def examples_of_last(self, step: int) -> list[Example]:
        """A checkpoint at the end of a round has none."""
        return self._examples(self._rollouts.groups(step))

    def end_step(self, work: Work) -> None:
        assert isinstance(work, RolloutWork)
        self._step, self._rollouts = work.step, work.rollouts

    def state_dict(self) -> dict[str, Any]:
        return {"data": self.order.dataset.fingerprint, "prompt_batches_drawn": self._rollouts.drawn}

    def files(self) -> dict[str, bytes]:
        """In the middle of a round, its rollouts. The weights that sampled them are gone by then."""
        if self._step % self.options.round_steps == 0:
            return {}
        batches = [
            [
                {"index": each.prompt.index, "seed": each.seed, "rollouts": list(map(to_fields, each.trajectories))}
                for each in batch
            ]
            for batch in self._rollouts.batches
        ]
        stored = {"first_step": self._rollouts.first_step, "batches": batches, "metrics": self._rollouts.metrics}
        return {FILE: json.dumps({"format_version": FORMAT_VERSION, **stored}).encode()}

    def restore(self, checkpoint: DistributedStore) -> None:
        self._step = checkpoint.manifest["step"]
        self._rollouts = replace(self._rollouts, drawn=checkpoint.manifest["prompt_batches_drawn"])
        if self._step % self.options.round_steps == 0:
            return
        prompts = self.groups.prompts

        def group(stored: dict[str, Any]) -> TrajectoryGroup:
            try:
                prompt = prompts.read(stored["index"])
                rollouts = [prompts.encoded_again(prompt, from_fields(each)) for each in stored["rollouts"]]
            except BadExample as fault:
                where = prompts.catalog.where(stored["index"])
                raise UserError(
                    f"{checkpoint.path} holds rollouts of {where} that cannot be trained on: {fault}."
                ) from None
            return TrajectoryGroup(prompt, rollouts, stored["seed"])

        with self._world.sync_errors("Reading the checkpoint"):
            stored, is_bad = read_json(checkpoint.path / FILE), prompts.catalog.summaries["bad"]
            check_format(checkpoint.path / FILE, stored["format_version"], FORMAT_VERSION)
            batches = [[group(each) for each in batch if not is_bad[each["index"]]] for batch in stored["batches"]]
        self._rollouts = RolloutBatch(stored["first_step"], batches, stored["metrics"], self._rollouts.drawn)

    def _sample_round(self, step: int, drawn: int, *, is_last: bool) -> RolloutBatch:
        """Sample from the prompts after the first `drawn` global batches, until the round is full."""
        options, size = self.options, self.options.steps_per_generation * self.order.batch_size
        sampled: list[TrajectoryGroup] = []
        kept: list[TrajectoryGroup] = []
        dropped: list[TrajectoryGroup] = []
        lost: list[SkippedExample] = []
        self._world.watchdog.note(f"the sampling for step {step}")
        for _ in range(1 + options.max_resample_times if options.dynamic_sample else 1):
            draw, self._ahead = self._ahead or self._draw(drawn, version=step - 1), None
            groups, drawn = draw.wait(step - 1), drawn + options.steps_per_generation
            sampled, lost = sampled + groups, lost + draw.lost
            for group in groups:
                is_dropped = options.dynamic_sample and not self.for_loss.has_reward_signal(group)
                (dropped if is_dropped else kept).append(group)
            if len(kept) >= size:
                break
        if options.max_staleness and not is_last:
            self._ahead = self._draw(drawn, version=step - 1)
        if self.save and (logged := sampled[: options.log_prompts]):
            path = Path(self.save, SAMPLES, f"step_{step:07d}.jsonl")
            self._world.on_main(f"Writing to {path.parent}", lambda: self._write(path, logged))
        shares = np.array_split(np.arange(min(len(kept), size)), options.steps_per_generation)
        batches = [[kept[number] for number in share] for share in shares]
        if self.for_loss.example_kind is ExampleKind.REWARDED:
            # The policy of the round's first step is the old policy, so a batch that only that step takes needs none.
            first = 0 if options.num_iterations > 1 else 1
            batches[first:] = map(self._with_old_logprobs, batches[first:])
        return RolloutBatch(step, batches, group_metrics(sampled), drawn, lost, len(sampled), dropped)

    def _draw(self, drawn: int, *, version: int) -> _Draw:
        """Start to sample the prompts that follow the first `drawn` global batches."""
        indices, seeds, lost = [], [], []
        for number in range(drawn + 1, drawn + 1 + self.options.steps_per_generation):
            own = self.order.indices(number).tolist()
            indices += own
            seeds += [seed_of(self.seed, number, place) for place in range(len(own))]
            lost += self.order.lost(number)
        return _Draw(self.groups.submit(indices, seeds, lost.append, version), lost)

    def _examples(self, groups: list[TrajectoryGroup]) -> list[Example]:
        return [example for group in groups for example in self.for_loss.examples(group, self.order.dataset)]

    def _with_old_logprobs(self, groups: list[TrajectoryGroup]) -> list[TrajectoryGroup]:
        """Score the groups with the policy, for the ratio of the steps that come after it has moved."""
        examples, scored = self._examples(groups), list(groups)
        # An example whose media cannot be read here is left out of its step too, which reports it.
        (batch,) = self.load([examples], lambda _: None)
        for number, logprobs in self.logprobs(batch).items():
            place = examples.index(batch.examples[number])
            ends = np.cumsum([len(np.asarray(each.token_ids)) for each in groups[place].trajectories])
            parts = zip(groups[place].trajectories, np.split(logprobs, ends[:-1]), strict=True)
            scored[place] = replace(groups[place], trajectories=[replace(each, logprobs=own) for each, own in parts])
        return scored

    def _write(self, path: Path, groups: list[TrajectoryGroup]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json_lines(path, (group.line(path.parent, self.groups.prompts.options) for group in groups))
