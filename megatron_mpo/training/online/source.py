"""The examples of an online run: each round samples responses to the next prompts from the policy as it is."""

import hashlib
import itertools
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.data.batch_source import BatchSource
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.errors import StopBetweenSteps, between_steps
from megatron_mpo.files import write_atomically
from megatron_mpo.generation.generator import Sampling
from megatron_mpo.objectives import mismatch
from megatron_mpo.records import Example, ExampleKind
from megatron_mpo.training.batches import load_batches
from megatron_mpo.training.forward_backward import forward_only_pass
from megatron_mpo.training.online import rounds
from megatron_mpo.training.online.examples import OLD_LOGPROBS, examples_of, has_reward_signal
from megatron_mpo.training.online.groups import Group, GroupSampler, group_metrics
from megatron_mpo.training.online.learning import LearningWatch
from megatron_mpo.training.online.rounds import RolloutBatch
from megatron_mpo.training.online.sampler import Sampler
from megatron_mpo.training.reference import gather_logprobs
from megatron_mpo.training.trainer import Trainer

SAMPLES = "samples"
_DRAWN, _LEARNING = "prompt_batches_drawn", "learning"  # keys of the manifest


@dataclass(frozen=True)
class _Draw:
    """One round's worth of prompts that are being sampled."""

    wait: Callable[[], list[Group]]
    lost: list[SkippedExample]  # complete once `wait` has returned


