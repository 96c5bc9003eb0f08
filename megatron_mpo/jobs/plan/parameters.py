"""Count the parameters that each rank holds and trains. The counts come from the weight table, and are exact."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.draft.shape import BORROWED, draft_rules
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.models.weights import weight_rules
from megatron_mpo.models.work import rules_with_one_expert
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.resolve.lora import adapter_sizes
from megatron_mpo.resolve.resolved import ResolvedConfig


@dataclass(frozen=True)
class Counts:
    """One rank's parameter counts. Experts are separate, because a different group shards their optimizer state."""

    frozen: int = 0
    dense: int = 0
    experts: int = 0

    @property
    def total(self) -> int:
        return self.frozen + self.dense + self.experts

    def updated(self, layout: ParallelDims) -> float:
        """The parameters whose optimizer state this rank holds."""
        return self.dense / (layout.data * layout.context) + self.experts / layout.expert_copies


def count_parameters(config: ResolvedConfig, rank: int) -> tuple[Counts, int]:
    """A pipeline rank's counts: of the trained model, and of any reference, teacher, target or reward model."""
    spec = config.spec
    if config.draft:
        own = (rule for name, rule in draft_rules(config.draft).items() if name not in BORROWED)
        return Counts(dense=sum(math.prod(rule.local_shape(spec.layout.tensor)) for rule in own)), _total(spec, rank)
    adapter = adapter_sizes(config.cfg.peft, spec.arch, config.trains)
    if adapter.added:
        base = _count(spec, rank, _sizes(spec), adapter.whole.__contains__)
        added = _count(spec, rank, adapter.added.items(), lambda _: True)
        counts = Counts(base.frozen, base.dense + added.dense, added.experts)
    else:
        counts = _count(spec, rank, _sizes(spec), lambda name: config.trains(name) and not name.endswith("choice_bias"))
    if not config.objective.needs_reference or config.cfg.objective.reference == "cache":
        reference = 0
    elif config.cfg.checkpoint.reference_checkpoint:
        reference = _total(spec, rank)
    elif adapter.added:  # the reference has a copy of what trains, but for the matrices of a new adapter
        reference = counts.dense + counts.experts if config.cfg.peft.lora_adapter else base.dense
    else:  # it shares the frozen parts of the policy's vision encoder
        reference = _total(spec, rank, lambda name: config.trains(name) or not name.startswith("vision."))
    teachers = sum(_total(each, rank) for each in config.teachers.values())
    return counts, reference + teachers + (whole_parameters(config.reward_model) if config.reward_model else 0)


def quantized_copy_bytes(config: ResolvedConfig, rank: int) -> int:
    """The copies of the decoder's matrices that FP8 training and --quantize hold.

    In FP8, a model that is only run forward has one, and one with a backward pass also has its transpose. --quantize
    keeps a fake-quantized one for the backward pass, unless the layers are recomputed.
    """

    def matrices(spec: ModelSpec) -> int:
        return _total(spec, rank, re.compile(r"layers\..*\.linear_\w+\.weight").fullmatch)

    if config.cfg.model.quantize and config.spec.recompute != "full":
        return config.spec.dtype.itemsize * matrices(config.spec)
    if config.spec.precision != "fp8":
        return 0
    copies = 1 if config.draft else 2 + config.objective.needs_reference
    return copies * matrices(config.spec) + sum(map(matrices, config.teachers.values()))


def _total(spec: ModelSpec, rank: int, is_counted: Callable[[str], object] = lambda _: True) -> int:
    sizes = ((name, size) for name, size in _sizes(spec) if is_counted(name))
    return _count(spec, rank, sizes, lambda _: False).total


def _sizes(spec: ModelSpec) -> Iterable[tuple[str, int]]:
    for name, rule in rules_with_one_expert(spec.arch).items():
        yield (
            name,
            math.prod(rule.local_shape(spec.layout.expert_tensor if ".experts." in name else spec.layout.tensor)),
        )


def _count(spec: ModelSpec, rank: int, sizes: Iterable[tuple[str, int]], trains: Callable[[str], bool]) -> Counts:
    arch, layout = spec.arch, spec.layout
    layers = {str(layer) for stage in spec.stages[rank :: layout.pipeline] for layer in stage}
    is_first, is_last = rank == 0, rank == layout.pipeline - 1
    has_head = is_last and not (arch.tied and len(spec.stages) == 1)
    is_on_rank = {"embedding": is_first, "vision": is_first, "final_layernorm": is_last, "head": has_head}
    counts = dict.fromkeys(("frozen", "dense", "experts"), 0)
    for name, size in sizes:
        part, number, *_ = name.split(".")
        if is_on_rank.get(part, number in layers):
            copies = arch.experts.count // layout.expert if arch.experts and ".experts." in name else 0
            counts["frozen" if not trains(name) else "experts" if copies else "dense"] += size * (copies or 1)
    return Counts(**counts)


@functools.cache
def whole_parameters(arch: Architecture) -> int:
    """The parameters of the model when it is not split among ranks."""
    shapes = {source.name: source.stored_shape for rule in weight_rules(arch, {}).values() for source in rule.sources}
    return sum(map(math.prod, shapes.values()))
