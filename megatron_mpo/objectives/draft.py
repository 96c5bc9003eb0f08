"""DSpark's loss (arXiv:2607.05147): cross-entropy, L1 distance to the target, and a confidence term.

A draft model predicts blocks of tokens. Each position in a block is a *slot*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.config.schema import ObjectiveConfig
from megatron_mpo.objectives.objective import Input, Objective, ObjectiveContext
from megatron_mpo.records import Blocks, Comparison, ExampleKind, LossOutput
from megatron_mpo.uploads import upload

CompareSlots = Callable[[Tensor, Tensor], Comparison]
"""Compares the draft with the target on the supervised slots, given each slot's cross-entropy and L1 weights."""

_USES = frozenset({"loss_decay_gamma", "truncate_responses"})


def supervised(eval_mask: Tensor, block_keep_mask: Tensor) -> Tensor:
    """The mask of supervised slots, which every term, denominator and metric uses."""
    return eval_mask.bool() & block_keep_mask.bool()[..., None]


def _slot_weights(mask: Tensor, gamma: float | None, dtype: torch.dtype = torch.float32) -> Tensor:
    slots = torch.arange(mask.shape[-1], dtype=dtype, device=mask.device)
    return mask * ((-slots / gamma).exp() if gamma and gamma > 0 else torch.ones_like(slots))


def _block_terms(
    weights: Tensor,
    mask: Tensor,
    slots: Tensor,
    head: CompareSlots,
    confidence: Tensor | None,
    alphas: dict[str, float],
    *,
    has_teacher: bool,
) -> LossOutput:
    """The loss, and each block's metric sums and counts.

    `weights` and `mask` are [blocks, slots]. `slots` indexes the supervised ones in the flattened `mask`, and
    `confidence` has a logit for each.
    """
    slot_weights = weights.flatten().index_select(0, slots)
    compared = head(alphas.get("draft_ce", 0) * slot_weights, alphas.get("draft_l1", 0) * slot_weights)
    acceptance = (1 - compared.divergence / 2).clamp(0, 1)
    loss, values = compared.total, {"draft_ce": compared.nll, "draft_l1": compared.divergence}
    if confidence is not None:
        values["draft_confidence"] = F.binary_cross_entropy_with_logits(confidence, acceptance, reduction="none")
        loss = loss + alphas["draft_confidence"] * (slot_weights * values["draft_confidence"]).sum()

    def by_slot(value: Tensor) -> Tensor:
        return weights.new_zeros(mask.numel()).index_copy(0, slots, value.detach()).view_as(mask)

    sums = {f"loss/{name}": (weights * by_slot(values[name])).sum(1) for name in alphas}
    sums = {"loss": torch.stack([alpha * sums[f"loss/{name}"] for name, alpha in alphas.items()]).sum(0), **sums}
    counts = dict.fromkeys(sums, weights.sum(1))
    if has_teacher:
        accepted, is_counted = by_slot(acceptance), mask.any(1)
        sums |= {"accept_rate": accepted.sum(1), "tau": is_counted * (1 + accepted.cumprod(1).sum(1))}
        counts |= {"accept_rate": mask.sum(1), "tau": is_counted}
        for slot in range(mask.shape[1]):
            sums[f"accept_rate/{slot}"], counts[f"accept_rate/{slot}"] = accepted[:, slot], mask[:, slot]
    return LossOutput(loss, sums, counts)


class DraftObjective(Objective):
    terms: ClassVar = {
        "draft_ce": _USES,
        "draft_l1": _USES,
        "draft_confidence": _USES | {"confidence_head_with_markov"},
    }
    example_kind = ExampleKind.CHOSEN
    inputs = Input.DRAFT

    def __init__(self, options: ObjectiveConfig, job: ObjectiveContext) -> None:
        super().__init__(options, job)
        self.has_confidence = "draft_confidence" in self.weights
        self.needs_teacher = self.has_confidence or "draft_l1" in self.weights

    @property
    def metric_names(self) -> list[str]:
        return [*super().metric_names, *(["accept_rate", "accept_rate/N", "tau"] if self.needs_teacher else [])]

    def weight_of(self, blocks: Blocks) -> float:
        """A micro-batch's contribution to the step's denominator: the sum of its slot weights."""
        mask = supervised(blocks.eval_mask, blocks.keep_mask)
        return float(_slot_weights(mask, self.options.loss_decay_gamma, torch.float64).sum())

    def __call__(
        self, blocks: Blocks, head: CompareSlots, confidence: Tensor | None, *, num_examples: int, like: Tensor
    ) -> LossOutput:
        """The loss and per-example metrics of a micro-batch of `num_examples` examples.

        `like` is any tensor on the device that `head` runs on.
        """
        mask = supervised(blocks.eval_mask, blocks.keep_mask)  # on the host, so that `nonzero` waits for no GPU
        mask, slots = (upload(each, like.device) for each in (mask, mask.flatten().nonzero()[:, 0]))
        weights = _slot_weights(mask, self.options.loss_decay_gamma)
        terms = _block_terms(weights, mask, slots, head, confidence, self.weights, has_teacher=self.needs_teacher)
        example_indices = upload(blocks.example_indices, like.device)

        def by_example(values: dict[str, Tensor]) -> dict[str, Tensor]:
            zeros = weights.new_zeros(
                num_examples + 1
            )  # the extra entry is for the placeholder block, which has no example
            return {
                name: zeros.index_add(0, example_indices, value.float())[:num_examples]
                for name, value in values.items()
            }

        return LossOutput(terms.loss, by_example(terms.sums), by_example(terms.counts))


