"""Hold each pass through a layer to its allowance of host synchronisations: none if dense, and one with experts."""

import bisect
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from benchmarks.trace.device import FakeDevice
from benchmarks.trace.operations import require


@dataclass
class _Pass:
    layer: nn.Module
    direction: str
    waits: int = 0

    def count(self, cause: str) -> None:
        self.waits += 1
        has_experts = hasattr(getattr(self.layer, "mlp", None), "experts")
        kind = "an MoE layer's" if has_experts else "a dense layer's"
        require(
            self.waits <= has_experts, f"host synchronisation {self.waits} in {kind} {self.direction} pass: {cause}"
        )


@contextlib.contextmanager
def watching_layers(device: FakeDevice) -> Iterator[None]:
    """A backward pass is known by its autograd nodes, whose numbers were given out during the layer's forward pass."""
    from megatron.core.transformer import TransformerLayer
    from transformers.modeling_layers import GradientCheckpointingLayer

    from megatron_mpo.models.draft.model import DraftLayer
    from megatron_mpo.models.vision.qwen_vl import Block

    kinds = TransformerLayer, DraftLayer, Block, GradientCheckpointingLayer
    running: list[_Pass] = []
    first_nodes, backward_passes = [0], [None]  # from each node's number on, the pass that the nodes belong to

    def enter(module: nn.Module, _: Any) -> None:
        if isinstance(module, kinds):
            running.append(_Pass(module, "forward"))
            mark(_Pass(module, "backward"))

    def leave(module: nn.Module, *_: Any) -> None:
        if isinstance(module, kinds):
            running.pop()
            mark(None)

    def mark(backward_pass: _Pass | None) -> None:
        first_nodes.append(torch.autograd._get_sequence_nr())
        backward_passes.append(backward_pass)

    def count(cause: str) -> None:
        if running:
            running[-1].count(cause)
        elif node := torch._C._current_autograd_node():
            owner = backward_passes[bisect.bisect_right(first_nodes, node._sequence_nr()) - 1]
            if owner:
                owner.count(cause)

    device.on_host_sync = count
    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True):
        yield
