"""Count an adapter's parameters from the config alone, for the planner and the count of FLOPs."""

import collections
import math
from collections.abc import Callable

from megatron_mpo.config.schema import PeftConfig
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.work import rules_with_one_expert
from megatron_mpo.resolve.lora import choose_adapter


def adapter_sizes(peft: PeftConfig, arch: Architecture, trains: Callable[[str], bool]) -> dict[str, int]:
    """The parameters that LoRA adds to each weight, by its name. A layer's first expert stands for all of them."""
    sizes: dict[str, int] = collections.Counter()
    if adapter := choose_adapter(peft, arch, rules_with_one_expert(arch), trains):
        for site in adapter.sites:
            sizes[site.parameter] += sum(math.prod(rule.local_shape(1)) for rule in site.rules(adapter.settings.rank))
    return sizes
