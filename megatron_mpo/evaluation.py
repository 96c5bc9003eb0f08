"""Evaluate a policy on held-out examples. Training and `eval` take the same passes, and the same means."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from megatron_mpo.data.batch_source import OnSkip
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.dataset import Dataset
from megatron_mpo.data.readers.containers import is_data_file
from megatron_mpo.data.readers.sources import DataSource
from megatron_mpo.engine import Engine
from megatron_mpo.errors import between_steps
from megatron_mpo.intervals import independent_examples
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.records import Example, Generated, MetricSums, Trajectory
from megatron_mpo.rollout.group_sampler import Draw, GroupSampler
from megatron_mpo.rollout.groups import completion_of, episode_metrics, known_means, reward_metrics

T = TypeVar("T")
PROMPTS_AT_ONCE = 1024  # a signal is heeded between two such parts


class HeldOutSet:
    """Examples are given by their index in the catalog. One that a source repeats comes as often in `indices`."""

    def __init__(self, dataset: Dataset, *, size: int, batches: int | None = None) -> None:
        """It takes the first `batches` of `size` examples each, or else all."""
        self.dataset, catalog, valid = dataset, dataset.catalog, dataset.indices
        self.indices: list[int] = valid[: batches and batches * size].tolist()
        self.batches = [self.indices[start : start + size] for start in range(0, len(self.indices), size)]

        firsts: dict[tuple[int, int], int] = {}
        summaries = catalog.summaries[self.indices]
        # A branched chat's `prompt_key` covers only the turns before its first branch, so its other turns count too.
        rest = np.where(summaries["traits"] & int(ExampleFlags.BRANCHED), summaries["checksum"], 0)
        keys = zip(summaries["prompt_key"].tolist(), rest.tolist(), strict=True)
        # For each example, the first one with the same prompt. Only that one gets a generated response.
        self._first = {index: firsts.setdefault(key, index) for index, key in zip(self.indices, keys, strict=True)}
        self.prompts = list(firsts.values())

        spans = {source: catalog.span_of(source) for source in catalog.sources}
        used = [source for source, span in spans.items() if ((span.start <= valid) & (valid < span.stop)).any()]
        self.sources = dict(zip(source_names(used), used, strict=True))
        self._spans = {name: spans[source] for name, source in self.sources.items()}

    def score(
        self, engine: Engine, batches: Sequence[list[int]], on_skip: OnSkip
    ) -> Generator[dict[int, MetricSums], None, None]:
        """Run each batch forward, and yield the sums of each of its examples."""
        index_of: dict[Example, int] = {}

        def examples_of(indices: list[int]) -> list[Example]:
            examples = self.dataset.examples(np.array(indices))
            index_of.update(zip(examples, indices, strict=True))
            return examples

        with contextlib.closing(engine.load(map(examples_of, batches), on_skip)) as loaded:
            for batch in loaded:
                yield dict(zip(map(index_of.pop, batch.examples), engine.forward(batch), strict=True))

    def generate(
        self, groups: GroupSampler, prompts: Sequence[int], on_skip: OnSkip, *, seed: int, version: int = 0
    ) -> dict[int, Generated]:
        """A response to each of `prompts`, whose seed follows from `seed` and the prompt alone."""
        keys = self.dataset.catalog.summaries["prompt_key"]
        groups.submit([Draw(index, hash((seed, int(keys[index]))) % 2**31) for index in prompts], on_skip, version)
        sampled = groups.collect(lambda group: _of_samples(group.trajectories), on_skip, for_all=True)
        return {each.draw.index: each.summary for each in sampled}

    def by_source(self) -> dict[str, list[int]]:
        """The examples of each source, by its name. With --eval-iters, the later sources may have none."""
        return {name: [index for index in self.indices if index in span] for name, span in self._spans.items()}

    def by_prompt(self, indices: Sequence[int]) -> list[list[int]]:
        """These examples, in a list for each prompt."""
        groups: dict[int, list[int]] = {}
        for index in indices:
            groups.setdefault(self._first[index], []).append(index)
        return list(groups.values())

    def sizes(self, indices: Sequence[int]) -> dict[str, float]:
        """How many distinct examples these are and, if that is fewer, how many independent ones they are worth."""
        count, worth = len(set(indices)), independent_examples(list(map(len, self.by_prompt(indices))))
        return {"examples": count} | ({"independent_examples": worth} if worth < count else {})

    def responses_to(self, indices: Sequence[int], generated: Mapping[int, T]) -> dict[int, T]:
        """The part of `generated` that is for the prompts of these examples."""
        return {first: generated[first] for index in indices if (first := self._first[index]) in generated}


def source_names(sources: Sequence[DataSource]) -> list[str]:
    """A name for each source that can be part of a metric's key: the shortest end of its own that no other has."""
    words, names = [_words(source.name) for source in sources], list[str]()
    for own in words:
        others = [each for each in words if each != own]
        length = next((n for n in range(1, len(own)) if all(each[-n:] != own[-n:] for each in others)), len(own))
        name = stem = "_".join(own[-length:]) or "data"
        number = 1
        while name in names:
            name = f"{stem}_{(number := number + 1)}"
        names.append(name)
    return names


