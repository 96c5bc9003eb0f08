"""Write a native Megatron checkpoint, with all that Megatron-LM, Megatron-Bridge and ms-swift look for in one."""

import argparse
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint import dcp, locate
from megatron_mpo.checkpoint.checksums import Entries, measure
from megatron_mpo.checkpoint.distributed import MODEL_FILES, write_megatron_files
from megatron_mpo.checkpoint.export import Export, write_note
from megatron_mpo.checkpoint.model_files import read_json, write_json
from megatron_mpo.checkpoint.native import CHECKSUMS, CHECKSUMS_VERSION, NativeStore
from megatron_mpo.checkpoint.native_keys import KeyMap, MegatronKey, Places
from megatron_mpo.checkpoint.rules import Chunk, Shape, TensorInfo
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.errors import UserError

FORMAT_VERSION = 1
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
class NativeExport(Export):
    """Each shard's Hugging Face tensors go into one file, cut into the blocks that Megatron's tensors are made of."""

    places: Places
    copies: Mapping[str, str]  # as `NativeStore` takes them

    def write_shard(self, folder: Path, file: str, read: Callable[[str], Tensor]) -> tuple[dcp.Written, Entries]:
        chunks = [  # each is copied, so that its tensor can be freed
            Chunk(chunk.name, chunk.offsets, chunk.data.clone(memory_format=torch.contiguous_format))
            for name in self.shards[file]
            for chunk in self._keys.chunks(Chunk(name, (0,) * len(self.tensors[name].shape), read(name)))
        ]
        iteration, number = _iteration(folder), list(self.shards).index(file)
        written = dcp.write_file(iteration, number, chunks, self._native_tensors)
        return written, measure(iteration, iteration.glob(f"__{number}_*.distcp"))

    def finish(self, folder: Path, written: list[Any]) -> None:
        iteration = _iteration(folder)
        # A loader fails without these. Transformer Engine keeps FP8 history in them, and takes None for none.
        states = {place.extra_state_key: [None] for place in self._written if place.has_extra_state}
        dcp.write_metadata(
            iteration, [*(each for each, _ in written), dcp.write_objects(iteration, len(self.shards), states)]
        )
        write_megatron_files(iteration, _COMMON_STATE)
        self.source.copy_model_files(iteration / MODEL_FILES, dtype=self.source.new_dtype(self.tensors))
        shapes = {name: info.shape for name, info in self.tensors.items()}
        write_json(iteration / MODEL_FILES / SHAPES, {"format_version": FORMAT_VERSION, "shapes": shapes})
        files = {name: entry for _, entries in written for name, entry in entries.items()}
        files |= measure(iteration, (path for path in iteration.rglob("*") if path.name not in files))
        write_json(iteration / CHECKSUMS, {"format_version": CHECKSUMS_VERSION, "files": files})
        locate.record_checkpoint(folder, ITERATION)
        write_note(folder, self.note)

    def open(self, folder: Path) -> WeightStore:
        iteration = _iteration(folder)
        return NativeStore(iteration, self.places, model_files=iteration / MODEL_FILES, copies=self.copies)

    @functools.cached_property
    def _written(self) -> list[MegatronKey]:
        return [place for own in self.places.values() for place in own if place.is_written]

    @functools.cached_property
    def _keys(self) -> KeyMap:
        return KeyMap(self._written)

    @functools.cached_property
    def _native_tensors(self) -> dict[str, TensorInfo]:
        """Each has a dtype that holds all the tensors that are fused or stacked in it."""
        found: dict[str, TensorInfo] = {}
        for place in self._written:
            dtypes = [self.tensors[source.name].dtype for source in place.rule.sources]
            if place.key in found:
                dtypes.append(found[place.key].dtype)
            found[place.key] = TensorInfo(place.shape, functools.reduce(torch.promote_types, dtypes))
        return found


def _iteration(folder: Path) -> Path:
    return locate.checkpoint_path(folder, ITERATION)


def recorded_shapes(iteration: Path) -> dict[str, Shape] | None:
    """The Hugging Face tensors that a native checkpoint was made of, if this package made it."""
    if not (path := iteration / MODEL_FILES / SHAPES).is_file():
        return None
    if (content := read_json(path)).get("format_version") != FORMAT_VERSION:
        raise UserError(f"{path} is not of format version {FORMAT_VERSION}. Read it with the release that wrote it.")
    return {name: tuple(shape) for name, shape in content["shapes"].items()}