@dataclass(frozen=True)
class DSparkLoss:
    """The result of `dspark_loss`. Only `loss` has a gradient.

    A disabled term is None. Without a teacher, so are the acceptance metrics.
    """

    loss: Tensor
    ce: Tensor | None
    l1: Tensor | None
    confidence: Tensor | None
    accept_rate: Tensor | None
    accept_rate_by_slot: Tensor | None  # [slots]
    tau: Tensor | None


def dspark_loss(
    *,
    draft_logits: Tensor,
    labels: Tensor,
    eval_mask: Tensor,
    block_keep_mask: Tensor,
    teacher_logits: Tensor | None = None,
    confidence_logits: Tensor | None = None,
    ce_alpha: float = 0.1,
    l1_alpha: float = 0.9,
    confidence_alpha: float = 1.0,
    loss_decay_gamma: float | None = 4.0,
) -> DSparkLoss:
    """DSpark's loss from full logits: the unfused reference. It computes in float32, or in float64 for float64 logits.

    Only slots where both masks are set count. Whatever the others hold is never read, and gets a gradient of 0.

    Args:
        draft_logits: [..., blocks, slots, vocabulary], with the Markov bias added.
        labels: [..., blocks, slots].
        eval_mask: [..., blocks, slots].
        block_keep_mask: [..., blocks].
        teacher_logits: Like `draft_logits`. The L1 and confidence terms need them.
        confidence_logits: [..., blocks, slots], before the sigmoid. Without them there is no confidence term.
        ce_alpha, l1_alpha, confidence_alpha: The terms' weights.
        loss_decay_gamma: Slot k has the weight exp(-k / gamma). With None or 0, every slot has 1.
    """
    slots = draft_logits.shape[:-1]
    shapes = {
        "labels": (labels, slots),
        "eval_mask": (eval_mask, slots),
        "block_keep_mask": (block_keep_mask, slots[:-1]),
    }
    optional = {"teacher_logits": (teacher_logits, draft_logits.shape), "confidence_logits": (confidence_logits, slots)}
    for name, (tensor, shape) in (*shapes.items(), *optional.items()):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must be {list(shape)} to match draft_logits, not {list(tensor.shape)}")
    alphas = {"draft_ce": ce_alpha}
    if l1_alpha:
        alphas["draft_l1"] = l1_alpha
    if confidence_logits is not None:
        alphas["draft_confidence"] = confidence_alpha
    if teacher_logits is None and len(alphas) > 1:
        raise ValueError("the L1 and confidence terms need teacher_logits")
    mask, dtype = supervised(eval_mask, block_keep_mask), torch.promote_types(draft_logits.dtype, torch.float32)
    supervised_labels = labels[mask].long()
    if (outside := (supervised_labels < 0) | (supervised_labels >= draft_logits.shape[-1])).any():
        raise ValueError(f"a supervised label is {int(supervised_labels[outside][0])}, outside the vocabulary")

    def head(ce_weights: Tensor, l1_weights: Tensor) -> Comparison:
        log_q = draft_logits[mask].to(dtype).log_softmax(1)
        nll = -log_q.gather(1, supervised_labels[:, None])[:, 0]
        l1 = torch.zeros_like(nll)
        if teacher_logits is not None:
            l1 = (log_q.exp() - teacher_logits.detach()[mask].to(dtype).softmax(1)).abs().sum(1)
        return Comparison((ce_weights * nll + l1_weights * l1).sum(), nll.detach(), l1.detach())

    flat = mask.reshape(-1, mask.shape[-1])
    confidence = None if confidence_logits is None else confidence_logits[mask].to(dtype)
    weights = _slot_weights(flat, loss_decay_gamma, dtype)
    indices = flat.flatten().nonzero()[:, 0]
    terms = _block_terms(weights, flat, indices, head, confidence, alphas, has_teacher=teacher_logits is not None)

    def normalize(total: Tensor, name: str) -> Tensor:
        count = terms.counts[name].sum()
        return total / count.where(count > 0, 1)

    means = {name: normalize(value.sum(), name) for name, value in terms.sums.items()}
    rates = [mean for name, mean in means.items() if name.startswith("accept_rate/")]
    return DSparkLoss(
        loss=normalize(terms.loss, "loss"),
        ce=means["loss/draft_ce"],
        l1=means.get("loss/draft_l1"),
        confidence=means.get("loss/draft_confidence"),
        accept_rate=means.get("accept_rate"),
        accept_rate_by_slot=torch.stack(rates) if rates else None,
        tau=means.get("tau"),
    )
