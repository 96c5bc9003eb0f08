"""Qwen2.5-VL's vision encoder, most of whose blocks attend within windows. The windows are found on the host."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_mpo.kernels.elementwise import Residual
from megatron_mpo.models.rope import RotaryEmbedding
from megatron_mpo.models.vision.encoder import Linear, Recompute, RMSNorm, VisionEncoder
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
class WindowedVision(PatchVision):
    window: int  # its side in feature tokens
    full_blocks: tuple[int, ...]  # those that attend to a whole frame

    saved_in_mlp = 4

    @property
    def cache_key(self) -> str:
        return repr((self.depth, self.heads, self.patch, self.merge, self.window, self.full_blocks, self.rotary))

    def make_encoder(self) -> VisionEncoder:
        return WindowedEncoder(self, backbone=Backbone(self), projector=Merger(self))

    @property
    def per_patch(self) -> int:
        return self.depth * self.hidden * (4 * self.hidden + 3 * self.ffn)

    def attention_cost(self, grid: Grid) -> float:
        (frames, *sides), window, full = grid, self.window * self.merge, len(self.full_blocks)
        in_windows = math.prod(side // window * window**2 + (side % window) ** 2 for side in sides)
        return frames * 2 * self.hidden * (full * math.prod(sides) ** 2 + (self.depth - full) * in_windows)


class WindowedEncoder(PatchEncoder):
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        return [self.backbone(pixels, grids)]

    def project(self, states: list[Tensor]) -> Tensor:
        return self.projector(states[0])[:, None]


class Backbone(nn.Module):
    """The blocks see the patches window by window. That keeps each frame in one piece, so it suits all of them."""

    def __init__(self, spec: WindowedVision) -> None:
        super().__init__()
        self.spec = spec
        self.recompute: Recompute = None
        self.patch_embed = nn.ModuleDict({"proj": PatchProjection(spec, bias=False)})
        self.rope = RotaryEmbedding(spec.rotary)
        self.blocks = nn.ModuleList(GatedBlock(spec) for _ in range(spec.depth))

    def forward(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        orders, places, windows, frames = [], [], [], []
        start = 0
        for grid in grids:
            own_order, own_places, own_windows = _windows(grid, self.spec.merge, self.spec.window)
            orders.append(start + own_order)
            places.append(own_places)
            windows += own_windows
            frames += [grid[1] * grid[2]] * grid[0]
            start += len(own_order)
        device, order = pixels.device, torch.cat(orders)
        order, back, positions = (upload(x, device) for x in (order, order.argsort(), torch.cat(places)))
        in_windows, in_frames = (Segments.of(lengths, causal=False).to(device) for lengths in (windows, frames))

        stream, angles = Residual(self.patch_embed["proj"](pixels.index_select(0, order))), self.rope(positions.T)
        for number, block in enumerate(self.blocks):
            segments = in_frames if number in self.spec.full_blocks else in_windows
            stream = run_block(block, stream, angles, segments, self.recompute)
        return stream.total().index_select(0, back)


class GatedBlock(Block):
    """The block with RMSNorm and SwiGLU."""

    has_layer_norms = False

    def __init__(self, spec: WindowedVision) -> None:
        super().__init__(spec)
        self.mlp = nn.ModuleDict({f"{name}_proj": Linear(spec.hidden, spec.ffn) for name in ("gate", "up")})
        self.mlp["down_proj"] = Linear(spec.ffn, spec.hidden)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](hidden)) * self.mlp["up_proj"](hidden))


class Merger(nn.Module):
    def __init__(self, spec: WindowedVision) -> None:
        super().__init__()
        self.square = square = spec.hidden * spec.merge**2
        self.ln_q = RMSNorm(spec.hidden, NORM_EPSILON)
        self.mlp = nn.Sequential(nn.Linear(square, square), nn.GELU(), nn.Linear(square, spec.output_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.mlp(self.ln_q(hidden).view(-1, self.square))


@functools.lru_cache(maxsize=256)
def _windows(grid: Grid, merge: int, window: int) -> tuple[Tensor, Tensor, list[int]]:
    """The patches' order by window, their rows and columns in that order, and each window's number of patches."""
    (_, rows, columns), places = grid, patch_places(grid, merge)
    frame, (row, column) = torch.arange(len(places)) // (rows * columns), (places // (window * merge)).unbind(1)
    keys, order = ((frame * rows + row) * columns + column).sort(stable=True)
    return order, places[order], keys.unique_consecutive(return_counts=True)[1].tolist()
