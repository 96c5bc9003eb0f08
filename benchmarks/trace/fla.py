"""A stand-in for flash-linear-attention's gated delta rule. It checks the arguments as that kernel needs them."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.trace.device import FakeDevice
from benchmarks.trace.events import VERSIONS, Kernel
from benchmarks.trace.operations import require, size_of
from megatron_mpo.jobs.plan.timing import attention_rate

MODULE = "fla.ops.gated_delta_rule"


def _kernel(name: str, moved: float, flops: float) -> Kernel:
    """It is taken to run at FA2's rate for runs as short as its chunks."""
    rate = attention_rate("FA2", head_size=128, keys=64, causal=False, backward=False)
    return Kernel(name, moved, flops, "attention", dict.fromkeys(VERSIONS, flops / rate))


def install(device: FakeDevice) -> None:
    class Scan(torch.autograd.Function):
        """Its FLOPs are those of the recurrence. Each chunk's state is written and read once in a pass."""

        @staticmethod
        def forward(ctx: Any, runs: int, chunks: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
            key, value = inputs[1:3]
            state = torch.Size([value.shape[2], key.shape[3], value.shape[3]])
            out, final = value.new_empty(value.shape), value.new_empty(runs, *state, dtype=torch.float32)
            ctx.flops = 6 * value.shape[1] * state.numel()
            ctx.moved = size_of([*inputs, out, final]) + 2 * chunks * state.numel() * value.itemsize
            ctx.save_for_backward(*inputs)
            device.record(_kernel("gated_delta_rule", ctx.moved, ctx.flops))
            return out, final

        @staticmethod
        def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
            device.record(_kernel("gated_delta_rule_backward", 3 * ctx.moved, 2 * ctx.flops))
            return None, None, *map(torch.empty_like, ctx.saved_tensors)

    def chunk_gated_delta_rule(*inputs: Tensor, initial_state: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
        (query, key, value, g, beta), bounds, chunks = inputs, options["cu_seqlens_cpu"], options["chunk_indices"]
        lengths, states = bounds.diff(), [] if initial_state is None else [initial_state]
        on_device = *inputs, *states, options["cu_seqlens"], chunks
        require(all(each.is_cuda for each in on_device), "the delta rule has an operand on the host")
        require(query.dtype == key.dtype == value.dtype, "the delta rule has operands of several dtypes")
        require(query.shape == key.shape and not value.shape[2] % key.shape[2], "the delta rule's heads do not match")
        require(g.shape == beta.shape == value.shape[:3], "the delta rule needs g and beta for each value head")
        require(value.shape[:2] == (1, bounds[-1]) and bool(lengths.all()), "the delta rule's runs are wrong")
        require(len(chunks) == (lengths / options["chunk_size"]).ceil().sum(), "the delta rule's chunks are wrong")
        require(all(len(each) == len(lengths) for each in states), "the delta rule needs a state for each run")
        return Scan.apply(len(lengths), len(chunks), *inputs, *states)

    sys.modules[MODULE] = ModuleType(MODULE)
    vars(sys.modules[MODULE]).update(chunk_gated_delta_rule=chunk_gated_delta_rule)