def _words(name: str) -> list[str]:
    """The folders and the file of a location, without its suffix and without punctuation."""
    if is_data_file(Path(name)):
        name = name.removesuffix(".gz").rpartition(".")[0]
    words = (re.sub(r"[^\w.-]+", "_", part).strip("_.-") for part in name.split("/"))
    return [word for word in words if word]


def evaluate_policy(
    held_out: HeldOutSet,
    prompts: HeldOutSet,
    engine: Engine,
    groups: GroupSampler | None,
    on_skip: OnSkip,
    *,
    seed: int,
    version: int,
    should_stop: Callable[[], object],
) -> dict[str, float] | None:
    """The metrics of a policy in training, or None if `should_stop`, which all ranks must answer alike.

    It scores `held_out` and generates for `prompts`, which may be the same. With several sources, each has its own
    metrics too, as `sources/NAME/KEY`.
    """
    scores: dict[int, MetricSums] = {}
    generated: dict[int, Generated] = {}
    batches = [] if engine.objective.job.is_online else held_out.batches
    with contextlib.closing(held_out.score(engine, batches, on_skip)) as scored:
        for _ in batches:
            if should_stop():
                return None
            scores |= next(scored)
    if groups:
        parts = [prompts.prompts[n : n + PROMPTS_AT_ONCE] for n in range(0, len(prompts.prompts), PROMPTS_AT_ONCE)]
        if should_stop():
            return None
        with between_steps(), groups.sampler.holding(version):
            for number, part in enumerate(parts):
                if number and should_stop():
                    return None
                generated |= prompts.generate(groups, part, on_skip, seed=seed, version=version)

    def of_responses(indices: list[int]) -> dict[str, float]:
        return generated_metrics(prompts.responses_to(indices, generated).values())

    of_scores = functools.partial(loss_metrics, engine.objective, scores)
    values = of_scores(held_out.indices, keeps_empty=True) | of_responses(prompts.indices)
    for examples, metrics in ((held_out, of_scores), (prompts, of_responses)):
        for name, indices in examples.by_source().items() if len(examples.sources) > 1 else ():
            values |= {f"sources/{name}/{key}": value for key, value in metrics(indices).items()}
    return values


def loss_metrics(
    objective: Objective, scores: Mapping[int, MetricSums], indices: Sequence[int], *, keeps_empty: bool = False
) -> dict[str, float]:
    """The metrics of those of `indices` that have scores.

    A metric that none of them has, such as `rewards/rejected` of desirable responses, is 0 with `keeps_empty`, as it
    is in a training step. Otherwise it is left out.
    """
    parts = [scores[index] for index in indices if index in scores]
    total = MetricSums.of(parts)
    means = objective.end_evaluation(total.means(len(parts)))
    return {name: value for name, value in means.items() if keeps_empty or total.counts.get(name, 1)}


def generated_metrics(responses: Collection[Generated]) -> dict[str, float]:
    """The means over some responses. `generated/accuracy` is that of the `answer` reward."""
    return known_means(response.metrics for response in responses)


def _of_samples(responses: Sequence[Trajectory]) -> Generated:
    each = list(map(_generated, responses))
    if len(each) == 1:
        return each[0]
    metrics = generated_metrics(each)
    if "generated/accuracy" in metrics:
        metrics["generated/pass"] = float(metrics["generated/accuracy"] > 0)
    worst = min(each, key=lambda one: one.metrics.get("generated/reward", 0))
    return Generated(worst.text, metrics, worst.episode, [{"text": x.text, "reward": x.reward} for x in responses])


def _generated(response: Trajectory) -> Generated:
    values = reward_metrics(response)
    if "rewards/answer/mean" in values:
        values = {"accuracy": values["rewards/answer/mean"], **values}
    values |= {"mean_length": len(np.asarray(response.token_ids)), "clipped_ratio": response.truncated}
    turns = None
    if episode := response.episode:
        values |= episode_metrics([episode])
        if not episode.calls:  # it would lower the mean share of the calls that fail
            del values["tools/failure_frequency"]
        fields = {"messages": completion_of(response), "observation": episode.observation, "limit": episode.limit}
        turns = {name: value for name, value in fields.items() if value}
    return Generated(response.text, {f"generated/{name}": float(value) for name, value in values.items()}, turns)
