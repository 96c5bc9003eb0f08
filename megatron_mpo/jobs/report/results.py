"""Read what a run or an evaluation left in its folder."""

import collections
import heapq
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.errors import UserError
from megatron_mpo.training.log import CONFIG, METRICS, SKIPPED, read_metrics, step_of

BY_SOURCE = "eval/sources/"
SKIPPED_LISTED = 20  # for each cause
SHOWN = 50
MARGIN, REWARD = "rewards/margins", "generated/reward"
ACCURACY = "generated/accuracy"
SIZES = "examples", "independent_examples", "prompts"
_Parsed = TypeVar("_Parsed")
Curves = dict[str, list[tuple[int, float]]]
Metrics = dict[str, Any]  # each a number, or a number with the two ends of its confidence interval


@dataclass(frozen=True)
class ReportInput:
    name: str  # short, and different from those of the page's other folders
    folder: Path
    is_run: bool
    step: int | None  # of a run's last evaluation
    curves: Curves
    scores: dict[str | None, Metrics]  # held-out, by source, and under None for all sources together
    options: dict[str, str]  # as section.option
    skipped: list[tuple[str, int, list[str]]]  # each cause, with its count and its first examples
    served: str | None = None  # what an evaluation's --server had loaded

    def option(self, name: str) -> Any:
        """The value of section.option, or None."""
        try:
            return json.loads(text := self.options.get(name, "null"))
        except ValueError:
            return text

    @property
    def steps(self) -> int:
        return self.curves["step"][-1][0] if "step" in self.curves else 0


def read_results(path: Path, name: str) -> ReportInput:
    """`path` is a run's folder or its metrics.jsonl, or an evaluation's folder."""
    folder = path if path.is_dir() else path.parent
    if is_run := not (path / "metrics.json").is_file():
        if (path / "journal.jsonl").is_file():
            raise UserError(f"{path} holds an evaluation that has not finished. Run its eval command again.")
        curves = read_curves(path)
        step = curves["eval/step"][-1][0] if "eval/step" in curves else None
        scores = _last_scores(curves, step)
    else:
        curves, step, scores = {}, None, _read(path / "metrics.json", _evaluated_scores)
    options = _read(folder / CONFIG, _options) if (folder / CONFIG).is_file() else {}
    served = None if is_run else read_json(path / "metrics.json").get("served")
    return ReportInput(name, folder, is_run, step, curves, scores, options, _skipped(folder / SKIPPED), served)


def read_curves(run: Path) -> Curves:
    """Read each metric's (step, value) points. A last line that is still being written is skipped."""
    path, curves = run / METRICS if run.is_dir() else run, collections.defaultdict(list)
    try:
        for number, (line, values) in enumerate(read_metrics(path), start=1):
            if values:
                for name, value in values.items():
                    curves[name].append((step_of(values), float(value)))
            elif line.endswith("\n"):
                raise UserError(f"{path}:{number} is not a line of metrics.")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not curves:
        raise UserError(f"{path} has no steps yet.")
    return dict(curves)


