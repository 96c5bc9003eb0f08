"""Count an adapter's parameters from the config alone, for the planner and the count of FLOPs."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass

from megatron_mpo.config.schema import PeftConfig
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.work import rules_with_one_expert
from megatron_mpo.resolve.lora import choose_adapter


@dataclass(frozen=True)
class AdapterSizes:
    """Weights go by their names in the weight table. A layer's first expert stands for all of them."""

    added: dict[str, int]  # the parameters that LoRA adds to each weight
    whole: frozenset[str]  # the weights that train whole beside it


def adapter_sizes(peft: PeftConfig, arch: Architecture, trains: Callable[[str], bool]) -> AdapterSizes:
    """Count the parameters that LoRA adds and trains. A run without LoRA has none."""
    added: dict[str, int] = collections.Counter()
    if not (adapter := choose_adapter(peft, arch, rules_with_one_expert(arch), trains)):
        return AdapterSizes(added, frozenset())
    for site in adapter.sites:
        added[site.parameter] += sum(math.prod(rule.local_shape(1)) for rule in site.rules(adapter.settings.rank))
    return AdapterSizes(added, frozenset(adapter.whole.rules))
