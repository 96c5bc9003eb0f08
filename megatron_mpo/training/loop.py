"""The training loop: step, log, save, evaluate, and at the end export."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.config.schema import CheckpointConfig
from megatron_mpo.config.user_code import describe_error
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.errors import RankError, UserError
from megatron_mpo.parallel.signals import SIGNALS
from megatron_mpo.training import checkpointing, resume, run_folder
from megatron_mpo.training.batches import load_batches
from megatron_mpo.training.best import BestCheckpoint
from megatron_mpo.training.callbacks import Callback, Callbacks, Result
from megatron_mpo.training.evaluation import evaluate
from megatron_mpo.training.exporting import export_results
from megatron_mpo.training.guards import check_lost
from megatron_mpo.training.logging.metrics import RunLog, open_log
from megatron_mpo.training.logging.progress import describe_evaluation, training_progress
from megatron_mpo.training.measuring import StepMeter, profiling
from megatron_mpo.training.metric_names import no_such_metric
from megatron_mpo.training.preflight import EXPORTS
from megatron_mpo.training.saving import Saver
from megatron_mpo.training.stopping import StopRequests, have_all_failed
from megatron_mpo.training.trainer import SKIPPED_STEP, Trainer
from megatron_mpo.training.weight_watch import WeightWatch

EARLY_STOP, CALLBACK, FAILED_CALLBACK = "--early-stopping-patience", "a callback", "a callback's exception"
"""The first two end a run as its last step does. After any other stop it waits to be resumed."""


def train_and_export(trainer: Trainer, *, started: float, callbacks: Sequence[Callback] = ()) -> Result:
    """`started` is when the run began, by `time.monotonic`."""
    context = trainer.context
    cfg, console, resumed = context.config.cfg, context.console, context.weights.resume_from
    stops, listeners = StopRequests(cfg, context.world, started=started), Callbacks(callbacks, context.world)
    if resumed and (doubt := resume.doubt_about_best(resumed, cfg, held_out=context.data.valid.fingerprint)):
        console.say(f"Warning: {doubt}.")
    with context.world.sync_errors(f"Writing to {cfg.checkpoint.save}"):
        if context.is_save_temporary and context.world.is_main:
            Path(str(cfg.checkpoint.save), run_folder.MARK).touch()
    with open_log(context.config, context.world, console.say, step=trainer.step) as log:
        log.skipped(context.data.left_out(cfg.dataset))
        best = BestCheckpoint(cfg, context.world, step=trainer.step)
        loop = _Loop(trainer, log, stops, best, listeners)
        # With nowhere to save, a signal may as well end the process at once.
        with context.world.signals.catching() if cfg.checkpoint.save else contextlib.nullcontext(), loop.saver:
            stopped_by = loop.run()
        stopped_by = stops.signal() or stopped_by
        for line in filter(None, (trainer.guard.summary(), None if context.is_save_temporary else best.describe())):
            console.say(line)
        listeners.raise_if_failed()
        if stopped_by not in (None, EARLY_STOP, CALLBACK):
            console.say(f"Stopped by {stopped_by}. {_how_to_resume(cfg.checkpoint)}.")
            return Result(trainer.step, log.latest(), loop.checkpoint, best.path, None, stopped_by)
        if stopped_by:
            console.say(f"Ended by {stopped_by}, after step {trainer.step} of {context.steps}.")
        trainer.source.check_result()
        step, export = trainer.step, _export(trainer, best)  # which may rewind the trainer
        return Result(step, log.latest(), loop.checkpoint, best.path, export, stopped_by)


def _export(trainer: Trainer, best: BestCheckpoint) -> Path | None:
    cfg = trainer.context.config.cfg
    if not (path := cfg.checkpoint.export_hf or cfg.checkpoint.export_adapter or cfg.checkpoint.export_megatron):
        return None
    if cfg.validation.load_best_model_at_end:
        if not best.path:
            raise UserError(
                f"No checkpoint in {cfg.checkpoint.save} has a finite held-out {cfg.validation.best_metric}, so none "
                "is the best. To export the last step, resume without --load-best-model-at-end."
            )
        if best.step != trainer.step:
            checkpointing.rewind_weights(trainer, best.path)
    for line in export_results(trainer):
        trainer.context.console.say(line)
    return Path(path)


def _how_to_resume(options: CheckpointConfig) -> str:
    if not options.save_optim:
        return "The weights are saved, but with --no-save-optim the run cannot resume"
    later = ", and the export waits for the last step" if any(getattr(options, name) for name in EXPORTS) else ""
    return f"The same command resumes the run in {options.save}{later}"


class _Loop:
    def __init__(
        self, trainer: Trainer, log: RunLog, stops: StopRequests, best: BestCheckpoint, callbacks: Callbacks
    ) -> None:
        self._trainer, self._log, self._stops, self._best, self._callbacks = trainer, log, stops, best, callbacks
        self._context, self._cfg = trainer.context, trainer.context.config.cfg
        self._say, self._watchdog = trainer.context.console.say, trainer.context.world.watchdog
        self._lost: list[SkippedExample] = []  # from the step that is being loaded
        self.saver, resumed = Saver(trainer, self._saved), trainer.context.weights.resume_from
        self.checkpoint = resumed.path if resumed else None  # the latest
        # torchrun kills its workers this long after it has passed a signal on.
        is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self._grace = float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")) if is_torchrun else None

    def run(self) -> str | None:
        """Take the steps that are left. Returns what stopped the run before its end, if anything did."""
        try:
            return self._train()
        except BaseException as error:
            return self._save_and_stop(error)

    def _save_and_stop(self, error: BaseException) -> str:
        """Save the steps so far if the ranks still can, and raise. Where a signal is the cause, return its name."""
        trainer, world = self._trainer, self._context.world
        cause = str(error) if isinstance(error, UserError) else describe_error(error)
        is_shared = trainer.can_save and have_all_failed(error, world, step=trainer.step)
        if is_shared:
            try:
                self.saver.save_after_failure(cause)
            except (UserError, RuntimeError) as failure:
                self._say(f"Step {trainer.step} could not be saved: {failure}")
            else:
                if signal := self._stops.signal():  # Slurm's also ends the run's helper processes
                    self._say(cause)
                    return signal
        if isinstance(error, SystemExit):  # whose status might be 0
            raise RankError(f"Code that the run called tried to exit: {describe_error(error)}") from error
        if isinstance(error, UserError) and not isinstance(error, RankError) and not is_shared:
            raise RankError(f"On rank {world.rank}: {error}") from error
        raise error

    def _train(self) -> str | None:
        step = self._trainer.step
        if step >= self._context.steps:
            self._say(f"The checkpoint is at step {step}, so there is nothing left to train.")
        owes_evaluation = self._evaluation_is_due() and self._log.lacks_evaluation if step else False
        if (owes_evaluation or (step == 0 and self._cfg.validation.eval_at_start)) and (stop := self._evaluate()):
            return stop
        if stop := self._reason_to_end():
            return stop
        if step == self._context.steps and self._prunes():  # an earlier attempt may have failed it
            (batch,) = load_batches(self._context, [self._trainer.source.next(step)], self._skip)
            self._prune_after_last(batch)
        return self._take_steps()

    def _take_steps(self) -> str | None:
        trainer, context, interval = self._trainer, self._context, self._cfg.logger.log_interval
        with (
            training_progress(context.console, start=trainer.step, total=context.steps, interval=interval) as show,
            contextlib.closing(trainer.batches(self._lost.append)) as batches,
            profiling(context, steps_done=trainer.step) as profile_step,
        ):
            watch, meter = WeightWatch(trainer), StepMeter(context)
            self._watchdog.note(f"step {trainer.step + 1}")
            for batch in batches:
                values = self._step(batch, meter)
                profile_step()
                show(trainer.step, values)
                watch.add(values)
                self.saver.after_step(is_finite="grad_norm" in values)

                stop = self._save_and_evaluate()
                if stop or trainer.step == context.steps:
                    self._finish(batch, watch, has_time=stop not in (*SIGNALS.values(), FAILED_CALLBACK))
                    return stop
                self._warn_if_slow_to_stop(values["step_seconds"])
                self._watchdog.note(f"step {trainer.step + 1}")
                del batch  # or its pixels would stay in memory while the rest of the next step's are decoded
                meter.begin()
        return None

    def _step(self, batch: Batch, meter: StepMeter) -> dict[str, float]:
        meter.got_batch()
        trainer, lost = self._trainer, self._lost + self._trainer.source.lost(self._trainer.step + 1)
        self._lost.clear()
        trainer.guard.admit(trainer.source.kept(trainer.step + 1, batch.num_examples), lost)
        for problem in lost:
            self._skip(problem)
        values = trainer.train_step(batch)
        values |= meter.end(batch, sampling_seconds=values.get("sampling_seconds", 0.0))
        if SKIPPED_STEP in values:
            detail = f"step {trainer.step} was skipped, because {trainer.guard.fault}"
            self._log.skipped(SkippedExample(each.file, each.line, "skipped step", detail) for each in batch.examples)
            self._say(f"Warning: {detail}.")
        line = self._log.training(trainer.step, values)
        trainer.source.end_step(values)
        for warning in trainer.diagnostics.warnings(trainer.step, values, batch.num_examples):
            self._say(f"Warning: {warning}.")
        self._callbacks.notify("step", trainer.step, line)
        return values

    def _save_and_evaluate(self) -> str | None:
        """Do what is due after a step, and return the reason to stop there, if there is one."""
        step = self._trainer.step
        is_last = step == self._context.steps
        stop = self._stops.signal() if is_last else self._stops.after_step(step)
        if is_last or stop or self._reason_to_end() or _is_due(step, self._cfg.checkpoint.save_interval):
            self.saver.save()
        self.saver.save_on_timer()
        if self._evaluation_is_due() and not self._callbacks.failure:
            stop = self._evaluate() or stop
        if stop not in SIGNALS.values():  # a signal leaves no time for an export
            stop = self._reason_to_end() or stop
        if stop:
            self.saver.save()
        return stop

    def _warn_if_slow_to_stop(self, step_seconds: float) -> None:
        if self._grace and self.saver.seconds and (seconds := step_seconds + self.saver.seconds) > self._grace:
            self._say(
                f"Warning: a step and a save take {seconds:.0f} seconds, and torchrun may kill its workers "
                f"{self._grace:g} seconds after a signal. The run would then resume from the checkpoint before. "
                "Raise TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or stop in time with --exit-duration-in-mins."
            )
            self._grace = None

    def _reason_to_end(self) -> str | None:
        if self._callbacks.failure:
            return FAILED_CALLBACK
        if self._trainer.step >= self._context.steps:
            return None
        if self._best.has_stalled:
            return EARLY_STOP
        return CALLBACK if self._callbacks.want_stop else None

    def _saved(self, step: int, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self._best.record()
        self._callbacks.notify("save", step, checkpoint=checkpoint)

    def _finish(self, batch: Batch, watch: WeightWatch, *, has_time: bool) -> None:
        self.saver.wait()
        if has_time and self._prunes():
            self._prune_after_last(batch)
        if reason := watch.why_unchanged():
            self._say(f"Warning: no weight has changed, because {reason}.")

    def _prunes(self) -> bool:
        return bool(self._cfg.checkpoint.most_recent_k) or self.saver.has_any_to_prune()

    def _prune_after_last(self, batch: Batch) -> None:
        """No later step will show that the last checkpoint is sound, so one more forward pass does."""
        if self._trainer.confirm_finite(batch):
            self.saver.prune()

    def _evaluation_is_due(self) -> bool:
        step = self._trainer.step
        is_last = step == self._context.steps or self._callbacks.want_stop
        return (is_last or _is_due(step, self._cfg.validation.eval_interval)) and len(self._context.data.valid) > 0

    def _evaluate(self) -> str | None:
        """Returns the signal that cut it short, if one did. A resumed run then evaluates again."""
        step = self._trainer.step
        lost: list[SkippedExample] = []
        self._watchdog.note(f"the evaluation after step {step}")
        values = evaluate(self._trainer, lost.append, should_stop=self._stops.signal)
        if values is None:
            return self._stops.signal()
        check_lost(lost, len(self._context.data.valid), self._cfg.train, which="the held-out")
        for problem in lost:
            self._skip(problem)
        line = self._log.evaluation(step, values)
        self._say(describe_evaluation(step, values))
        if (metric := self._cfg.validation.best_metric) and metric not in values:
            raise no_such_metric(metric, values)
        if self._best.add(step, values):
            self.saver.save()
            self._best.record()  # it may have been saved before it was evaluated
        self._callbacks.notify("evaluation", step, line)
        return None

    def _skip(self, problem: SkippedExample) -> None:
        self._log.skipped([problem])
        self._say(f"Skipped {problem}.")


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
