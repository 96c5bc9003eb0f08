"""SmolVLM, SmolVLM2 and Idefics3: a SigLIP encoder on square tiles, a pixel shuffle, and a Llama decoder."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.media.tiles import TiledProcessor
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import llama
from megatron_mpo.models.families.family import Family
from megatron_mpo.models.vision.from_transformers import TransformersVision, backbone_config
from megatron_mpo.records import Grid, Media

MOST_TILES_A_SIDE = 6  # the tokens that name a tile's row and column go no further


def describe(config: Any) -> Architecture:
    if (decoder := config.text_config.model_type) != "llama":
        raise UserError(f"a {decoder} decoder is not supported in {config.model_type}, only llama.")
    vision = config.vision_config
    encoder = TransformersVision(
        depth=vision.num_hidden_layers,
        hidden=vision.hidden_size,
        ffn=vision.intermediate_size,
        heads=vision.num_attention_heads,
        patch=(vision.num_channels, vision.patch_size, vision.patch_size),
        merge=config.scale_factor,
        output_size=config.text_config.hidden_size,
        backbone_prefix="model.vision_model",
        projector_prefix="model.connector",
        tile=vision.image_size,
        make_modules=_vision_modules,
        config=config,
    )
    # The padding token is the text config's: the outer config's default lies beyond the vocabulary.
    return dataclasses.replace(
        llama.describe(config.text_config),
        name=config.model_type,
        prefix="model.text_model",
        tied=config.tie_word_embeddings,
        vision=encoder,
        vllm_adapts=("decoder", "vision"),
    )


def _vision_modules(config: Any) -> tuple[nn.Module, nn.Module]:
    """SmolVLM2's classes are copies of these two."""
    from transformers.models.idefics3 import modeling_idefics3  # slow to import

    vision = backbone_config(config)
    return modeling_idefics3.Idefics3VisionTransformer(vision), modeling_idefics3.Idefics3Connector(config)


class Tiles(TiledProcessor):
    """An image is scaled, up as well as down, until its long side is `size.longest_edge`, and then cut into tiles."""

    def __init__(self, folder: Path, config: Any, dataset: DatasetConfig) -> None:
        vision = config.vision_config
        super().__init__(
            folder, config, dataset, tile=vision.image_size, patch=vision.patch_size, merge=config.scale_factor
        )

    def checkpoint_max_tiles(self) -> int:
        where, images = f"{self.folder}: the image processor's", self.images
        if images.max_image_size["longest_edge"] != self.tile:
            raise UserError(f"{where} max_image_size must be the vision encoder's image_size, {self.tile}.")
        if not images.do_image_splitting:
            return 1
        side, rest = divmod(images.size["longest_edge"], self.tile)
        if rest or not images.do_resize or not 1 <= side <= MOST_TILES_A_SIDE:
            raise UserError(
                f"{where} size.longest_edge must be 1 to {MOST_TILES_A_SIDE} times the tile's side of {self.tile}, "
                "and do_resize must be on."
            )
        return side**2

    def cap_tiles(self, most: int) -> tuple[int, dict[str, Any]]:
        side = math.isqrt(most)
        return side**2, {"size": {"longest_edge": side * self.tile}}

    def arrange(self, *, width: int, height: int, settings: dict[str, Any]) -> tuple[int, str]:
        _, rows, columns = self.images.get_number_of_image_patches(height, width, dict(settings))  # 0 for a lone tile
        return rows * columns + 1, self._processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)

    def model_inputs(self, media: Sequence[Media], grids: Sequence[Grid]) -> dict[str, Tensor]:
        """transformers' model takes the tiles as [batch, tiles, channels, side, side]."""
        return {name: tiles[None] for name, tiles in super().model_inputs(media, grids).items()}

    def _load_image_processor(self) -> Any:
        if transformers.utils.is_torchvision_available():
            return super()._load_image_processor()
        # transformers 5.17 takes these for classes that need torchvision, and would not find them.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
        from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

        is_smolvlm = self.config.model_type == "smolvlm"
        return self._load(SmolVLMImageProcessorPil if is_smolvlm else Idefics3ImageProcessorPil, "image")

    @functools.cached_property
    def _processor(self) -> Any:
        """SmolVLM2's own writes the same text, but needs further packages for its video."""
        return transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=1)


FAMILY = Family(("idefics3", "smolvlm"), describe, Tiles)
