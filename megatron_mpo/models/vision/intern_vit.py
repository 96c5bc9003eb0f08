"""InternViT and its projector, from transformers' modules. A class token leads each tile's patches."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from megatron_mpo.models.vision.encoder import Recompute, RMSNorm
from megatron_mpo.models.vision.from_transformers import TransformersVision, backbone_config
from megatron_mpo.records import Grid


@dataclass(frozen=True, kw_only=True)
class InternVision(TransformersVision):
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


def vision_modules(config: Any) -> tuple[nn.Module, nn.Module]:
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
