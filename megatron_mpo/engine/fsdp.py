"""AdamW on the shards that FSDP2 leaves each rank of a transformers model, with the interface of Megatron's."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from megatron_mpo.compat.upstream import NonFiniteGradient
from megatron_mpo.config import schema
from megatron_mpo.engine.optimizer import MOMENTS, Optimizer, own_rates, schedule_of
from megatron_mpo.models.generic.model import TransformersModel


class FsdpOptimizer(Optimizer):
    def __init__(
        self, model: TransformersModel, options: schema.OptimizerConfig, schedule: schema.SchedulerConfig, *, steps: int
    ) -> None:
        self.updates, self.stages, self._model, self._clip = 0, model.stages, model, options.clip_grad
        self._own_rates, self._trained = own_rates(options), dict[Tensor, Any]()
        parts, groups = {"vision.backbone.": "vision", "vision.projector.": "projector"}, dict[Any, list[Tensor]]()
        for role, shard in model.trained():
            part = next((name for prefix, name in parts.items() if role.startswith(prefix)), "")
            decays = shard.parameter.ndim > 1  # norms and biases do not
            groups.setdefault((part, decays), []).append(shard.parameter)
            self._trained[shard.parameter] = shard.whole
        self._adam = torch.optim.AdamW(
            [
                {"params": own, "wd_mult": float(decays), **self._own_rates.get(part, {})}
                for (part, decays), own in groups.items()
            ],
            betas=(options.adam_beta1, options.adam_beta2),
            eps=options.adam_eps,
            fused=True,
        )
        self._schedule = schedule_of(self._adam, options, schedule, steps)

    def zero_grad(self) -> None:
        for rows, whole in self._trained.items():
            rows.grad = whole.grad = None

    def update(self) -> float:
        parts, ranks = [], dist.get_world_size()
        for rows, whole in self._trained.items():
            gradient = whole.grad.to_local() if isinstance(whole.grad, DTensor) else whole.grad
            rows.grad = torch.zeros_like(rows) if gradient is None else gradient.contiguous()
            copies = 1 if isinstance(whole, DTensor) else ranks
            if copies > 1:  # FSDP averages only the gradients of what it shards
                dist.all_reduce(rows.grad.div_(copies))
            parts.append(torch.linalg.vector_norm(rows.grad, dtype=torch.float64).square() / copies)
        squares = torch.stack(parts).sum()
        dist.all_reduce(squares)
        if not math.isfinite(norm := math.sqrt(squares)):
            raise NonFiniteGradient
        if self._clip:
            torch.nn.utils.clip_grads_with_norm_(self._trained, self._clip, squares.sqrt().float())
        self._model.reshard()
        self._adam.step()
        self.updates += 1
        self.zero_grad()
        return norm

    def gather_weights(self) -> None:
        self._model.reshard()

    def state(self) -> Iterator[tuple[Any, int, dict[str, Tensor]]]:
        for rows in self._trained:
            if not (state := self._adam.state[rows]):
                state.update({name: torch.zeros_like(rows) for name in MOMENTS}, step=rows.new_zeros(()))
            master = {} if self._model.spec.dtype == torch.float32 else {"master": rows.data}
            yield rows, 0, {name: state[name] for name in MOMENTS} | master

    def _adams(self) -> list[torch.optim.Optimizer]:
        return [self._adam]
