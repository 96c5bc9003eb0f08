"""Export a model shard by shard, in Hugging Face's format or Megatron's, from a job's ranks or from stored weights."""

import argparse
import collections
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.checkpoint import dcp, folders, locate
from megatron_mpo.checkpoint.card import write_card
from megatron_mpo.checkpoint.distributed import MODEL_FILES, Entries, measure, write_megatron_files
from megatron_mpo.checkpoint.huggingface import (
    SHARD_BYTES,
    HuggingFaceStore,
    plan_shards,
    save_tensors,
    write_index,
)
from megatron_mpo.checkpoint.model_files import EXPORT_NOTE, read_json, write_json
from megatron_mpo.checkpoint.native import CHECKSUMS, CHECKSUMS_VERSION, KeyMap, MegatronKey, MegatronKeys, NativeStore
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, Shape, TensorInfo
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World

FORMAT_VERSION = 1
Fetch = Callable[[Sequence[Sequence[str]]], Callable[[str], Tensor]]
"""A collective. It takes the names of the tensors that each rank wants, and returns a function to read this rank's."""
SHAPES_VERSION = 1
SHAPES = "shapes.index.json"  # of the Hugging Face tensors, so that a conversion back gives them their source's form
ITERATION = 1  # ms-swift rejects `release`, and older releases of Megatron-LM reject 0
_COMMON_STATE = {
    "checkpoint_version": 3.0,
    "iteration": ITERATION,
    "args": argparse.Namespace(
        tensor_model_parallel_size=1, pipeline_model_parallel_size=1, no_save_optim=True, no_save_rng=True
    ),
    "content_metadata": {"singleton_local_shards": False, "chained_optim_avoid_prefix": True},
}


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
        write_card(folder, note)


def is_export(folder: Path) -> bool:
    return (folder / EXPORT_NOTE).is_file()


def other_weights(target: Path) -> UserError:
    return UserError(f"{target} already holds an export, with other weights than this run's. Name a new folder.")


@dataclass(frozen=True, kw_only=True)
class NativeExport(Export):
    """A native Megatron checkpoint, with all that Megatron-LM, Megatron-Bridge and ms-swift look for in one.

    Each shard's Hugging Face tensors go into one file, cut into the blocks that Megatron's tensors are made of.
    """

    keys: MegatronKeys
    copies: Mapping[str, str]  # as `NativeStore` takes them

    def write_shard(self, folder: Path, file: str, read: Callable[[str], Tensor]) -> tuple[dcp.Written, Entries]:
        chunks = [  # each is copied, so that its tensor can be freed
            Chunk(chunk.name, chunk.offsets, chunk.data.clone(memory_format=torch.contiguous_format))
            for name in self.shards[file]
            for chunk in self._key_map.chunks(Chunk(name, (0,) * len(self.tensors[name].shape), read(name)))
        ]
        iteration, number = locate.checkpoint_path(folder, ITERATION), list(self.shards).index(file)
        written = dcp.write_file(iteration, number, chunks, self._native_tensors)
        return written, measure(iteration, iteration.glob(f"__{number}_*.distcp"))

    def finish(self, folder: Path, written: list[Any]) -> None:
        iteration = locate.checkpoint_path(folder, ITERATION)
        # A loader fails without these. Transformer Engine keeps FP8 history in them, and takes None for none.
        states = {key.extra_state_key: [None] for key in self._written if key.has_extra_state}
        dcp.write_metadata(
            iteration, [*(each for each, _ in written), dcp.write_objects(iteration, len(self.shards), states)]
        )
        write_megatron_files(iteration, _COMMON_STATE)
        self.source.copy_model_files(iteration / MODEL_FILES, dtype=self.source.new_dtype(self.tensors))
        shapes = {name: info.shape for name, info in self.tensors.items()}
        write_json(iteration / MODEL_FILES / SHAPES, {"format_version": SHAPES_VERSION, "shapes": shapes})
        files = {name: entry for _, entries in written for name, entry in entries.items()}
        files |= measure(iteration, (path for path in iteration.rglob("*") if path.name not in files))
        write_json(iteration / CHECKSUMS, {"format_version": CHECKSUMS_VERSION, "files": files})
        locate.record_checkpoint(folder, ITERATION)
        write_note(folder, self.note)

    def open(self, folder: Path) -> WeightStore:
        iteration = locate.checkpoint_path(folder, ITERATION)
        return NativeStore(iteration, self.keys, model_files=iteration / MODEL_FILES, copies=self.copies)

    @functools.cached_property
    def _written(self) -> list[MegatronKey]:
        return [key for own in self.keys.values() for key in own if key.is_written]

    @functools.cached_property
    def _key_map(self) -> KeyMap:
        return KeyMap(self._written)

    @functools.cached_property
    def _native_tensors(self) -> dict[str, TensorInfo]:
        """Each has a dtype that holds all the tensors that are fused or stacked in it."""
        found: dict[str, TensorInfo] = {}
        for key in self._written:
            dtypes = [self.tensors[source.name].dtype for source in key.mapping.sources]
            if key.name in found:
                dtypes.append(found[key.name].dtype)
            found[key.name] = TensorInfo(key.shape, functools.reduce(torch.promote_types, dtypes))
        return found


