"""LoRA's dropout. All the tokens of a step share a mask, so that it depends on neither the layout nor the packing."""

import zlib

import torch
from torch import Tensor


def dropout_mask(site: str, features: int, probability: float, *, seed: int, step: int) -> Tensor:
    """[features]: 0 for each input of the site that the step drops, and 1 / (1 - `probability`) for the others."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {step} {site}".encode()))
    return (torch.rand(features, generator=generator) >= probability) / (1 - probability)
