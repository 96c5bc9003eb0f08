"""Qwen3-VL's vision encoder. Unlike transformers' own, it attends to all images in one call and waits for no GPU."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_mpo.kernels.elementwise import Residual
from megatron_mpo.models.rope import RotaryEmbedding
from megatron_mpo.models.vision.encoder import Linear, Recompute, ResidualLayerNorm, VisionEncoder
from megatron_mpo.models.vision.patch_transformer import (
    NORM_EPSILON,
    Block,
    PatchEncoder,
    PatchProjection,
    PatchVision,
    patch_places,
    run_block,
)
from megatron_mpo.records import Grid
from megatron_mpo.segments import Segments
from megatron_mpo.uploads import upload


@dataclass(frozen=True, kw_only=True)
class Qwen3Vision(PatchVision):
    position_side: int  # of the square of learned position embeddings
    deepstack_blocks: tuple[int, ...]  # whose outputs DeepStack projects and adds to the decoder's first layers

    saved_in_mlp = 2

    @property
    def injections(self) -> int:
        return len(self.deepstack_blocks)

    @property
    def cache_key(self) -> str:
        # This text is part of format version 1 of the cached reference scores.
        return (
            f"Vision(depth={self.depth}, hidden={self.hidden}, ffn={self.ffn}, heads={self.heads}, patch={self.patch}, "
            f"merge={self.merge}, table_side={self.position_side}, taps={self.deepstack_blocks}, rotary={self.rotary})"
        )

    def make_encoder(self) -> VisionEncoder:
        return Qwen3Encoder(self, backbone=Backbone(self), projector=Projector(self))


class Qwen3Encoder(PatchEncoder):
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        return self.backbone(pixels, grids)

    def project(self, states: list[Tensor]) -> Tensor:
        return self.projector(states)


class Backbone(nn.Module):
    """Gives the output of each DeepStack block, and then that of the last block."""

    def __init__(self, spec: Qwen3Vision) -> None:
        super().__init__()
        self.spec = spec
        self.recompute: Recompute = None
        self.patch_embed = nn.ModuleDict({"proj": PatchProjection(spec)})
        self.pos_embed = PositionEmbedding(spec)
        self.rope = RotaryEmbedding(spec.rotary)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.depth))

    def forward(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        geometry = zip(*(_geometry(grid, self.spec.merge, self.spec.position_side) for grid in grids), strict=True)
        places, corners, shares = (upload(torch.cat(parts), pixels.device) for parts in geometry)
        frames = [rows * columns for count, rows, columns in grids for _ in range(count)]
        angles, segments = self.rope(places.T), Segments.of(frames, causal=False).to(pixels.device)

        stream = Residual(self.patch_embed["proj"](pixels), self.pos_embed(corners, shares).to(pixels.dtype))
        deepstack = []
        for number, block in enumerate(self.blocks):
            stream = run_block(block, stream, angles, segments, self.recompute)
            if number in self.spec.deepstack_blocks:
                stream = Residual(stream.total())
                deepstack.append(stream.hidden)
        return [*deepstack, stream.total()]


class PositionEmbedding(nn.Module):
    """Learned positions, interpolated bilinearly to each image's grid."""

    def __init__(self, spec: Qwen3Vision) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.position_side**2, spec.hidden))

    def forward(self, corners: Tensor, shares: Tensor) -> Tensor:
        return F.embedding_bag(corners, self.weight.float(), per_sample_weights=shares, mode="sum")


class Projector(nn.Module):
    def __init__(self, spec: Qwen3Vision) -> None:
        super().__init__()
        self.deepstack_merger_list = nn.ModuleList(Merger(spec, norms_square=True) for _ in spec.deepstack_blocks)
        self.merger = Merger(spec, norms_square=False)

    def forward(self, states: list[Tensor]) -> Tensor:
        additions = [merger(each) for merger, each in zip(self.deepstack_merger_list, states[:-1], strict=True)]
        return torch.stack([self.merger(states[-1]), *additions], dim=1)


class Merger(nn.Module):
    """Turns each square of patches into one token, after a norm of the whole square or of each patch."""

    def __init__(self, spec: Qwen3Vision, *, norms_square: bool) -> None:
        super().__init__()
        self.square = spec.hidden * spec.merge**2
        self.norm = ResidualLayerNorm(self.square if norms_square else spec.hidden, NORM_EPSILON, is_layer_norm=True)
        self.linear_fc1, self.linear_fc2 = Linear(self.square, self.square), Linear(self.square, spec.output_size)

    def forward(self, hidden: Tensor) -> Tensor:
        _, normed = self.norm(Residual(hidden.view(-1, len(self.norm.weight))))
        return self.linear_fc2(F.gelu(self.linear_fc1(normed.view(-1, self.square))))


@functools.lru_cache(maxsize=256)
def _geometry(grid: Grid, merge: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each patch's row and column, the four learned positions around it, and their bilinear shares."""
    (_, rows, columns), places = grid, patch_places(grid, merge)
    exact = places * (side - 1) / torch.tensor([max(rows - 1, 1), max(columns - 1, 1)])
    steps = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    around = exact.floor()[:, None] + steps  # [patches, 4, 2]
    shares = (1 - (around - exact[:, None]).abs()).prod(2)
    row, column = around.long().clamp(max=side - 1).unbind(2)
    return places, row * side + column, shares
