"""Apply a LoRA adapter outside training: merged into the base model's tensors, or unmerged in a transformers model.

Merging rounds some of the update away, and that loss is measured. Unmerged, the adapter works as it does in training.
"""

import collections
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_mpo.checkpoint.peft import EXPERT_STACKS
from megatron_mpo.kernels.gemm import grouped_linear
from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.lora.targets import Site
from megatron_mpo.models.weights import Weights

ADAPTER_FOLDER = "adapter"  # inside a merged export
Matrices = tuple[Tensor, Tensor]  # A and B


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


@torch.no_grad()
def add_adapter(model: Any, adapter: Adapter, values: Mapping[str, Tensor]) -> None:
    """Change `model`, the adapter's base, into the adapted model. `values` are the adapter's tensors."""

    def matrices(site: str) -> Matrices:
        a, b = (values[f"{site}.lora_{x}.weight"].to(model.device, model.dtype) for x in "AB")
        return a, b

    for name in adapter.whole.tensors:
        model.get_parameter(name).copy_(values[name])
    scale, stacks = adapter.settings.scale, {site.name for site in adapter.sites if site.expert}
    for name in (site.name for site in adapter.sites if not site.expert):
        model.set_submodule(name, _AdaptedLinear(model.get_submodule(name), matrices(name), scale))
    for name in {stack.rpartition(".")[0] for stack in stacks}:
        adapted = {stack: matrices(f"{name}.{stack}") for stack in EXPERT_STACKS if f"{name}.{stack}" in stacks}
        model.set_submodule(name, _AdaptedExperts(model.get_submodule(name), adapted, scale))


class _AdaptedLinear(nn.Linear):
    def __init__(self, base: nn.Linear, matrices: Matrices, scale: float) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias, self.matrices, self.scale = base.weight, base.bias, matrices, scale

    def forward(self, input: Tensor) -> Tensor:
        a, b = self.matrices
        return super().forward(input).add(F.linear(F.linear(input, a), b), alpha=self.scale)


class _AdaptedExperts(nn.Module):
    """Takes the place of transformers' module for all of a layer's experts."""

    def __init__(self, base: Any, matrices: Mapping[str, Matrices], scale: float) -> None:
        super().__init__()
        self.base, self.matrices, self.scale = base, matrices, scale

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order = top_k_index.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.base.down_proj)).to(experts), right=True).int()
        gate, up = self._project("gate_up_proj", hidden_states[order // top_k_index.shape[1]], ends).chunk(2, dim=1)
        outputs = self._project("down_proj", self.base.act_fn(gate) * up, ends)[order.argsort()]
        return (outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, stack: str, rows: Tensor, ends: Tensor) -> Tensor:
        output = grouped_linear(rows, getattr(self.base, stack), ends)
        if stack not in self.matrices:
            return output
        a, b = self.matrices[stack]
        return output.add(grouped_linear(grouped_linear(rows, a, ends), b, ends), alpha=self.scale)
