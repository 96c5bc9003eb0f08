"""Newly initialised weights. They depend only on the seed and their names, and not on the parallel layout."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint.model_files import write_json
from megatron_mpo.checkpoint.rules import Chunk, TensorInfo
from megatron_mpo.checkpoint.store import WeightStore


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
    """A store whose tensors are initialised on demand. `files` maps the names of its JSON files to their contents."""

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
        for name, content in self._files.items():
            write_json(target / name, content)

    def _draw(self, name: str, draw: RandomInit) -> Tensor:
        seed = int.from_bytes(hashlib.blake2b(f"{self._seed} {name}".encode(), digest_size=7).digest())
        values, generator = torch.empty(self.tensors[name].shape), torch.Generator().manual_seed(seed)
        if draw.uniform:
            return values.uniform_(draw.centre - draw.spread, draw.centre + draw.spread, generator=generator)
        return values.normal_(draw.centre, draw.spread, generator=generator)
