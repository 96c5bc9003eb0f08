"""Take a run's steps one at a time, with no hooks, to measure them or to look inside one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.data.batch_source import BatchSource, Work
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.jobs.train import RunContext, build_source, open_engine, open_sampler
from megatron_mpo.training import driver
from megatron_mpo.training.guards import Guards


class Stepper:
    """A new run on the Megatron engine."""

    def __init__(self, context: RunContext, engine: Any, source: BatchSource) -> None:
        self.context, self.engine, self.source, self.policy, self.step = context, engine, source, engine.policy, 0
        self._guards = Guards(context.config.cfg.train, context.config.cfg.online)
        self.work: Work | None = None  # the source's latest

    def batches(self) -> Iterator[Batch]:
        with contextlib.closing(self.source.steps(range(self.step + 1, self.context.steps + 1))) as steps:
            for work in steps:
                self.work = work
                yield work.batch

    def train_step(self, batch: Batch) -> dict[str, float]:
        """`batch` is the latest of `batches`, or any other."""
        work = self.work
        if not work or work.batch is not batch:
            work = Work(self.step + 1, batch, [], batch.num_examples)
        metrics = driver.take_step(work, self.engine, self._guards)
        self.step += 1
        return metrics


@contextlib.contextmanager
def open_stepper(cfg: Config) -> Iterator[Stepper]:
    with open_engine(cfg) as (context, engine), open_sampler(context, engine) as sampler:
        yield Stepper(context, engine, build_source(context, engine, sampler))
