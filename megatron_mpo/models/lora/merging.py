"""Merge a LoRA adapter into its base model's tensors, and measure what rounding loses of it."""

import collections
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.lora.sites import Site
from megatron_mpo.models.weights import Weights

ADAPTER_FOLDER = "adapter"  # inside a merged export


class AdapterMerger:
    """Adds an adapter to its base model, one tensor at a time. `dtype` is that of the run, or float32 to widen all."""

    def __init__(self, adapter: Adapter, base: Weights, dtype: torch.dtype) -> None:
        self._scale, self._base, self._whole = adapter.settings.scale, base, adapter.whole
        self._sites: dict[str, list[Site]] = collections.defaultdict(list)
        for site in adapter.sites:
            for source in site.sources:
                self._sites[source.name].append(site)
        untouched = (name for name in base.table.rounded_in(dtype) if not self.needs([name]))
        self.tensors = base.table.trained_in(dtype, copied=untouched)
        self.squares = torch.zeros(2, dtype=torch.float64)  # sums so far: of the update, and of its rounding error

    def needs(self, names: Sequence[str]) -> list[str]:
        """The adapter's tensors that these of the base model are merged with."""
        sites = dict.fromkeys(site.name for name in names for site in self._sites[name])
        matrices = [f"{site}.lora_{matrix}.weight" for site in sites for matrix in "AB"]
        return [*matrices, *(own for own in map(self._whole.name_of, names) if own in self._whole.tensors)]

    def merged(self, name: str, adapter: Mapping[str, Tensor]) -> Tensor:
        dtype = self.tensors[name].dtype
        if (own := self._whole.name_of(name)) in self._whole.tensors:
            return adapter[own].to(dtype)
        base = self._base.store.read(name).to(dtype)
        if not self._sites[name]:
            return base
        update = torch.zeros(base.shape)
        for site in self._sites[name]:
            site.add_to(name, update, adapter, self._scale)
        merged = (base + update).to(dtype)
        error = merged.to(torch.float32, copy=True).sub_(base).sub_(update)
        self.squares += torch.stack([update.norm(), error.norm()]).double() ** 2
        return merged


def describe_rounding(squares: Iterable[Tensor], export: Path, *, base: str, hf_model: str | None) -> str:
    """What a merged `export` has lost, from the `squares` of the mergers that shared its tensors, and the remedy."""
    update, error = torch.stack(list(squares)).sum(0).sqrt().tolist()
    share = f"{error / update if update else 0:.1%}"
    adapter = export / ADAPTER_FOLDER
    line = f"Rounding the merged weights lost {share} of the LoRA update, by norm. {adapter} holds all of it."
    if share == "0.0%":
        return line
    flags = ["--megatron-path", str(adapter), "--merge-into", base, "--merge-in-fp32", "--hf-path", f"{export}-fp32"]
    flags += ["--hf-model", hf_model] if hf_model else []
    return f"{line} Serve that, or merge it in float32:\nmegatron-mpo convert-checkpoint export {shlex.join(flags)}"
