"""Merge a LoRA adapter into its base model's tensors."""

import collections
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.lora.sites import Site
from megatron_mpo.models.weights import Weights


class AdapterMerger:
    """Adds an adapter to its base model, one tensor at a time."""

    def __init__(self, adapter: Adapter, base: Weights) -> None:
        self._scale, self._base, self._whole = adapter.settings.scale, base, adapter.whole
        self._sites: dict[str, list[Site]] = collections.defaultdict(list)
        for site in adapter.sites:
            for source in site.sources:
                self._sites[source.name].append(site)

    def needs(self, names: Sequence[str]) -> list[str]:
        """The adapter's tensors that these of the base model are merged with."""
        sites = dict.fromkeys(site.name for name in names for site in self._sites[name])
        matrices = [f"{site}.lora_{matrix}.weight" for site in sites for matrix in "AB"]
        return [*matrices, *(own for own in map(self._whole.name_of, names) if own in self._whole.tensors)]

    def merged(self, name: str, adapter: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        if (own := self._whole.name_of(name)) in self._whole.tensors:
            return adapter[own].to(dtype)
        total = self._base.store.read(name)
        for site in self._sites[name]:
            site.add_to(name, total := total.float(), adapter, self._scale)
        return total.to(dtype)
