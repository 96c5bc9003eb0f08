"""Where a run stands, why it stops, and the hooks that watch it."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

from megatron_mpo.checkpoint.stateful import Stateful
from megatron_mpo.config.schema import TrainConfig
from megatron_mpo.config.user_code import describe_error
from megatron_mpo.data.batch_source import Work
from megatron_mpo.engine import Engine
from megatron_mpo.errors import RankError, StopBetweenSteps, UserError
from megatron_mpo.parallel.watchdog import is_lost_connection
from megatron_mpo.parallel.world import World

_SECONDS_FOR_OTHER_RANKS = 10  # to fail too, before an error counts as this rank's alone


@dataclass(frozen=True)
class Stop:
    """A reason to end a run before its export. Of two, the one with the higher `priority` holds."""

    reason: str  # as it follows "Stopped by"
    priority: int
    saves: bool = True
    exports: bool = False  # whether the run ends as after its last step, and does not wait to be resumed
    is_urgent: bool = False  # whether it leaves no time to evaluate or to prune, and so holds after the last step too
    error: BaseException | None = None

    @classmethod
    def by_limit(cls, flag: str) -> Self:
        return cls(flag, priority=0)

    @classmethod
    def by_signal(cls, name: str) -> Self:
        return cls(name, priority=4, is_urgent=True)


BY_CALLBACK = Stop("a callback", priority=1, exports=True)
EARLY_STOP = Stop("--early-stopping-patience", priority=2, exports=True)
FAILED_CALLBACK = Stop("a callback's exception", priority=3, is_urgent=True)


@dataclass
class RunState:
    """It is the same on all ranks."""

    step: int  # the last that has finished
    steps: int  # in the whole run
    stop: Stop | None = None

    @property
    def is_done(self) -> bool:
        return self.step >= self.steps

    @property
    def is_ending(self) -> bool:
        return self.is_done or self.stop is not None

    @property
    def is_urgent(self) -> bool:
        return self.stop is not None and self.stop.is_urgent

    @property
    def error(self) -> BaseException | None:
        return self.stop.error if self.stop else None

    def is_due(self, interval: int | None) -> bool:
        return interval is not None and self.step % interval == 0

    def request(self, stop: Stop) -> None:
        """Stop after the current step. Every rank must make the same request."""
        if (stop.is_urgent or not self.is_done) and (not self.stop or stop.priority > self.stop.priority):
            self.stop = stop


class Hook(Stateful):
    """Something that the driver calls around the steps, on every rank. `jobs/train.py` lists the hooks in order.

    To stop the run, a hook calls `RunState.request` or raises `StopBetweenSteps`, on all ranks alike. Every run has
    every hook, so one that can stop it belongs behind an option. A stop is not saved: if it must hold after a resume,
    request it again in `before_steps`.

    To keep anything across a resume, it overrides `state_dict`, with keys of the manifest that no other part has, and
    `restore`, which needs a default for older checkpoints.
    """

    def before_steps(self) -> None:
        """Called once, also if no step is left."""

    def running(self) -> AbstractContextManager[object]:
        """A block that is open while the steps are taken."""
        return contextlib.nullcontext()

    def before_step(self) -> None:
        """Called before the source is asked for the next step's work."""

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        """Called when a step has been taken or skipped. What it adds to `metrics`, later hooks see, and so the log.

        They are equal on all ranks. A skipped or empty step has no `grad_norm`.
        """

    def after_steps(self, last: Work | None) -> None:
        """Called in reverse order once the last step is saved, unless an error has stopped the run."""


class StopPolicy(Hook):
    """Stops the run on a signal, after a time limit, at a step interval, or for an error on any rank."""

    def __init__(self, state: RunState, options: TrainConfig, engine: Engine, world: World, *, started: float) -> None:
        """`started` is when the run began, by `time.monotonic`."""
        self._state, self._options, self._engine, self._world, self._started = state, options, engine, world, started

    def before_step(self) -> None:
        self._world.watchdog.note(f"step {self._state.step + 1}")

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        self.heed_signal()
        minutes = self._options.exit_duration_in_mins
        if minutes and any(self._world.all_gather(time.monotonic() - self._started >= 60 * minutes)):
            self._state.request(Stop.by_limit("--exit-duration-in-mins"))
        if self._state.is_due(self._options.exit_interval):
            self._state.request(Stop.by_limit("--exit-interval"))

    def heed_signal(self) -> str | None:
        """Stop the run if any rank has received a signal, and return its name."""
        if name := next(filter(None, self._world.all_gather(self._world.signals.received)), None):
            self._state.request(Stop.by_signal(name))
        return name

    @contextlib.contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Turn an exception into the run's stop, which saves if all the ranks still can."""
        try:
            yield
        except BaseException as error:
            cause = str(error) if isinstance(error, UserError) else describe_error(error)
            saves = (self._engine.can_save or isinstance(error, StopBetweenSteps)) and self._have_all_failed(error)
            shown = self._to_raise(error, is_shared=saves)
            self._state.request(Stop(cause, priority=5, saves=saves, is_urgent=True, error=shown))

    def finish(self) -> None:
        """Raise the run's error, unless a signal may be its cause: Slurm's also ends the run's helper processes."""
        stop = self._state.stop
        if not (stop and stop.error):
            self.heed_signal()
        elif stop.saves and (name := self.heed_signal()):
            self._world.console.say(stop.reason)
            self._state.stop = Stop.by_signal(name)
        else:
            raise stop.error

    def _have_all_failed(self, error: BaseException) -> bool:
        if self._world.size == 1 or isinstance(error, StopBetweenSteps):
            return True
        if isinstance(error, RankError) or is_lost_connection(error):
            return False
        return self._world.do_all_reach(f"a failure after step {self._state.step}", seconds=_SECONDS_FOR_OTHER_RANKS)

    def _to_raise(self, error: BaseException, *, is_shared: bool) -> BaseException:
        if isinstance(error, SystemExit):  # whose status might be 0
            shown = RankError(f"Code that the run called tried to exit: {describe_error(error)}")
        elif isinstance(error, UserError) and not isinstance(error, RankError) and not is_shared:
            shown = RankError(f"On rank {self._world.rank}: {error}")
        else:
            return error
        shown.__cause__ = error
        return shown
