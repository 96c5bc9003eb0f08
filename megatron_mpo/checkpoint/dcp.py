"""Read and write chunks in torch's distributed checkpoint files, which are Megatron's `torch_dist` format.

Megatron's own entry points are not used: they unpickle whatever the folder holds, and need every tensor in memory.
"""

import dataclasses
import io
import math
import pathlib
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.errors import RankError, UserError, is_out_of_memory
from megatron_mpo.parallel.world import World

Written = tuple[dcp.SavePlan, list[WriteResult]]
"""What one file holds, and where."""
_MALFORMED = (AttributeError, EOFError, LookupError, TypeError, ValueError)  # what unpickling raises for stray bytes


def write_chunks(
    folder: Path,
    chunks: Iterable[Chunk],
    tensors: Mapping[str, TensorInfo],
    world: World,
    *,
    fetch: Callable[[list[Chunk]], None] | None = None,
) -> None:
    """Write each rank's chunks. A chunk that several ranks hold is written once.

    With `fetch`, a chunk's data supplies only its shape, and `fetch` is called to load one chunk at a time.
    """
    # The writer holds tensors in memory until it closes their file, so with `fetch` each chunk gets its own file.
    writer = _Writer(folder, single_file_per_rank=fetch is None, per_thread_copy_ahead=0)
    try:
        dcp.save(
            {}, storage_writer=writer, planner=_ChunkSavePlanner(chunks, tensors, fetch), process_group=world.group
        )
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"on rank {rank}, {cause}") from error


def write_file(folder: Path, number: int, chunks: Iterable[Chunk], tensors: Mapping[str, TensorInfo]) -> Written:
    """Write one of a checkpoint's numbered files, without the other ranks. `write_metadata` joins the files."""
    return _write_file(folder, number, _ChunkSavePlanner(chunks, tensors, None))


def write_objects(folder: Path, number: int, objects: dict[str, Any]) -> Written:
    """As `write_file`, for Python objects by their keys."""
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(objects, is_coordinator=True)
    return _write_file(folder, number, planner)


def _write_file(folder: Path, number: int, planner: dcp.SavePlanner) -> Written:
    folder.mkdir(exist_ok=True)
    writer, earlier = _Writer(folder, per_thread_copy_ahead=0), [dcp.SavePlan([])] * number
    plan = writer.prepare_global_plan([*earlier, planner.create_local_plan()])[-1]  # its position names the file
    return plan, writer.write_data(plan, planner).wait()


