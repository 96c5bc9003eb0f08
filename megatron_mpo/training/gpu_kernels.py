"""Set up the GPU kernels that a run's options choose, and test them before it relies on them."""

import contextlib
import itertools
from collections.abc import Iterator

from megatron_mpo.compat.platform import tensor_overlap_buffers
from megatron_mpo.errors import UserError
from megatron_mpo.kernels.flash import flash_attention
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
            stack.enter_context(tensor_overlap_buffers(**shape, fp8=spec.precision == "fp8"))
        yield


def _first_that_passes(context: TrainContext) -> contextlib.ExitStack:
    """A flash attention that was chosen only because it is installed gives way to the next if it fails."""
    asked_for = context.config.cfg.performance.flash_attention_impl
    names = context.world.broadcast([asked_for] if asked_for else list(context.config.platform.flash_attentions))
    for name, successor in itertools.pairwise(names):
        try:
            return _tested(context, name)
        except UserError as error:
            context.console.say(f"Warning: this run tries {successor} in place of {name}. {error}")
    return _tested(context, names[-1])


def _tested(context: TrainContext, name: str) -> contextlib.ExitStack:
    """Activate the flash attention `name` until the result is closed, and test each model's kernels."""
    with contextlib.ExitStack() as stack:
        with context.world.sync_errors("Loading flash attention"):
            stack.enter_context(flash_attention(name))
        for spec in filter(None, (context.config.spec, context.config.teacher)):
            with context.world.sync_errors("Testing the kernels"):
                run_self_tests(spec)
        return stack.pop_all()
