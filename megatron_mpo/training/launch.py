"""Start a run. Megatron is slow to import, so whatever can be refused without it is refused first."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_mpo.compat import Platform, cuda, prepare_megatron
from megatron_mpo.config import Config
from megatron_mpo.launcher import adopt_slurm_variables
from megatron_mpo.training.context import TrainContext, open_context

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
        prepare_megatron(context.config.platform)
        from megatron_mpo.parallel.groups import model_parallel
        from megatron_mpo.training import checkpointing
        from megatron_mpo.training.trainer import Trainer

        spec = context.config.spec
        with model_parallel(spec.layout, seed=cfg.train.seed, timeout=context.timeout), _gpu_kernels(context):
            trainer = Trainer(context)
            if context.weights.resume_from:
                checkpointing.restore(trainer, context.weights.resume_from)
                if change := checkpointing.change_of_rate(trainer, context.weights.resume_from):
                    context.console.say(f"Warning: {change}.")
            yield trainer


@contextlib.contextmanager
def _gpu_kernels(context: TrainContext) -> Iterator[None]:
    """On a GPU, set up the kernels that the options choose, and test them."""
    from megatron_mpo.training.self_tests import run_self_tests

    spec = context.config.spec
    with contextlib.ExitStack() as stack:
        if spec.platform.is_gpu:
            with context.world.sync_errors("Loading flash attention"):
                stack.enter_context(cuda.flash_attention(spec.tuning.flash_attention))
            with context.world.sync_errors("Testing the kernels"):
                run_self_tests(spec)
        if tokens := spec.tuning.tp_comm_overlap_tokens:
            shape = {"tokens": tokens // spec.layout.context, "hidden": spec.arch.hidden, "ranks": spec.layout.tensor}
            stack.enter_context(cuda.tensor_overlap_buffers(**shape, fp8=spec.precision == "fp8"))
        yield