def read_lines(path: Path, parse: Callable[[dict[str, Any]], _Parsed]) -> Iterator[_Parsed]:
    """Parse each line of a JSON Lines file. A last line that is still being written is skipped."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            for number, line in enumerate(file, start=1):
                try:
                    yield parse(json.loads(line))
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    if line.endswith("\n"):
                        raise UserError(f"{path}:{number} is damaged: {error!r}") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def split_source(name: str, curves: Curves) -> tuple[str, str]:
    """The source and the key in eval/sources/SOURCE/KEY. Both may have slashes, but the key is also logged alone."""
    parts = name.removeprefix(BY_SOURCE).split("/")
    cut = next((n for n in range(1, len(parts)) if "/".join(["eval", *parts[n:]]) in curves), len(parts) - 1)
    return "/".join(parts[:cut]), "/".join(parts[cut:])


def _read(path: Path, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    try:
        return parse(path.read_bytes())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read: {error!r}") from None


def _last_scores(curves: Curves, step: int | None) -> dict[str | None, Metrics]:
    scores: dict[str | None, Metrics] = collections.defaultdict(dict)
    for name, points in curves.items():
        if name.startswith("eval/") and name != "eval/step" and points[-1][0] == step:
            source, key = split_source(name, curves) if name.startswith(BY_SOURCE) else (None, name[len("eval/") :])
            scores[source][key] = points[-1][1]
    return dict(scores)


def _evaluated_scores(content: bytes) -> dict[str | None, Metrics]:
    summary = json.loads(content)
    if summary["format_version"] != 1:
        raise ValueError(f"it has format version {summary['format_version']}. Upgrade megatron_mpo")
    parts = {None: summary, **summary["sources"]}
    return {source: _with_intervals(part) for source, part in parts.items()}


def _with_intervals(part: dict[str, Any]) -> Metrics:
    metrics = {name: part[name] for name in SIZES if name in part} | part["metrics"]
    return metrics | {key: (metrics[key], low, high) for key, (low, high) in part.get("intervals", {}).items()}


def _options(content: bytes) -> dict[str, str]:
    return {
        f"{title}.{name}": value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for title, section in yaml.safe_load(content).items()
        if isinstance(section, dict)
        for name, value in section.items()
    }


def _skipped(path: Path) -> list[tuple[str, int, list[str]]]:
    def parse(problem: dict[str, Any]) -> tuple[str, str]:
        return str(problem["cause"]), f"{problem['file']}:{problem['line']}: {problem['detail']}"

    counts, listed = collections.Counter[str](), collections.defaultdict(list)
    for cause, text in read_lines(path, parse) if path.is_file() else ():
        counts[cause] += 1
        if counts[cause] <= SKIPPED_LISTED:
            listed[cause].append(text)
    return [(cause, count, listed[cause]) for cause, count in counts.most_common()]


@dataclass(frozen=True)
class Ranked:
    key: str  # the metric that ranks it
    score: float
    file: str
    line: int
    fields: dict[str, Any]  # its line of examples.jsonl


@dataclass(frozen=True)
class Worst:
    what: str  # the examples that it lists
    total: int  # that could be among them
    count: int
    examples: list[Ranked]


def worst_examples(folder: Path) -> list[Worst]:
    """The wrong responses and the wrong pairs, or else the highest losses. An example that is repeated comes once."""
    keys = (ACCURACY, REWARD, MARGIN, "loss")
    lines = list(read_lines(folder / "examples.jsonl", lambda fields: _ranked(fields, keys)))
    by_key = {key: [each[key] for each in lines if key in each] for key in keys}

    def worst(what: str, key: str, below: float) -> Worst:
        found = [each for each in by_key[key] if each.score < below]
        distinct = {(each.file, each.line): each for each in found}.values()
        return Worst(what, len(by_key[key]), len(found), heapq.nsmallest(SHOWN, distinct, key=lambda each: each.score))

    lists = []
    if by_key[ACCURACY]:
        lists.append(worst("prompts were answered wrongly", ACCURACY, 1))
    elif by_key[REWARD]:
        below_best = worst("responses earned less than the best one", REWARD, max(x.score for x in by_key[REWARD]))
        lists.append(below_best if below_best.count else worst("responses earned the same reward", REWARD, math.inf))
    if by_key[MARGIN]:
        lists.append(worst("pairs give the rejected response the higher reward", MARGIN, 0))
    return lists or ([worst("examples have a loss", "loss", math.inf)] if by_key["loss"] else [])


def _ranked(fields: dict[str, Any], keys: Sequence[str]) -> dict[str, Ranked]:
    def score(key: str) -> float:  # the lowest is the worst. JSON has no NaN
        return -math.inf if fields[key] is None else float(fields[key]) * (-1 if key == "loss" else 1)

    return {
        key: Ranked(key, score(key), str(fields["file"]), int(fields["line"]), fields) for key in keys if key in fields
    }
