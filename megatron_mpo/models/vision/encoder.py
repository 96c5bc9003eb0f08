"""The seam between a family's vision encoder and the decoder. Nothing here imports Megatron."""

import functools
import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from megatron_mpo.checkpoint.weight_mapping import WeightMappings, whole
from megatron_mpo.kernels.elementwise import Residual, add_and_norm, rms_norm
from megatron_mpo.kernels.gemm import accumulating_linear
from megatron_mpo.records import Grid, MediaShare

PARTS = ("backbone", "projector")
Recompute = Literal["selective", "full"] | None


@dataclass(frozen=True, kw_only=True)
class VisionSpec(ABC):
    """Describes a vision encoder: a transformer over patches (the backbone), and a projector to the decoder's width."""

    depth: int
    hidden: int
    ffn: int
    heads: int
    patch: tuple[int, ...]  # the shape of one patch's pixels
    merge: int  # a square of merge x merge patches becomes one token
    output_size: int
    backbone_prefix: str  # of their tensors in a Hugging Face checkpoint
    projector_prefix: str

    @property
    def injections(self) -> int:
        """How many of the decoder's first layers have further features added to their output, as in DeepStack."""
        return 0

    @property
    @abstractmethod
    def cache_key(self) -> str:
        """Everything but the weights that its output depends on."""

    @abstractmethod
    def make_encoder(self) -> "VisionEncoder":
        """The modules, under the names that Hugging Face has for them below the two prefixes."""

    @abstractmethod
    def saved_values(self, *, backbone_trains: bool, recompute: Recompute) -> float:
        """For the planner: the activations kept for the backward pass, for each patch."""

    @property
    def per_patch_embedded(self) -> int:
        """The multiply-adds that turn a patch's pixels into its hidden state."""
        return math.prod(self.patch) * self.hidden

    @property
    def per_patch(self) -> int:
        """A patch's multiply-adds in the GEMMs of the backbone's blocks."""
        return self.depth * self.hidden * (4 * self.hidden + 2 * self.ffn)

    @functools.cached_property
    def per_feature(self) -> int:
        """The projector's multiply-adds for one feature token."""
        names = (name for name in self.linear_weights if name.startswith("projector."))
        return sum(math.prod(self.weight_rules[name].local_shape(1)) for name in names)

    def attention_cost(self, grid: Grid) -> float:
        """The multiply-adds of the backbone's attention for an image or a video. It stays within each frame."""
        return math.prod(grid) * self.depth * 2 * self.hidden * grid[1] * grid[2]

    def cost(self, grid: Grid) -> float:
        """The multiply-adds of the backbone's blocks for an image or a video."""
        return math.prod(grid) * self.per_patch + self.attention_cost(grid)

    def build(self, *, dtype: torch.dtype, recompute: Recompute, fuses_accumulation: bool = False) -> "VisionEncoder":
        """Build the encoder on the host, with uninitialised weights."""
        encoder = _without_weights(self)
        for module in encoder.modules():
            if isinstance(module, Linear):
                module.fuses_accumulation = fuses_accumulation
            for name, parameter in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, nn.Parameter(torch.empty(parameter.shape, dtype=dtype)))
        encoder.dtype = dtype
        encoder.set_recompute(recompute)
        return encoder

    @functools.cached_property
    def weight_rules(self) -> WeightMappings:
        """Every rank of the first pipeline stage holds every tensor whole."""
        encoder, prefixes = _outline(self, self.cache_key), (self.backbone_prefix, self.projector_prefix)
        return {
            f"{part}.{name}": whole(f"{prefix}.{name}", *parameter.shape)
            for part, prefix in zip(PARTS, prefixes, strict=True)
            for name, parameter in getattr(encoder, part).named_parameters()
        }

    @functools.cached_property
    def linear_weights(self) -> frozenset[str]:
        """The names of the linear layers' weights, which LoRA can adapt."""
        modules = _outline(self, self.cache_key).named_modules()
        return frozenset(f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear))


