"""The small parts that every kind of layer is built from."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_mpo.kernels.norm import rms_norm


class Norm(nn.Module):
    """RMSNorm or LayerNorm, as the config says. Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Each rank then sees only some rows, and Megatron sums the gradients of parameters marked so.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        if self.bias is None:
            return rms_norm(hidden, self.weight, self.eps)
        return F.layer_norm(hidden, self.weight.shape, self.weight, self.bias, self.eps)


def linear_options(config: TransformerConfig, *, bias: bool) -> dict[str, Any]:
    """What Megatron's parallel linear layers must be told."""
    return {"config": config, "init_method": config.init_method, "bias": bias, "skip_bias_add": False}
