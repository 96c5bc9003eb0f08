"""An estimate as lines of text."""

import math
from collections.abc import Iterator

from megatron_mpo.config.gpus import GIB, GPUS, Gpu
from megatron_mpo.jobs.plan.estimate import Estimate

_MILLION = 10**6


def describe(estimate: Estimate, gpu: Gpu, gpu_gib: float) -> Iterator[str]:
    yield from _time_and_cost(estimate)
    yield f"Pipeline bubble: {estimate.step_times(gpu)[0].bubble:.0%} of a step"
    yield from _memory(estimate)
    if estimate.sampler:
        yield f"To sample without --server, each rank needs {estimate.sampler / GIB:.1f} GiB in place of activations."
    verdict = "fits" if estimate.fits(gpu_gib) else "does not fit"
    yield f"It {verdict}: {estimate.needed / GIB:.1f} GiB with reserves, on GPUs of {gpu_gib:g} GiB"


def seconds_a_step(estimate: Estimate, gpu: Gpu) -> str:
    return _range(*(time.seconds for time in estimate.step_times(gpu)))


def _time_and_cost(estimate: Estimate) -> Iterator[str]:
    options, examples = estimate.config.cfg.train, estimate.workload.examples
    if options.train_iters or examples:
        in_an_epoch = math.ceil((examples or 0) / options.global_batch_size)
        steps = options.train_iters or math.ceil((options.epochs or 1) * in_an_epoch)
        length = f"for {steps:,} steps"
    else:
        steps, length = round(_MILLION / options.global_batch_size), "for a million examples"
    yield f"Modelled time, with {estimate.config.spec.tuning.flash_attention}, from {estimate.workload.origin}:"
    yield f"{'GPU':>9}{'seconds a step':>20}{f'GPU-hours {length}':>36}"
    for name, gpu in GPUS.items():
        seconds = [time.seconds for time in estimate.step_times(gpu)]
        hours = (each * steps * estimate.config.spec.layout.world / 3600 for each in seconds)
        remark = "" if estimate.fits(gpu.memory_gib) else f"  (it needs more than this GPU's {gpu.memory_gib:g} GiB)"
        yield f"{name:>9}{_range(*seconds):>20}{_range(*hours):>36}{remark}"
    if estimate.config.cfg.online.on_policy:
        yield "Sampling the responses is not in these times."


def _memory(estimate: Estimate) -> Iterator[str]:
    spec, tokens = estimate.config.spec, estimate.config.cfg.dataset.seq_length
    yield f"Estimates in GiB for each rank, in {spec.precision}, with a full micro-batch of {tokens:,} tokens:"
    names = ("weights", "gradients", "optimizer", "reference", "activations", "total")
    yield f"{'ranks':>9}{'parameters':>16}" + "".join(f"{name:>13}" for name in names)
    per_stage = spec.layout.world // spec.layout.pipeline
    for number, rank in enumerate(estimate.ranks):
        label = f"{number * per_stage}-{(number + 1) * per_stage - 1}" if per_stage > 1 else str(number)
        yield f"{label:>9}{rank.parameters:>16,}" + "".join(f"{getattr(rank, name) / GIB:>13.1f}" for name in names)


def _range(low: float, high: float) -> str:
    """Both ends to two significant figures."""
    return " to ".join(f"{float(f'{each:.2g}'):,g}" for each in (low, high))
