"""AdamW with its moments stored in a narrower type. Megatron's own needs Transformer Engine, and so a GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.adamw import adamw

_PIECE = 2**25  # values that are updated at once, which bounds the float32 copies of the moments to 256 MiB


class CompactAdamW(torch.optim.AdamW):
    """Updates flat float32 parameters in float32, and then rounds each moment to its type in `dtypes`."""

    def __init__(self, groups: list[dict[str, Any]], dtypes: Mapping[str, torch.dtype]) -> None:
        super().__init__(groups)
        self._dtypes = dtypes

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                self._update(parameter, group)

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state.update({name: torch.zeros_like(parameter, dtype=dtype) for name, dtype in self._dtypes.items()})
            state["step"] = parameter.new_zeros(())
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        tensors = parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]
        for weight, gradient, *stored in zip(*(each.split(_PIECE) for each in tensors), strict=True):
            first, second = (moment.float() for moment in stored)
            adamw([weight], [gradient], [first], [second], [], [state["step"].clone()], fused=True, **settings)
            stored[0].copy_(first)
            stored[1].copy_(second)
        state["step"] += 1
