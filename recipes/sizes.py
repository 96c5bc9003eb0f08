"""The one table of released models, with a layout for each kind of training on a number of 80 GB GPUs.

The layouts are chosen by the planner's estimates. None has been timed on a cluster.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Layout:
    gpus: int
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    recompute: bool = False
    tuned: "Layout | None" = None  # a faster one that leaves less memory: see `TunedConfig`

    @property
    def options(self) -> dict[str, Any]:
        has_copies = self.gpus > self.tp * self.pp
        return {
            "tensor_model_parallel_size": self.tp,
            "sequence_parallel": self.tp > 1,
            "pipeline_model_parallel_size": self.pp,
            "virtual_pipeline_model_parallel_size": self.vpp if self.vpp > 1 else None,
            "overlap_p2p_comm": self.vpp > 1,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "recompute_granularity": "full" if self.recompute else None,
            "overlap_grad_reduce": has_copies,
            "overlap_param_gather": has_copies,
        }

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "VPP": self.vpp, "CP": self.cp, "EP": self.ep}
        parts = [f"{name}{size}" for name, size in sizes.items() if size > 1]
        if self.recompute:
            parts.append("full recompute")
        return ", ".join([f"{self.gpus} x 80 GB", *parts])


@dataclass(frozen=True)
class Size:
    """A released model. It has the recipes of each kind of training that it has a layout for."""

    model: str  # its name on the Hub
    full: Layout
    lora: Layout
    draft: Layout | None = None
    video: Layout | None = None
    mla: Layout | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # that all its recipes set


SIZES: dict[str, dict[str, Size]] = {
    "qwen3_vl": {
        "2b": Size(
            "Qwen/Qwen3-VL-2B-Instruct",
            full=Layout(8),
            lora=Layout(1),
            draft=Layout(8),
            video=Layout(8, tp=2),
            mla=Layout(8),
        ),
        "4b": Size(
            "Qwen/Qwen3-VL-4B-Instruct",
            full=Layout(8, tp=2),
            lora=Layout(2, tp=2),
            draft=Layout(8),
            video=Layout(8, tp=4),
            mla=Layout(8),
        ),
        "8b": Size(
            "Qwen/Qwen3-VL-8B-Instruct",
            full=Layout(8, tp=4, tuned=Layout(8, tp=2, cp=2)),
            lora=Layout(1, recompute=True),
            draft=Layout(8),
            video=Layout(8, tp=4, recompute=True, tuned=Layout(8, tp=4, cp=2)),
            mla=Layout(8, tp=2),
        ),
        "32b": Size(
            "Qwen/Qwen3-VL-32B-Instruct",
            full=Layout(32, tp=8),
            lora=Layout(4, tp=4, recompute=True, tuned=Layout(4, tp=4)),
            draft=Layout(8, tp=2),
            mla=Layout(8, tp=8, tuned=Layout(8, tp=4)),
        ),
        "30b_a3b": Size(
            "Qwen/Qwen3-VL-30B-A3B-Instruct",
            full=Layout(16, tp=4, ep=8, recompute=True, tuned=Layout(16, tp=2, ep=8, recompute=True)),
            lora=Layout(4, ep=4, recompute=True, tuned=Layout(4, tp=2, ep=4)),
            draft=Layout(8, ep=8),
            video=Layout(16, tp=4, ep=8, recompute=True),
            mla=Layout(8, tp=2, ep=8),
        ),
        "235b_a22b": Size(
            "Qwen/Qwen3-VL-235B-A22B-Instruct",
            full=Layout(
                128, tp=4, pp=8, ep=8, recompute=True, tuned=Layout(128, tp=4, pp=8, vpp=4, ep=8, recompute=True)
            ),
            lora=Layout(16, tp=2, pp=2, ep=8, recompute=True),
            draft=Layout(16, tp=4, ep=16),
        ),
    },
}
