"""The router of an MoE layer."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from megatron_mpo.kernels.gemm import float32_linear
from megatron_mpo.models.architecture import Experts, SigmoidRouting
from megatron_mpo.models.load_balancing import LoadBalancer


class IndexRouter(TopKRouter):
    """Megatron's router, with our load-balancing loss and with DeepSeek's routing as transformers computes it.

    Megatron's own sigmoid routing scores a group differently, normalises at another point, and updates the bias.
    """

    def __init__(self, *, experts: Experts, **options: Any) -> None:
        super().__init__(**options)
        self.experts = experts
        self.balancer: LoadBalancer | None = None
        if experts.sigmoid:
            # The bias stays as it was stored, so that the policy and its reference differ only by what was trained.
            self.choice_bias = nn.Parameter(torch.empty(experts.count), requires_grad=False)

    def gating(self, hidden: Tensor) -> Tensor:
        return float32_linear(hidden.flatten(0, 1), self.weight).unsqueeze(1)

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's chosen experts, both [tokens, top k]."""
        logits = logits.flatten(0, 1)
        weights, choices = self._choose(logits)
        if self._is_balancing(padding_mask):
            weights = self._with_loss(weights, logits, _as_mask(choices, logits), padding_mask)
        return weights, choices

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self.experts.sigmoid:
            return self._choose_by_sigmoid(logits, self.experts.sigmoid)
        if not self.experts.renormalise:
            return logits.softmax(1).topk(self.experts.top_k, dim=1)
        highest, choices = logits.topk(self.experts.top_k, dim=1)
        return highest.softmax(1), choices

    def _choose_by_sigmoid(self, logits: Tensor, options: SigmoidRouting) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        biased = (scores.detach() + self.choice_bias).unflatten(1, (options.groups, -1))
        if options.chosen_groups < options.groups:
            group_scores = biased.topk(2, dim=2).values.sum(2)
            is_chosen = _as_mask(group_scores.topk(options.chosen_groups, dim=1).indices, group_scores)
            biased = biased.masked_fill(~is_chosen[..., None], -torch.inf)
        choices = biased.flatten(1).topk(self.experts.top_k, dim=1).indices
        weights = scores.gather(1, choices)
        if self.experts.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * options.gain, choices

    def _is_balancing(self, padding_mask: Tensor | None) -> bool:
        # Without gradients this is an evaluation, or a first pass that will be recomputed.
        return self.balancer is not None and padding_mask is not None and torch.is_grad_enabled()

    def _with_loss(self, weights: Tensor, logits: Tensor, chosen: Tensor, padding_mask: Tensor | None) -> Tensor:
        assert self.balancer is not None and padding_mask is not None
        return self.balancer.add_loss(weights, logits, chosen, ~padding_mask.flatten())


class MaskRouter(IndexRouter):
    """The same router for Megatron's own `MoELayer`, which is built around Transformer Engine's experts."""

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        """Each token's weight for each expert, and whether it chose that expert, both [tokens, experts]."""
        flat = logits.flatten(0, 1)
        if self.config.moe_router_fusion:
            weights, chosen = TopKRouter.routing(self, logits, padding_mask=padding_mask, **options)
        else:
            weights, choices = self._choose(flat)
            weights, chosen = torch.zeros_like(flat).scatter(1, choices, weights), _as_mask(choices, flat)
        if self._is_balancing(padding_mask):
            # For DeepEP, megatron-core 0.21's fused router gives the chosen experts' numbers in place of a mask.
            mask = chosen if chosen.dtype == torch.bool else _as_mask(chosen.long(), flat)
            weights = self._with_loss(weights, flat, mask, padding_mask)
        return weights, chosen


def _as_mask(indices: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.bool).scatter_(1, indices, True)
