"""What makes two models the same: their weights, their config and their tokenizer.

The chat template, the processor's files and generation_config.json are no part of it. A run's options replace them.
"""

import hashlib
import json
import re
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from megatron_mpo.checkpoint.model_files import (
    ADAPTER_CONFIG,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    has_tokenizer,
    read_json,
    read_valid_config,
)
from megatron_mpo.errors import UserError
from megatron_mpo.files import cache_root, write_atomically

VERSION = "v2"
_SETTLED_SECONDS = 2  # a file that changed more recently may change again within one tick of its filesystem's clock
_NO_EFFECT = frozenset(
    {
        *("_name_or_path", "name_or_path", "transformers_version", "_attn_implementation_autoset", "use_cache"),
        *("dtype", "torch_dtype", "initializer_range", "architectures", "auto_map"),
        *("chat_template", "processor_class", "model_max_length", "padding_side", "is_local", "local_files_only"),
    }
)
_ADAPTER_SETTINGS = ("r", "lora_alpha", "use_rslora")
_TOKENIZER_PARTS = ("model", "added_tokens", "normalizer", "pre_tokenizer", "post_processor")


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of a model's weights, and of its config and tokenizer in two forms, of which one has to match.

    Saving a model again rewrites its files, and upgrading transformers changes what it makes of the same files.
    Neither makes it another model.
    """

    weights: str
    as_stored: str
    as_loaded: str

    @classmethod
    def of(cls, weights: str, folder: Path) -> Self:
        """`weights` is the hash of the weights whose config and tokenizer are in `folder`."""
        if (folder / "config.json").is_file():
            loaded = _hash([loaded_config(folder), _loaded_tokenizer(folder)])
            return cls(weights[:24], _hash(_stored_files(folder))[:12], loaded[:12])
        config = read_json(folder / ADAPTER_CONFIG)
        settings = _hash([float(config.get(name) or 0) for name in _ADAPTER_SETTINGS])[:12]
        return cls(weights[:24], settings, settings)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for the fingerprint of an earlier release."""
        version, *parts = text.split("-")
        return cls(*parts) if version == VERSION and len(parts) == 3 else None

    def __str__(self) -> str:
        return f"{VERSION}-{self.weights}-{self.as_stored}-{self.as_loaded}"

    def difference(self, other: "Fingerprint") -> str | None:
        if self.weights != other.weights:
            return "other weights"
        if self.as_stored != other.as_stored and self.as_loaded != other.as_loaded:
            return "another config or tokenizer"
        return None


def loaded_config(folder: Path) -> dict[str, Any]:
    """The settings that transformers reads from config.json, with its defaults, under names like `text_config.x`."""
    return dict(_flattened(read_valid_config(folder).to_dict()))


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if name in _NO_EFFECT or value is None:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", int(value) if isinstance(value, float) and value.is_integer() else value


def _loaded_tokenizer(folder: Path) -> list[Any]:
    """Empty for a model that has no tokenizer of its own, such as a draft."""
    if not has_tokenizer(folder):
        return []
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        parts = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception as error:  # the tokenizers library raises Exception itself
        raise UserError(f"{folder}: its tokenizer cannot be loaded: {error}") from error
    return [tokenizer.bos_token_id, tokenizer.eos_token_id, *(parts[name] for name in _TOKENIZER_PARTS)]


def _stored_files(folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in ("config.json", *TOKENIZER_SETTINGS):
        if (folder / name).is_file():
            found[name] = dict(_flattened(read_json(folder / name)))
    for name in (*VOCABULARIES, "merges.txt"):
        if (folder / name).is_file():
            found[name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    return found


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class TensorHash:
    name: str
    sha256: str
    first_row: bytes  # in float32

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Self:
        sha256 = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()
        return cls(name, sha256, tensor[(0,) * (tensor.ndim - 1)].float().numpy().tobytes())


@dataclass(frozen=True)
class WeightHashes:
    stored: str  # of every stored tensor. The keys of cached reference scores hold it
    used: str  # without those that no model reads, which a native checkpoint leaves out
    first_rows: str  # what releases 835be89 and de7c3b7 recorded

    @classmethod
    def of(cls, tensors: Iterable[TensorHash], folder: Path) -> Self:
        """Combine the hashes of `tensors`, which come in the order of their names. `folder` has their config."""
        layers = read_json(path).get("num_hidden_layers") if (path := folder / "config.json").is_file() else None

        def is_used(name: str) -> bool:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            is_prediction_layer = layers and layer and int(layer[1]) >= layers
            return not is_prediction_layer and not name.endswith("rotary_emb.inv_freq")

        stored, first_rows = [], hashlib.sha256()
        for each in tensors:
            stored.append((each.name, each.sha256))
            first_rows.update(each.name.encode() + each.first_row)
        used = [each for each in stored if is_used(each[0])]
        stored_hash, used_hash = (hashlib.sha256(repr(each).encode()).hexdigest() for each in (stored, used))
        return cls(stored_hash, used_hash, first_rows.hexdigest())


class CachedHashes:
    """The cache's entry for the weights in `files`, as those are at this moment.

    `form` is whatever else decides which tensors are read from them. With no `cache`, it is the default folder.
    """

    def __init__(self, cache: str | None, files: Iterable[Path], form: object) -> None:
        found = {str(path.resolve()): path.stat() for path in files}
        stamps = {path: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found.items()}
        self._path = cache_root(cache) / "weights-v1" / f"{_hash([stamps, repr(form)])[:32]}.json"
        self._is_settled = all(time.time() - each.st_ctime > _SETTLED_SECONDS for each in found.values())

    def read(self) -> WeightHashes | None:
        try:
            return WeightHashes(**json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):  # a miss: the weights are read, and the entry is written again
            return None

    def write(self, hashes: WeightHashes) -> None:
        if not self._is_settled:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(asdict(hashes)).encode())
        except OSError as error:
            warnings.warn(
                f"The hash of the weights cannot be cached in {self._path.parent} ({error.strerror or error}), so "
                "each job reads them all to compute it. Name a writable folder with --data-cache-path.",
                stacklevel=1,
            )
