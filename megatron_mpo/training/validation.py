"""Evaluate a run as it trains, keep track of its best checkpoint, and stop it early.

The last two follow from the evaluations in metrics.jsonl, which a resumed run rewinds to its checkpoint.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.checkpoint import locate
from megatron_mpo.config import Config
from megatron_mpo.config.sections.training import ValidationConfig
from megatron_mpo.data.batch_source import OnSkip, Work
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.errors import UserError
from megatron_mpo.files import write_atomically
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.conflicts import no_such_metric
from megatron_mpo.training.callbacks import Callbacks
from megatron_mpo.training.guards import check_lost
from megatron_mpo.training.log import METRICS, RunLog, read_metrics
from megatron_mpo.training.measuring import describe_evaluation
from megatron_mpo.training.saving import Saver
from megatron_mpo.training.state import BY_CALLBACK, EARLY_STOP, Hook, RunState

FORMAT_VERSION = 1


@dataclass
class Validation(Hook):
    """Evaluates at --eval-interval and after the last step. A save that is due comes first."""

    state: RunState
    cfg: Config
    evaluate: Callable[[OnSkip], dict[str, float] | None]  # None if a signal cuts it short
    examples: int  # that are held out
    best: "BestCheckpoint"
    log: RunLog
    saver: Saver
    callbacks: Callbacks
    world: World
    _latest: int | None = None  # the step that needs no further evaluation

    def before_steps(self) -> None:
        """A resumed run makes up for an evaluation that was cut short."""
        is_owed = self.log.lacks_evaluation if self.state.step else self.cfg.validation.eval_at_start
        self._latest = None if is_owed else self.state.step
        self._evaluate_if_due()

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        if not self.state.is_ending:
            self._evaluate_if_due()

    def after_steps(self, last: Work | None) -> None:
        self._evaluate_if_due()

    def _evaluate_if_due(self) -> None:
        state, is_last = self.state, self.state.step == self.state.steps or self.state.stop is BY_CALLBACK
        is_due = is_last or state.step == 0 or state.is_due(self.cfg.validation.eval_interval)
        if is_due and self.examples and self._latest != state.step and not state.is_urgent:
            self._latest = state.step
            self._evaluate(state.step)
        if self.best.has_stalled:
            state.request(EARLY_STOP)

    def _evaluate(self, step: int) -> None:
        lost: list[SkippedExample] = []
        self.world.watchdog.note(f"the evaluation after step {step}")
        if (values := self.evaluate(lost.append)) is None:
            return
        check_lost(lost, self.examples, self.cfg.train, which="the held-out")
        for example in lost:
            self.log.skip(example)
        line = self.log.evaluation(values)
        self.world.console.say(describe_evaluation(step, values))
        if (metric := self.cfg.validation.best_metric) and metric not in values:
            raise UserError(no_such_metric(metric, values))
        if self.best.add(step, values):
            self.saver.save()
            self.best.record()  # it may have been saved before it was evaluated
        self.callbacks.notify("evaluation", step, line)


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
        if self._options.best_metric and (run := self._run):
            self._scores, on_disk = world.on_main(
                f"Reading {run}", lambda: (_logged_scores(cfg, step), locate.checkpoints(run))
            )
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
        if self._options.best_metric and (run := self._run):
            self.step = self._world.on_main(f"Writing {run / locate.BEST}", lambda: self._write(run))

    def _write(self, run: Path) -> int | None:
        if step := self._best_of(locate.checkpoints(run).keys() & self._saved):
            found = {"step": step, "metric": self._options.best_metric, "value": self._value(step)}
            named = {"format_version": FORMAT_VERSION, "checkpoint": locate.checkpoint_path(run, step).name}
            write_atomically(run / locate.BEST, json.dumps(named | found).encode())
        return step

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
    path = Path(cfg.checkpoint.save or "", METRICS)
    logged = read_metrics(path) if cfg.checkpoint.save and step and path.is_file() else ()
    lines = [values for _, values in logged if values and values.get("eval/step", math.inf) <= step]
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