class OnlineBatchSource(BatchSource):
    """The prompts come in the order of an offline run. A response's seed is --seed and its prompt's place in that."""

    is_known_ahead = False

    def __init__(self, trainer: Trainer, sampler: Sampler) -> None:
        self._trainer, self._context, self._sampler = trainer, trainer.context, sampler
        self._cfg, self._options = trainer.context.config.cfg, trainer.context.config.cfg.online
        sampling, size = Sampling.of(self._cfg.generation), self._cfg.generation.num_generations
        self._groups = GroupSampler(self._context, sampler, sampling, group_size=size)
        self._round_steps = self._options.steps_per_generation * self._options.num_iterations
        self._drawn = 0  # the global batches of prompts that the rounds so far have used
        self._drawn_before = 0  # the latest round
        self._round: RolloutBatch | None = None
        self._is_checked = True  # whether the gap between sampler and trainer has been judged in this round
        self._ahead: _Draw | None = None  # of the next round, under --max-staleness
        self._seconds = 0.0  # that the latest step has waited for its rollouts
        checkpoint = self._context.weights.resume_from
        self._learning = LearningWatch(trainer, checkpoint.manifest.get(_LEARNING) if checkpoint else None)
        if checkpoint:
            self._drawn = checkpoint.manifest[_DRAWN]
            if trainer.step % self._round_steps:
                with self._context.world.sync_errors("Reading the checkpoint"):
                    self._round = RolloutBatch.read(checkpoint.path, self._context)

    def next(self, step: int) -> list[Example]:
        began = time.perf_counter()
        if step <= self._trainer.step and not self._round:
            return []  # a resumed run no longer has the rollouts of its last step
        if not self._round or step >= self._round.first_step + self._round_steps:
            self._learning.check()
            with between_steps():
                self._round, self._is_checked = self._sample_round(step), False
        self._seconds = time.perf_counter() - began
        return self._examples(self._round.groups(step))

    def lost(self, step: int) -> list[SkippedExample]:
        return self._round.lost if self._round and step == self._round.first_step else []

    def kept(self, step: int, loaded: int) -> int:
        return self._round.sampled if self._round and step == self._round.first_step else 0

    def review(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        assert self._round is not None
        if mismatch.GAP in metrics and not self._is_checked:  # in a round's later steps the policy has moved on
            if metrics[mismatch.GAP] > self._options.max_logprob_gap:
                raise StopBetweenSteps(self._describe_gap(step, metrics[mismatch.GAP]))
            self._is_checked = True
        versions = [rollout["weight_version"] for group in self._round.groups(step) for rollout in group.rollouts]
        staleness = {"sampling/staleness": step - 1 - min(versions)} if versions else {}
        return self._round.metrics | staleness | {"sampling_seconds": self._seconds}

    def end_step(self, metrics: Mapping[str, float]) -> None:
        assert self._round is not None
        step = self._trainer.step
        groups = self._round.groups(step) + (self._round.dropped if step == self._round.first_step else [])
        self._learning.add(groups, metrics, is_repeat=step - self._round.first_step >= len(self._round.batches))

    def check_result(self) -> None:
        self._learning.check_result()

    def state_dict(self) -> dict[str, Any]:
        is_untouched = self._round and self._trainer.step < self._round.first_step  # a resumed run samples it again
        own = {_DRAWN: self._drawn_before if is_untouched else self._drawn, _LEARNING: self._learning.state_dict()}
        return self._context.batch_source.state_dict() | own

    def files(self) -> dict[str, bytes]:
        return {rounds.FILE: self._round.content} if self._round and self._trainer.step % self._round_steps else {}

    def _sample_round(self, step: int) -> RolloutBatch:
        """Sample until the round is full. `_drawn` moves only at the end, so a failure leaves the prompts to come."""
        options, drawn = self._options, self._drawn
        size = options.steps_per_generation * self._cfg.train.global_batch_size
        sampled: list[Group] = []
        kept: list[Group] = []
        dropped: list[Group] = []
        lost: list[SkippedExample] = []
        self._context.world.watchdog.note(f"the sampling for step {step}")
        for _ in range(1 + options.max_resample_times if options.dynamic_sample else 1):
            draw, self._ahead = self._ahead or self._draw(drawn), None
            groups, drawn = draw.wait(), drawn + options.steps_per_generation
            sampled, lost = sampled + groups, lost + draw.lost
            for group in groups:
                (dropped if options.dynamic_sample and not has_reward_signal(group, self._context) else kept).append(
                    group
                )
            if len(kept) >= size:
                break
        if options.max_staleness and step + self._round_steps <= self._context.steps:
            self._ahead = self._draw(drawn)
        self._log(step, sampled[: options.log_prompts])
        shares = np.array_split(np.arange(min(len(kept), size)), options.steps_per_generation)
        batches = [[kept[number] for number in share] for share in shares]
        if self._context.config.objective.example_kind is ExampleKind.REWARDED:
            # The policy of the round's first step is the old policy, so a batch that only that step takes needs none.
            for batch in batches[0 if options.num_iterations > 1 else 1 :]:
                self._record_old_logprobs(batch)
        self._drawn_before, self._drawn = self._drawn, drawn
        return RolloutBatch(step, batches, group_metrics(sampled), lost, len(sampled), dropped)

    def _draw(self, drawn: int) -> _Draw:
        """Start to sample the prompts that follow the first `drawn` global batches."""
        prompts, indices, seeds, lost = self._context.batch_source, [], [], []
        for number in range(drawn + 1, drawn + 1 + self._options.steps_per_generation):
            own = prompts.indices(number).tolist()
            indices += own
            seeds += [_seed(self._cfg.train.seed, number, place) for place in range(len(own))]
            lost += prompts.lost(number)
        return _Draw(self._groups.submit(indices, seeds, lost.append), lost)

    def _examples(self, groups: list[Group]) -> list[Example]:
        return [example for group in groups for example in examples_of(group, self._context)]

    def _record_old_logprobs(self, groups: list[Group]) -> None:
        """Score the groups with the policy, for the ratio of the steps that come after it has moved."""
        trainer, examples = self._trainer, self._examples(groups)
        trainer.optimizer.gather_weights()
        # An example whose media cannot be read here is left out of its step too, which reports it.
        (batch,) = load_batches(self._context, [examples], on_skip=lambda _: None)
        if not batch.num_examples:
            return
        scores = forward_only_pass(
            trainer.policy, batch.micro_batches, lambda out: out.scores(trainer.objective.temperatures(out.micro_batch))
        )
        for number, logprobs in gather_logprobs(batch, scores, self._context.world).items():
            remaining = iter(logprobs.tolist())
            for rollout in groups[examples.index(batch.examples[number])].rollouts:
                rollout[OLD_LOGPROBS] = list(itertools.islice(remaining, len(rollout["token_ids"])))

    def _log(self, step: int, groups: list[Group]) -> None:
        """Write some groups as a rollouts file."""
        if not (groups and self._cfg.checkpoint.save):
            return
        folder = Path(self._cfg.checkpoint.save) / SAMPLES
        with self._context.world.sync_errors(f"Writing to {folder}"):
            if self._context.world.is_main:
                folder.mkdir(parents=True, exist_ok=True)
                records = (group.prompt.record(group.rollouts, folder, self._cfg.dataset) for group in groups)
                lines = "".join(f"{json.dumps(record)}\n" for record in records)
                write_atomically(folder / f"step_{step:07d}.jsonl", lines.encode())

    def _describe_gap(self, step: int, gap: float) -> str:
        drift = " So can a policy that moves too far in one round." if self._options.max_staleness else ""
        return (
            f"At step {step} the sampler's log-probs differ from the trainer's by {gap:.3g} a token, which is over "
            f"--max-logprob-gap {self._options.max_logprob_gap:g}. The run has stopped, and that step has changed no "
            f"weight. {self._sampler.likely_causes}{drift}"
        )


def _seed(*place: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=4).digest()) // 2
