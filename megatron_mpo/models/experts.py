"""The MoE layer of Megatron's own layers, on grouped GEMMs.

Without Transformer Engine, Megatron's runs the experts one by one, waits for the GPU three times in a pass, and sums a
token's experts with atomics, in an order that differs from one pass to the next.
"""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from megatron_mpo.kernels.gemm import accumulating_linear, grouped_linear
from megatron_mpo.models.architecture import Experts
from megatron_mpo.models.lora.dropout import Dropout
from megatron_mpo.models.routing import IndexRouter
from megatron_mpo.models.token_dispatch import through_experts


class GroupedLinear(nn.Module):
    """A linear layer of each of this rank's experts. Their matrices are one parameter, [experts, outputs, inputs]."""

    def __init__(self, *shape: int, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
        self.fuses_accumulation = config.gradient_accumulation_fusion
        self.tp_group = parallel_state.get_expert_tensor_parallel_group()

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        if self.fuses_accumulation and self.weight.requires_grad:
            return accumulating_linear(rows, self.weight, ends=ends)
        return grouped_linear(rows, self.weight, ends)


class GroupedMoE(nn.Module):
    """Takes the place of a `TransformerLayer`'s `mlp`, with the names of Megatron's `MoELayer`."""

    def __init__(self, config: TransformerConfig, experts: Experts, pg_collection: Any) -> None:
        super().__init__()
        self.local_experts = count = experts.count // config.expert_model_parallel_size
        hidden, ffn = config.hidden_size, experts.ffn // config.expert_tensor_parallel_size
        self.router = IndexRouter(config=config, experts=experts, pg_collection=pg_collection)
        self.experts = nn.ModuleDict(
            {
                "linear_fc1": GroupedLinear(count, 2 * ffn, hidden, config=config),
                "linear_fc2": GroupedLinear(count, hidden, ffn, config=config),
            }
        )
        self.dropout = Dropout(0.0)  # of the experts' adapters
        self.shared_experts = None
        if experts.shared_ffn:
            parts = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
            self.shared_experts = SharedExpertMLP(config, parts, gate=experts.gates_shared, pg_collection=pg_collection)

    def forward(self, hidden: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, None]:
        """The output for [tokens, 1, hidden] states, and no bias."""
        weights, choices = self.router(hidden, padding_mask)
        tokens = self.dropout.attach_keys(hidden.squeeze(1)) if self.dropout.is_on else hidden.squeeze(1)
        out = through_experts(tokens, choices, weights, self._run_experts, local_experts=self.local_experts)
        out = out.unsqueeze(1)
        return out if self.shared_experts is None else out + self.shared_experts(hidden), None

    def _run_experts(self, rows: Tensor, ends: Tensor) -> Tensor:
        if self.dropout.is_on:
            rows = self.dropout.detach_keys(rows)
        return self.experts["linear_fc2"](bias_swiglu_impl(self.experts["linear_fc1"](rows, ends), None), ends)
