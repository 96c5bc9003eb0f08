"""From a step's rows to this rank's packs. Threads decode the next step's media while this one trains."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.config import Config
from megatron_mpo.data.catalog import Problem
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, Dataset, bad_rows_error
from megatron_mpo.data.encoder import Encoder
from megatron_mpo.data.index import worker_count
from megatron_mpo.data.limits import BadRow
from megatron_mpo.data.packing import collate, image_tokens, item_rows, plan_packs
from megatron_mpo.data.parts import Item
from megatron_mpo.data.rollouts import pack_rollouts
from megatron_mpo.parallel.layout import Layout
from megatron_mpo.parallel.world import World
from megatron_mpo.records import EncodedSample, Grid, Media, PackedBatch, Wanted


@dataclass(frozen=True)
class Seat:
    """What this rank needs of a step, and in what form."""

    layout: Layout
    data_rank: int
    context_rank: int
    has_tower: bool
    row_multiple: int
    dtype: torch.dtype
    wanted: Wanted


@dataclass(frozen=True)
class Batch:
    """One step. The counts are over all ranks."""

    packs: list[PackedBatch]
    teacher_packs: list[PackedBatch]  # the same items after their teachers' prompts; none where no item has one
    pack_rows: list[list[int]]  # the catalog's rows in each of this rank's packs
    items: int
    tokens: int
    filled_packs: int


_Decoding = list[tuple[int, Future[Tensor]]]
"""A pack's media on their way, each with the catalog's row that it belongs to."""


@dataclass(frozen=True)
class _Started:
    rows: np.ndarray
    batch: Future[tuple[Batch, list[_Decoding]]]


class Loader:
    """All ranks ask for the same steps. A file that has gone bad on any of them stops, or is skipped by, all."""

    def __init__(
        self, cfg: Config, encoder: Encoder, seat: Seat, world: World, *, on_skip: Callable[[Problem], None]
    ) -> None:
        self._cfg, self._encoder, self._seat, self._world, self._on_skip = cfg, encoder, seat, world, on_skip

    def load(self, dataset: Dataset, steps: Iterable[np.ndarray]) -> Generator[Batch, None, None]:
        pool = ThreadPoolExecutor(worker_count(self._cfg.dataset), "decode")
        try:
            started = (self._start(pool, dataset, rows) for rows in steps)
            current = next(started, None)
            while current is not None:
                batch = self._finish(pool, dataset, current)
                current = next(started, None)
                yield batch
        finally:
            pool.shutdown(cancel_futures=True)

    def _start(self, pool: ThreadPoolExecutor, dataset: Dataset, rows: np.ndarray) -> _Started:
        return _Started(rows, pool.submit(self._lay_out, pool, dataset, rows))

    def _lay_out(self, pool: ThreadPoolExecutor, dataset: Dataset, rows: np.ndarray) -> tuple[Batch, list[_Decoding]]:
        """The packs without pixels, and the media of each, the teacher's last."""
        seat, lengths = self._seat, dataset.lengths(rows).tolist()
        plan = plan_packs(
            lengths,
            ranks=seat.layout.data,
            capacity=self._cfg.dataset.seq_length,
            max_items=self._cfg.train.micro_batch_size,
            multiple=seat.layout.pack_multiple,
        )
        pack_rows = [rows[places].tolist() for places in plan[seat.data_rank]]
        items = [[dataset.item(row) for row in mine] for mine in pack_rows]
        # Padding then computes just what a real row does, and so adds nothing to any range that is calibrated.
        filler = int(dataset.item(int(rows[0]))[0].prompt[0]) if len(rows) else 0
        laid = self._packs(pool, pack_rows, items, filler)
        if any(item[0].teacher for of_pack in items for item in of_pack):
            theirs = [[tuple(map(_as_the_teacher_sees, item)) for item in of_pack] for of_pack in items]
            laid += self._packs(pool, pack_rows, theirs, filler)
        packs, filled = [pack for pack, _ in laid], sum(map(bool, itertools.chain.from_iterable(plan)))
        batch = Batch(packs[: len(items)], packs[len(items) :], pack_rows, len(rows), sum(lengths), filled_packs=filled)
        return batch, [decoding for _, decoding in laid]

    def _packs(
        self, pool: ThreadPoolExecutor, pack_rows: list[list[int]], items: list[list[Item]], filler: int
    ) -> list[tuple[PackedBatch, _Decoding]]:
        seat, merge, multiple = self._seat, self._encoder.merge, self._seat.row_multiple
        if seat.layout.pipeline > 1:
            # Stages that tell each other each pack's shape wait for their GPUs, and can deadlock when interleaved.
            # So a rank's packs, which are nearly level anyway, are padded to one length.
            longest = max(sum(item_rows(item, merge) for item in of_pack) for of_pack in items)
            multiple *= max(1, math.ceil(longest / multiple))
        laid = []
        for rows, of_pack in zip(pack_rows, items, strict=True):
            media = [
                (row, *pair)
                for row, item in zip(rows, of_pack, strict=True)
                for sample in item
                for pair in zip(sample.media, sample.grids, strict=True)
            ]
            first_token, run = self._my_run([image_tokens(grid, merge) for _, _, grid in media])
            pack = collate(of_pack, responses=seat.wanted.sides, merge=merge, row_multiple=multiple, filler=filler)
            pack = dataclasses.replace(
                pack, first_image_token=first_token, grids=tuple(grid for *_, grid in media[run])
            )
            if seat.wanted in (Wanted.REWARDED, Wanted.TAUGHT):
                pack = dataclasses.replace(pack, rollouts=pack_rollouts(of_pack, responses=pack.lengths.shape[1]))
            laid.append((pack, [(row, pool.submit(self._decode, each, grid)) for row, each, grid in media[run]]))
        return laid

    def _my_run(self, sizes: list[int]) -> tuple[int, slice]:
        """Which of a pack's media this rank computes, and the image tokens before them. Each goes by its middle."""
        if not self._seat.has_tower or not sizes:
            return 0, slice(0)
        owners = (np.cumsum(sizes) - np.array(sizes) / 2) * self._seat.layout.context // sum(sizes)
        start, stop = np.searchsorted(owners, [self._seat.context_rank, self._seat.context_rank + 1]).tolist()
        return sum(sizes[:start]), slice(start, stop)

    def _decode(self, media: Media, grid: Grid) -> Tensor:
        assert self._encoder.pixels is not None
        patches = self._encoder.pixels.patches(media, grid)
        pinned = self._world.device.type == "cuda"
        with torch.cuda.device(self._world.device if pinned else -1):  # a new thread would pin through the first GPU
            return torch.empty(patches.shape, dtype=self._seat.dtype, pin_memory=pinned).copy_(patches)

    def _finish(self, pool: ThreadPoolExecutor, dataset: Dataset, started: _Started) -> Batch:
        faults: dict[int, Problem] = {}
        with self._world.together("Reading the data cache"):
            try:
                batch, decoding = started.batch.result()
            except BadRow as fault:
                raise OSError(f"another job has found that a row has gone bad: {fault}") from None
            for row, future in itertools.chain.from_iterable(decoding):
                if isinstance(error := future.exception(), BadRow):
                    faults[row] = dataset.catalog.problem(row, error)
        faults = {row: problem for found in self._world.gather(faults) for row, problem in found.items()}
        if not faults:
            packs = [
                dataclasses.replace(pack, patches=tuple(future.result() for _, future in media)).to(self._world.device)
                for pack, media in zip(batch.packs + batch.teacher_packs, decoding, strict=True)
            ]
            return dataclasses.replace(batch, packs=packs[: len(batch.packs)], teacher_packs=packs[len(batch.packs) :])
        if self._cfg.dataset.on_bad_row == "error":
            raise bad_rows_error(list(faults.values())[:PROBLEMS_SHOWN], len(faults))
        for problem in faults.values():
            self._on_skip(problem)
        return self._finish(
            pool, dataset, self._start(pool, dataset, started.rows[~np.isin(started.rows, list(faults))])
        )


def _as_the_teacher_sees(sample: EncodedSample) -> EncodedSample:
    return dataclasses.replace(sample.teacher, responses=sample.responses) if sample.teacher else sample
