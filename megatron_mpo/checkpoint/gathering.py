"""Put whole tensors together from the chunks that the ranks hold."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.checkpoint.rules import Chunk, Shape, TensorInfo
from megatron_mpo.parallel.world import World


class Gatherer:
    """Assembles whole tensors. Every rank makes one with its own chunks of `tensors`, and makes the same calls."""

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
