"""Give a trainer its sampler, and an online run its source of examples."""

import contextlib
from collections.abc import Iterator

import numpy as np

from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError
from megatron_mpo.generation.rewards.weighted import Rewards
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.online.groups import prompt_at
from megatron_mpo.training.online.local_sampler import LocalSampler
from megatron_mpo.training.online.source import OnlineBatchSource
from megatron_mpo.training.trainer import Trainer


@contextlib.contextmanager
def generating(trainer: Trainer) -> Iterator[None]:
    """Within the block, `trainer` can generate if its options ask for that."""
    config = trainer.context.config
    if not config.generates:
        yield
        return
    _check_prompts(trainer.context)
    with contextlib.closing(LocalSampler(trainer)) as sampler:
        trainer.sampler = sampler
        if config.cfg.online.on_policy:
            trainer.source = OnlineBatchSource(trainer, sampler)
        yield


def _check_prompts(context: TrainContext) -> None:
    """Refuse now what would stop the run at some later step: a missing ground truth, or a bad prompt for a teacher."""
    cfg, data, world = context.config.cfg, context.data, context.world
    with world.sync_errors("Checking the prompts"):
        rewards, has_teacher = Rewards.of(cfg.generation), cfg.online.on_policy and context.config.teacher
        trained = data.train.usable(data.train.indices) if cfg.online.on_policy else data.train.indices[:0]
        indices = np.union1d(trained, data.valid.indices) if rewards.reads_truth or has_teacher else trained[:0]
        for index in indices[world.rank :: world.size].tolist():
            try:
                prompt = prompt_at(context, index)
                if has_teacher and (theirs := prompt.reader.teachers_prompt(prompt.columns)):
                    context.preprocessor(theirs)
            except BadExample as fault:
                raise UserError(f"{data.catalog.problem(index, fault)}. Fix the example.") from None
            rewards.check(prompt.for_rewards, prompt.origin)
