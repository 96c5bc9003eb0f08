"""From a step's examples to this rank's packed micro-batches. Threads decode the next step's media meanwhile."""

import dataclasses
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.batching.balancing import BatchStats, CostModel, Limits, Piece, assign_media
from megatron_mpo.data.batching.packing import collate, pack_rollouts
from megatron_mpo.data.batching.planning import Plan, Planner
from megatron_mpo.data.batching.prefix_tree import LossItem, PrefixNode, items_of, nodes_of
from megatron_mpo.data.batching.routing import Routing
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.cache.indexer import worker_count
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, bad_examples_error
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import files_checksum
from megatron_mpo.data.media.processor import MediaProcessor, changed_since_checked, prompt_tokens
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.parallel.world import World
from megatron_mpo.records import (
    EncodedExample,
    EncodedSample,
    Example,
    Grid,
    Media,
    MediaShare,
    PackedBatch,
    completions_of,
)

DEVICE_PIXEL_BYTES = 2**30  # of a step. The rest go up each time that the vision encoder needs them
WHOLE_IMAGE_BYTES = 2**22  # taken for an image whose size is not known before it is decoded


@dataclass(frozen=True)
class RankInfo:
    """Which part of a step this rank needs, and in what form."""

    layout: ParallelDims
    data_rank: int
    vision_rank: int  # among the tensor- and context-parallel ranks, which divide a micro-batch's media
    vision_cost: Callable[[Grid], float] | None  # of one image or video; None on a rank without the vision encoder
    patch_bytes: int  # of one patch's pixels, once decoded
    prefetch_bytes: float  # the most pixels to decode ahead of their step
    token_multiple: int  # a micro-batch is padded to a multiple of this
    micro_batch_size: int | None
    dtype: torch.dtype
    completions: int  # of an item
    has_rollouts: bool  # whether every response is a rollout
    shares_prompts: bool
    cost: CostModel
    routing: Routing = dataclasses.field(default_factory=Routing)
    reads_last_token: bool = False  # whether each response's last token is an input too, as for a reward model
    pads_sequences: bool = False  # whether the model takes a micro-batch's sequences padded to one length


@dataclass(frozen=True)
class Batch:
    """This data-parallel rank's part of one step. The counts are over all ranks."""

    micro_batches: list[PackedBatch]
    teacher_micro_batches: list[PackedBatch]  # the same responses after the teacher's own prompts, if any has one
    teachers: list[str]  # the name of each micro-batch's teacher
    items: list[list[LossItem]]  # in each of `micro_batches`
    examples: list[Example]  # of the whole step
    tokens_by_rank: list[list[int]]  # in each micro-batch of each data-parallel rank
    load: BatchStats

    @property
    def num_examples(self) -> int:
        return len(self.examples)

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.tokens_by_rank))

    @property
    def nonempty_micro_batches(self) -> int:
        return sum(map(bool, itertools.chain(*self.tokens_by_rank)))


def _with_last_token_read(example: EncodedExample) -> EncodedExample:
    """A response's last token is only a label. Another label after it makes it an input."""
    ends = {(id(sample), number) for *_, (sample, number) in completions_of(example)}

    def longer(sample: EncodedSample) -> EncodedSample:
        own = (np.append(x, x[-1]) if (id(sample), n) in ends else x for n, x in enumerate(sample.responses))
        return dataclasses.replace(sample, responses=tuple(own))

    return tuple(map(longer, example))


_Decoding = list[tuple[PrefixNode, Future[Tensor]]]
"""The pixels that a micro-batch is waiting for, each with the node that it belongs to."""


class _Decoder:
    """Decodes one step's media: as many bytes as the budget allows at once, and the rest when the step is due."""

    def __init__(self, pool: ThreadPoolExecutor, budget: float) -> None:
        self._pool, self._bytes_left = pool, budget
        self.is_due = threading.Event()

    def submit(self, decode: Callable[[], Tensor], size: int) -> Future[Tensor]:
        def decode_when_due() -> Tensor:
            self.is_due.wait()
            return decode()

        self._bytes_left -= size
        return self._pool.submit(decode if self._bytes_left >= 0 else decode_when_due)


@dataclass(frozen=True)
class _Prefetch:
    examples: list[Example]
    finds_copies: bool  # whether media files are read, to share a prompt between copies of them
    decoder: _Decoder
    batch: Future[tuple[Batch, list[_Decoding]]]


