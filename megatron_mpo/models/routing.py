"""DeepSeek's choice of experts.

Megatron's own differs from transformers' in how it scores a group and when it normalises, and moves the bias.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from megatron_mpo.models.architecture import Experts, SigmoidRouting


def route_by_sigmoid(router: TopKRouter, experts: Experts, options: SigmoidRouting) -> None:
    """The bias stays as it was stored, so that the policy and its reference differ only by what was learnt."""
    router.choice_bias = nn.Parameter(torch.empty(experts.count), requires_grad=False)

    def routing(logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        scores = logits.flatten(0, 1).float().sigmoid()
        merit = (scores.detach() + router.choice_bias).unflatten(1, (options.groups, -1))
        if options.chosen_groups < options.groups:
            is_open = _best(merit.topk(2, dim=2).values.sum(2), options.chosen_groups)
            merit = merit.masked_fill(~is_open[..., None], -torch.inf)
        chosen = _best(merit.flatten(1), experts.top_k)
        weights = scores * chosen
        if experts.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * options.gain, chosen

    router.routing = routing


def _best(values: Tensor, count: int) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, values.topk(count, dim=1).indices, True)
