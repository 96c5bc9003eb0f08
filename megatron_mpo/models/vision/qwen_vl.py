"""The vision encoders of Qwen3-VL and Qwen2.5-VL, which take a grid of patches with 2D RoPE.

Unlike transformers' own, they attend to all images in one call and wait for no GPU.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.kernels.elementwise import Residual, gelu_tanh, split_heads
from megatron_mpo.models.rope import Angles, Rotary, RotaryEmbedding, geometric_frequencies
from megatron_mpo.models.vision.encoder import Linear, Recompute, ResidualLayerNorm, RMSNorm, VisionEncoder, VisionSpec
from megatron_mpo.records import Grid
from megatron_mpo.segments import Segments
from megatron_mpo.uploads import upload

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

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        return self.backbone(pixels, grids)

    def project(self, states: list[Tensor]) -> Tensor:
        return self.projector(states)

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
        self.norm1 = ResidualLayerNorm(width, NORM_EPSILON, is_layer_norm=self.has_layer_norms)
        self.norm2 = ResidualLayerNorm(width, NORM_EPSILON, is_layer_norm=self.has_layer_norms)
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


def _run_block(
    block: nn.Module, stream: Residual, angles: Angles, segments: Segments, recompute: Recompute
) -> Residual:
    recompute = recompute if torch.is_grad_enabled() else None
    if recompute == "full":
        return checkpoint(lambda hidden: block(Residual(hidden), angles, segments), stream.total(), use_reentrant=False)
    return block(stream, angles, segments, recompute_attention=recompute == "selective")


def _attend(qkv: Tensor, angles: Angles, segments: Segments) -> Tensor:
    """[patches, hidden] from [patches, 3, heads, head size]."""
    query, key, value = split_heads(qkv.transpose(1, 2), *angles)
    return segment_attention(query, key, value, segments, scale=query.shape[-1] ** -0.5).flatten(1)


def _patch_places(grid: Grid, merge: int) -> Tensor:
    """[patches, 2]: each patch's row and column."""
    frames, rows, columns = grid
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    # The processor lists patches square by square.
    places = places.view(rows // merge, merge, columns // merge, merge, 2).transpose(1, 2).reshape(-1, 2)
    return places.repeat(frames, 1)


@dataclass(frozen=True, kw_only=True)
class Qwen3Vision(PatchVision):
    """Qwen3-VL's encoder, with learned positions and DeepStack."""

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
        return PatchEncoder(self, backbone=DeepStackBackbone(self), projector=DeepStackProjector(self))


class DeepStackBackbone(nn.Module):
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
            stream = _run_block(block, stream, angles, segments, self.recompute)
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


class DeepStackProjector(nn.Module):
    def __init__(self, spec: Qwen3Vision) -> None:
        super().__init__()
        self.deepstack_merger_list = nn.ModuleList(PatchMerger(spec, norms_square=True) for _ in spec.deepstack_blocks)
        self.merger = PatchMerger(spec, norms_square=False)

    def forward(self, states: list[Tensor]) -> Tensor:
        additions = [merger(each) for merger, each in zip(self.deepstack_merger_list, states[:-1], strict=True)]
        return torch.stack([self.merger(states[-1]), *additions], dim=1)


class PatchMerger(nn.Module):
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
    (_, rows, columns), places = grid, _patch_places(grid, merge)
    exact = places * (side - 1) / torch.tensor([max(rows - 1, 1), max(columns - 1, 1)])
    steps = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    around = exact.floor()[:, None] + steps  # [patches, 4, 2]
    shares = (1 - (around - exact[:, None]).abs()).prod(2)
    row, column = around.long().clamp(max=side - 1).unbind(2)
    return places, row * side + column, shares


@dataclass(frozen=True, kw_only=True)
class WindowedVision(PatchVision):
    """Qwen2.5-VL's encoder, most of whose blocks attend within windows. The windows are found on the host."""

    window: int  # its side in feature tokens
    full_blocks: tuple[int, ...]  # those that attend to a whole frame

    saved_in_mlp = 4

    @property
    def cache_key(self) -> str:
        return repr((self.depth, self.heads, self.patch, self.merge, self.window, self.full_blocks, self.rotary))

    def make_encoder(self) -> VisionEncoder:
        return PatchEncoder(self, backbone=WindowedBackbone(self), projector=WindowedProjector(self))

    @property
    def per_patch(self) -> int:
        return self.depth * self.hidden * (4 * self.hidden + 3 * self.ffn)

    def attention_cost(self, grid: Grid) -> float:
        (frames, *sides), window, full = grid, self.window * self.merge, len(self.full_blocks)
        in_windows = math.prod(side // window * window**2 + (side % window) ** 2 for side in sides)
        return frames * 2 * self.hidden * (full * math.prod(sides) ** 2 + (self.depth - full) * in_windows)


class WindowedBackbone(nn.Module):
    """The blocks see the patches window by window. That keeps each frame in one piece, so it suits all of them."""

    def __init__(self, spec: WindowedVision) -> None:
        super().__init__()
        self.spec = spec
        self.recompute: Recompute = None
        self.patch_embed = nn.ModuleDict({"proj": PatchProjection(spec, bias=False)})
        self.rope = RotaryEmbedding(spec.rotary)
        self.blocks = nn.ModuleList(GatedBlock(spec) for _ in range(spec.depth))

    def forward(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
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
            stream = _run_block(block, stream, angles, segments, self.recompute)
        return [stream.total().index_select(0, back)]


class GatedBlock(Block):
    """The block with RMSNorm and SwiGLU."""

    has_layer_norms = False

    def __init__(self, spec: WindowedVision) -> None:
        super().__init__(spec)
        self.mlp = nn.ModuleDict({f"{name}_proj": Linear(spec.hidden, spec.ffn) for name in ("gate", "up")})
        self.mlp["down_proj"] = Linear(spec.ffn, spec.hidden)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](hidden)) * self.mlp["up_proj"](hidden))


class WindowedProjector(nn.Module):
    def __init__(self, spec: WindowedVision) -> None:
        super().__init__()
        self.square = square = spec.hidden * spec.merge**2
        self.ln_q = RMSNorm(spec.hidden, NORM_EPSILON)
        self.mlp = nn.Sequential(nn.Linear(square, square), nn.GELU(), nn.Linear(square, spec.output_size))

    def forward(self, states: list[Tensor]) -> Tensor:
        return self.mlp(self.ln_q(states[0]).view(-1, self.square))[:, None]


@functools.lru_cache(maxsize=256)
def _windows(grid: Grid, merge: int, window: int) -> tuple[Tensor, Tensor, list[int]]:
    """The patches' order by window, their rows and columns in that order, and each window's number of patches."""
    (_, rows, columns), places = grid, _patch_places(grid, merge)
    frame, (row, column) = torch.arange(len(places)) // (rows * columns), (places // (window * merge)).unbind(1)
    keys, order = ((frame * rows + row) * columns + column).sort(stable=True)
    return order, places[order], keys.unique_consecutive(return_counts=True)[1].tolist()
