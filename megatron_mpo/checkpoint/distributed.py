"""Training checkpoints: tensors under their Hugging Face names in Megatron's distributed format, and a manifest.

A checkpoint is written under a temporary name and renamed when complete. The manifest holds each file's size and
CRC-32.
"""

import io
import json
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_mpo.checkpoint import dcp, folders
from megatron_mpo.checkpoint.model_files import ACCOMPANYING_FILES, LOADED_FILES, read_json, write_json
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World

Entries = dict[str, dict[str, int]]
"""Each file's "bytes" and "crc32", by its path within the checkpoint."""
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MODEL_FILES = "hf"
SAFETENSORS = "safetensors"  # a folder that is no part of the checkpoint, so it may be moved away
STATE = "state/"  # name prefix of every tensor that is not a weight
_BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
RANK_FILE = "rank_{}.rollouts"
_OF_A_RANK = (".distcp", ".rollouts")  # the large files, of which no rank reads all
_COMMON_BACKEND = {"common_backend": "torch", "common_backend_version": 1}


def measure(folder: Path, files: Iterable[Path]) -> Entries:
    return {path.relative_to(folder).as_posix(): _entry(path) for path in sorted(files) if path.is_file()}


class Checksums:
    """Checks every file's size and the content of the small ones at once. `verify` checks the files of tensors.

    `damaged` makes the error for a reason.
    """

    def __init__(
        self, folder: Path, entries: Mapping[str, dict[str, int]], damaged: Callable[[str], UserError]
    ) -> None:
        self._folder, self._entries, self._damaged = folder, entries, damaged
        for name, entry in entries.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != entry["bytes"]:
                raise damaged(f"{name} is missing, or has the wrong size")
        self._check(name for name in entries if not name.endswith(_OF_A_RANK))
        self._unchecked = sorted(name for name in entries if name.endswith(_OF_A_RANK))

    def verify(self, world: World) -> None:
        """The ranks split the work."""
        with world.sync_errors(f"Reading {self._folder}"):
            self._check(self._unchecked[world.rank :: world.size])
        self._unchecked = []

    def _check(self, names: Iterable[str]) -> None:
        for name in names:
            if _entry(self._folder / name) != self._entries[name]:
                raise self._damaged(f"{name} does not match its checksum")


def _entry(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return {"bytes": path.stat().st_size, "crc32": checksum}


class DistributedStore(WeightStore):
    def __init__(self, path: Path) -> None:
        self.path, self.model_files = path, path / MODEL_FILES
        try:
            self.manifest = read_json(path / MANIFEST)
        except UserError as error:
            raise self._damaged(str(error)) from None
        if (version := self.manifest.pop("format_version", None)) != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
                "Load it with the release of megatron_mpo that wrote it."
            )
        if self.manifest.pop("crc32", None) != _checksum_of(self.manifest):
            raise self._damaged(f"{MANIFEST} has been changed")
        files = {name: entry for name, entry in self.manifest["files"].items() if _is_needed(name)}
        self._checksums = Checksums(path, files, self._damaged)
        try:
            self._reader = dcp.Reader(path)
        except pickle.UnpicklingError as error:
            raise self._damaged(f".metadata was not loaded, because {error}") from None
        self.tensors = {name: info for name, info in self._reader.tensors.items() if not name.startswith(STATE)}
        self.weight_files = self._reader.files
        self.remarks = _if_unfinished(path, self.manifest)

    def released_fingerprints(self) -> Iterator[str]:
        if "fingerprint" in self.manifest:
            yield self.manifest["fingerprint"]
        yield from super().released_fingerprints()

    def fill(self, chunks: Iterable[Chunk]) -> None:
        self._reader.fill(chunks)

    def tensor_info(self, name: str) -> TensorInfo | None:
        """The shape and dtype of a stored tensor, whether weight or training state, or None if it is absent."""
        return self._reader.tensors.get(name)

    def verify(self, world: World) -> None:
        self._checksums.verify(world)

    def _damaged(self, reason: str) -> UserError:
        return UserError(
            f"The checkpoint {self.path} is damaged: {reason.rstrip('.')}. "
            "Restore it, or move it away and load an earlier checkpoint."
        )


def _is_needed(name: str) -> bool:
    """Earlier releases copied a trainer's own files too. Those may hold a key, so the user may have deleted them."""
    return not name.startswith(f"{MODEL_FILES}/") or any(map(Path(name).match, (*LOADED_FILES, *ACCOMPANYING_FILES)))


def _if_unfinished(path: Path, manifest: Mapping[str, Any]) -> tuple[str, ...]:
    """A remark for whoever takes the weights of a run that has not reached its end."""
    if manifest.get("step", 0) >= manifest.get("steps", 0):
        return ()
    failure = ", and was saved as the run failed" if manifest.get("after_failure") else ""
    return (f"{path} is from step {manifest['step']:,} of its run's {manifest['steps']:,}{failure}.",)


def write_checkpoint(
    target: Path,
    chunks: Iterable[Chunk],
    world: World,
    *,
    tensors: Mapping[str, TensorInfo],
    source: WeightStore,
    metadata: Mapping[str, Any],
    extra_files: Mapping[str, bytes],
    fetch: Callable[[list[Chunk]], None] | None = None,
    is_begun: bool = False,
) -> None:
    """Write a checkpoint to `target`. Every rank must call this.

    `metadata` are added to the manifest. `extra_files` are the contents of those that this rank adds, by name.
    With `is_begun`, the caller has made the staging folder, and what it has put there stays.
    """
    target = target.resolve()
    staging, action = folders.staging_path(target), f"Writing {target}"

    def finish(files: Entries) -> None:
        weights = {name: info for name, info in tensors.items() if not name.startswith(STATE)}
        source.copy_model_files(staging / MODEL_FILES, dtype=source.new_dtype(weights))
        _write_manifest(staging, files, metadata)
        folders.finish(target)

    try:
        world.on_main(action, lambda: staging if is_begun else folders.begin(target))
        with world.sync_errors(action):
            if not staging.is_dir():
                raise OSError(f"rank {world.rank} does not see the folder. Save to a filesystem that all nodes share")
        with world.sync_errors(action):
            dcp.write_chunks(staging, chunks, tensors, world, fetch=fetch)
            for name, content in extra_files.items():
                (staging / name).write_bytes(content)
            own = (*staging.glob(f"__{world.rank}_*.distcp"), staging / RANK_FILE.format(world.rank))
            files = measure(staging, own)
        files = {name: entry for rank_files in world.all_gather(files) for name, entry in rank_files.items()}
        world.on_main(action, lambda: finish(files))
    except UserError:
        folders.abandon(target)
        raise


def _write_manifest(folder: Path, files: dict[str, Any], metadata: Mapping[str, Any]) -> None:
    write_megatron_files(folder, {"iteration": metadata.get("step", 0)})
    others = (
        path for path in folder.rglob("*") if path.suffix not in _OF_A_RANK and folder / SAFETENSORS not in path.parents
    )
    manifest = {**metadata, "files": files | measure(folder, others)}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "crc32": _checksum_of(manifest), **manifest})


def write_megatron_files(folder: Path, common_state: Mapping[str, Any]) -> None:
    """Write the two files that Megatron's loader looks for beside the tensors."""
    write_json(folder / "metadata.json", _BACKEND | _COMMON_BACKEND)
    torch.save(common_state, common := io.BytesIO())
    (folder / "common.pt").write_bytes(common.getvalue())  # torch.save would hide a full disk behind its own error


def _checksum_of(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