def recorded_shapes(iteration: Path) -> dict[str, Shape] | None:
    """The Hugging Face tensors that a native checkpoint was made of, if this package made it."""
    if not (path := iteration / MODEL_FILES / SHAPES).is_file():
        return None
    if (content := read_json(path)).get("format_version") != SHAPES_VERSION:
        raise UserError(f"{path} is not of format version {SHAPES_VERSION}. Read it with the release that wrote it.")
    return {name: tuple(shape) for name, shape in content["shapes"].items()}


class Gatherer:
    """Assembles whole tensors from the ranks' chunks. Every rank makes one with its own, and makes the same calls."""

    def __init__(self, chunks: Iterable[Chunk], tensors: Mapping[str, TensorInfo], world: World) -> None:
        self._local = {(chunk.name, chunk.offsets): chunk.data for chunk in chunks}
        self._tensors, self._world = tensors, world
        self._holders: dict[str, dict[tuple[Shape, Shape], list[int]]] = {name: {} for name in tensors}
        for rank, shapes in enumerate(world.all_gather({key: tuple(data.shape) for key, data in self._local.items()})):
            for (name, offsets), shape in shapes.items():
                self._holders[name].setdefault((offsets, shape), []).append(rank)

    def __call__(self, wanted: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """`wanted` has the names that each rank is to get, and this rank's tensors are returned.

        All ranks wait to receive before any sends, so they work at once, and a sender copies one chunk at a time.
        """
        own, group = self._world.rank, self._world.group
        infos = {name: self._tensors[name] for name in wanted[own]}
        wholes = {name: torch.empty(info.shape, dtype=info.dtype) for name, info in infos.items()}
        arriving: collections.deque[tuple[dist.Work | None, Tensor, Tensor]] = collections.deque()
        for tag, (name, offsets, shape, sender) in enumerate(self._pieces(wanted[own], own)):
            part = wholes[name][tuple(slice(start, start + size) for start, size in zip(offsets, shape, strict=True))]
            if sender == own:
                part.copy_(self._local[name, offsets])
            else:
                buffer = part if part.is_contiguous() else part.new_empty(shape)
                arriving.append((dist.irecv(buffer, sender, group=group, tag=tag), part, buffer))
        for receiver in (*range(own + 1, len(wanted)), *range(own)):
            for tag, (name, offsets, _, sender) in enumerate(self._pieces(wanted[receiver], receiver)):
                if sender == own:
                    data = self._local[name, offsets].to("cpu", self._tensors[name].dtype).contiguous()
                    dist.send(data, receiver, group=group, tag=tag)
        while arriving:
            work, part, buffer = arriving.popleft()
            assert work is not None
            work.wait()
            part.copy_(buffer)
        return wholes

    def _pieces(self, names: Iterable[str], receiver: int) -> Iterator[tuple[str, Shape, Shape, int]]:
        """Each chunk's name, offsets and shape, and the rank that gives it to `receiver`."""
        for name in names:
            for (offsets, shape), ranks in self._holders[name].items():
                yield name, offsets, shape, receiver if receiver in ranks else ranks[receiver % len(ranks)]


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

    folder = target.resolve()
    staging = folders.staging_path(folder)
    # The folder may be on the first node's own disk. A rank that sees this file sees that folder.
    marker = staging / world.broadcast(uuid.uuid4().hex)

    def finish(by_rank: list[list[Any]]) -> None:
        export.finish(staging, [each for of_rank in by_rank for each in of_rank])
        export.write_beside(staging)
        marker.unlink()
        folders.finish(folder)

    try:
        world.on_main(action, lambda: (folders.begin(folder) / marker.name).touch())
        written = []
        in_rounds(marker.exists(), lambda file, read: written.append(export.write_shard(staging, file, read)))
        by_rank = world.all_gather(written)
        world.on_main(action, lambda: finish(by_rank))
    except UserError:
        folders.abandon(folder)
        raise
