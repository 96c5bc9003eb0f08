"""Keep track of the best checkpoint by a held-out metric, and tell when to stop early.

Both follow from the evaluations in metrics.jsonl, which a resumed run rewinds to its checkpoint.
"""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from megatron_mpo.checkpoint import locate
from megatron_mpo.config import Config
from megatron_mpo.config.sections.validation import ValidationConfig
from megatron_mpo.errors import UserError
from megatron_mpo.files import write_atomically
from megatron_mpo.parallel.world import World
from megatron_mpo.training.logging.metrics import read_evaluations

FORMAT_VERSION = 1


class BestCheckpoint:
    """Tracks the best checkpoint by a held-out metric, if the run names one.

    The run starts after `step`. Every rank must make the same calls.
    """

    def __init__(self, cfg: Config, world: World, *, step: int) -> None:
        self._options, self._world = cfg.validation, world
        self._run = Path(cfg.checkpoint.save) if cfg.checkpoint.save else None
        self._scores: dict[int, float] = {}  # of each evaluation by its step; higher is better
        self._saved: list[int] = []  # the steps among those that have been saved, or are about to be
        self.step: int | None = None  # of the best checkpoint that is complete on disk
        if self._options.best_metric and self._run:
            with world.sync_errors(f"Reading {self._run}"):
                found = (_logged_scores(cfg, step), locate.checkpoints(self._run)) if world.is_main else ({}, {})
            self._scores, on_disk = world.broadcast(found)
            self._saved = [each for each in self._scores if each in on_disk]
            self.record()

    @property
    def path(self) -> Path | None:
        return locate.checkpoint_path(self._run, self.step) if self._run and self.step else None

    @property
    def has_stalled(self) -> bool:
        return _has_stalled(self._scores, self._options)

    def add(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Take in an evaluation. Returns whether its step is the best, and so must be saved."""
        if not (metric := self._options.best_metric):
            return False
        self._scores[step] = _score(metrics[metric], self._options)
        if is_best := step > 0 and self._best_of([*self._saved, step]) == step:
            self._saved.append(step)
        return is_best

    def record(self) -> None:
        """Name the best checkpoint in the run's folder, which spares it from pruning.

        Until a better one is complete, the one before keeps the name.
        """
        if not (self._options.best_metric and self._run):
            return
        step, file = None, self._run / locate.BEST
        with self._world.sync_errors(f"Writing {file}"):
            if self._world.is_main and (step := self._best_of(locate.checkpoints(self._run).keys() & self._saved)):
                found = {"step": step, "metric": self._options.best_metric, "value": self._value(step)}
                named = {"format_version": FORMAT_VERSION, "checkpoint": locate.checkpoint_path(self._run, step).name}
                write_atomically(file, json.dumps(named | found).encode())
        self.step = self._world.broadcast(step)

    def describe(self) -> str | None:
        if not self.step:
            return None
        said = f"The best checkpoint is {self.path}, with {self._options.best_metric} {self._value(self.step):.4g}."
        if self._scores.get(0, -math.inf) >= self._scores[self.step]:
            said += f" Warning: that is no better than the starting model's {self._value(0):.4g}."
        return said

    def _best_of(self, steps: Iterable[int]) -> int | None:
        """Of equals, the earliest."""
        finite = (step for step in sorted(steps) if math.isfinite(self._scores[step]))
        return max(finite, key=self._scores.__getitem__, default=None)

    def _value(self, step: int) -> float:
        return _score(self._scores[step], self._options)


def has_stopped_early(cfg: Config, *, step: int) -> bool:
    """Whether the run in --save is over at `step`, by --early-stopping-patience."""
    return bool(cfg.validation.early_stopping_patience) and _has_stalled(_logged_scores(cfg, step), cfg.validation)


def _logged_scores(cfg: Config, step: int) -> dict[int, float]:
    key = f"eval/{cfg.validation.best_metric}"
    lines = read_evaluations(Path(cfg.checkpoint.save), until=step) if cfg.checkpoint.save and step else []
    if not cfg.validation.given("metric_for_best_model") and any(key not in line for line in lines):
        raise UserError(
            f"The earlier evaluations in {cfg.checkpoint.save} lack {cfg.validation.best_metric}, which ranks the "
            "checkpoints by default. To go on ranking them as before, pass --metric-for-best-model loss."
        )
    return {int(line["eval/step"]): _score(line[key], cfg.validation) for line in lines if key in line}


def _score(value: float, options: ValidationConfig) -> float:
    if not math.isfinite(value):
        return -math.inf
    return value if options.prefers_greater else -value


def _has_stalled(scores: Mapping[int, float], options: ValidationConfig) -> bool:
    """The count is that of transformers' `EarlyStoppingCallback`, over the evaluations after a step."""
    best, waited = -math.inf, 0
    for score in (score for step, score in scores.items() if step):
        waited = 0 if score > best + options.early_stopping_threshold else waited + 1
        best = max(best, score)
    return waited >= (options.early_stopping_patience or math.inf)
