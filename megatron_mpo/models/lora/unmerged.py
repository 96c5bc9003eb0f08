"""Apply a LoRA adapter to a transformers model as training does: beside the weights, whose rounding would lose it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_mpo.checkpoint.peft import EXPERT_STACKS
from megatron_mpo.kernels.gemm import grouped_linear
from megatron_mpo.models.lora.adapter import Adapter

Matrices = tuple[Tensor, Tensor]  # A and B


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
