"""Small building blocks that all kinds of layer share."""

import copy
from typing import Any

import torch
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_mpo.kernels.elementwise import Residual, add_and_norm, rms_norm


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


class ResidualNorm(Norm):
    """The RMSNorm at the start of a sublayer, which also adds the output of the one before to the residual stream."""

    def forward(self, stream: Residual) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return add_and_norm(stream, self.weight, self.eps, zero_centered=self.zero_centered)


class Gain(Norm):
    """The gain of an RMSNorm that another kernel applies.

    It is a module because an overlapped parameter gather finishes only when the module that holds a weight is called.
    """

    def forward(self) -> Tensor:  # type: ignore[override]
        return 1 + self.weight.float() if self.zero_centered else self.weight


def vocab_parallel_embedding(config: TransformerConfig, *, vocab: int, width: int) -> Any:
    """Megatron's embedding, with the vocabulary padded to a multiple of the tensor-parallel size.

    It never fuses the accumulation of its gradient. megatron-core 0.21 would, by a kernel that no self-test covers,
    and DDP would then drop the gradient that a tied output layer adds.
    """
    config = copy.copy(config)
    config.gradient_accumulation_fusion = False
    padded = vocab + -vocab % config.tensor_model_parallel_size
    return VocabParallelEmbedding(padded, width, init_method=config.init_method, config=config)


def linear_options(config: TransformerConfig) -> dict[str, Any]:
    """The keyword arguments that all our uses of Megatron's parallel linear layers share."""
    return {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
