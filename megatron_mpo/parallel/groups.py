"""Megatron's process groups for a layout."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from datetime import timedelta

from megatron.core import parallel_state, tensor_parallel

from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.parallel.world import can_shut_down_alone

_JOBS = itertools.count()  # of this process


@contextlib.contextmanager
def model_parallel(layout: ParallelDims, *, seed: int, timeout: timedelta) -> Iterator[None]:
    if next(_JOBS):
        parallel_state.destroy_model_parallel()  # an earlier job may have failed, and left its groups
        gc.collect()  # DDP's hooks tie its models into cycles
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.virtual if layout.virtual > 1 else None,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=layout.expert_tensor,
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
    )
    try:
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        yield
    except BaseException:
        if can_shut_down_alone():
            parallel_state.destroy_model_parallel()
        raise
    parallel_state.destroy_model_parallel()
