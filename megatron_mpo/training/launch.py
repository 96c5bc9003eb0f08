"""Start a run. Megatron is slow to import, so whatever can be refused without it is refused first."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.parallel.signals import raise_for_signal
from megatron_mpo.parallel.watchdog import is_lost_connection
from megatron_mpo.slurm import adopt_slurm_variables
from megatron_mpo.training import run_folder
from megatron_mpo.training.callbacks import Callback, Result
from megatron_mpo.training.context import TrainContext, open_context
from megatron_mpo.training.held_out_set import HeldOutSet
from megatron_mpo.training.logging.metrics import FAILURE
from megatron_mpo.training.megatron_setup import with_megatron
from megatron_mpo.training.metric_names import check_best_metric

if TYPE_CHECKING:
    from megatron_mpo.training.trainer import Trainer


def launch(cfg: Config, callbacks: Sequence[Callback] = ()) -> Result:
    started = time.monotonic()
    check_best_metric(cfg)
    with open_trainer(cfg) as trainer, _recording_failure(trainer.context):
        from megatron_mpo.training.loop import train_and_export

        result = train_and_export(trainer, started=started, callbacks=callbacks)
    raise_for_signal(result.stopped_by)
    if not trainer.context.is_save_temporary:
        return result
    _remove_run_folder(trainer.context)
    return dataclasses.replace(result, checkpoint=None, best_checkpoint=None)


@contextlib.contextmanager
def _recording_failure(context: TrainContext) -> Iterator[None]:
    """A rank that has only lost the others records nothing, since a signal or a crashed node may be the cause."""
    try:
        yield
    except Exception as error:
        if (run := context.config.cfg.checkpoint.save) and not is_lost_connection(error):
            with contextlib.suppress(OSError):  # the run's own error is the one to show
                Path(run, FAILURE).write_text(f"{error}\n", encoding="utf-8", errors="replace")
        raise


def _remove_run_folder(context: TrainContext) -> None:
    run = Path(str(context.config.cfg.checkpoint.save))
    try:
        if context.world.is_main:
            run_folder.remove(run)
    except OSError as error:
        context.console.say(f"The export is whole. {run} stays, and the run no longer needs it: {error.strerror}.")


@contextlib.contextmanager
def open_trainer(cfg: Config) -> Iterator["Trainer"]:
    """Join the ranks, check the data, and build the models and the optimizer, resumed if the options say so."""
    adopt_slurm_variables()
    with open_context(cfg, Platform.detect()) as context:
        if cfg.validation.best_metric:
            sources = HeldOutSet(context).by_source()
            check_best_metric(cfg, [name for name, indices in sources.items() if indices and len(sources) > 1])
        with with_megatron(context):
            from megatron_mpo.training import checkpointing, unrounded
            from megatron_mpo.training.online.opening import generating
            from megatron_mpo.training.trainer import Trainer

            trainer = Trainer(context)
            if context.weights.resume_from:
                checkpointing.restore(trainer, context.weights.resume_from)
                if change := checkpointing.change_of_rate(trainer, context.weights.resume_from):
                    context.console.say(f"Warning: {change}.")
            else:
                unrounded.load_master_weights(trainer, context.weights.initial.store)
            with generating(trainer):
                yield trainer
