"""Everything that decides how a model is built."""

from dataclasses import dataclass
from typing import Literal, Self

import torch

from megatron_mpo.compat import Platform
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.parallel.layout import ParallelDims

Precision = Literal["fp32", "bf16", "fp8"]


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The options that change only speed, under Megatron's names."""

    gradient_accumulation_fusion: bool = False
    flash_attention: str = "FA2"
    overlap_p2p_comm: bool = False
    moe_router_fusion: bool = False
    moe_enable_deepep: bool = False
    tp_comm_overlap_tokens: int | None = None  # the one length of micro-batch that its buffers are made for


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    arch: Architecture
    layout: ParallelDims
    stages: list[range]  # the layers of each pipeline stage, virtual ones included
    platform: Platform
    precision: Precision
    transformer_engine: bool = False
    recompute: Literal["selective", "full"] | None = None
    recompute_num_layers: int | None = None  # of each pipeline stage, under full recomputation. By default all
    moe_aux_loss_coeff: float = 0.0
    tuning: Tuning = Tuning()

    @classmethod
    def on_one_rank(cls, arch: Architecture, platform: Platform, precision: Precision) -> Self:
        return cls(
            arch=arch, layout=ParallelDims(), stages=[range(arch.layers)], platform=platform, precision=precision
        )

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    @property
    def token_multiple(self) -> int:
        """A micro-batch is padded to a multiple of this. FP8 GEMMs need each rank's tokens in multiples of 16."""
        return self.tuning.tp_comm_overlap_tokens or self.layout.token_multiple * (16 if self.precision == "fp8" else 1)

    def recomputes(self, local_index: int) -> bool:
        """Whether the layer at `local_index` in a pipeline stage is recomputed whole."""
        return self.recompute == "full" and local_index < (self.recompute_num_layers or self.arch.layers)
