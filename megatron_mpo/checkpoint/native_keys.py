"""Map slices of Hugging Face tensors to the keys of a native Megatron checkpoint, for reading and writing alike."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from megatron_mpo.checkpoint.rules import Chunk, Shape, StoredTensor, WeightMapping


@dataclass(frozen=True)
class MegatronKey:
    """Where a native checkpoint holds one parameter. It is the parameter of `rule` as a single rank has it."""

    key: str
    rule: WeightMapping
    index: Shape = ()  # along the leading axes on which Megatron stacks layers, and then experts
    stack: Shape = ()  # the lengths of those axes
    is_written: bool = True  # False for a name that is only read
    has_extra_state: bool = False  # whether a loader asks for its module's `_extra_state`
    is_vocabulary: bool = False  # whether its rows may be padded

    @property
    def shape(self) -> Shape:
        return (*self.stack, *self.rule.local_shape(1))

    @property
    def extra_state_key(self) -> str:
        index, stack = (".".join(map(str, each)) for each in (self.index or (0,), self.stack or (1,)))
        return f"{self.key.rpartition('.')[0]}._extra_state/shard_{index}_{stack}"


Places = dict[str, list[MegatronKey]]
"""Each parameter's places in all of Megatron's specs and frameworks, by its name in the weight table."""


class KeyMap:
    def __init__(self, places: Iterable[MegatronKey]) -> None:
        self._blocks: dict[str, list[tuple[MegatronKey, StoredTensor, int, int, int]]] = collections.defaultdict(list)
        for place in places:
            for block in place.rule.blocks(place.rule.dim or 0, 1):
                self._blocks[block[0].name].append((place, *block))

    def chunks(self, chunk: Chunk) -> Iterator[Chunk]:
        """Views of a Hugging Face tensor's `chunk`, each with its native key and its offsets there."""
        for place, source, source_start, start, length in self._blocks[chunk.name]:
            offsets, data, dim = chunk.offsets, chunk.data, place.rule.dim or 0
            if source.expert:
                if not 0 <= (expert := source.expert[0] - offsets[0]) < len(data):
                    continue
                offsets, data = offsets[1:], data[expert]
            if source.transposed:
                offsets, data = offsets[::-1], data.T
            low, high = max(source_start, offsets[dim]), min(source_start + length, offsets[dim] + data.shape[dim])
            if low < high:
                part = data.narrow(dim, low - offsets[dim], high - low)[(None,) * len(place.index)]
                within = (*offsets[:dim], start + low - source_start, *offsets[dim + 1 :])
                yield Chunk(place.key, (*place.index, *within), part)