def _without_weights(spec: VisionSpec) -> "VisionEncoder":
    """The encoder with its parameters on the meta device."""
    import accelerate  # slow to import

    with accelerate.init_empty_weights(include_buffers=False):
        return spec.make_encoder()


@functools.cache
def _outline(spec: VisionSpec, cache_key: str) -> "VisionEncoder":
    """An encoder to read names and shapes from. Specs that are equal in their sizes may differ in their `cache_key`."""
    return _without_weights(spec)


class VisionEncoder(nn.Module, ABC):
    """Pixels to [feature tokens, 1 + injections, decoder width]. It is replicated, and never split among ranks."""

    backbone: nn.Module
    projector: nn.Module
    dtype: torch.dtype

    def __init__(self) -> None:
        super().__init__()
        self._parts_run_once = 0
        self._frozen_outputs: weakref.WeakKeyDictionary[MediaShare, list[Tensor]] = weakref.WeakKeyDictionary()

    @abstractmethod
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        """Run the backbone on the pixels of all `grids`, joined. Returns the hidden states that the projector reads."""

    @abstractmethod
    def project(self, states: list[Tensor]) -> Tensor:
        """Run the projector."""

    @abstractmethod
    def blank(self) -> tuple[Tensor, Grid]:
        """The pixels and the grid of the smallest image that it can take."""

    @abstractmethod
    def set_recompute(self, recompute: Recompute) -> None:
        """Choose what the backbone recomputes in the backward pass."""

    def forward(self, media: MediaShare) -> Tensor:
        """The features of this rank's media, of which there must be some."""
        done = self._parts_run_once
        if (values := self._frozen_outputs.pop(media, None)) is not None:
            values = [each.to(self.device, non_blocking=True) for each in values]
        else:
            pixels = [each.to(self.device, non_blocking=True).to(self.dtype) for each in media.pixels]
            values = self.encode(torch.cat(pixels) if len(pixels) > 1 else pixels[0], media.grids)
            values = [self.project(values)] if done == len(PARTS) else values
            if done:  # they wait on the host, because the reference scores a whole step before the policy starts
                self._frozen_outputs[media] = [each.to("cpu", non_blocking=True) for each in values]
        return values[0] if done == len(PARTS) else self.project(values)

    def no_features(self) -> Tensor:
        """Run on a blank image, and keep none of its features.

        DDP's overlapped collectives start when a module is called or a gradient is ready, so every rank must run an
        encoder that trains, even without gradients.
        """
        pixels, grid = self.blank()
        return self.project(self.encode(pixels.to(self.device, self.dtype), [grid]))[:0]

    def share_frozen_parts(self, policy: "VisionEncoder") -> None:
        """As the reference of `policy`, use the policy's own modules wherever they are frozen.

        What is frozen from the pixels on is also run once for both. `policy` may be this encoder, as under LoRA.
        """
        frozen = [not trains(getattr(policy, part)) for part in PARTS]
        for part in itertools.compress(PARTS, frozen):
            setattr(self, part, getattr(policy, part))
        self._parts_run_once = policy._parts_run_once = len(PARTS) if all(frozen) else frozen.index(False)
        self._frozen_outputs = policy._frozen_outputs

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class RMSNorm(nn.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.empty(width)), epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.epsilon)


class ResidualLayerNorm(nn.Module):
    """The norm at the start of a sublayer, which also adds the output of the one before to the residual stream."""

    def __init__(self, width: int, epsilon: float, *, is_layer_norm: bool) -> None:
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.empty(width)), epsilon
        self.bias = nn.Parameter(torch.empty(width)) if is_layer_norm else None

    def forward(self, stream: Residual) -> tuple[Tensor, Tensor]:
        return add_and_norm(stream, self.weight, self.epsilon, bias=self.bias)


class Linear(nn.Linear):
    """A linear layer of [patches, width], with Megatron's `gradient_accumulation_fusion`."""

    fuses_accumulation = False

    def forward(self, rows: Tensor) -> Tensor:
        if self.fuses_accumulation and self.weight.requires_grad:
            return accumulating_linear(rows, self.weight, bias=self.bias)
        return super().forward(rows)


def trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
