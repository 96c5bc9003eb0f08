"""Give a trainer its sampler, and an online run its source of examples."""

import contextlib
from collections.abc import Iterator

from megatron_mpo.generation.client import Server
from megatron_mpo.generation.prompts import announce_skipped, check_prompts
from megatron_mpo.training.online.local_sampler import LocalSampler
from megatron_mpo.training.online.sampler import Sampler
from megatron_mpo.training.online.server_sampler import ServerSampler
from megatron_mpo.training.online.source import OnlineBatchSource
from megatron_mpo.training.trainer import Trainer


@contextlib.contextmanager
def generating(trainer: Trainer) -> Iterator[None]:
    """Within the block, `trainer` can generate if its options ask for that."""
    config = trainer.context.config
    if not config.generates:
        yield
        return
    context, world = trainer.context, trainer.context.world
    with world.sync_errors("Checking the prompts"):
        own = check_prompts(context.data, config.cfg, context.preprocessor, share=slice(world.rank, None, world.size))
    announce_skipped(world.all_gather(own), config.cfg.dataset, context.console.say)
    with contextlib.closing(_open_sampler(trainer)) as sampler:
        trainer.sampler = sampler
        if config.cfg.online.on_policy:
            trainer.source = OnlineBatchSource(trainer, sampler)
        yield


def _open_sampler(trainer: Trainer) -> Sampler:
    server = Server.of(trainer.context.config.cfg)
    return ServerSampler(trainer, server) if server else LocalSampler(trainer)
