"""Count a step's model FLOPs: those that its result needs, and so no recomputation and no padding.

They include the forward pass of a live reference, a teacher or a draft's target.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_mpo.data.batching.balancing import BatchStats
from megatron_mpo.models import work
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.draft.shape import BORROWED, DraftShape, draft_rules
from megatron_mpo.objectives.draft import DraftObjective
from megatron_mpo.objectives.objective import Input
from megatron_mpo.resolve.lora import adapter_sizes
from megatron_mpo.resolve.resolved import ResolvedConfig


@dataclass(frozen=True)
class Flops:
    """The FLOPs of one part of a model, such as a decoder layer or the vision encoder's backbone."""

    gemm: float = 0.0
    attention: float = 0.0

    @property
    def total(self) -> float:
        return self.gemm + self.attention

    def __add__(self, other: "Flops") -> "Flops":
        return Flops(self.gemm + other.gemm, self.attention + other.attention)


class FlopCount:
    """The FLOPs of a run's models for a batch. A backward pass costs a forward pass for each gradient it takes."""

    def __init__(self, config: ResolvedConfig) -> None:
        self._config, self._arch = config, config.spec.arch
        self._adapter = adapter_sizes(config.cfg.peft, self._arch, config.trains)
        scorings = 2 if Input.MISMATCHED_KL in config.objective.inputs else 1
        self.forward_passes = scorings * (2 if config.has_live_reference else 1)

    @functools.cached_property
    def trained_vision_parts(self) -> frozenset[str]:
        """Of `backbone` and `projector`, those that train, whole or through an adapter."""
        prefixes = {part: f"vision.{part}." for part in ("backbone", "projector")}
        return frozenset(
            part for part, prefix in prefixes.items() if self._trains(prefix) or any(self._adapter_work((prefix,)))
        )

    def __call__(self, load: BatchStats) -> Flops:
        layers = self.layers(load, range(self._arch.layers))
        return layers + self.vision(load) + self.head(load) + self.other_model(load)

    def layers(self, load: BatchStats, layers: range) -> Flops:
        arch, backward = self._arch, 0 if self._config.draft else 1
        gemm = (self.forward_passes + backward) * work.per_token(arch, layers)
        gemm += work.per_token(arch, layers, counts=self._trains)
        prefixes = tuple(f"layers.{layer}." for layer in layers)
        gemm += 3 * sum(self._adapter_work(prefixes))
        attention = (self.forward_passes + 2 * backward) * work.in_mixers(arch, load, layers)
        return Flops(2 * load.tokens * gemm, 2 * attention)

    def head(self, load: BatchStats) -> Flops:
        if self._config.draft:
            return Flops()
        passes = self.forward_passes + 1 + self._trains("head.weight")
        return Flops(2 * passes * load.labels * self._arch.hidden * self._arch.head_rows)

    def vision(self, load: BatchStats) -> Flops:
        """What is frozen from the pixels on runs once, for the policy and its reference."""
        if (vision := self._arch.vision) is None:
            return Flops()
        backbone, projector = (sum(self._adapter_work((f"vision.{part}.",))) for part in ("backbone", "projector"))
        trains_backbone, trains_projector = self._trains("vision.backbone."), self._trains("vision.projector.")
        in_backbone, in_projector = (part in self.trained_vision_parts for part in ("backbone", "projector"))
        forward = self.forward_passes if in_backbone else 1
        projector_passes = (self.forward_passes + 1 if in_backbone or in_projector else 1) + trains_projector
        patch: float = (forward + trains_backbone) * vision.per_patch_embedded + 3 * backbone
        patch += (forward + in_backbone + trains_backbone) * vision.per_patch
        patch += (projector_passes * vision.per_feature + 3 * projector) / vision.merge**2
        attention = sum(count * vision.attention_cost(grid) for grid, count in load.grids.items())
        return Flops(2 * load.patches * patch, 2 * (forward + 2 * in_backbone) * attention)

    def other_model(self, load: BatchStats) -> Flops:
        """The teacher's FLOPs, or the draft's."""
        if self._config.teacher:
            return _forward_pass(self._config.teacher.arch, load)
        if self._config.draft and isinstance(objective := self._config.objective, DraftObjective):
            return _draft(self._config.draft, load, has_teacher=objective.needs_teacher)
        return Flops()

    def _trains(self, name: str) -> bool:
        """Whether the weight `name` gets a gradient, or any weight of the part that `name` is the prefix of."""
        if self._adapter.added:
            return any(each.startswith(name) for each in self._adapter.whole)
        return not self._config.draft and self._config.trains(name)

    def _adapter_work(self, prefixes: tuple[str, ...]) -> Iterator[int]:
        for name, size in self._adapter.added.items():
            if name.startswith(prefixes):
                yield size * work.uses_by_a_token(self._arch, name)


def _forward_pass(arch: Architecture, load: BatchStats) -> Flops:
    gemm = load.tokens * work.per_token(arch) + load.labels * arch.hidden * arch.vocab
    attention = work.in_mixers(arch, load)
    if vision := arch.vision:
        gemm += load.patches * (vision.per_patch_embedded + vision.per_patch + vision.per_feature / vision.merge**2)
        attention += sum(count * vision.attention_cost(grid) for grid, count in load.grids.items())
    return Flops(2 * gemm, 2 * attention)


def _draft(draft: DraftShape, load: BatchStats, *, has_teacher: bool) -> Flops:
    """An estimate, which takes every slot of a block to have a label, and every anchor to lie in mid-response."""
    arch, sizes = draft.arch, {name: math.prod(rule.local_shape(1)) for name, rule in draft_rules(draft).items()}
    slots = min(load.labels, load.examples * draft.max_anchors) * draft.slots
    in_context = sum(size for name, size in sizes.items() if name.endswith("linear_kv.weight"))
    in_slots = sum(
        size for name, size in sizes.items() if name not in (*BORROWED, "fc.weight", "markov.embedding.weight")
    )
    gemm = load.tokens * (2 * sizes["fc.weight"] + 3 * in_context)
    gemm += slots * (3 * in_slots + (2 + has_teacher) * sizes["head.weight"])
    keys = (load.tokens - load.labels / 2) / max(load.examples, 1) + draft.slots
    return Flops(2 * gemm, 2 * 3 * slots * keys * work.per_attended_key(arch))
