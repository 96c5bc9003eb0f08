"""Count the multiply-adds of a decoder's forward pass, from its weight table."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence

from megatron_mpo.checkpoint.weight_mapping import WeightMappings
from megatron_mpo.data.batching.balancing import BatchStats
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.weights import weight_rules


@functools.cache
def rules_with_one_expert(arch: Architecture) -> WeightMappings:
    """The weight rules with only the first expert of each layer, which stands for all of them."""
    return {
        name: mapping
        for name, mapping in weight_rules(arch, {}).items()
        if ".experts." not in name or ".experts.0." in name
    }


def uses_by_a_token(arch: Architecture, name: str) -> int:
    """How many matrices like the one named `name` a token passes through."""
    return arch.experts.top_k if arch.experts and ".experts." in name else 1


@functools.cache
def _matrices(arch: Architecture) -> list[dict[str, int]]:
    """For each layer, the multiply-adds that a token costs in each of its matrices."""
    layers: list[dict[str, int]] = [{} for _ in range(arch.layers)]
    for name, mapping in rules_with_one_expert(arch).items():
        if (found := re.match(r"layers\.(\d+)\.", name)) and len(shape := mapping.local_shape(1)) == 2:
            layers[int(found[1])][name] = math.prod(shape) * uses_by_a_token(arch, name)
    return layers


def per_token(
    arch: Architecture, layers: Iterable[int] | None = None, *, counts: Callable[[str], bool] = lambda _: True
) -> int:
    """A token's multiply-adds in the GEMMs of `layers`, by default all. `counts` picks matrices by name."""
    chosen = _matrices(arch) if layers is None else (_matrices(arch)[layer] for layer in layers)
    return sum(size for matrices in chosen for name, size in matrices.items() if counts(name))


def per_attended_key(arch: Architecture, layers: Iterable[int] | None = None) -> int:
    """The multiply-adds for one query and one key that it attends to, in `layers`, by default all."""
    mixers = arch.mixers if layers is None else (arch.mixers[layer] for layer in layers)
    return sum(mixer.per_attended_key(arch) for mixer in mixers)


def in_mixers(arch: Architecture, load: BatchStats, layers: Sequence[int] | None = None) -> float:
    """The multiply-adds of attention and of recurrences for `load`, in `layers`, by default all."""
    mixers = arch.mixers if layers is None else (arch.mixers[layer] for layer in layers)
    return load.attended * per_attended_key(arch, layers) + load.tokens * sum(mixer.per_token() for mixer in mixers)
