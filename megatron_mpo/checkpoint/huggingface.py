"""Read and write Hugging Face folders of safetensors, without holding the whole model in memory."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_mpo.checkpoint.fetching import COMMITS, fetch_in_turn
from megatron_mpo.checkpoint.model_files import ACCOMPANYING_FILES, EXPORT_NOTE, LOADED_FILES, read_json, write_json
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.errors import UserError

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9
_MAPPED_BYTES = 8 * 2**20
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class HuggingFaceStore(WeightStore):
    """The weights in a Hugging Face folder. Opening it reads only the files' headers."""

    def __init__(self, path: Path) -> None:
        self.path = self.model_files = path
        self.tensors, self.weight_files = {}, _weight_files(path)
        self._file_of: dict[str, Path] = {}
        for file in self.weight_files:
            with _open(file) as reader:
                for name in reader.keys():  # noqa: SIM118
                    stored = reader.get_slice(name)
                    if stored.get_dtype() not in _DTYPES:
                        raise UserError(
                            f"{file}: {name} is stored as {stored.get_dtype()}. Quantized weights cannot be "
                            "trained: start from the model's bf16 release."
                        )
                    if name in self.tensors:
                        raise UserError(f"The tensor {name} is in both {self._file_of[name]} and {file}.")
                    self.tensors[name] = TensorInfo(tuple(stored.get_shape()), _DTYPES[stored.get_dtype()])
                    self._file_of[name] = file

    def fill(self, chunks: Iterable[Chunk]) -> None:
        # Pages that were read stay in memory while their file is mapped, but each mapping parses the whole header.
        file, filled = None, 0
        with contextlib.ExitStack() as mapping:
            for chunk in chunks:
                if self._file_of[chunk.name] != file or filled >= _MAPPED_BYTES:
                    mapping.close()
                    file, filled = self._file_of[chunk.name], 0
                    reader = mapping.enter_context(_open(file))
                chunk.data.copy_(reader.get_slice(chunk.name)[chunk.box])
                filled += chunk.data.nbytes


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


def download(name: str, *, weights: bool = True) -> Path:
    """Download a model from the Hub, or find it in the local cache, and return its folder."""
    needed = [*LOADED_FILES, INDEX, *(["model*.safetensors"] if weights else [])]
    patterns = [*needed, *ACCOMPANYING_FILES, EXPORT_NOTE]
    try:
        fetch = functools.partial(huggingface_hub.snapshot_download, name, allow_patterns=patterns)
        snapshot = fetch_in_turn(fetch, commit=COMMITS.get(name))
        COMMITS[name] = snapshot.name
        return snapshot
    except Exception as error:  # the Hub's errors and those of its HTTP client share no narrower base
        # If the Hub is out of reach, transformers or vLLM may have cached the files that they read.
        if not isinstance(error, LocalEntryNotFoundError) or not (folder := _cached(name, needed)):
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{name} is not a folder, and could not be downloaded from the Hub: {reason}") from error
    warnings.warn(
        f"The Hub is out of reach, and the cached {name} lacks its licence, its code or its {EXPORT_NOTE}. "
        f"So will an export. `hf download {name}` fetches them.",
        stacklevel=1,
    )
    return folder


def _cached(name: str, patterns: list[str]) -> Path | None:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except LocalEntryNotFoundError:
        return None


def write_safetensors(
    folder: Path,
    source: WeightStore,
    added: Mapping[str, Tensor],
    transform: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor,
) -> None:
    """Write `added` and the other tensors of `source`, the latter through `transform`, holding one shard at a time."""
    tensors = source.tensors | {name: TensorInfo.of(each) for name, each in added.items()}

    def read(name: str) -> Tensor:
        return added[name] if name in added else transform(name, source.read(name))

    shards = plan_shards(tensors, SHARD_BYTES)
    for file, names in shards.items():
        save_tensors(folder / file, {name: read(name) for name in names})
    write_index(folder, shards, tensors)


def plan_shards(tensors: Mapping[str, TensorInfo], shard_bytes: int) -> dict[str, list[str]]:
    """The names of the tensors in each file."""
    shards: list[list[str]] = [[]]
    free_bytes = shard_bytes
    for name, info in tensors.items():
        if shards[-1] and info.nbytes > free_bytes:
            shards.append([])
            free_bytes = shard_bytes
        shards[-1].append(name)
        free_bytes -= info.nbytes
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": names for n, names in enumerate(shards, start=1)}


def write_index(folder: Path, shards: Mapping[str, list[str]], tensors: Mapping[str, TensorInfo]) -> None:
    weight_map = {name: file for file, names in shards.items() for name in names}
    total_size = sum(info.nbytes for info in tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def save_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not (folder / INDEX).is_file():
        raise UserError(
            f"{folder} has neither model.safetensors nor {INDEX}. Weights in .bin files can run code and are not "
            "read: load them with transformers and save them again."
        )
    if not isinstance(weight_map := read_json(folder / INDEX).get("weight_map"), dict):
        raise UserError(f"{folder / INDEX} has no weight_map.")
    return [folder / name for name in sorted(set(weight_map.values()))]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} cannot be read ({error}). Download or copy it again.") from None