class Loader:
    """All ranks ask for the same steps. If any cannot decode an example's media, all raise or all skip the example."""

    def __init__(
        self,
        options: DatasetConfig,
        processor: MediaProcessor,
        rank: RankInfo,
        world: World,
        *,
        on_skip: Callable[[SkippedExample], None],
    ) -> None:
        self._options, self._processor, self._rank = options, processor, rank
        self._world, self._on_skip = world, on_skip

    def load(self, steps: Iterable[list[Example]]) -> Generator[Batch, None, None]:
        pool = ThreadPoolExecutor(worker_count(self._options), "decode")
        prefetches = (self._prefetch(pool, examples) for examples in steps)
        current = None
        try:
            current = next(prefetches, None)
            while current is not None:
                batch = self._wait_for(pool, current)
                current = next(prefetches, None)
                yield batch
                del batch
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            if current:
                current.decoder.is_due.set()
            pool.shutdown()

    def _prefetch(self, pool: ThreadPoolExecutor, examples: list[Example], *, finds_copies: bool = True) -> _Prefetch:
        decoder = _Decoder(pool, self._rank.prefetch_bytes)
        try:
            plan = self._planner(finds_copies=finds_copies).begin(examples)
        except UserError as error:  # it is raised when its step is due, and the step before can still be taken
            (failed := Future[tuple[Batch, list[_Decoding]]]()).set_exception(error)
            return _Prefetch(examples, finds_copies, decoder, failed)
        return _Prefetch(examples, finds_copies, decoder, pool.submit(self._build_batch, decoder, examples, plan))

    def _planner(self, *, finds_copies: bool) -> Planner:
        rank, layout = self._rank, self._rank.layout

        def grow(examples: Sequence[Example], encoded: Sequence[EncodedExample]) -> list[LossItem]:
            if rank.reads_last_token:
                encoded = list(map(_with_last_token_read, encoded))
            keys = [example.prompt_key for example in examples] if finds_copies else []
            return items_of(
                encoded, self._processor, completions=rank.completions, share=rank.shares_prompts, prompt_keys=keys
            )

        limits = Limits(
            ranks=layout.data,
            capacity=self._options.seq_length,
            max_examples=rank.micro_batch_size,
            multiple=layout.micro_batch_multiple,
            padded=layout.pipeline > 1,
            pads_sequences=rank.pads_sequences,
        )
        return Planner(grow, limits, rank.cost, rank.routing, rank.data_rank, self._world)

    def _build_batch(
        self, decoder: _Decoder, examples: list[Example], make_plan: Callable[[], Plan]
    ) -> tuple[Batch, list[_Decoding]]:
        """Return the batch without pixels, and each micro-batch's pixel futures: the policy's, then the teacher's."""
        plan = make_plan()
        local, pad_token = plan.items, plan.pad_token
        packed = self._pack(decoder, local, pad_token, for_teacher=False)
        if any(item.nodes[0].teachers_inputs for item in itertools.chain(*local)):
            packed += self._pack(decoder, local, pad_token, for_teacher=True)
        micro_batches = [micro_batch for micro_batch, _ in packed]
        batch = Batch(
            micro_batches=micro_batches[: len(local)],
            teacher_micro_batches=micro_batches[len(local) :],
            teachers=plan.teachers,
            items=local,
            examples=examples,
            tokens_by_rank=plan.tokens_by_rank,
            load=plan.load,
        )
        return batch, [decoding for _, decoding in packed]

    def _pack(
        self, decoder: _Decoder, local: list[list[LossItem]], pad_token: int, *, for_teacher: bool
    ) -> list[tuple[PackedBatch, _Decoding]]:
        """One micro-batch for each list of items."""
        rank, processor, multiple = self._rank, self._processor, self._rank.token_multiple

        def length(items: list[LossItem]) -> int:
            return sum(prompt_tokens(node.seen(for_teacher=for_teacher), processor) + 1 for node in nodes_of(items))

        if rank.layout.pipeline > 1:
            # Stages that exchange each micro-batch's shape wait for their GPUs, and can deadlock when interleaved.
            # So a rank's micro-batches, nearly equal in length anyway, are padded to one length.
            multiple *= max(1, math.ceil(max(map(length, local)) / multiple))
        packed = []
        for items in local:
            micro_batch = collate(
                items,
                processor,
                completions=rank.completions,
                for_teacher=for_teacher,
                token_multiple=multiple,
                pad_token=pad_token,
            )
            share, decoding = self._start_decoding(decoder, nodes_of(items), for_teacher=for_teacher)
            rollouts = pack_rollouts(items, completions=rank.completions) if rank.has_rollouts else None
            packed.append((dataclasses.replace(micro_batch, media=share, rollouts=rollouts), decoding))
        return packed

    def _start_decoding(
        self, decoder: _Decoder, nodes: Iterable[PrefixNode], *, for_teacher: bool
    ) -> tuple[MediaShare | None, _Decoding]:
        """Decode this rank's share of one micro-batch's media, and no others."""
        owners, media = [], []
        for node in nodes:
            sample = node.seen(for_teacher=for_teacher)
            owners += [node] * len(sample.media)
            media += list(zip(sample.media, sample.grids, strict=True))
        rank, layout = self._rank, self._rank.layout
        if media and self._processor.takes_whole_images:
            images = (decoder.submit(functools.partial(self._read, *each), WHOLE_IMAGE_BYTES) for each in media)
            return MediaShare(tuple(grid for _, grid in media), (), 0, torch.empty(0)), list(
                zip(owners, images, strict=True)
            )
        if not media or rank.vision_cost is None:
            return None, []
        ranks = layout.tensor * layout.context
        assignment = assign_media(media, ranks=ranks, cost=rank.vision_cost, tokens=self._processor.feature_tokens)
        pieces = assignment.pieces[rank.vision_rank]
        grids = tuple(piece.grid for piece in pieces)
        decoding = []
        for piece in pieces:
            decode = functools.partial(self._decode, *media[piece.media_index], piece)
            size = math.prod(piece.grid) * rank.patch_bytes
            decoding.append((owners[piece.media_index], decoder.submit(decode, size)))
        return MediaShare(grids, (), assignment.padded_tokens, torch.from_numpy(assignment.feature_indices)), decoding

    def _read(self, media: Media, grid: Grid) -> Tensor:
        pixels = self._processor.pixels(media, grid)
        if media.checksum not in (None, files_checksum(media.files)):  # its tokens and scores are another picture's
            raise changed_since_checked(media)
        return pixels

    def _decode(self, media: Media, grid: Grid, piece: Piece) -> Tensor:
        frames = self._read(media, grid).unflatten(0, (grid[0], -1))
        pixels = frames.narrow(0, piece.first_frame, piece.grid[0]).flatten(0, 1)
        pinned = self._world.device.type == "cuda"
        with torch.cuda.device(self._world.device if pinned else -1):  # a new thread would pin through the first GPU
            return torch.empty(pixels.shape, dtype=self._rank.dtype, pin_memory=pinned).copy_(pixels)

    def _wait_for(self, pool: ThreadPoolExecutor, prefetch: _Prefetch) -> Batch:
        """The finished batch, on the device. If media have become unreadable, it is rebuilt without them."""
        faults: dict[str, SkippedExample] = {}
        prefetch.decoder.is_due.set()
        with self._world.sync_errors("Reading the data cache"):
            batch, decoding = prefetch.batch.result()
            for node, future in itertools.chain.from_iterable(decoding):
                if isinstance(error := future.exception(), BadExample):
                    items = (item for item in itertools.chain(*batch.items) if node in item.nodes)
                    for example in (batch.examples[item.example] for item in items):
                        faults[example.origin] = SkippedExample(example.file, example.line, error.cause, error.detail)
                elif error:
                    raise error
        by_rank = self._world.all_gather((faults, hash(tuple(map(tuple, batch.tokens_by_rank)))))
        faults = {origin: skipped for found, _ in by_rank for origin, skipped in found.items()}
        if not faults:
            if len({plan for _, plan in by_rank}) == 1:
                return self._with_pixels(batch, decoding)
            if not prefetch.finds_copies:
                raise UserError("The ranks read a step's examples differently. Give every node the same files.")
            message = "The ranks disagree on which media files are copies, so a step shares only files of one name."
            warnings.warn(message, stacklevel=1)
            return self._wait_for(pool, self._prefetch(pool, prefetch.examples, finds_copies=False))
        if self._options.on_bad_row == "error":
            raise bad_examples_error(list(faults.values())[:PROBLEMS_SHOWN], len(faults))
        for skipped in faults.values():
            self._on_skip(skipped)
        others = [example for example in prefetch.examples if example.origin not in faults]
        return self._wait_for(pool, self._prefetch(pool, others))

    def _with_pixels(self, batch: Batch, decoding: list[_Decoding]) -> Batch:
        """The batch on the device. Pixels go up now, once for the reference and the policy, as far as there is room."""
        ready, room = [], 0 if self._processor.takes_whole_images else DEVICE_PIXEL_BYTES
        for micro_batch, futures in zip(batch.micro_batches + batch.teacher_micro_batches, decoding, strict=True):
            pixels = tuple(future.result() for _, future in futures)
            if (room := room - sum(each.nbytes for each in pixels)) >= 0:
                pixels = tuple(each.to(self._world.device, non_blocking=True) for each in pixels)
            media = micro_batch.media and dataclasses.replace(micro_batch.media, pixels=pixels)
            ready.append(dataclasses.replace(micro_batch, media=media).to(self._world.device))
        count = len(batch.micro_batches)
        return dataclasses.replace(batch, micro_batches=ready[:count], teacher_micro_batches=ready[count:])
