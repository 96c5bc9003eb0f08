"""Check and tokenize each example of a data file once, on all ranks and cores, and store the results in the cache."""

import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path

import torch

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.config.user_code import source_checksum
from megatron_mpo.data.cache import files, keys, upkeep
from megatron_mpo.data.cache.checking import IndexTask, build_cache_file
from megatron_mpo.data.cache.files import CacheFile
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.data.media.resolver import MediaResolver
from megatron_mpo.data.readers.columns import ANNOTATIONS, COLUMNS
from megatron_mpo.data.readers.containers import RawExample, column_name, read_examples
from megatron_mpo.data.readers.sources import DataSource
from megatron_mpo.errors import UserError
from megatron_mpo.files import cache_root, write_atomically
from megatron_mpo.parallel.world import World
from megatron_mpo.records import ExampleKind

# The first cache files are small, so that even a short file of large images is spread over the cores.
FIRST_FILE_EXAMPLES, FILE_EXAMPLES, FILE_BYTES = 32, 1024, 16 * 2**20
_COUNT_FILE = "parts.txt"  # holds the number of cache files in its folder


class Indexer:
    """Fills the data cache. Every rank must make the same calls.

    `advance` reports progress: it is called with the number of examples read since its last call.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        options: DatasetConfig,
        world: World,
        *,
        example_kind: ExampleKind,
        keep_originals: bool,
        advance: Callable[[int], None],
    ) -> None:
        self.options, self._preprocessor, self._world = options, preprocessor, world
        self._example_kind, self._advance = example_kind, advance
        self._renames, self._keep_originals = renames_of(options), keep_originals
        self._code = f"{name} {source_checksum(name)}" if (name := options.preprocess) else ""
        self._root = cache_root(options.data_cache_path) / f"rows-v{files.FORMAT_VERSION}"
        self._rank, self._ranks = self._ranks_sharing_cache()
        self.examples_checked = 0  # by this rank, and not found in the cache

    def index(self, data_files: list[tuple[Path, MediaResolver]]) -> list[list[Path]]:
        """Cache each data file, given with its media's resolver. Returns the paths of the cache files for each."""
        with self._world.sync_errors("Checking the examples"):
            folders, tasks = [], []
            for number, (file, resolver) in enumerate(data_files):
                reader = ExampleReader.of(self._example_kind, resolver, self.options, self._preprocessor.media)
                name = keys.folder_name(file, reader, self._renames, self._preprocessor.key + self._code)
                folder = self._root / (f"{name}-originals" if self._keep_originals else name)
                upkeep.hold(folder)
                folders.append(folder)
                # Each data file starts at a different rank. Otherwise the first rank would get all short files.
                tasks.append(self._tasks(file, reader, folder, first_rank=number))
            self._run(itertools.chain(*tasks))
        return [[_cache_file_path(folder, n) for n in range(_cache_file_count(folder) or 0)] for folder in folders]

    def resolver(self, source: DataSource, file: Path) -> MediaResolver:
        """The resolver for the media of one of a source's files."""
        max_pixels = (source.max_tiles or 0) * (self._preprocessor.media.dynamic_tile_pixels or 0)
        root = (source.media_root or file.parent).absolute()
        bounds = source.media_bounds(file, self.options.media_root)
        return MediaResolver(root, self.options.allow_remote_media, max_pixels=max_pixels or None, bounds=bounds)

    def _ranks_sharing_cache(self) -> tuple[int, int]:
        """This rank's index among the ranks that see the same cache folder, and how many they are."""
        marker_folder = self._root / f".{self._world.broadcast(uuid.uuid4().hex)}"
        own = marker_folder / str(self._world.rank)
        with contextlib.suppress(OSError):  # a warm cache may be read-only or full. A write that matters will say so.
            marker_folder.mkdir(parents=True, exist_ok=True)
            own.touch()
        self._world.all_gather(None)
        seen = sorted(int(path.name) for path in marker_folder.iterdir()) if own.exists() else [self._world.rank]
        views = self._world.all_gather(seen)
        # A network file system may show a new file to some ranks first. Only ranks that agree share the work.
        sharers = [rank for rank in seen if views[rank] == seen]
        if is_marked := own.exists():
            own.unlink()
        self._world.all_gather(None)
        if is_marked and self._world.rank == seen[0] and not any(marker_folder.iterdir()):
            marker_folder.rmdir()
        return sharers.index(self._world.rank), len(sharers)

    def _tasks(self, file: Path, reader: ExampleReader, folder: Path, *, first_rank: int) -> Iterator[IndexTask]:
        def needs_building(number: int) -> bool:
            is_local = (first_rank + number) % self._ranks == self._rank
            return is_local and not CacheFile.is_current(_cache_file_path(folder, number), self.options.seq_length)

        if (count := _cache_file_count(folder)) is not None and not any(map(needs_building, range(count))):
            return
        with upkeep.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        count = 0
        for examples in _blocks(read_examples(file, None if self._code else COLUMNS | self._renames.keys())):
            if needs_building(count):
                self.examples_checked += len(examples)
                path, reading = _cache_file_path(folder, count), (reader, self.options.preprocess, self._renames)
                yield IndexTask(path, examples, *reading, self._keep_originals, self.options.seq_length)
            self._advance(len(examples))
            self._world.watchdog.note()
            count += 1
        with upkeep.writing(folder):
            write_atomically(folder / _COUNT_FILE, str(count).encode())

    def _run(self, tasks: Iterator[IndexTask]) -> None:
        if (workers := worker_count(self.options)) == 1:
            for task in tasks:
                build_cache_file(task, self._preprocessor)
            return
        # Forked, because a spawned worker would run the user's script again.
        fork = multiprocessing.get_context("fork")
        # A worker that garbage-collected an earlier run's process group would wait forever for that group's threads.
        gc.freeze()
        try:
            with ProcessPoolExecutor(workers, fork, initializer=_start_worker, initargs=(self._preprocessor,)) as pool:
                running: collections.deque[Future[None]] = collections.deque()
                for task in tasks:
                    running.append(pool.submit(_build_cache_file_in_worker, task))
                    while len(running) > 2 * workers:
                        running.popleft().result()
                for future in running:
                    future.result()
        except BrokenExecutor:
            raise UserError(
                "A worker process that checks examples has died, most likely for lack of memory. "
                "Lower --num-workers or --video-max-pixels."
            ) from None
        finally:
            gc.unfreeze()


