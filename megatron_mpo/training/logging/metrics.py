"""Write a run's config, metrics and skipped examples to its folder as it trains. Only one rank writes them."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from megatron_mpo.checkpoint import locate
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.training.logging.mirrors import Mirror, TensorBoard, Wandb

CONFIG = "run_config.yaml"
METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"
FAILURE = "failure.txt"  # the error that ended the latest attempt, for a script that decides whether to try again
SKIPPED = "skipped_rows.jsonl"


class RunLog:
    """The log of one training run. Every rank must make the same calls, and one without a `folder` writes nothing.

    `step` is where the run starts. Metrics that were logged for later steps are moved to a separate file.
    """

    def __init__(
        self, folder: Path | None, world: World, say: Callable[[str], None], *, config: str, step: int
    ) -> None:
        self._folder, self._world, self._say = folder, world, say
        self.mirrors: list[Mirror] = []
        self._skipped: set[str] = set()
        lines: list[str] = []
        with world.sync_errors(f"Writing to {folder}"):
            if folder:
                self._replace(CONFIG, config)
                (folder / FAILURE).unlink(missing_ok=True)
                lines = self._rewind(folder, step)
                if (folder / SKIPPED).is_file():
                    listed = (folder / SKIPPED).read_text(encoding="utf-8").splitlines(keepends=True)
                    self._skipped = set(listed)
                    if listed and not listed[-1].endswith("\n"):  # its write was interrupted
                        self._replace(SKIPPED, "".join(listed[:-1]))
        self.lacks_evaluation = world.broadcast(bool(lines) and json.loads(lines[-1]).get("step") == step)
        """Whether the log ends with the step that the run starts after, and with no evaluation of it."""
        self._latest = {key: _last_with(key, lines) for key in ("step", "eval/step")}

    def latest(self) -> dict[str, float]:
        """The lines of the latest step and of the latest evaluation as one, with the first rank's timings."""
        return self._world.broadcast(self._latest["step"] | self._latest["eval/step"])

    def training(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        """Log a step, and return its line."""
        return self._write(step, "step", values)

    def evaluation(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        """Log an evaluation, and return its line."""
        return self._write(step, "eval/step", {f"eval/{name}": value for name, value in values.items()})

    def skipped(self, problems: Iterable[SkippedExample]) -> None:
        lines = (json.dumps(dataclasses.asdict(problem)) + "\n" for problem in problems)
        with self._world.sync_errors("Listing the skipped examples"):
            if self._folder and (new := [line for line in lines if line not in self._skipped]):
                self._skipped.update(new)
                with self._writing(SKIPPED, "a") as file:
                    file.writelines(new)

    def close(self) -> None:
        for mirror in self.mirrors:
            with self.doing_without(mirror.name):
                mirror.close()

    @contextlib.contextmanager
    def doing_without(self, mirror: str) -> Iterator[None]:
        """If the block fails, drop the mirror of this name and warn. A copy of the metrics is not worth a run."""
        try:
            yield
        except Exception as error:
            self.mirrors = [each for each in self.mirrors if each.name != mirror]
            kept = f" {METRICS} has every step." if self._folder else ""
            self._say(f"Warning: {mirror} has failed, and gets no more metrics ({error!r}).{kept}")

    def _write(self, step: int, step_key: str, values: Mapping[str, float]) -> dict[str, float]:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        with self._world.sync_errors("Logging the metrics"):
            if self._folder:
                with self._writing(METRICS, "a") as file:
                    file.write(json.dumps({step_key: step, **finite}) + "\n")
        for mirror in self.mirrors:
            with self.doing_without(mirror.name):
                mirror.write(step, values)
        self._latest[step_key] = {step_key: step, **values}
        return self._latest[step_key]

    def _rewind(self, folder: Path, step: int) -> list[str]:
        """Move the metrics of the steps after `step`, which are to be repeated, to `SUPERSEDED`. Returns the rest."""
        text = (folder / METRICS).read_text(errors="replace") if (folder / METRICS).is_file() else ""
        lines, kept = text.splitlines(), 0
        if locate.checkpoint_path(folder, step).is_dir():  # a run that is new to the folder keeps none of its lines
            kept = next((number for number, line in enumerate(lines) if _step_of(line) > step), len(lines))
        if kept < len(lines):
            with self._writing(SUPERSEDED, "a") as file:
                file.writelines(f"{line}\n" for line in lines[kept:])
        if (rest := "".join(f"{line}\n" for line in lines[:kept])) != text:
            self._replace(METRICS, rest)
        return lines[:kept]

    def _replace(self, name: str, text: str) -> None:
        assert self._folder is not None
        with self._writing(f".{name}", "w") as file:
            file.write(text)
        (self._folder / f".{name}").replace(self._folder / name)

    @contextlib.contextmanager
    def _writing(self, name: str, mode: str) -> Iterator[IO[str]]:
        assert self._folder is not None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / name).open(mode, encoding="utf-8") as file:
                yield file
        except OSError as error:
            raise UserError(f"Writing {self._folder / name} failed: {error}") from error


@contextlib.contextmanager
def open_log(config: ResolvedConfig, world: World, say: Callable[[str], None], *, step: int) -> Iterator[RunLog]:
    """The log of a run that starts after `step`. Every rank gets one, and only the first rank's writes."""
    cfg = config.cfg
    folder = Path(cfg.checkpoint.save) if cfg.checkpoint.save and world.is_main else None
    with contextlib.closing(RunLog(folder, world, say, config=config.yaml, step=step)) as log:
        if folder and cfg.logger.tensorboard:
            with log.doing_without(TensorBoard.name):
                log.mirrors.append(TensorBoard(folder, step=step))
        if cfg.logger.wandb_project and world.is_main:
            with log.doing_without(Wandb.name):
                log.mirrors.append(Wandb(cfg, folder))
        yield log


def read_evaluations(run: Path, *, until: int) -> list[dict[str, float]]:
    """The evaluations that a run has logged, up to that after the step `until`."""
    lines = (run / METRICS).read_text(errors="replace").splitlines() if (run / METRICS).is_file() else []
    return [_parsed(line) for line in lines if '"eval/step"' in line and _step_of(line) <= until]


def _last_with(key: str, lines: list[str]) -> dict[str, float]:
    return next((_parsed(line) for line in reversed(lines) if f'"{key}"' in line), {})


def _parsed(line: str) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in json.loads(line).items()}


def _step_of(line: str) -> float:
    """The step of a line of metrics. A line whose write was interrupted counts as later than every step."""
    try:
        record = json.loads(line)
    except ValueError:
        return math.inf
    return record.get("step", record.get("eval/step", math.inf))
