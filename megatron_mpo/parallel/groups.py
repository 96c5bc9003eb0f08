"""Megatron's process groups for a layout."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

from megatron.core import parallel_state, tensor_parallel

from megatron_mpo.parallel.layout import Layout


@contextlib.contextmanager
def model_parallel(layout: Layout, *, seed: int, timeout: timedelta) -> Iterator[None]:
    parallel_state.destroy_model_parallel()  # what an earlier run left, if it was interrupted in the call below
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
    finally:
        parallel_state.destroy_model_parallel()
