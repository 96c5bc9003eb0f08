"""What a run would take on each rank, and whether that fits a card."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_mpo.planning import activations
from megatron_mpo.planning.activations import PackShape
from megatron_mpo.planning.parameters import count_parameters
from megatron_mpo.records import Wanted
from megatron_mpo.training.outline import Outline

GIB = 2**30
RESERVED_BYTES, RESERVED_SHARE = 3 * GIB, 0.08  # for CUDA and NCCL; for what the allocator cannot use
PROMPT_SHARE, IMAGE_SHARE = 0.7, 0.6  # of a row's tokens, about as in MMPR


@dataclass(frozen=True)
class RankMemory:
    """In bytes, but for the count of `parameters`."""

    parameters: int
    weights: float
    gradients: float
    optimizer: float
    reference: float
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.reference + self.activations


@dataclass(frozen=True)
class Estimate:
    outline: Outline
    ranks: list[RankMemory]  # by pipeline rank; the ranks of one are alike
    bubble: float  # the share of a step that a rank waits for the pipeline
    row_tokens: int
    card_bytes: float

    @property
    def needed(self) -> float:
        return max(rank.total for rank in self.ranks) * (1 + RESERVED_SHARE) + RESERVED_BYTES

    @property
    def fits(self) -> bool:
        return self.needed <= self.card_bytes

    def lines(self) -> Iterator[str]:
        plan, tokens = self.outline.blueprint, self.outline.cfg.dataset.seq_length
        yield f"Estimates in GiB for each rank, in {plan.precision}, with a full pack of {tokens:,} tokens:"
        names = ("weights", "gradients", "optimizer", "reference", "activations", "total")
        yield f"{'ranks':>9}{'parameters':>16}" + "".join(f"{name:>13}" for name in names)
        each = plan.layout.world // plan.layout.pipeline
        for number, rank in enumerate(self.ranks):
            which = f"{number * each}-{(number + 1) * each - 1}" if each > 1 else str(number)
            yield f"{which:>9}{rank.parameters:>16,}" + "".join(f"{getattr(rank, name) / GIB:>13.1f}" for name in names)
        yield f"Pipeline bubble: {self.bubble:.0%} of a step, with rows of {self.row_tokens:,} tokens"
        verdict = "fits" if self.fits else "does not fit"
        yield f"It {verdict}: {self.needed / GIB:.1f} GiB with reserves, on cards of {self.card_bytes / GIB:g}"


def estimate(outline: Outline, *, card_gib: float, row_tokens: int) -> Estimate:
    cfg, layout = outline.cfg, outline.blueprint.layout
    row_tokens = min(row_tokens, cfg.dataset.seq_length)
    rows = math.ceil(cfg.train.global_batch_size / layout.data)
    in_a_pack = min(rows, cfg.dataset.seq_length / row_tokens, cfg.train.micro_batch_size or math.inf)
    packs = math.ceil(rows / in_a_pack / layout.pack_multiple) * layout.pack_multiple
    # Memory must hold the fullest pack, which may be one long row. Typical rows say only how many packs there are.
    tokens, shares = cfg.dataset.seq_length, outline.objective.wanted is not Wanted.CHOSEN and cfg.dataset.share_prompt
    images = IMAGE_SHARE * tokens * bool(outline.blueprint.arch.vision)
    pack = PackShape(tokens, images, (1 - PROMPT_SHARE) * tokens, (1 + PROMPT_SHARE * shares) * tokens, in_a_pack)
    ranks = [_rank_memory(outline, rank, pack, packs) for rank in range(layout.pipeline)]
    bubble = (layout.pipeline - 1) / (layout.virtual * packs + layout.pipeline - 1)
    return Estimate(outline, ranks, bubble, row_tokens, card_gib * GIB)


def _rank_memory(outline: Outline, rank: int, pack: PackShape, packs: int) -> RankMemory:
    layout, size = outline.blueprint.layout, outline.blueprint.dtype.itemsize
    counts, beside = count_parameters(outline, rank)
    expert_copies = layout.world // (layout.expert * layout.expert_tensor * layout.pipeline)
    updated = counts.dense / (layout.data * layout.context) + counts.experts / expert_copies
    state = 0 if outline.cfg.optimizer.optimizer_cpu_offload else 8 + 4 * (size < 4)  # moments, and a float32 copy
    return RankMemory(
        parameters=counts.total,
        weights=size * counts.total,
        gradients=4 * (counts.dense + counts.experts),
        optimizer=state * updated,
        reference=size * beside,
        activations=_activations(outline, rank, pack, packs),
    )


def _activations(outline: Outline, rank: int, pack: PackShape, packs: int) -> float:
    plan, layout = outline.blueprint, outline.blueprint.layout
    at_work = max(activations.layer_bytes(plan, layer, pack) for layer in (0, plan.arch.layers - 1))
    if outline.draft:
        kept, slots = activations.draft_bytes(plan, outline.draft, pack)
        return kept + at_work + activations.head_bytes(plan, slots, models=2, weight_trains=False)

    # The passes that a rank has made forward and not yet backward, in the order of Megatron's schedules.
    later = layout.pipeline - rank - 1
    ahead = later + 1 if layout.virtual == 1 else 2 * later + (layout.virtual - 1) * layout.pipeline + 1
    stages = (
        rank + layout.pipeline * (n // layout.pipeline % layout.virtual)
        for n in range(min(ahead, packs * layout.virtual))
    )
    total = sum(activations.stage_bytes(plan, stage, pack, tower_trains=outline.trains("vision.")) for stage in stages)
    if not later:
        trains = outline.trains("head.weight") and not outline.cfg.peft.lora_rank
        rows, models = pack.supervised / layout.context, 1 + bool(outline.teacher)
        total += activations.head_bytes(plan, rows, models=models, weight_trains=trains)
    return total + at_work