def worker_count(options: DatasetConfig) -> int:
    return options.num_workers or share_of_cores()


def share_of_cores() -> int:
    """How many of its node's cores a rank may keep busy, up to 16."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # torchrun's workers inherit one mask. Slurm may bind each of its tasks to cores of its own.
    is_slurm_task = "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    of_all_ranks = int(os.environ.get("SLURM_CPUS_ON_NODE", cores)) if is_slurm_task else cores
    return max(1, min(16, cores, of_all_ranks // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def renames_of(options: DatasetConfig) -> dict[str, str]:
    """Parse --rename-columns into a map from the data's column names to ours."""
    pairs = (each.split("=") for each in options.rename_columns)
    renames = {column_name(theirs): column_name(ours) for theirs, ours in pairs}
    if unknown := {ours for theirs, ours in renames.items() if "." not in theirs} - COLUMNS - ANNOTATIONS - {""}:
        raise UserError(f"--rename-columns: no format has a column {min(unknown)}. Write each as THEIRS=OURS.")
    return renames


def _cache_file_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.arrow"


def _cache_file_count(folder: Path) -> int | None:
    text = path.read_text() if (path := folder / _COUNT_FILE).is_file() else ""
    return int(text) if text.isdigit() else None


def _blocks(examples: Iterator[RawExample]) -> Iterator[list[RawExample]]:
    """Group examples into blocks, one for each cache file."""
    block: list[RawExample] = []
    size = done = 0
    for raw in examples:
        block.append(raw)
        size += raw.size
        if size >= FILE_BYTES or len(block) >= min(FILE_EXAMPLES, max(FIRST_FILE_EXAMPLES, done // 16)):
            yield block
            block, size, done = [], 0, done + len(block)
    if block:
        yield block


_worker_preprocessor: Preprocessor


def _start_worker(preprocessor: Preprocessor) -> None:
    global _worker_preprocessor
    _worker_preprocessor = preprocessor
    torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends the pool


def _build_cache_file_in_worker(task: IndexTask) -> None:
    build_cache_file(task, _worker_preprocessor)
