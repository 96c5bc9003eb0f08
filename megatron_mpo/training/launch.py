"""Start a run. Megatron is slow to import, so whatever can be refused without it is refused first."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.config import Config
from megatron_mpo.launcher import adopt_slurm_variables
from megatron_mpo.training.context import open_context
from megatron_mpo.versions import check_transformer_engine

if TYPE_CHECKING:
    from megatron_mpo.training.trainer import Trainer


def launch(cfg: Config) -> None:
    started = time.monotonic()
    with open_trainer(cfg) as trainer:
        from megatron_mpo.training.loop import train_and_export

        train_and_export(trainer, started=started)


@contextlib.contextmanager
def open_trainer(cfg: Config) -> Iterator["Trainer"]:
    """Join the ranks, check the data, and build the models and the optimizer, resumed if the options say so."""
    adopt_slurm_variables()
    with open_context(cfg, Platform.detect()) as context:
        if context.config.spec.transformer_engine:
            check_transformer_engine()
        prepare_megatron(context.config.platform)
        from megatron_mpo.parallel.groups import model_parallel
        from megatron_mpo.training import checkpointing
        from megatron_mpo.training.gpu_kernels import gpu_kernels
        from megatron_mpo.training.online.opening import generating
        from megatron_mpo.training.trainer import Trainer

        spec = context.config.spec
        with model_parallel(spec.layout, seed=cfg.train.seed, timeout=context.timeout), gpu_kernels(context):
            trainer = Trainer(context)
            if context.weights.resume_from:
                checkpointing.restore(trainer, context.weights.resume_from)
                if change := checkpointing.change_of_rate(trainer, context.weights.resume_from):
                    context.console.say(f"Warning: {change}.")
            with generating(trainer):
                yield trainer
