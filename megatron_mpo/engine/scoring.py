"""Give an objective the log-probs that it declares: the policy's, an old policy's, frozen models' and KTO's."""

import dataclasses
import statistics
from typing import Any, TypeVar

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.media.processor import prompt_tokens
from megatron_mpo.engine import Upcoming, lacks_logprobs
from megatron_mpo.engine.batches import RankLoader, forward_only_pass, is_duplicate_rank
from megatron_mpo.engine.reference import Needed, Reference, cached_reference, examples_to_come, live_reference
from megatron_mpo.engine.task import StepFunctions, Task, build_policy
from megatron_mpo.engine.teachers import Teachers
from megatron_mpo.errors import UserError, between_steps
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.objectives.objective import VERSION, Input, LogprobObjective, StepTotals, version_of
from megatron_mpo.records import EncodedExample, EncodedSample, Example, LossOutput, PackedBatch, TokenLogprobs
from megatron_mpo.resolve.weights import RunWeights

Checksums = TypeVar("Checksums", int, np.ndarray)


class ScoringTask(Task[LogprobObjective]):
    def build(self, weights: RunWeights, upcoming: Upcoming) -> None:
        config, inputs = self.config, self.objective.inputs
        self._mismatched = _Mismatched(self.loader, config.cfg.dataset) if Input.MISMATCHED_KL in inputs else None
        is_old_run = weights.resume_from and version_of(weights.resume_from.manifest["objective"]) < VERSION
        self._fills_old_logprobs = Input.OLD_POLICY in inputs and lacks_logprobs(upcoming.data) and not is_old_run
        self._old_policy = self._starting_weights(weights, upcoming) if self._fills_old_logprobs else None
        self.reference: Reference = lambda _: {}
        if self.objective.needs_reference and not config.has_live_reference:
            needs = [examples_to_come(upcoming)]
            if self._mismatched:
                needs.append(self._mismatched.to_cache(upcoming))
            self.reference = cached_reference(config, weights, self.loader, needs, title="Reference scores")
        self.policy = build_policy(config, weights)
        if config.has_live_reference:
            self.reference = live_reference(config, weights, self.policy)
        self._teachers = Teachers(config, weights, upcoming, self.world) if Input.TEACHER_LOGPROBS in inputs else None

    def prepare(self, batch: Batch, *, seed: int) -> StepFunctions:
        objective = self.objective
        kl = self._mismatched.kl(batch.examples, self.policy, self.reference) if self._mismatched else 0.0
        reference, micro_batches = self.reference(batch), self.with_columns(batch)
        if self._fills_old_logprobs and (old := self._old_policy(batch) if self._old_policy else reference):
            micro_batches = [_with_old_logprobs(each, old[index]) for index, each in enumerate(micro_batches)]
        if self._teachers and (theirs := self._teachers_logprobs(self._teachers, batch)):
            micro_batches = [_with(each, teacher_logprobs=theirs[index]) for index, each in enumerate(micro_batches)]
        counts = [count.sum() for each in micro_batches if (count := objective.count(each)) is not None]
        total = self.sum_over_data_ranks(int(sum(counts))) if counts else 0
        totals = StepTotals(batch.examples, total, kl, self._reward_std(batch) if objective.needs_reward_std else 0.0)

        def loss(index: int, states: LastHiddenStates) -> LossOutput:
            temperatures = objective.temperatures(states.micro_batch)
            policy = states.scores(temperatures)
            output = objective.loss(states.micro_batch, policy, reference.pop(index, None), totals)
            if self._teachers:
                output = self._teachers.with_own_metric(output, "teacher_kl", batch.teachers[index])
            return self.with_mismatch_metrics(output, states, policy.logprobs, is_tempered=temperatures is not None)

        return StepFunctions(micro_batches.__getitem__, loss, objective.denominator(totals))

    def end_pass(self) -> None:
        if self.objective.can_fail:  # only the last pipeline stage has run the loss
            with between_steps(), self.world.sync_errors("The loss"):
                self.objective.raise_if_failed()

    def _reward_std(self, batch: Batch) -> float:
        own = [] if is_duplicate_rank() else [item.rollouts[0].reward for items in batch.items for item in items]
        by_data_rank = self.world.all_gather(own if parallel_state.get_pipeline_model_parallel_rank() == 0 else [])
        rewards = [reward for each in by_data_rank for reward in each if reward is not None]
        return statistics.stdev(rewards) if len(rewards) > 1 else 0.0

    def _teachers_logprobs(self, teachers: Teachers, batch: Batch) -> dict[int, Tensor]:
        """They are at the sampling temperature, as the old policy's are, so a student that equals it stays put."""
        temperature = self.config.cfg.generation.temperature

        def read(states: LastHiddenStates) -> Tensor:
            return states.scores(torch.full_like(states.micro_batch.labels, temperature, dtype=torch.float32)).logprobs

        served = teachers.ask(batch, top_k=0).items()
        return {n: batch.micro_batches[n].by_response(each.logprobs) for n, each in served} | teachers.run(batch, read)

    def _starting_weights(self, weights: RunWeights, upcoming: Upcoming) -> Reference | None:
        """The old policy of stored rollouts without log-probs, or None if the reference is that, as it is in `eval`.

        The scores come from a cache, so that those weights take no memory beside the policy.
        """
        if self.objective.needs_reference and not (self.config.is_training and weights.reference):
            return None
        if self.config.is_training:
            weights = dataclasses.replace(weights, reference=None)
        elif not (weights.reference or weights.adapter):
            raise UserError(
                "Some rollouts have no logprobs, so GRPO's ratio needs the weights that sampled them. Give those as "
                "--reference-checkpoint, with a --beta above 0."
            )
        needs = [examples_to_come(upcoming)]
        return cached_reference(self.config, weights, self.loader, needs, title="Log-probs of the starting weights")


