"""The one table of released models, with a layout for each kind of training on a number of 80 GB GPUs.

The layouts are chosen by the planner's estimates. None has been timed on a cluster.
"""

from dataclasses import dataclass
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
    recomputed_layers: int | None = None  # by default all
    tuned: tuple["Layout", ...] = ()  # faster ones that leave less memory, the first for `gpus`: see `TunedConfig`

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
            "recompute_method": "block" if self.recomputed_layers else "uniform",
            "recompute_num_layers": self.recomputed_layers,
            "overlap_grad_reduce": has_copies,
            "overlap_param_gather": has_copies,
        }

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "VPP": self.vpp, "CP": self.cp, "EP": self.ep}
        parts = [f"{name}{size}" for name, size in sizes.items() if size > 1]
        if self.recompute:
            parts.append(f"{self.recomputed_layers} layers recomputed" if self.recomputed_layers else "full recompute")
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
            full=Layout(8, tp=4, tuned=(Layout(8, tp=2, cp=2),)),
            lora=Layout(1, recompute=True),
            draft=Layout(8),
            video=Layout(8, tp=4, recompute=True, tuned=(Layout(8, tp=4, cp=2),)),
            mla=Layout(8, tp=2),
        ),
        "32b": Size(
            "Qwen/Qwen3-VL-32B-Instruct",
            full=Layout(32, tp=8),
            lora=Layout(4, tp=4, recompute=True, tuned=(Layout(4, tp=4),)),
            draft=Layout(8, tp=2),
            mla=Layout(8, tp=8, tuned=(Layout(8, tp=4),)),
        ),
        "30b_a3b": Size(
            "Qwen/Qwen3-VL-30B-A3B-Instruct",
            full=Layout(
                16,
                tp=4,
                ep=8,
                recompute=True,
                tuned=(
                    Layout(16, tp=2, ep=8, recompute=True, recomputed_layers=36),
                    Layout(32, tp=2, ep=8, recompute=True, recomputed_layers=16),
                    Layout(64, tp=2, ep=8, recompute=True, recomputed_layers=4),
                ),
            ),
            lora=Layout(4, ep=4, recompute=True, tuned=(Layout(4, tp=2, ep=4),)),
            draft=Layout(8, ep=8),
            video=Layout(16, tp=4, ep=8, recompute=True),
            mla=Layout(8, tp=2, ep=8),
        ),
        "235b_a22b": Size(
            "Qwen/Qwen3-VL-235B-A22B-Instruct",
            full=Layout(
                128, tp=4, pp=8, ep=8, recompute=True, tuned=(Layout(128, tp=4, pp=8, vpp=4, ep=8, recompute=True),)
            ),
            lora=Layout(16, tp=2, pp=2, ep=8, recompute=True),
            draft=Layout(16, tp=4, ep=16),
        ),
    },
    "qwen3_5": {
        "0_8b": Size("Qwen/Qwen3.5-0.8B", full=Layout(8), lora=Layout(1)),
        "2b": Size("Qwen/Qwen3.5-2B", full=Layout(8), lora=Layout(1)),
        "4b": Size("Qwen/Qwen3.5-4B", full=Layout(8, tp=2), lora=Layout(1, recompute=True)),
        "9b": Size("Qwen/Qwen3.5-9B", full=Layout(8, tp=4), lora=Layout(1, recompute=True)),
        "27b": Size("Qwen/Qwen3.5-27B", full=Layout(16, tp=8, pp=2), lora=Layout(1, recompute=True)),
        "35b_a3b": Size(
            "Qwen/Qwen3.5-35B-A3B", full=Layout(16, tp=4, pp=2, ep=8), lora=Layout(2, ep=2, recompute=True)
        ),
        "122b_a10b": Size("Qwen/Qwen3.5-122B-A10B", full=Layout(64, tp=8, pp=8, ep=8), lora=Layout(8, tp=8, ep=8)),
        "397b_a17b": Size(
            "Qwen/Qwen3.5-397B-A17B",
            full=Layout(128, tp=8, pp=16, ep=8, recompute=True),
            lora=Layout(16, tp=2, pp=2, ep=8, recompute=True),
        ),
    },
    # From 38B up, InternVL's encoder has 6B parameters, and each tensor-parallel rank holds all of it.
    "internvl3": {
        "1b": Size("OpenGVLab/InternVL3-1B-hf", full=Layout(8), lora=Layout(1)),
        "2b": Size("OpenGVLab/InternVL3-2B-hf", full=Layout(8), lora=Layout(1)),
        "8b": Size("OpenGVLab/InternVL3-8B-hf", full=Layout(8, tp=4), lora=Layout(1, recompute=True)),
        "14b": Size("OpenGVLab/InternVL3-14B-hf", full=Layout(8, tp=8), lora=Layout(1, recompute=True)),
        "38b": Size(
            "OpenGVLab/InternVL3-38B-hf",
            full=Layout(128, tp=8, pp=2, recompute=True),
            lora=Layout(2, tp=2, recompute=True),
        ),
        "78b": Size(
            "OpenGVLab/InternVL3-78B-hf",
            full=Layout(256, tp=8, pp=4, recompute=True),
            lora=Layout(4, tp=4, recompute=True),
        ),
    },
    "internvl3_5": {
        "1b": Size("OpenGVLab/InternVL3_5-1B-HF", full=Layout(8), lora=Layout(1)),
        "2b": Size("OpenGVLab/InternVL3_5-2B-HF", full=Layout(8), lora=Layout(1)),
        "4b": Size("OpenGVLab/InternVL3_5-4B-HF", full=Layout(8, tp=2), lora=Layout(1)),
        "8b": Size("OpenGVLab/InternVL3_5-8B-HF", full=Layout(8, tp=4), lora=Layout(1, recompute=True)),
        "14b": Size("OpenGVLab/InternVL3_5-14B-HF", full=Layout(8, tp=8), lora=Layout(1, recompute=True)),
        "38b": Size(
            "OpenGVLab/InternVL3_5-38B-HF",
            full=Layout(128, tp=8, pp=2, recompute=True),
            lora=Layout(2, tp=2, recompute=True),
        ),
        "30b_a3b": Size(
            "OpenGVLab/InternVL3_5-30B-A3B-HF",
            full=Layout(16, tp=2, ep=8, recompute=True),
            lora=Layout(2, ep=2, recompute=True),
        ),
        "241b_a28b": Size(
            "OpenGVLab/InternVL3_5-241B-A28B-HF",
            full=Layout(256, tp=2, pp=8, ep=8, recompute=True),
            lora=Layout(16, tp=2, pp=2, ep=8, recompute=True),
        ),
    },
    "qwen2_5_vl": {
        "3b": Size("Qwen/Qwen2.5-VL-3B-Instruct", full=Layout(8, tp=2), lora=Layout(1)),
        "7b": Size("Qwen/Qwen2.5-VL-7B-Instruct", full=Layout(8, tp=4), lora=Layout(1, recompute=True)),
        "32b": Size(
            "Qwen/Qwen2.5-VL-32B-Instruct",
            full=Layout(16, tp=4, pp=2, recompute=True),
            lora=Layout(2, tp=2, recompute=True),
        ),
        "72b": Size(
            "Qwen/Qwen2.5-VL-72B-Instruct",
            full=Layout(32, tp=8, pp=4, recompute=True),
            lora=Layout(4, tp=4, recompute=True),
        ),
    },
}
