"""Quantization-aware training: the decoder's linear layers fake-quantize their weights and inputs as a server will.

The fake quantization and its straight-through gradient are ModelOpt's. The ranges (amax) are computed here, over the
ranks that share a matrix, so that they are the same in every layout.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_mpo.compat.modelopt import SCHEMES, fake_quantize
from megatron_mpo.compat.upstream import transform_operands
from megatron_mpo.errors import UserError
from megatron_mpo.models.model import Model
from megatron_mpo.models.weights import DECODER_LINEAR
from megatron_mpo.parallel.world import World


class FakeQuantization:
    def __init__(self, model: Model, scheme: str) -> None:
        self.scheme, self._calibrating = SCHEMES[scheme], False
        self._ranges: dict[str, Tensor] = {}  # of each layer's input; a layer's experts share one, as when served
        owners = model.owners()
        chosen = [name for name in model.shards if DECODER_LINEAR.fullmatch(name)]
        if not chosen:
            raise UserError("--quantize inserted no quantizer: the model has no supported linear layer.")
        for name in chosen:
            shard = model.shards[name]
            self._wrap(owners[shard.parameter], name, column_parallel=shard.mapping.dim == 0)

    @contextlib.contextmanager
    def calibrating(self, world: World) -> Iterator[None]:
        """Calibrate on the forward passes in this context, which are not fake-quantized.

        The largest absolute input that each layer sees on any rank becomes its range.
        """
        self._calibrating = True
        yield
        self._calibrating = False
        seen = world.all_gather({name: float(largest) for name, largest in self._ranges.items()})
        names = {name for rank_ranges in seen for name in rank_ranges}
        largest = {name: max(rank_ranges.get(name, 0.0) for rank_ranges in seen) for name in names}
        self._ranges = {name: torch.tensor(value, device=world.device) for name, value in largest.items()}

    def _wrap(self, linear: Any, name: str, *, column_parallel: bool) -> None:
        def amax(values: Tensor, dims: tuple[int, ...], *, is_split: bool) -> Tensor:
            found = values.detach().abs().amax(dims, keepdim=bool(dims)).float()
            if is_split and linear.tp_group.size() > 1:
                dist.all_reduce(found, dist.ReduceOp.MAX, group=linear.tp_group)
            return found

        def fake_quantize_operands(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            if self._calibrating:
                if inputs.numel():
                    found = amax(inputs, (), is_split=False)
                    self._ranges[name] = torch.maximum(found, self._ranges.get(name, found))
                return inputs, weight
            if inputs.numel():
                per_token = self.scheme.per_token
                limit = amax(inputs, (-1,), is_split=not column_parallel) if per_token else self._ranges[name]
                inputs = fake_quantize(inputs, limit, self.scheme)
            per_matrix = (-2, -1) if weight.ndim == 3 else ()  # each of a stack of experts has its own range
            dims = (-1,) if self.scheme.per_channel else per_matrix
            limit = amax(weight, dims, is_split=not (column_parallel and self.scheme.per_channel))
            return inputs, fake_quantize(weight, limit, self.scheme)

        transform_operands(linear, fake_quantize_operands)
