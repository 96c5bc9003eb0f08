"""The training loop: step, log, save, evaluate, and at the end export."""

import contextlib

from megatron_mpo.data.cache.catalog import Problem
from megatron_mpo.data.loader import Batch
from megatron_mpo.errors import NoBatch
from megatron_mpo.training.batches import load_batches
from megatron_mpo.training.evaluation import evaluate
from megatron_mpo.training.exporting import export_results
from megatron_mpo.training.guards import check_lost
from megatron_mpo.training.logging.metrics import RunLog, open_log
from megatron_mpo.training.logging.progress import describe_evaluation, training_progress
from megatron_mpo.training.measuring import StepMeter, profiling
from megatron_mpo.training.preflight import EXPORTS
from megatron_mpo.training.saving import Saver
from megatron_mpo.training.stopping import SIGNALS, StopRequests
from megatron_mpo.training.trainer import SKIPPED_STEP, Trainer
from megatron_mpo.training.weight_watch import WeightWatch


def train_and_export(trainer: Trainer, *, started: float) -> None:
    """`started` is when the run began, by `time.monotonic`."""
    context = trainer.context
    cfg, console = context.config.cfg, context.console
    stops = StopRequests(cfg, context.world, started=started)
    with open_log(context.config, context.world, step=trainer.step) as log:
        log.skipped(context.data.left_out(cfg.dataset))
        with stops.catching_signals(), Saver(trainer) as saver:
            stopped_by = _Loop(trainer, log, saver, stops).run()
    if skipped := trainer.guard.summary():
        console.say(skipped)
    if stopped_by:
        waits = any(getattr(cfg.checkpoint, name) for name in EXPORTS)
        later = ", and the export waits for the last step" if waits else ""
        advice = f"Resume with --load {cfg.checkpoint.save}{later}"
        if not cfg.checkpoint.save_optim:
            advice = "The weights are saved, but with --no-save-optim the run cannot resume"
        console.say(f"Stopped by {stopped_by}. {advice}.")
        return
    for line in export_results(trainer):
        console.say(line)


class _Loop:
    def __init__(self, trainer: Trainer, log: RunLog, saver: Saver, stops: StopRequests) -> None:
        self._trainer, self._log, self._saver, self._stops = trainer, log, saver, stops
        self._context, self._cfg = trainer.context, trainer.context.config.cfg
        self._say, self._watchdog = trainer.context.console.say, trainer.context.world.watchdog
        self._lost: list[Problem] = []  # from the step that is being loaded

    def run(self) -> str | None:
        """Take the steps that are left. Returns what stopped the run before its end, if anything did."""
        step = self._trainer.step
        if step >= self._context.steps:
            self._say(f"The checkpoint is at step {step}, so there is nothing left to train.")
        owes_evaluation = self._evaluation_is_due() and self._log.lacks_evaluation if step else False
        if (owes_evaluation or (step == 0 and self._cfg.validation.eval_at_start)) and (stop := self._evaluate()):
            return stop
        if step == self._context.steps and self._cfg.checkpoint.most_recent_k:  # an earlier attempt may have failed it
            (batch,) = load_batches(self._context, [self._trainer.source.next(step)], self._skip)
            self._prune_after_last(batch)
        try:
            return self._take_steps()
        except NoBatch:  # the steps so far need not be lost
            self._saver.save()
            raise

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
                self._saver.after_step(is_finite="grad_norm" in values)

                is_last = trainer.step == context.steps
                stop = None if is_last else self._stops.after_step(trainer.step)
                if is_last or stop or _is_due(trainer.step, self._cfg.checkpoint.save_interval):
                    self._saver.save()
                if self._evaluation_is_due() and (signal := self._evaluate()):
                    self._saver.save()
                    stop = signal
                if is_last or stop:
                    self._finish(batch, watch, has_time=stop not in SIGNALS.values())
                    return stop
                self._watchdog.note(f"step {trainer.step + 1}")
                del batch  # or its pixels would stay in memory while the rest of the next step's are decoded
                meter.begin()
        return None

    def _step(self, batch: Batch, meter: StepMeter) -> dict[str, float]:
        meter.got_batch()
        trainer, lost = self._trainer, self._lost + self._trainer.source.lost(self._trainer.step + 1)
        self._lost.clear()
        trainer.guard.admit(batch.num_examples, lost)
        for problem in lost:
            self._skip(problem)
        values = trainer.train_step(batch) | meter.end(batch)
        if SKIPPED_STEP in values:
            detail = f"step {trainer.step} was skipped, because {trainer.guard.fault}"
            self._log.skipped(Problem(each.file, each.line, "skipped step", detail) for each in batch.examples)
            self._say(f"Warning: {detail}.")
        self._log.training(trainer.step, values)
        return values

    def _finish(self, batch: Batch, watch: WeightWatch, *, has_time: bool) -> None:
        self._saver.wait()
        if has_time and self._cfg.checkpoint.most_recent_k:
            self._prune_after_last(batch)
        if reason := watch.why_unchanged():
            self._say(f"Warning: no weight has changed, because {reason}.")

    def _prune_after_last(self, batch: Batch) -> None:
        """No later step will show that the last checkpoint is sound, so one more forward pass does."""
        if self._trainer.confirm_finite(batch):
            self._saver.prune()

    def _evaluation_is_due(self) -> bool:
        step = self._trainer.step
        is_time = step == self._context.steps or _is_due(step, self._cfg.validation.eval_interval)
        return is_time and len(self._context.data.valid) > 0

    def _evaluate(self) -> str | None:
        """Returns the signal that cut it short, if one did. A resumed run then evaluates again."""
        step = self._trainer.step
        lost: list[Problem] = []
        self._watchdog.note(f"the evaluation after step {step}")
        values = evaluate(self._trainer, lost.append, should_stop=self._stops.signal)
        if values is None:
            return self._stops.signal()
        check_lost(lost, len(self._context.data.valid), self._cfg.train, which="the held-out")
        for problem in lost:
            self._skip(problem)
        self._log.evaluation(step, values)
        self._say(describe_evaluation(step, values))
        return None

    def _skip(self, problem: Problem) -> None:
        self._log.skipped([problem])
        self._say(f"Skipped {problem}.")


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
