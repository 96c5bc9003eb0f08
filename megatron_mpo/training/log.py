"""A run's log: its config, metrics and skipped examples in its folder, and copies in TensorBoard and W&B."""

import contextlib
import dataclasses
import json
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from megatron_mpo.checkpoint import locate
from megatron_mpo.config import Config
from megatron_mpo.data.batch_source import Work
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.files import write_atomically
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.training.guards import SKIPPED_STEP, Guards
from megatron_mpo.training.state import Hook, RunState

CONFIG = "run_config.yaml"
METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"
FAILURE = "failure.txt"  # the error that ended the latest attempt, for a script that decides whether to try again
SKIPPED = "skipped_rows.jsonl"


WANDB_ID = "wandb_id.txt"


def read_metrics(path: Path) -> Iterator[tuple[str, dict[str, float] | None]]:
    """Each line of a metrics.jsonl, with its values, or with None if it is damaged or its write was interrupted."""
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True):
        try:
            values = {name: math.nan if value is None else value for name, value in json.loads(line).items()}
            is_valid = 0 <= step_of(values) < 2**53 and np.array([*values.values()], float).ndim == 1
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            is_valid = False
        yield line, values if is_valid else None


def step_of(values: Mapping[str, float]) -> int:
    return int(values["eval/step" if "eval/step" in values else "step"])


def for_json(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN


class RunLog(Hook):
    """Every rank must make the same calls, and only the first writes.

    Metrics that an earlier attempt logged for steps after the one that the run starts from go to a separate file.
    """

    def __init__(self, state: RunState, config: ResolvedConfig, guards: Guards, world: World) -> None:
        self._state, self._guards, self._world, cfg = state, guards, world, config.cfg
        self._folder = Path(cfg.checkpoint.save) if cfg.checkpoint.save else None
        self._mirrors: list[Mirror] = []
        self._skipped: set[str] = set()
        self._latest: dict[str, dict[str, float]] = {}  # line, by the key of its step
        if folder := self._folder:
            self._latest = world.on_main(f"Writing to {folder}", lambda: self._begin(folder, config.yaml))
        if folder and cfg.logger.tensorboard and world.is_main:
            with self._doing_without(TensorBoard.name):
                self._mirrors.append(TensorBoard(folder, step=state.step))
        if cfg.logger.wandb_project and world.is_main:
            with self._doing_without(Wandb.name):
                self._mirrors.append(Wandb(cfg, folder))

    @property
    def lacks_evaluation(self) -> bool:
        """Whether the log has the current step, and no evaluation after it."""
        logged = {key for key, line in self._latest.items() if line[key] == self._state.step}
        return logged == {"step"}

    def latest(self) -> dict[str, float]:
        """The lines of the latest step and of the latest evaluation as one, with the first rank's timings."""
        return self._world.broadcast(self._latest.get("step", {}) | self._latest.get("eval/step", {}))

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        for example in work.lost:
            self.skip(example)
        if SKIPPED_STEP in metrics:
            detail = f"step {work.step} was skipped, because {self._guards.fault}"
            self.list_skipped(SkippedExample(x.file, x.line, "skipped step", detail) for x in work.batch.examples)
            self._world.console.say(f"Warning: {detail}.")
        self._write("step", metrics)

    def evaluation(self, values: Mapping[str, float]) -> dict[str, float]:
        """Log an evaluation, and return its line."""
        return self._write("eval/step", {f"eval/{name}": value for name, value in values.items()})

    def skip(self, example: SkippedExample) -> None:
        self.list_skipped([example])
        self._world.console.say(f"Skipped {example}.")

    def list_skipped(self, examples: Iterable[SkippedExample]) -> None:
        lines = (json.dumps(dataclasses.asdict(example)) + "\n" for example in examples)
        new = [line for line in lines if line not in self._skipped] if self._world.is_main else []
        self._skipped.update(new)
        self._append(SKIPPED, new)

    def close(self) -> None:
        for mirror in self._mirrors:
            with self._doing_without(mirror.name):
                mirror.close()

    @contextlib.contextmanager
    def _doing_without(self, mirror: str) -> Iterator[None]:
        """If the block fails, drop the mirror of this name and warn. A copy of the metrics is not worth a run."""
        try:
            yield
        except Exception as error:
            self._mirrors = [each for each in self._mirrors if each.name != mirror]
            kept = f" {METRICS} has every step." if self._folder else ""
            self._world.console.say(f"Warning: {mirror} has failed, and gets no more metrics ({error!r}).{kept}")

    def _write(self, step_key: str, values: Mapping[str, float]) -> dict[str, float]:
        line = {step_key: self._state.step, **values}
        self._append(METRICS, [json.dumps(for_json(line)) + "\n"])
        for mirror in self._mirrors:
            with self._doing_without(mirror.name):
                mirror.write(self._state.step, values)
        self._latest[step_key] = line
        return line

    def _append(self, name: str, lines: list[str]) -> None:
        if folder := self._folder:
            self._world.on_main(f"Writing {folder / name}", lambda: _append_lines(folder / name, lines))

    def _begin(self, folder: Path, config: str) -> dict[str, dict[str, float]]:
        """Put the folder's files back to where the run starts. Returns the latest lines of metrics."""
        write_atomically(folder / CONFIG, config.encode())
        (folder / FAILURE).unlink(missing_ok=True)
        if (folder / SKIPPED).is_file():
            listed = (folder / SKIPPED).read_text(encoding="utf-8").splitlines(keepends=True)
            if listed and not listed[-1].endswith("\n"):  # its write was interrupted
                write_atomically(folder / SKIPPED, "".join(listed[:-1]).encode())
            self._skipped = set(listed)
        if not (folder / METRICS).is_file():
            return {}
        # A run that is new to the folder keeps none of its lines.
        last = self._state.step if locate.checkpoint_path(folder, self._state.step).is_dir() else -1
        lines, latest, kept = list(read_metrics(folder / METRICS)), {}, 0
        for _, values in lines:
            if values is None or step_of(values) > last:
                break
            latest["eval/step" if "eval/step" in values else "step"], kept = values, kept + 1
        texts = [text.removesuffix("\n") + "\n" for text, _ in lines]
        _append_lines(folder / SUPERSEDED, texts[kept:])
        if texts[:kept] != [text for text, _ in lines]:
            write_atomically(folder / METRICS, "".join(texts[:kept]).encode())
        return latest


def _append_lines(path: Path, lines: list[str]) -> None:
    if lines:
        with path.open("a", encoding="utf-8") as file:
            file.writelines(lines)


class Mirror(Protocol):
    name: str

    def write(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Logs to TensorBoard. Its events for the steps after `step`, where the run starts, are dropped."""

    name = "TensorBoard"

    def __init__(self, folder: Path, *, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._events.close()


class Wandb:
    """Logs to Weights & Biases. A run that resumes in its own folder continues the same W&B run."""

    name = "Weights & Biases"

    def __init__(self, cfg: Config, folder: Path | None) -> None:
        import wandb

        path = folder / WANDB_ID if folder else None
        run_id = path.read_text().strip() if path and path.is_file() else uuid.uuid4().hex
        if path:
            write_atomically(path, run_id.encode())
        options = {"project": cfg.logger.wandb_project, "name": cfg.logger.wandb_exp_name, "config": cfg.model_dump()}
        self._run = wandb.init(**options, id=run_id, resume="allow", dir=folder)
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot rewind to a checkpoint

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()
