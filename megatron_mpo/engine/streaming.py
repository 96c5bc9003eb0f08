"""Assemble the policy's live weights on the GPUs, a bucket at a time, for a sampler. Nothing passes through the host.

Each rank writes its chunks into a bucket of zeros, and the buckets are summed as integers, which changes no bit. So a
rank holds one bucket, however many ranks send or receive.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.checkpoint.weight_mapping import Chunk, Shape, TensorInfo
from megatron_mpo.errors import UserError
from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.weights import VllmForm, WeightTable
from megatron_mpo.parallel.world import World

BUCKET_BYTES = 10**9
_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class _Part:
    """A tensor, or some experts of a stack."""

    name: str
    first: int  # along the first axis
    info: TensorInfo

    @property
    def room(self) -> int:
        return -(-self.info.nbytes // _ALIGNMENT) * _ALIGNMENT


class WeightStream:
    """The tensors of `table`, of which `chunks` gives this rank's. Making one and iterating are collectives."""

    def __init__(
        self, chunks: Callable[[], Iterable[Chunk]], table: WeightTable, world: World, rounded_to: torch.dtype | None
    ) -> None:
        self._chunks, self._table, self._world = lambda: table.with_tied(chunks()), table, world
        holders: dict[tuple[str, Shape], int] = {}
        dtypes: dict[str, torch.dtype] = {}
        for rank, held in enumerate(world.all_gather({(x.name, x.offsets): x.data.dtype for x in self._chunks()})):
            holders |= dict.fromkeys(held, rank)
            dtypes |= {
                name: (x.is_floating_point and name not in table.unrounded and rounded_to) or x
                for (name, _), x in held.items()
            }
        self._own = {key for key, rank in holders.items() if rank == world.rank}  # of all a chunk's copies, one is sent
        # In this order a layer's tensors follow each other, and vLLM holds them all until the last has come.
        self._tensors = {name: TensorInfo(table.tensors[name].shape, dtypes[name]) for name in sorted(dtypes)}

    def to_all(self) -> dict[str, Tensor]:
        """Every tensor, on every rank's device."""
        buckets = self._assembled(self._buckets(self._limit(None, divides=False)), lambda x: x.data, to_all=True)
        return {part.name: tensor.clone() for bucket in buckets for part, tensor in bucket.items()}

    def to_first(
        self, form: VllmForm, most_bytes: int | None, values: Callable[[Chunk], Tensor]
    ) -> Iterator[dict[str, Tensor]]:
        """Yield each bucket as vLLM takes it, on rank 0 alone. It is overwritten by the next."""
        for bucket in self._assembled(self._buckets(self._limit(most_bytes, divides=True)), values, to_all=False):
            parts = bucket.items() if self._world.is_main else ()
            yield dict(pair for part, tensor in parts for pair in self._for_vllm(part, tensor, form))

    @functools.cached_property
    def _stacks(self) -> Mapping[str, bool]:
        """Whether each stack of experts is stored transposed."""
        return {x.name: x.transposed for mapping in self._table.rules.values() for x in mapping.sources if x.expert}

    def _limit(self, most_bytes: int | None, *, divides: bool) -> int:
        sizes = {
            name: info.nbytes // (info.shape[0] if divides and name in self._stacks else 1)
            for name, info in self._tensors.items()
        }
        name = max(sizes, key=sizes.__getitem__)
        if most_bytes and most_bytes < sizes[name]:
            raise UserError(
                f"vLLM takes {name} only whole, and it has {sizes[name] / 1e9:.3g} GB. Raise --weight-bucket-gb."
            )
        return most_bytes or max(BUCKET_BYTES, sizes[name])

    def _buckets(self, limit: int) -> list[list[_Part]]:
        buckets, used = [list[_Part]()], 0
        for name, info in self._tensors.items():
            parts = [_Part(name, 0, info)]
            if info.nbytes > limit:
                experts, count = info.shape[0], limit // (info.nbytes // info.shape[0])
                shapes = {first: (min(count, experts - first), *info.shape[1:]) for first in range(0, experts, count)}
                parts = [_Part(name, first, TensorInfo(shape, info.dtype)) for first, shape in shapes.items()]
            for part in parts:
                if used and used + part.room > limit:
                    buckets, used = [*buckets, []], 0
                buckets[-1].append(part)
                used += part.room
        return buckets

    def _assembled(
        self, buckets: list[list[_Part]], values: Callable[[Chunk], Tensor], *, to_all: bool
    ) -> Iterator[dict[_Part, Tensor]]:
        own = collections.defaultdict(list)
        for chunk in self._chunks():
            if (chunk.name, chunk.offsets) in self._own:
                own[chunk.name].append(chunk)
        sizes = [sum(part.room for part in bucket) for bucket in buckets]
        memory = torch.empty(max(sizes), dtype=torch.uint8, device=self._world.device)
        for bucket, size in zip(buckets, sizes, strict=True):
            rooms, tensors = memory[:size].zero_().split([part.room for part in bucket]), {}
            for part, room in zip(bucket, rooms, strict=True):
                tensors[part] = tensor = room[: part.info.nbytes].view(part.info.dtype).view(part.info.shape)
                for chunk in own[part.name]:
                    if not tensor.ndim:
                        tensor.copy_(chunk.data)
                    elif 0 <= (first := chunk.offsets[0] - part.first) < len(tensor):
                        tensor[dataclasses.replace(chunk, offsets=(first, *chunk.offsets[1:])).box] = values(chunk)
            if dist.get_world_size() > 1:
                words = memory[:size].view(torch.int32)
                dist.all_reduce(words) if to_all else dist.reduce(words, dst=0)
            self._world.watchdog.note()
            yield tensors

    def _for_vllm(self, part: _Part, tensor: Tensor, form: VllmForm) -> Iterator[tuple[str, Tensor]]:
        """vLLM takes a stack whole, or else each expert's matrices under names of their own."""
        if part.info.shape == self._tensors[part.name].shape:
            yield part.name, form.tensor(part.name, tensor)
            return
        experts, _, stack = part.name.rpartition(".")
        names = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for number, matrix in enumerate(tensor.mT.contiguous() if self._stacks[part.name] else tensor, part.first):
            for name, rows in zip(names, matrix.chunk(len(names)), strict=True):
                yield f"{experts}.{number}.{name}.weight", rows


def merging(adapter: Adapter, matrices: Iterable[Chunk]) -> Callable[[Chunk], Tensor]:
    """A function that gives a chunk of the base model its update. The rank that holds it also has the `matrices`."""
    held = {(each.name, each.offsets[0] if each.data.ndim == 3 else None): each.data for each in matrices}
    sites = {(x.name, x.expert[0] if x.expert else None): site for site in adapter.sites for x in site.sources}

    def merged(chunk: Chunk) -> Tensor:
        if not (site := sites.get((chunk.name, chunk.offsets[0])) or sites.get((chunk.name, None))):
            return chunk.data
        a, b = (held[f"{site.name}.lora_{x}.weight", site.expert[0] if site.expert else None] for x in "AB")
        update = site.update_of(chunk.name, a.view(a.shape[-2:]), b.view(b.shape[-2:]), adapter.settings.scale).data
        return chunk.data + update[..., chunk.box[-2], chunk.box[-1]]

    return merged
