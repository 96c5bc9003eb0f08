"""From the scores and responses of an `eval` to the contents of examples.jsonl and metrics.json."""

import collections
import math
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.evaluation import HeldOutSet, generated_metrics, loss_metrics
from megatron_mpo.intervals import of_accuracy, of_accuracy_difference, of_mean, of_pair_accuracy, of_pair_mean
from megatron_mpo.jobs.evaluation.folder import MODEL, REFERENCE
from megatron_mpo.jobs.opening import JobContext
from megatron_mpo.records import Generated, MetricSums
from megatron_mpo.training.log import for_json

FORMAT_VERSION = 1
_PREFIXES = {MODEL: "", REFERENCE: "reference/"}


class EvalResults:
    def __init__(
        self,
        context: JobContext,
        held_out: HeldOutSet,
        scores: Mapping[int, MetricSums],
        responses: Mapping[str, Mapping[int, Generated]],
    ) -> None:
        self._context, self._held_out, self._scores, self._responses = context, held_out, scores, responses
        self._sources = {name: own for name, each in held_out.by_source().items() if (own := self._done(each))}

    def lines(self) -> Iterator[dict[str, Any]]:
        """A line for each example, source by source."""
        for source, indices in self._sources.items():
            for index, repeats in sorted(collections.Counter(indices).items()):
                (example,) = self._context.data.valid.examples(np.array([index]))
                line = {"file": str(Path(example.file).absolute()), "line": example.line, "source": source}
                line |= {"checksum": example.checksum} | ({"repeats": repeats} if repeats > 1 else {})
                line |= for_json(self._metrics([index]))
                for who, prefix in _PREFIXES.items():
                    for response in self._generated(who, [index]).values():
                        line[f"{prefix}generated/text"] = response.text
                        line |= {f"{prefix}generated/samples": response.samples} if response.samples else {}
                        line |= {f"{prefix}generated/{name}": each for name, each in (response.episode or {}).items()}
                yield line

    def summary(self) -> dict[str, Any]:
        context, sources = self._context, {}
        for name, indices in self._sources.items():
            source = self._held_out.sources[name]
            root = source.media_root and str(source.media_root.absolute())
            sources[name] = self._part(indices) | {"location": source.name, "media_root": root}
        everything = self._part(self._done(self._held_out.indices), is_all=True)
        lost = len(set(self._held_out.indices)) - everything["examples"]
        return {
            "format_version": FORMAT_VERSION,
            **everything,
            "skipped": len(context.data.bad) + len(context.data.too_long) + len(context.data.overlap.left_out) + lost,
            "weights": {name: str(store.path.absolute()) for name, store in context.weights.read_only.items()},
            "sources": sources,
        }

    def _part(self, indices: list[int], *, is_all: bool = False) -> dict[str, Any]:
        part: dict[str, Any] = self._held_out.sizes(indices)
        part["metrics"] = for_json(self._metrics(indices, is_all=is_all))
        found = {key: interval(values) for key, values, interval in self._samples(indices)}
        found |= {key: _OF_PAIRS[key](values) for key, values in self._of_pairs(indices)}
        if responses := self._generated(MODEL, indices):
            part["prompts"] = len(responses)
        return part | ({"intervals": {key: each for key, each in found.items() if each}} if found else {})

    def _of_pairs(self, indices: list[int]) -> Iterator[tuple[str, list[list[float]]]]:
        """Each metric of pairs that is finite: its key, and the values of each prompt's pairs."""
        means = {index: self._scores[index].means(1) for index in indices if index in self._scores}
        for key in _OF_PAIRS:
            having = [index for index in indices if key in means.get(index, ())]
            if having and all(math.isfinite(means[index][key]) for index in having):
                yield key, [[means[index][key] for index in own] for own in self._held_out.by_prompt(having)]

    def _metrics(self, indices: list[int], *, is_all: bool = False) -> dict[str, float]:
        values = loss_metrics(self._context.config.objective, self._scores, indices, keeps_empty=is_all)
        for who, prefix in _PREFIXES.items():
            means = generated_metrics(self._generated(who, indices).values())
            values |= {prefix + key: value for key, value in means.items()}
        return values | {key: statistics.fmean(each) for key, each, _ in self._samples(indices)}

    def _samples(self, indices: list[int]) -> Iterator[tuple[str, list[float], Any]]:
        """Each metric that gets an interval: its key, its value for each prompt, and the function for the interval."""
        responses = {who: self._generated(who, indices) for who in _PREFIXES}
        has_several = self._context.config.cfg.generation.num_generations > 1  # a prompt's accuracy is then a share
        for key, (of_one, of_difference) in _INTERVALS.items():
            if has_several and key == "generated/accuracy":
                of_one = of_difference = of_mean
            values = {
                who: {n: each.metrics[key] for n, each in own.items() if key in each.metrics}
                for who, own in responses.items()
            }
            for who, prefix in _PREFIXES.items():
                if values[who]:
                    yield prefix + key, list(values[who].values()), of_one
            if paired := [own - values[REFERENCE][n] for n, own in values[MODEL].items() if n in values[REFERENCE]]:
                yield f"difference/{key}", paired, of_difference

    def _generated(self, who: str, indices: list[int]) -> dict[int, Generated]:
        return self._held_out.responses_to(indices, self._responses[who])

    def _done(self, indices: list[int]) -> list[int]:
        """Without the examples whose media went bad before they had any result."""
        return [index for index in indices if index in self._scores or self._generated(MODEL, [index])]


_INTERVALS: dict[str, tuple[Any, Any]] = {  # of a model's own mean, and of the difference between two models
    "generated/accuracy": (of_accuracy, of_accuracy_difference),
    "generated/pass": (of_accuracy, of_accuracy_difference),
    "generated/reward": (of_mean, of_mean),
}
_OF_PAIRS: dict[str, Any] = {
    "rewards/accuracies": of_pair_accuracy,
    "logps/accuracies": of_pair_accuracy,
    "rewards/margins": of_pair_mean,
}
