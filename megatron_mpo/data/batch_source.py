"""Where the examples of each training step come from."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.dataset import Dataset
from megatron_mpo.records import Example


class BatchSource(ABC):
    """Gives every rank the same examples for a step. Each example knows its origin, for messages."""

    is_known_ahead = True  # whether a step's examples may be asked for before the step before it has trained

    @abstractmethod
    def next(self, step: int) -> list[Example]:
        """The global batch of `step`, which counts from 1."""

    def lost(self, step: int) -> list[SkippedExample]:
        """The examples that `next` leaves out of `step`, because they have gone bad since the run began."""
        return []

    def kept(self, step: int, loaded: int) -> int:
        """How many of the files' examples `step` has read without fault, given that its batch has `loaded`."""
        return loaded

    def review(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """See the metrics of `step` before it changes the weights, and return the source's own. It may stop the run."""
        return {}

    def end_step(self, metrics: Mapping[str, float]) -> None:  # noqa: B027
        """See the metrics of a step that has been taken or skipped."""

    def check_result(self) -> None:  # noqa: B027
        """Raise `UserError` on all ranks if the run, which has ended, has learned nothing from this source."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint's manifest must hold, beside the step, for a resumed run to get the same batches."""

    def files(self) -> dict[str, bytes]:
        """What else a checkpoint must hold for that, by file name."""
        return {}


class FileBatchSource(BatchSource):
    """Iterates over a dataset, epoch after epoch.

    An epoch's last batch may be short. With no `seed`, nothing is shuffled.
    """

    def __init__(self, dataset: Dataset, *, batch_size: int, seed: int | None, pairs_per_prompt: int = 1) -> None:
        self.dataset, self._batch_size = dataset, batch_size
        self._epoch_order = functools.partial(dataset.epoch_order, seed=seed, pairs_per_prompt=pairs_per_prompt)
        self.steps_per_epoch = math.ceil(len(dataset) / batch_size)
        self._epoch, self._order = -1, dataset.indices

    def next(self, step: int) -> list[Example]:
        return self.dataset.examples(self.indices(step))

    def indices(self, step: int) -> np.ndarray:
        """The catalog's indices of the examples of `step`."""
        return self.dataset.usable(self._places(step))

    def lost(self, step: int) -> list[SkippedExample]:
        if not len(self.dataset.lost):
            return []
        places = self._places(step)
        return list(map(self.dataset.catalog.problem, places[np.isin(places, self.dataset.lost)].tolist()))

    def _places(self, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._epoch_order(epoch)
        return self._order[step_in_epoch * self._batch_size :][: self._batch_size]

    def state_dict(self) -> dict[str, Any]:
        return {"data": self.dataset.fingerprint}

    def can_resume(self, manifest: Mapping[str, Any]) -> bool:
        """Whether this source continues the one whose `state_dict` is in `manifest`."""
        return manifest["data"] == self.dataset.fingerprint
