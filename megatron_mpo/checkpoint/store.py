"""The interface that weights in any format share, and the store of newly initialised ones."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint.identity import CachedHashes, Fingerprint, TensorHash, WeightHashes
from megatron_mpo.checkpoint.model_files import known_files, read_json, write_files, write_json
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World

_TENSORS_A_ROUND = 16  # that each rank hashes between two collectives


class WeightStore(ABC):
    """Tensors under their Hugging Face names, with the model's config, tokenizer and processor beside them."""

    path: Path
    model_files: Path
    tensors: dict[str, TensorInfo]
    edited_files: Mapping[str, Any] = {}  # as `write_files` takes them; they replace the originals in a copy
    remarks: tuple[str, ...] = ()  # what is read otherwise than it is stored, for the user
    weight_files: Sequence[Path] = ()  # none if the tensors are in memory
    cache: str | None = None  # --data-cache-path, which keeps the weights' hashes
    _hashes: WeightHashes | None = None

    @abstractmethod
    def fill(self, chunks: Iterable[Chunk]) -> None:
        """Copy stored values into each chunk's data."""

    def verify(self, world: World) -> None:  # noqa: B027
        """Verify the files' checksums, if the format has any. The ranks split the work."""

    @property
    def fingerprint(self) -> str:
        """The model's identity: every weight, the config and the tokenizer, wherever and however they are stored.

        Record it whole, and compare with `has_fingerprint`.
        """
        return str(self._identity)

    def has_fingerprint(self, recorded: str) -> bool:
        """Whether this is the model whose `fingerprint` was `recorded`, by this release or an earlier one."""
        return self.difference_from(recorded) is None

    def difference_from(self, recorded: str) -> str | None:
        """What this model has that the recorded one had not: "other weights", or "another config or tokenizer"."""
        if parsed := Fingerprint.parse(recorded):
            return self._identity.difference(parsed)
        is_same = any(recorded in (each, each[:16]) for each in self.released_fingerprints())
        return None if is_same else "other weights"

    def released_fingerprints(self) -> Iterable[str]:
        """What releases 835be89 and de7c3b7 recorded for these weights: a hash of each tensor's name and first row."""
        return [self._own_hashes().first_rows]

    def share_fingerprint(self, world: World) -> None:
        """Find `fingerprint` ahead of its use, with the ranks splitting the work. Every rank must call it."""
        if self.weight_files:
            self.digest(world)
            with world.sync_errors(f"Reading {self.model_files}"):
                _ = self._model_file_contents  # the folder may be gone by the time that the run saves
                identity = self._identity if world.is_main else None
            vars(self)["_identity"] = world.broadcast(identity)

    def digest(self, world: World) -> str:
        """A hash of every stored value, and of nothing else. The ranks split the work, so every rank must call it."""
        with world.sync_errors(f"Reading {self.path}"):
            entry = self._cache_entry() if world.is_main else None
        if not (hashes := world.broadcast(self._hashes or (entry and entry.read()))):
            self.verify(world)
            hashes = self._combine(self._hash_on_ranks(world), entry)
        self._hashes = hashes
        return hashes.stored

    @functools.cached_property
    def _identity(self) -> Fingerprint:
        return Fingerprint.of(self._own_hashes().used, self.model_files)

    def _own_hashes(self) -> WeightHashes:
        """The weights' hashes, without the help of other ranks."""
        if not self._hashes:
            entry = self._cache_entry()
            tensors = (TensorHash.of(name, self.read(name)) for name in sorted(self.tensors))
            self._hashes = (entry and entry.read()) or self._combine(tensors, entry)
        return self._hashes

    def _hash_on_ranks(self, world: World) -> Iterator[TensorHash]:
        names, at_once = sorted(self.tensors), _TENSORS_A_ROUND * world.size
        for start in range(0, len(names), at_once):
            with world.sync_errors(f"Reading {self.path}"):
                share = names[start + world.rank : start + at_once : world.size]
                own = [TensorHash.of(name, self.read(name)) for name in share]
            yield from world.interleave(own)

    def _combine(self, tensors: Iterable[TensorHash], entry: CachedHashes | None) -> WeightHashes:
        hashes = WeightHashes.of(tensors, self.model_files)
        if entry:
            entry.write(hashes)
        return hashes

    def _cache_entry(self) -> CachedHashes | None:
        if not self.weight_files:
            return None
        config = path.read_bytes() if (path := self.model_files / "config.json").is_file() else None
        return CachedHashes(self.cache, self.weight_files, form=(sorted(self.tensors.items()), config))

    def read(self, name: str) -> Tensor:
        info = self.tensors[name]
        data = torch.empty(info.shape, dtype=info.dtype)
        self.fill([Chunk(name, (0,) * data.ndim, data)])
        return data

    def new_dtype(self, tensors: Mapping[str, TensorInfo]) -> torch.dtype | None:
        """The dtype that some of `tensors` have in place of the stored one, if any do."""
        return next((info.dtype for name, info in tensors.items() if info.dtype != self.tensors[name].dtype), None)

    @functools.cached_property
    def _model_file_contents(self) -> dict[Path, bytes]:
        if not (files := known_files(self.model_files)):
            raise UserError(f"{self.model_files} has lost the model's config and tokenizer. Restore them.")
        return {path.relative_to(self.model_files): path.read_bytes() for path in files}

    def copy_model_files(self, target: Path, *, dtype: torch.dtype | None = None) -> None:
        """Copy the config, tokenizer and processor files. A `dtype` replaces the config's."""
        for name, content in self._model_file_contents.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)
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


@dataclass(frozen=True)
class RandomInit:
    """A random initializer: normal with standard deviation `spread`, or `uniform` over `centre` +/- `spread`."""

    centre: float = 0.0
    spread: float = 0.0
    uniform: bool = False


@dataclass(frozen=True)
class CopyFrom:
    """An initializer that copies the tensor `name` from another store."""

    store: WeightStore
    name: str


class FreshStore(WeightStore):
    """Tensors that are initialised on demand. They depend only on the seed and their names, and not on the layout.

    `files` maps the names of its JSON files to their contents.
    """

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        origins: Mapping[str, RandomInit | CopyFrom],
        files: Mapping[str, Mapping[str, Any]],
        *,
        seed: int,
    ) -> None:
        self.path = self.model_files = Path("<fresh weights>")
        self.tensors, self._origins, self._files, self._seed = dict(tensors), origins, files, seed

    def fill(self, chunks: Iterable[Chunk]) -> None:
        name, whole = None, torch.zeros(())
        for chunk in chunks:
            if isinstance(origin := self._origins[chunk.name], CopyFrom):
                origin.store.fill([chunk.renamed(origin.name)])
                continue
            if chunk.name != name:
                name, whole = chunk.name, self._draw(chunk.name, origin)
            chunk.data.copy_(whole[chunk.box])

    def copy_model_files(self, target: Path, *, dtype: torch.dtype | None = None) -> None:
        target.mkdir(parents=True, exist_ok=True)
        write_files(target, self._files)

    def _draw(self, name: str, draw: RandomInit) -> Tensor:
        seed = int.from_bytes(hashlib.blake2b(f"{self._seed} {name}".encode(), digest_size=7).digest())
        values, generator = torch.empty(self.tensors[name].shape), torch.Generator().manual_seed(seed)
        if draw.uniform:
            return values.uniform_(draw.centre - draw.spread, draw.centre + draw.spread, generator=generator)
        return values.normal_(draw.centre, draw.spread, generator=generator)
