"""What the vision encoders that take a grid of patches with 2D RoPE have in common."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.kernels.elementwise import Residual, gelu_tanh, split_heads
from megatron_mpo.models.rope import Angles, Rotary, geometric_frequencies
from megatron_mpo.models.vision.encoder import Linear, Recompute, ResidualLayerNorm, VisionEncoder, VisionSpec
from megatron_mpo.records import Grid
from megatron_mpo.segments import Segments

NORM_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class PatchVision(VisionSpec):
    rotary: Rotary

    saved_in_mlp: ClassVar[int]  # how many activations of the MLP's width a block keeps for the backward pass

    def saved_values(self, *, backbone_trains: bool, recompute: Recompute) -> float:
        values = (1 + self.injections) * 4 * self.hidden  # in the projector
        if not backbone_trains:
            return values
        attention = (4 if recompute == "selective" else 5) * self.hidden
        block = self.hidden if recompute == "full" else 4 * self.hidden + attention + self.saved_in_mlp * self.ffn
        return values + self.depth * block + math.prod(self.patch)


def vision_fields(config: Any, *, output_size: int) -> dict[str, Any]:
    """The fields of a `PatchVision` that follow from transformers' vision config."""
    theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
    frequencies = geometric_frequencies(theta, config.hidden_size // config.num_heads // 2)
    return {
        "depth": config.depth,
        "hidden": config.hidden_size,
        "ffn": config.intermediate_size,
        "heads": config.num_heads,
        "patch": (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size),
        "merge": config.spatial_merge_size,
        "output_size": output_size,
        "rotary": Rotary(frequencies * 2, axes=(0,) * len(frequencies) + (1,) * len(frequencies)),
    }


class PatchEncoder(VisionEncoder):
    def __init__(self, spec: PatchVision, *, backbone: nn.Module, projector: nn.Module) -> None:
        super().__init__()
        self.spec, self.backbone, self.projector = spec, backbone, projector

    def blank(self) -> tuple[Tensor, Grid]:
        side = self.spec.merge
        return torch.zeros(side * side, math.prod(self.spec.patch)), (1, side, side)

    def set_recompute(self, recompute: Recompute) -> None:
        self.backbone.recompute = recompute  # type: ignore[assignment]


class PatchProjection(nn.Module):
    """A linear map of each patch. transformers has it as a Conv3d, which can be ten times slower."""

    def __init__(self, spec: VisionSpec, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.hidden, *spec.patch))
        self.bias = nn.Parameter(torch.empty(spec.hidden)) if bias else None

    def forward(self, pixels: Tensor) -> Tensor:
        return F.linear(pixels, self.weight.flatten(1), self.bias)


class Block(nn.Module):
    has_layer_norms = True

    def __init__(self, spec: VisionSpec) -> None:
        super().__init__()
        width, self.heads = spec.hidden, spec.heads
        self.norm1, self.norm2 = (
            ResidualLayerNorm(width, NORM_EPSILON, is_layer_norm=self.has_layer_norms) for _ in "12"
        )
        self.attn = nn.ModuleDict({"qkv": Linear(width, 3 * width), "proj": Linear(width, width)})
        self.mlp = nn.ModuleDict({"linear_fc1": Linear(width, spec.ffn), "linear_fc2": Linear(spec.ffn, width)})

    def forward(
        self, stream: Residual, angles: Angles, segments: Segments, *, recompute_attention: bool = False
    ) -> Residual:
        hidden, normed = self.norm1(stream)
        inputs = self.attn["qkv"](normed).unflatten(1, (3, self.heads, -1)), angles, segments
        attended = checkpoint(_attend, *inputs, use_reentrant=False) if recompute_attention else _attend(*inputs)
        hidden, normed = self.norm2(Residual(hidden, self.attn["proj"](attended)))
        return Residual(hidden, self.feed_forward(normed))

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.mlp["linear_fc2"](gelu_tanh(self.mlp["linear_fc1"](hidden)))


def run_block(block: nn.Module, stream: Residual, angles: Angles, segments: Segments, recompute: Recompute) -> Residual:
    recompute = recompute if torch.is_grad_enabled() else None
    if recompute == "full":
        return checkpoint(lambda hidden: block(Residual(hidden), angles, segments), stream.total(), use_reentrant=False)
    return block(stream, angles, segments, recompute_attention=recompute == "selective")


def _attend(qkv: Tensor, angles: Angles, segments: Segments) -> Tensor:
    """[patches, hidden] from [patches, 3, heads, head size]."""
    query, key, value = split_heads(qkv.transpose(1, 2), *angles)
    return segment_attention(query, key, value, segments, scale=query.shape[-1] ** -0.5).flatten(1)


def patch_places(grid: Grid, merge: int) -> Tensor:
    """[patches, 2]: each patch's row and column."""
    frames, rows, columns = grid
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    # The processor lists patches square by square.
    places = places.view(rows // merge, merge, columns // merge, merge, 2).transpose(1, 2).reshape(-1, 2)
    return places.repeat(frames, 1)
