"""Small building blocks that all kinds of layer share."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_mpo.kernels.norm import rms_norm


class Norm(nn.Module):
    """RMSNorm. Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # Under sequence parallelism a rank sees only some tokens, so Megatron sums the gradients of marked parameters.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps, zero_centered=self.zero_centered)


def linear_options(config: TransformerConfig) -> dict[str, Any]:
    """The keyword arguments that all our uses of Megatron's parallel linear layers share."""
    return {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
