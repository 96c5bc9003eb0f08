"""Write a model shard by shard, from the ranks of a running job or from stored weights."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders
from megatron_mpo.checkpoint.huggingface import (
    SHARD_BYTES,
    HuggingFaceStore,
    plan_shards,
    save_tensors,
    write_index,
)
from megatron_mpo.checkpoint.model_files import EXPORT_NOTE, write_json
from megatron_mpo.checkpoint.rules import TensorInfo
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World

FORMAT_VERSION = 1
Fetch = Callable[[Sequence[Sequence[str]]], Callable[[str], Tensor]]
"""A collective. It takes the names of the tensors that each rank wants, and returns a function to read this rank's."""


@dataclass(frozen=True, kw_only=True)
class Export:
    """A Hugging Face folder to write. A subclass writes the same tensors in another format."""

    source: WeightStore  # of the config, tokenizer and processor
    tensors: Mapping[str, TensorInfo]
    note: Mapping[str, Any] | None = None  # of how they were trained
    shard_bytes: int = SHARD_BYTES
    write_beside: Callable[[Path], None] = lambda folder: None  # adds what is no part of the model to its folder

    @functools.cached_property
    def shards(self) -> dict[str, list[str]]:
        return plan_shards(self.tensors, self.shard_bytes)

    def write_shard(self, folder: Path, file: str, read: Callable[[str], Tensor]) -> Any:
        """Write the tensors of one of `shards`. Returns what `finish` needs to know of it."""
        save_tensors(folder / file, {name: read(name) for name in self.shards[file]})
        folders.flush(folder / file)

    def finish(self, folder: Path, written: list[Any]) -> None:
        """Write everything else, once all the shards are there."""
        self.source.copy_model_files(folder, dtype=self.source.new_dtype(self.tensors))
        write_index(folder, self.shards, self.tensors)
        write_note(folder, self.note)

    def open(self, folder: Path) -> WeightStore:
        """Open what was written to `folder`."""
        return HuggingFaceStore(folder)

    def write(self, target: Path, read: Callable[[str], Tensor]) -> None:
        """Write all of it from this process."""
        with folders.staged(target) as staging:
            self.finish(staging, [self.write_shard(staging, file, read) for file in self.shards])
            self.write_beside(staging)


def write_note(folder: Path, note: Mapping[str, Any] | None) -> None:
    if note:
        write_json(folder / EXPORT_NOTE, {"format_version": FORMAT_VERSION, **note})


def is_export(folder: Path) -> bool:
    return (folder / EXPORT_NOTE).is_file()


def other_weights(target: Path) -> UserError:
    return UserError(f"{target} already holds an export, with other weights than this run's. Name a new folder.")


def export_on_ranks(
    export: Export,
    target: Path,
    world: World,
    *,
    fetch: Fetch,
    only_compares: bool,
    advance: Callable[[int], None],
    rounded_to: torch.dtype | None = None,
) -> None:
    """Write `export` in rounds, in which each rank that sees the folder writes one shard. Every rank must call it.

    With `only_compares`, `target` is an export already, and must hold the same tensors. If it was `rounded_to` a
    dtype, as earlier releases' were, the tensors that it has are compared in that.
    """
    shards, action = export.shards, f"{'Reading' if only_compares else 'Writing'} {target}"

    def in_rounds(has_share: bool, work: Callable[[str, Callable[[str], Tensor]], None]) -> None:
        ranks, files = [rank for rank, has in enumerate(world.all_gather(has_share)) if has], list(shards)
        for start in range(0, len(files), len(ranks)):
            file_of = dict(zip(ranks, files[start:], strict=False))
            read = fetch([shards[file_of[rank]] if rank in file_of else [] for rank in range(world.size)])
            with world.sync_errors(action):
                if world.rank in file_of:
                    work(file_of[world.rank], read)
            del read  # before the next shard arrives
            advance(sum(len(shards[file]) for file in file_of.values()))

    if only_compares:
        with world.sync_errors(action):
            stored = export.open(target) if is_export(target) else None
            held = stored.tensors if stored else {}
            is_alike = held.keys() <= export.tensors.keys() if rounded_to else held == dict(export.tensors)
            if stored and not (is_alike and (stored.model_files / "config.json").is_file()):
                raise other_weights(target)

        def compare(file: str, read: Callable[[str], Tensor]) -> None:
            for name in filter(held.__contains__, shards[file]):
                if stored and not torch.equal(stored.read(name).to(rounded_to), read(name).to(rounded_to)):
                    raise other_weights(target)

        in_rounds(stored is not None, compare)
        return

    with _staged_on_ranks(target.resolve(), world, action) as (staging, sees_it):
        written = []
        in_rounds(sees_it, lambda file, read: written.append(export.write_shard(staging, file, read)))
        by_rank = world.all_gather(written)
        with world.sync_errors(action):
            if world.is_main:
                export.finish(staging, [each for of_rank in by_rank for each in of_rank])
                export.write_beside(staging)


@contextlib.contextmanager
def _staged_on_ranks(target: Path, world: World, action: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folder that becomes `target`, and whether this rank sees it: it may be on the first node's own disk."""
    marker = folders.staging_path(target) / world.broadcast(uuid.uuid4().hex)
    try:
        with world.sync_errors(action):
            if world.is_main:
                folders.begin(target)
                marker.touch()
        yield marker.parent, marker.exists()
        with world.sync_errors(action):
            if world.is_main:
                marker.unlink()
                folders.finish(target)
    except UserError:
        if world.is_main:
            folders.abandon(target)
        raise
