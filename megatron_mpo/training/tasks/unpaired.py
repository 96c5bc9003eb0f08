"""Training on single responses with a label, and KTO's estimate of the policy's KL divergence from the reference.

As in the paper and in TRL, the estimate is the mean log-ratio of *mismatched* examples: each prompt of the batch with
the response of the example before it. The batch is the global one, so the layout does not change which those are.
"""

import dataclasses
import functools
from typing import TypeVar

import numpy as np

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.media.processor import prompt_tokens
from megatron_mpo.objectives.unpaired import UnpairedObjective
from megatron_mpo.records import EncodedExample, EncodedSample, Example
from megatron_mpo.training.batches import load_batches
from megatron_mpo.training.forward_backward import forward_only_pass
from megatron_mpo.training.held_out_set import HeldOutSet
from megatron_mpo.training.reference import Needed, gather_logprobs, steps_to_come
from megatron_mpo.training.tasks.scoring import ScoringTask
from megatron_mpo.training.tasks.task import StepFunctions

Checksums = TypeVar("Checksums", int, np.ndarray)


class UnpairedTask(ScoringTask[UnpairedObjective]):
    _cached: np.ndarray | None = None  # under --reference cache, a sorted key for each mismatched example

    def prepare(self, batch: Batch, *, step: int) -> StepFunctions:
        kl = self._estimate_kl(batch.examples) if "kto" in self.objective.weights else 0.0
        loss = functools.partial(self.objective, kl=kl)
        return self.against(self.reference(batch), batch, loss, batch.num_examples)

    def needed_scores(self) -> list[Needed]:
        if "kto" not in self.objective.weights:
            return super().needed_scores()
        context, examples = self.context, self.context.data.train.examples
        batches = [*HeldOutSet(context).batches, *map(context.batch_source.indices, steps_to_come(context))]
        pairs = [np.array([batch, np.roll(batch, 1)], int) for batch in batches]
        prompts, responses = np.unique(np.hstack([np.zeros((2, 0), int), *pairs]), axis=1)
        summaries = context.data.catalog.summaries[prompts]
        summaries["checksum"] = _checksum(summaries["checksum"], context.data.catalog.summaries["checksum"][responses])
        self._cached = np.sort(summaries["prompt_key"] ^ summaries["checksum"])

        def mismatched(places: np.ndarray) -> list[Example]:
            return list(map(self._mismatch, examples(prompts[places]), examples(responses[places])))

        return [*super().needed_scores(), Needed(summaries, mismatched)]

    def _estimate_kl(self, examples: list[Example]) -> float:
        mismatched = list(filter(self._can_score, map(self._mismatch, examples, examples[-1:] + examples[:-1])))
        # The step has read these media a moment ago. If one has gone since, the next step to read it reports that.
        (batch,) = load_batches(self.context, [mismatched], on_skip=lambda _: None)
        if not batch.num_examples:
            return 0.0
        reference = self.reference(batch)
        policy = forward_only_pass(self.policy, batch.micro_batches, lambda states: states.scores())
        ratios = {
            n: dataclasses.replace(each, logprobs=each.logprobs - reference[n].logprobs) for n, each in policy.items()
        }
        by_example = gather_logprobs(batch, ratios, self.context.world).values()
        return float(np.mean([each.sum(dtype=np.float64) for each in by_example]).clip(min=0))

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
            room = self.context.config.cfg.dataset.seq_length - prompt_tokens(sample, self.context.preprocessor.media)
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