def _with_old_logprobs(micro_batch: PackedBatch, old: TokenLogprobs) -> PackedBatch:
    rollouts = micro_batch.rollouts
    assert rollouts is not None
    return _with(micro_batch, logprobs=old.logprobs.where(rollouts.logprobs.isnan(), rollouts.logprobs))


def _with(micro_batch: PackedBatch, **of_rollouts: Any) -> PackedBatch:
    assert micro_batch.rollouts is not None
    return dataclasses.replace(micro_batch, rollouts=dataclasses.replace(micro_batch.rollouts, **of_rollouts))


class _Mismatched:
    """KTO's estimate of the policy's KL divergence from the reference.

    As in the paper and in TRL, it is the mean log-ratio of *mismatched* examples: each prompt of the batch with the
    response of the example before it. The batch is the global one, so the layout does not change which those are.
    """

    def __init__(self, loader: RankLoader, options: DatasetConfig) -> None:
        self._loader, self._seq_length = loader, options.seq_length
        self._cached: np.ndarray | None = None  # under --reference cache, a sorted key for each mismatched example

    def to_cache(self, upcoming: Upcoming) -> Needed:
        catalog, examples = upcoming.data.catalog, upcoming.data.train.examples
        batches = [*map(np.array, upcoming.held_out), *map(upcoming.order.indices, upcoming.steps)]
        pairs = [np.array([batch, np.roll(batch, 1)], int) for batch in batches]
        prompts, responses = np.unique(np.hstack([np.zeros((2, 0), int), *pairs]), axis=1)
        summaries = catalog.summaries[prompts]
        summaries["checksum"] = _checksum(summaries["checksum"], catalog.summaries["checksum"][responses])
        self._cached = np.sort(summaries["prompt_key"] ^ summaries["checksum"])

        def mismatched(places: np.ndarray) -> list[Example]:
            return list(map(self._mismatch, examples(prompts[places]), examples(responses[places])))

        return Needed(summaries, mismatched)

    def kl(self, examples: list[Example], model: ShardedModel, score_reference: Reference) -> float:
        mismatched = list(filter(self._can_score, map(self._mismatch, examples, examples[-1:] + examples[:-1])))
        # The step has read these media a moment ago. If one has gone since, the next step to read it reports that.
        (batch,) = self._loader.load([mismatched], on_skip=lambda _: None)
        if not batch.num_examples:
            return 0.0
        reference = score_reference(batch)
        policy = forward_only_pass(model, batch.micro_batches, lambda states: states.scores())
        ratios = [(each.logprobs - reference[n].logprobs).sum(dtype=torch.float64) for n, each in policy.items()]
        own = 0.0 if is_duplicate_rank() else float(sum(ratios))
        return float(np.clip(sum(self._loader.world.all_gather(own)) / batch.num_examples, 0, None))

    def _can_score(self, example: Example) -> bool:
        """False if the example before was skipped, so that the cache was filled for another neighbour."""
        if self._cached is None:
            return True
        key = np.uint64(example.prompt_key ^ example.checksum)
        return bool(self._cached.searchsorted(key, "right") > self._cached.searchsorted(key, "left"))

    def _mismatch(self, prompt: Example, response: Example) -> Example:
        """One example's prompt with another's response, which is cut where --seq-length ends, as TRL cuts it."""

        def load() -> EncodedExample:
            sample, (tokens,) = _last_turn(prompt.load()), _last_turn(response.load()).responses
            room = self._seq_length - prompt_tokens(sample, self._loader.preprocessor.media)
            return (dataclasses.replace(sample, responses=(tokens[:room],)),)

        return dataclasses.replace(prompt, checksum=_checksum(prompt.checksum, response.checksum), load=load)


def _checksum(prompt: Checksums, response: Checksums) -> Checksums:
    """A mismatched example's checksum, from those of its two examples. It is part of the cache's format."""
    return (prompt * 0x9E3779B1 + response * 0x85EBCA6B + 1) & 0xFFFFFFFF


def _last_turn(example: EncodedExample) -> EncodedSample:
    """The example's last turn as its only response, and all before that as a prompt that is not supervised."""
    sample = example[-1]
    start = sample.context_indices[-1].max(initial=-1) + 1 if sample.context_indices else 0
    history, turn = np.split(sample.responses[-1], [start])
    return dataclasses.replace(
        sample,
        prompt=np.concatenate([sample.prompt, history]),
        supervised_indices=sample.supervised_indices[:0],
        responses=(turn,),
        context_indices=(),
        continues=(),
    )
