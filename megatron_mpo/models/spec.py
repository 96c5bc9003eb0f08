"""Everything that decides how a model is built, and the split of layers that gives a pipeline's ranks equal work."""

from dataclasses import dataclass
from typing import Literal, Self

import torch

from megatron_mpo.compat import Platform
from megatron_mpo.errors import UserError
from megatron_mpo.models import work
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.parallel.layout import ParallelDims

Precision = Literal["fp32", "bf16", "fp8"]
IMAGE_SHARE, LABEL_SHARE = 0.6, 0.3  # of an example's tokens, about as in MMPR
IMAGE_GRID = (1, 56, 58)  # a typical one, in patches
MOE_SLOWDOWN = 2  # an MoE layer takes about twice as long as its GEMMs, for moving tokens to their experts and back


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


def split_layers(
    arch: Architecture,
    layout: ParallelDims,
    *,
    first: int | None = None,
    last: int | None = None,
    encoder_trains: bool = True,
) -> list[range]:
    """The layers of each stage, virtual ones included. `first` and `last` fix how many those two stages have.

    Each layer goes to the rank with the least work so far, counting the vision encoder and the output layer.
    """
    ranks, stages = layout.pipeline, layout.pipeline * layout.virtual
    if stages == 1:
        return [range(arch.layers)]
    deepstack = arch.vision.injections if arch.vision else 0
    sizes = [first or max(1, deepstack), *[1] * (stages - 2), last or 1]
    fixed = {0: first, stages - 1: last}
    free = [stage for stage in (*range(1, stages), 0) if not fixed.get(stage)]
    left = arch.layers - sum(sizes)
    if left < 0 or (left and not free) or sizes[0] < deepstack:
        needs = f", and the first needs {deepstack} for DeepStack" if deepstack > 1 else ""
        raise UserError(
            f"The model's {arch.layers} layers cannot be split over {stages} pipeline stages as asked: each needs "
            f"a layer{needs}. Change --pipeline-model-parallel-size or the options that go with it."
        )
    encoder, head = _ends_in_layers(arch, encoder_trains=encoder_trains)
    others = [encoder, *[0.0] * (stages - 2), head]

    def busy(stage: int) -> tuple[float, float]:
        rank = slice(stage % ranks, None, ranks)
        return sum(sizes[rank]) + sum(others[rank]), sizes[stage] + others[stage]

    for _ in range(left):
        sizes[min(free, key=busy)] += 1
    return [range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(stages)]


def _ends_in_layers(arch: Architecture, *, encoder_trains: bool) -> tuple[float, float]:
    """How many decoder layers the vision encoder and the output layer are each worth."""
    layer = work.per_token(arch) / arch.layers * (MOE_SLOWDOWN if arch.experts else 1)
    encoder = 0.0
    if vision := arch.vision:
        per_feature = vision.cost(IMAGE_GRID) / (IMAGE_GRID[1] * IMAGE_GRID[2]) * vision.merge**2
        encoder = IMAGE_SHARE * per_feature * (1 if encoder_trains else 1 / 4)
    return encoder / layer, LABEL_SHARE * arch.hidden * arch.vocab / layer
