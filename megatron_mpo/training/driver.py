"""The training loop. It calls a source, an engine, the guards and the hooks, and none of them calls it."""

import contextlib
from collections.abc import Callable, Sequence

from megatron_mpo.data.batch_source import BatchSource, Work
from megatron_mpo.engine import Engine
from megatron_mpo.training.guards import Guards
from megatron_mpo.training.state import Hook, RunState, StopPolicy


def drive(
    state: RunState,
    source: BatchSource,
    engine: Engine,
    guards: Guards,
    hooks: Sequence[Hook],
    stops: StopPolicy,
    save_on_stop: Callable[[], None],
) -> None:
    """Take the steps that are left, or those until `state.stop` is set. However that ends, save the last good one."""
    work = None
    with stops.catching_errors(), contextlib.ExitStack() as running:
        for hook in hooks:
            hook.before_steps()
        for hook in hooks:
            running.enter_context(hook.running())
        steps = running.enter_context(contextlib.closing(source.steps(range(state.step + 1, state.steps + 1))))
        while not state.is_ending:
            work = None  # or its pixels would stay in memory while the rest of the next step's are decoded
            for hook in hooks:
                hook.before_step()
            work = next(steps)
            metrics = take_step(work, engine, guards)
            state.step = work.step  # only now, so a step that fails leaves nothing to undo
            source.end_step(work)
            for hook in hooks:
                hook.after_step(work, metrics)
    if not state.error:
        with stops.catching_errors():
            save_on_stop()
            for hook in reversed(hooks):
                hook.after_steps(work)
    if state.error:  # also that of a save which was still under way, and kept the last step's from starting
        save_on_stop()
    stops.finish()


def take_step(work: Work, engine: Engine, guards: Guards) -> dict[str, float]:
    """Update the weights, unless the guards skip the step or stop the run. Returns the same metrics on all ranks."""
    guards.admit(work)
    metrics = dict(work.metrics)
    if work.batch.num_examples:  # or else their media have become unreadable, or an online run has sampled no pair
        output = engine.forward_backward(work.batch, step=work.step)
        metrics = output.metrics | metrics
        if fault := guards.judge(work, output):
            metrics |= guards.skip(work.step, fault)
        elif (norm := engine.optim_step(work.step, output)) is None:
            metrics |= guards.skip(work.step, "the gradient is not finite")
        else:
            metrics["grad_norm"] = norm
    guards.end_step(work, metrics)
    return metrics | engine.learning_rates(work.step)
