"""The default vision encoder: transformers' own modules, for a family whose images are tiles of one size."""

import copy
import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.models.vision.encoder import Recompute, RMSNorm, VisionEncoder, VisionSpec, trains
from megatron_mpo.records import Grid
from megatron_mpo.segments import Segments

_ATTENTION = "megatron_mpo_tiles"


@dataclass(frozen=True, kw_only=True)
class TransformersVision(VisionSpec):
    """`make_modules` builds two modules from `config`, the whole model's.

    The backbone is a `PreTrainedModel` from `pixel_values` to `last_hidden_state`, and the projector takes that to
    [tiles, tokens of a tile, decoder width].
    """

    tile: int  # its side in pixels
    make_modules: Callable[[Any], tuple[nn.Module, nn.Module]]
    config: Any = field(compare=False, repr=False)

    @property
    def cache_key(self) -> str:
        settings = {name: value for name, value in self.config.vision_config.to_dict().items() if name[0] != "_"}
        return json.dumps([self.merge, settings], sort_keys=True, default=str)

    def make_encoder(self) -> VisionEncoder:
        return TransformersEncoder(self)

    def saved_values(self, *, backbone_trains: bool, recompute: Recompute) -> float:
        if not backbone_trains:
            return self.hidden
        block = self.hidden if recompute == "full" else 8 * self.hidden + 2 * self.ffn
        return self.depth * block + 2 * self.hidden + self.patch[0] * self.patch[1] * self.patch[2]


class TransformersEncoder(VisionEncoder):
    backbone: Any

    def __init__(self, spec: TransformersVision) -> None:
        super().__init__()
        self.spec, self._recomputes = spec, False
        self.backbone, self.projector = spec.make_modules(spec.config)

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        self.backbone.train(self._recomputes and trains(self.backbone))  # transformers recomputes only in that mode
        return [self.backbone(pixel_values=pixels).last_hidden_state]

    def project(self, states: list[Tensor]) -> Tensor:
        return self.projector(states[0]).flatten(0, 1)[:, None]

    def blank(self) -> tuple[Tensor, Grid]:
        (channels, height, width), merge = self.spec.patch, self.spec.merge
        return torch.zeros(1, channels, merge * height, merge * width), (1, merge, merge)

    def set_recompute(self, recompute: Recompute) -> None:
        """`selective` has nothing to do here: flash attention keeps no matrix of scores."""
        self._recomputes = recompute == "full"
        if self._recomputes:
            self.backbone.gradient_checkpointing_enable({"use_reentrant": False})
            self.backbone.disable_input_require_grads()  # only reentrant checkpoints need that, and it thaws a backbone


def backbone_config(config: Any) -> Any:
    """A copy of the model's vision config, whose attention runs on the same kernel as the decoder's."""
    transformers.AttentionInterface.register(_ATTENTION, _attend)
    vision = copy.deepcopy(config.vision_config)
    vision.attention_dropout, vision._attn_implementation = 0.0, _ATTENTION
    return vision


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """From [tiles, heads, tokens, size] to [tiles, tokens, heads, size].

    transformers' SDPA may choose cuDNN, which builds a plan for each new number of tiles.
    """
    tiles, tokens = query.shape[0], query.shape[2]
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    attended = segment_attention(query, key, value, _segments(tiles, tokens, query.device), scale=scaling)
    return attended.unflatten(0, (tiles, tokens)), None


@functools.lru_cache(maxsize=1)  # for all the blocks of a pass
def _segments(tiles: int, tokens: int, device: torch.device) -> Segments:
    return Segments.of([tokens] * tiles, causal=False).to(device)


@dataclass(frozen=True, kw_only=True)
class InternVision(TransformersVision):
    """InternViT and its projector. A class token leads each tile's patches."""

    @property
    def cache_key(self) -> str:
        return super().cache_key + self.config.projector_hidden_act

    def saved_values(self, *, backbone_trains: bool, recompute: Recompute) -> float:
        values = 2 * self.hidden + 2 * self.output_size / self.merge**2  # in the projector
        if not backbone_trains:
            return values
        widths = 12 if self.config.vision_config.use_qk_norm else 10  # two of them for the layer scales
        block = self.hidden if recompute == "full" else widths * self.hidden + 2 * self.ffn
        return values + self.depth * block * (1 + 1 / self._tile_patches) + math.prod(self.patch)

    @property
    def per_patch(self) -> int:
        return round(super().per_patch * (1 + 1 / self._tile_patches))

    def attention_cost(self, grid: Grid) -> float:
        return math.prod(grid) / self._tile_patches * self.depth * 2 * self.hidden * (self._tile_patches + 1) ** 2

    @property
    def _tile_patches(self) -> int:
        return (self.tile // self.patch[1]) ** 2


def intern_vit_modules(config: Any) -> tuple[nn.Module, nn.Module]:
    from transformers.models.internvl import modeling_internvl  # slow to import

    class Projector(modeling_internvl.InternVLMultiModalProjector):
        def forward(self, image_features: Tensor) -> Tensor:
            return super().forward(_pixel_shuffle(image_features[:, 1:], round(1 / config.downsample_ratio)))

    vision = backbone_config(config)
    vision.projection_dropout = vision.hidden_dropout_prob = 0.0
    backbone = modeling_internvl.InternVLVisionModel(vision)
    for name, module in list(backbone.named_modules()):
        if isinstance(module, modeling_internvl.InternVLVisionRMSNorm):  # it would keep float32 copies of its input
            backbone.set_submodule(name, RMSNorm(len(module.weight), module.variance_epsilon))
    return backbone, Projector(config)


def _pixel_shuffle(patches: Tensor, merge: int) -> Tensor:
    """Put each square of `patches` [tiles, patches, hidden] side by side, as one token."""
    side = math.isqrt(patches.shape[1]) // merge
    return patches.unflatten(1, (side, merge, side, merge)).transpose(2, 3).flatten(3).flatten(1, 2)
