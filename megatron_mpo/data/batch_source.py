"""Where the work of each training step comes from."""

import contextlib
import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_mpo.checkpoint.stateful import Stateful
from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.dataset import Dataset
from megatron_mpo.records import Example

OnSkip = Callable[[SkippedExample], None]
"""Called for each example whose media have become unreadable since they were checked, under --on-bad-row skip."""
LoadBatches = Callable[[Iterable[list[Example]], OnSkip], Generator[Batch, None, None]]
"""Packs each list of examples into this rank's micro-batches."""


class BatchOrder:
    """The examples of each step, epoch after epoch. An epoch's last batch may be short. No `seed` means no shuffle."""

    def __init__(self, dataset: Dataset, *, batch_size: int, seed: int | None, pairs_per_prompt: int = 1) -> None:
        self.dataset, self.batch_size = dataset, batch_size
        self._epoch_order = functools.partial(dataset.epoch_order, seed=seed, pairs_per_prompt=pairs_per_prompt)
        self.steps_per_epoch = math.ceil(len(dataset) / batch_size)
        self._epoch, self._order = -1, dataset.indices

    def examples(self, step: int) -> list[Example]:
        """The global batch of `step`, which counts from 1."""
        return self.dataset.examples(self.indices(step))

    def indices(self, step: int) -> np.ndarray:
        """The catalog's indices of the examples of `step`."""
        return self.dataset.usable(self._places(step))

    def lost(self, step: int) -> list[SkippedExample]:
        """The examples that are left out of `step`, because they have gone bad since the run began."""
        if not len(self.dataset.lost):
            return []
        places = self._places(step)
        return list(map(self.dataset.catalog.problem, places[np.isin(places, self.dataset.lost)].tolist()))

    def _places(self, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._epoch_order(epoch)
        return self._order[step_in_epoch * self.batch_size :][: self.batch_size]


@dataclass(frozen=True)
class Work:
    """One step's batch, and what the guards and the log need to know of where it came from."""

    step: int  # from 1
    batch: Batch
    lost: list[SkippedExample]  # the files' examples that have gone bad since they were checked
    kept: int  # how many others the step has read
    wait_seconds: float = 0.0  # for the loader
    metrics: dict[str, float] = field(default_factory=dict)  # the source's own
    is_fresh: bool = False  # whether it was sampled, and the policy has not trained on any of its round


class BatchSource(Stateful, ABC):
    """Gives every rank the same work. It may read ahead, so its state follows `end_step`, and not what it has read."""

    @abstractmethod
    def steps(self, steps: range) -> Generator[Work, None, None]:
        """The work of each of these steps."""

    @abstractmethod
    def examples_of_last(self, step: int) -> list[Example]:
        """The examples of the step that a resumed run has finished with, if they can still be had."""

    def end_step(self, work: Work) -> None:
        """Note that a step has been taken or skipped."""


class FileSource(BatchSource):
    """The examples of the user's files. A step's media are decoded while the step before runs."""

    def __init__(self, order: BatchOrder, load: LoadBatches) -> None:
        self._order, self._load = order, load

    def steps(self, steps: range) -> Generator[Work, None, None]:
        unreadable: list[SkippedExample] = []
        with contextlib.closing(self._load(map(self._order.examples, steps), unreadable.append)) as batches:
            for step in steps:
                began = time.perf_counter()
                batch = next(batches)
                lost = unreadable + self._order.lost(step)
                unreadable.clear()
                yield Work(step, batch, lost, batch.num_examples, time.perf_counter() - began)
                del batch  # or its pixels would stay in memory while the rest of the next step's are decoded

    def examples_of_last(self, step: int) -> list[Example]:
        return self._order.examples(step)

    def state_dict(self) -> dict[str, Any]:
        return {"data": self._order.dataset.fingerprint}
