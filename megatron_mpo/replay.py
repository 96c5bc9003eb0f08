"""Router replay (arXiv:2510.11370): a micro-batch's tokens go to the experts that they went to before.

Only the choice is replayed. Its weights come from the live logits, so the router keeps its gradient.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_mpo.uploads import upload

FREE = -1  # in place of the experts of a token that the live router is to route, such as padding
Settle = Callable[[Tensor], Tensor]
"""Takes a router's own choices [tokens, top k], and gives those that it is to use."""


class RouterReplay:
    """It travels with its micro-batch, so recomputation and pipelines need no queue. Layers count among the MoE's."""

    def __init__(self, experts: Tensor | None) -> None:
        """`experts` is [tokens, layers, top k], on the host. Without it, the routers' own choices are recorded."""
        self._experts, self.tokens = experts, slice(0)  # those that this rank routes
        self.recorded: dict[int, Tensor] = {}
        self.counts: dict[int, Tensor] = {}  # of the tokens that the live router would send elsewhere, and of all

    def for_layers(self, layers: Sequence[int], tokens: slice, device: torch.device) -> list[Settle]:
        self.tokens = tokens
        if self._experts is None:
            return [functools.partial(self._record, layer) for layer in layers]
        own = upload(self._experts[tokens, list(layers)], device)
        return [functools.partial(self._replace, *pair) for pair in zip(layers, own.unbind(1), strict=True)]

    def _record(self, layer: int, live: Tensor) -> Tensor:
        self.recorded[layer] = live.short()
        return live

    def _replace(self, layer: int, earlier: Tensor, live: Tensor) -> Tensor:
        is_known = earlier[:, :1] != FREE
        choices = earlier.long().where(is_known, live)
        if layer not in self.counts:  # or else the layer is being recomputed
            is_new = (choices[:, :, None] != live[:, None]).all(2).any(1)
            self.counts[layer] = torch.stack([is_new.sum(), is_known.sum()])
        return choices
