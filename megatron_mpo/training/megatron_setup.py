"""Import Megatron, which is slow, and set up its process groups and the kernels."""

import contextlib
from collections.abc import Iterator

from megatron_mpo.compat import prepare_megatron
from megatron_mpo.training.context import TrainContext
from megatron_mpo.versions import check_transformer_engine


@contextlib.contextmanager
def with_megatron(context: TrainContext) -> Iterator[None]:
    """Within the block, the modules that need Megatron can be imported, and models can be built and run."""
    config = context.config
    if config.spec.transformer_engine:
        check_transformer_engine()
    prepare_megatron(config.platform)
    from megatron_mpo.parallel.groups import model_parallel
    from megatron_mpo.training.gpu_kernels import gpu_kernels

    with model_parallel(config.spec.layout, seed=config.cfg.train.seed, timeout=context.timeout), gpu_kernels(context):
        yield
