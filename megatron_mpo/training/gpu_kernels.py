"""Set up the GPU kernels that a run's options choose, and test them before it relies on them."""

import contextlib
from collections.abc import Iterator

from megatron_mpo.compat import cuda
from megatron_mpo.errors import UserError
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.self_tests import run_self_tests


@contextlib.contextmanager
def gpu_kernels(context: TrainContext) -> Iterator[None]:
    """Every rank must enter this. On a CPU it does nothing."""
    spec = context.config.spec
    with contextlib.ExitStack() as stack:
        if spec.platform.is_gpu:
            stack.enter_context(_first_that_passes(context))
        if tokens := spec.tuning.tp_comm_overlap_tokens:
            shape = {"tokens": tokens // spec.layout.context, "hidden": spec.arch.hidden, "ranks": spec.layout.tensor}
            stack.enter_context(cuda.tensor_overlap_buffers(**shape, fp8=spec.precision == "fp8"))
        yield


def _first_that_passes(context: TrainContext) -> contextlib.ExitStack:
    """A flash attention that was chosen only because it is installed gives way to torch's own if it fails."""
    chosen = context.config.spec.tuning.flash_attention
    try:
        return _tested(context, chosen)
    except UserError as error:
        if chosen == "FA2" or context.config.cfg.performance.flash_attention_impl:
            raise
        context.console.say(f"Warning: this run uses FA2 in place of {chosen}. {error}")
        return _tested(context, "FA2")


def _tested(context: TrainContext, flash_attention: str) -> contextlib.ExitStack:
    """Activate `flash_attention` until the result is closed, and test the kernels of each of the run's models."""
    with contextlib.ExitStack() as stack:
        with context.world.sync_errors("Loading flash attention"):
            stack.enter_context(cuda.flash_attention(flash_attention))
        for spec in filter(None, (context.config.spec, context.config.teacher)):
            with context.world.sync_errors("Testing the kernels"):
                run_self_tests(spec)
        return stack.pop_all()