def write_metadata(folder: Path, files: list[Written]) -> None:
    _, metadata = create_default_global_save_plan([plan for plan, _ in files])
    _Writer(folder).finish(metadata, [results for _, results in files])


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """torch.save hides a full disk behind its own error, and the cause would not survive the trip to rank 0."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            cause: BaseException = error
            while cause.__context__ and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause from None


class Reader:
    """The tensors of a checkpoint. Its other entries are pickles, and are never read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, dcp.FileSystemReader(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
            self._locations = dict(metadata.storage_data)
            self._entries = {
                name: entry
                for name, entry in metadata.state_dict_metadata.items()
                if isinstance(entry, dcp.TensorStorageMetadata)
            }
        except _MALFORMED as error:
            raise pickle.UnpicklingError(f"it is cut off, or no checkpoint's metadata ({error})") from None
        names = sorted({each.relative_path for each in self._locations.values()})
        if any(Path(name).name != name for name in names):
            raise pickle.UnpicklingError("it refers to files outside its folder")
        self.files = [path for name in (".metadata", *names) if (path := folder / name).is_file()]
        self._files.set_up_storage_reader(metadata, False)
        self._bounds: dict[str, np.ndarray] = {}
        self.tensors = {name: TensorInfo(tuple(e.size), e.properties.dtype) for name, e in self._entries.items()}

    def incomplete(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the tensors among `names` that have a gap, or a chunk in a file that is missing or cut off."""
        sizes = {path.name: path.stat().st_size for path in self._folder.iterdir() if path.is_file()}

        def is_there(name: str, chunk: dcp.ChunkStorageMetadata) -> bool:
            at = self._locations.get(MetadataIndex(name, chunk.offsets))
            return at is not None and at.offset + at.length <= sizes.get(at.relative_path, 0)

        for name in names:
            entry = self._entries[name]
            if sum(chunk.sizes.numel() for chunk in entry.chunks if is_there(name, chunk)) != math.prod(entry.size):
                yield name

    def corrupt(self, names: Collection[str], *, rank: int, ranks: int) -> Iterator[str]:
        """Yield the tensors among `names` that have a chunk, in this rank's share, which fails its own checksum."""
        chunks = [(index.fqn, at) for index, at in self._locations.items() if index.fqn in names]
        for name, at in chunks[rank::ranks]:
            with (self._folder / at.relative_path).open("rb") as file:
                file.seek(at.offset)
                if not _matches_crc(file.read(at.length)):
                    yield name

    def fill(self, chunks: Iterable[Chunk]) -> None:
        """Copy stored values into each chunk's data. Torch loads each stored shard with `weights_only`."""
        for chunk in chunks:
            if chunk.name not in self.tensors:
                raise UserError(f"{self._folder} has no tensor {chunk.name}.")
            items = create_read_items_for_chunk_list(chunk.name, self._overlapping(chunk), [_storage_metadata(chunk)])
            if sum(item.lengths.numel() for item in items) != chunk.data.numel():
                raise UserError(f"{self._folder} lacks part of {chunk.name}.")
            try:
                self._files.read_data(dcp.LoadPlan(items), _ChunkLoadPlanner(chunk)).wait()
            except (pickle.UnpicklingError, RuntimeError, *_MALFORMED) as error:
                if is_out_of_memory(error):
                    raise
                # torch's own message for a pickle that it refuses is advice on how to run it anyway.
                reason = "it is no plain tensor" if isinstance(error, pickle.UnpicklingError) else repr(error)
                raise RankError(f"{self._folder}: {chunk.name} cannot be read ({reason}). Copy it again.") from error

    def _overlapping(self, chunk: Chunk) -> dcp.TensorStorageMetadata:
        """The tensor's entry with only the chunks that `chunk` meets. A stack of experts has tens of thousands."""
        entry = self._entries[chunk.name]
        if chunk.name not in self._bounds:
            self._bounds[chunk.name] = np.array([(each.offsets, each.sizes) for each in entry.chunks]).swapaxes(0, 1)
        (starts, sizes), start = self._bounds[chunk.name], np.array(chunk.offsets)
        meets = ((starts < start + tuple(chunk.data.shape)) & (start < starts + sizes)).all(1)
        return dataclasses.replace(entry, chunks=[entry.chunks[number] for number in np.flatnonzero(meets)])


def _matches_crc(chunk: bytes) -> bool:
    """torch.save writes a zip archive, whose CRC-32s torch.load does not check. A writer may have left them at 0."""
    if not chunk.startswith(b"PK"):
        return True  # `fill` refuses it, unless it is in another form that torch reads
    try:
        with zipfile.ZipFile(io.BytesIO(chunk)) as archive:
            return not any(each.CRC for each in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, *_MALFORMED):
        return False


def _storage_metadata(chunk: Chunk) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.data.shape)


class _ChunkSavePlanner(dcp.DefaultSavePlanner):
    def __init__(
        self, chunks: Iterable[Chunk], tensors: Mapping[str, TensorInfo], fetch: Callable[[list[Chunk]], None] | None
    ) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks = {MetadataIndex(chunk.name, chunk.offsets): chunk for chunk in chunks}
        self._tensors, self._fetch = tensors, fetch

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: MetadataIndex, chunk: Chunk) -> dcp.WriteItem:
            info = self._tensors[chunk.name]
            data = TensorWriteData(_storage_metadata(chunk), TensorProperties(dtype=info.dtype), torch.Size(info.shape))
            return dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        self.plan = dcp.SavePlan([item(index, chunk) for index, chunk in self._chunks.items()])
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        chunk = self._chunks[write_item.index]
        dtype = self._tensors[chunk.name].dtype
        if self._fetch:
            chunk = Chunk(chunk.name, chunk.offsets, torch.empty(chunk.data.shape, dtype=dtype))
            self._fetch([chunk])
        return chunk.data.to("cpu", dtype).contiguous()


class _ChunkLoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, chunk: Chunk) -> None:
        super().__init__()
        self._data = chunk.data

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._data


class Inert:
    """Stands in for a pickled class that reading does not need, such as those of the save plans in the metadata."""

    def __init__(self, *_: object) -> None:
        pass


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that builds only the classes of checkpoint metadata, and refuses everything else."""

    _ALLOWED = frozenset(
        {
            "torch.Size",
            "torch.serialization._get_layout",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            *(
                f"torch.distributed.checkpoint.metadata.{name}"
                for name in (
                    "BytesStorageMetadata",
                    "ChunkStorageMetadata",
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
        }
    )

    _STAND_INS: ClassVar = {
        "megatron.core.dist_checkpointing.strategies.torch.MCoreMetadata": dcp.Metadata,
        "megatron.core.dist_checkpointing.strategies.torch.MCoreSavePlan": Inert,
        "torch.distributed.checkpoint.filesystem._StoragePrefix": Inert,
        **{
            f"torch.distributed.checkpoint.planner.{name}": Inert
            for name in ("BytesIOWriteData", "SavePlan", "TensorWriteData", "WriteItem", "WriteItemType")
        },
    }

    def find_class(self, module: str, name: str) -> Any:
        if stand_in := self._STAND_INS.get(f"{module}.{name}"):
            return stand_in
        if module.split(".")[0] == "pathlib" and name == "PosixPath":  # Python versions keep it in different modules
            return pathlib.PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or f"{module}.{name}" in self._ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no checkpoint needs")
