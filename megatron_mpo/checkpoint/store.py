"""The interface that Hugging Face folders, run checkpoints and native Megatron checkpoints share."""

import hashlib
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint.rules import Chunk, TensorInfo
from megatron_mpo.compat.huggingface import MLA_MODULE
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World

# Everything a tokenizer, a processor or a server may need, but no weights or trainer state.
MODEL_FILE_PATTERNS: tuple[str, ...] = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*")
MODEL_FILE_PATTERNS += ("modeling_*.py", "configuration_*.py", "tokenization_*.py")  # copied, and never run
ADAPTER_CONFIG = "adapter_config.json"
EXPORT_NOTE = "megatron_mpo.json"
TRACKER = "latest_checkpointed_iteration.txt"  # the same file name as in Megatron-LM
ROWS_AT_ONCE = 64  # first rows that are read together, for a fingerprint
_NOT_MODEL_FILES = ("*.index.json", "trainer_state.json", "*_results.json", EXPORT_NOTE, TRACKER)


class WeightStore(ABC):
    """Tensors under their Hugging Face names, with the model's config, tokenizer and processor beside them."""

    path: Path
    model_files: Path
    tensors: dict[str, TensorInfo]
    edited_files: Mapping[str, Any] = {}  # as `write_files` takes them; they replace the originals in a copy
    remarks: tuple[str, ...] = ()  # what is read otherwise than it is stored, for the user

    @abstractmethod
    def fill(self, chunks: Iterable[Chunk]) -> None:
        """Copy stored values into each chunk's data."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A short identifier of these weights, which does not depend on where they are stored."""

    def share_fingerprint(self, world: World) -> None:  # noqa: B027
        """Find `fingerprint` ahead of its use, if that is slow. The ranks split the work."""

    def hash_first_rows(self) -> str:
        """A hash of every tensor's name and first row."""
        names, digest = sorted(self.tensors), hashlib.sha256()
        for start in range(0, len(names), ROWS_AT_ONCE):
            digest.update(self.first_rows(names[start : start + ROWS_AT_ONCE]))
        return digest.hexdigest()

    def first_rows(self, names: Iterable[str]) -> bytes:
        rows = []
        for name in names:
            shape = self.tensors[name].shape
            row = torch.empty(*[1] * (len(shape) - 1), *shape[-1:])
            rows.append(Chunk(name, (0,) * row.ndim, row))
        self.fill(rows)
        return b"".join(row.name.encode() + row.data.numpy().tobytes() for row in rows)

    def verify(self, world: World) -> None:  # noqa: B027
        """Verify the files' checksums, if the format has any. The ranks split the work."""

    def digest(self, world: World) -> str:
        """A hash of every value, unlike `fingerprint`, which only samples them. The ranks split the work."""
        names = sorted(self.tensors)[world.rank :: world.size]
        local = {
            name: hashlib.sha256(self.read(name).flatten().view(torch.uint8).numpy().data).hexdigest() for name in names
        }
        hashes = sorted(pair for rank_hashes in world.all_gather(local) for pair in rank_hashes.items())
        return hashlib.sha256(repr(hashes).encode()).hexdigest()

    def read(self, name: str) -> Tensor:
        info = self.tensors[name]
        data = torch.empty(info.shape, dtype=info.dtype)
        self.fill([Chunk(name, (0,) * data.ndim, data)])
        return data

    def new_dtype(self, tensors: Mapping[str, TensorInfo]) -> torch.dtype | None:
        """The dtype that some of `tensors` have in place of the stored one, if any do."""
        return next((info.dtype for name, info in tensors.items() if info.dtype != self.tensors[name].dtype), None)

    def copy_model_files(self, target: Path, *, dtype: torch.dtype | None = None) -> None:
        """Copy the config, tokenizer and processor files. A `dtype` replaces the config's."""
        target.mkdir(parents=True, exist_ok=True)
        for path in self.model_files.iterdir():
            if path.is_dir() and path.name == "additional_chat_templates":
                shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)
            elif any(map(path.match, MODEL_FILE_PATTERNS)) and not any(map(path.match, _NOT_MODEL_FILES)):
                shutil.copyfile(path, target / path.name)
        if (target / f"{MLA_MODULE}.py").exists() and (model_card := self.model_files / "README.md").is_file():
            shutil.copyfile(model_card, target / model_card.name)  # it says how to load a converted MLA model
        write_files(target, self.edited_files)
        if dtype:
            config = _in_dtype(read_json(target / "config.json"), str(dtype).removeprefix("torch."))
            write_json(target / "config.json", config)


def refuse_tensors(where: str, names: Iterable[str], fault: str) -> None:
    """Raise an error that names the first of `names`, if there are any."""
    if names := sorted(set(names)):
        more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise UserError(f"{where}: {names[0]}{more} {fault}.")


def _in_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    nested = {key: _in_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return {**config, **nested, **{key: dtype for key in ("dtype", "torch_dtype") if key in config}}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    """Write each file by its name: a string as text, and anything else as JSON."""
    for name, content in files.items():
        if isinstance(content, str):
            (folder / name).write_text(content, encoding="utf-8")
        else:
            write_json(folder / name, content)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
