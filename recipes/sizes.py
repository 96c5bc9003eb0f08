"""The one table of released models, with a layout for each kind of training on a number of 80 GB GPUs.

The layouts are chosen by the planner's estimates. None has been timed on a cluster.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RecipeLayout:
    gpus: int
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    recompute: bool = False
    recomputed_layers: int | None = None  # by default all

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
    full: RecipeLayout
    lora: RecipeLayout
    draft: RecipeLayout | None = None
    video: RecipeLayout | None = None
    mla: RecipeLayout | None = None


SIZES: dict[str, dict[str, Size]] = {
    "qwen3_vl": {
        "2b": Size(
            "Qwen/Qwen3-VL-2B-Instruct",
            full=RecipeLayout(8),
            lora=RecipeLayout(1),
            draft=RecipeLayout(8),
            video=RecipeLayout(8, tp=2),
            mla=RecipeLayout(8),
        ),
        "4b": Size(
            "Qwen/Qwen3-VL-4B-Instruct",
            full=RecipeLayout(8, tp=2),
            lora=RecipeLayout(2, tp=2),
            draft=RecipeLayout(8),
            video=RecipeLayout(8, tp=4),
            mla=RecipeLayout(8),
        ),
        "8b": Size(
            "Qwen/Qwen3-VL-8B-Instruct",
            full=RecipeLayout(8, tp=4),
            lora=RecipeLayout(1, recompute=True),
            draft=RecipeLayout(8),
            video=RecipeLayout(8, tp=4, recompute=True),
            mla=RecipeLayout(8, tp=2),
        ),
        "32b": Size(
            "Qwen/Qwen3-VL-32B-Instruct",
            full=RecipeLayout(32, tp=8),
            lora=RecipeLayout(4, tp=4, recompute=True),
            draft=RecipeLayout(8, tp=2),
            mla=RecipeLayout(8, tp=8),
        ),
        "30b_a3b": Size(
            "Qwen/Qwen3-VL-30B-A3B-Instruct",
            full=RecipeLayout(16, tp=4, ep=8, recompute=True),
            lora=RecipeLayout(4, ep=4, recompute=True),
            draft=RecipeLayout(8, ep=8),
            video=RecipeLayout(16, tp=4, ep=8, recompute=True),
            mla=RecipeLayout(8, tp=2, ep=8),
        ),
        "235b_a22b": Size(
            "Qwen/Qwen3-VL-235B-A22B-Instruct",
            full=RecipeLayout(128, tp=4, pp=8, ep=8, recompute=True),
            lora=RecipeLayout(16, tp=2, pp=2, ep=8, recompute=True),
            draft=RecipeLayout(16, tp=4, ep=16),
        ),
    },
    "qwen3_5": {
        "0_8b": Size("Qwen/Qwen3.5-0.8B", full=RecipeLayout(8), lora=RecipeLayout(1)),
        "2b": Size("Qwen/Qwen3.5-2B", full=RecipeLayout(8), lora=RecipeLayout(1)),
        "4b": Size("Qwen/Qwen3.5-4B", full=RecipeLayout(8, tp=2), lora=RecipeLayout(1, recompute=True)),
        "9b": Size("Qwen/Qwen3.5-9B", full=RecipeLayout(8, tp=4), lora=RecipeLayout(1, recompute=True)),
        "27b": Size("Qwen/Qwen3.5-27B", full=RecipeLayout(16, tp=8, pp=2), lora=RecipeLayout(1, recompute=True)),
        "35b_a3b": Size(
            "Qwen/Qwen3.5-35B-A3B", full=RecipeLayout(16, tp=4, pp=2, ep=8), lora=RecipeLayout(2, ep=2, recompute=True)
        ),
        "122b_a10b": Size(
            "Qwen/Qwen3.5-122B-A10B", full=RecipeLayout(64, tp=8, pp=8, ep=8), lora=RecipeLayout(8, tp=8, ep=8)
        ),
        "397b_a17b": Size(
            "Qwen/Qwen3.5-397B-A17B",
            full=RecipeLayout(128, tp=8, pp=16, ep=8, recompute=True),
            lora=RecipeLayout(16, tp=2, pp=2, ep=8, recompute=True),
        ),
    },
    # From 38B up, InternVL's encoder has 6B parameters, and each tensor-parallel rank holds all of it.
    "internvl3": {
        "1b": Size("OpenGVLab/InternVL3-1B-hf", full=RecipeLayout(8), lora=RecipeLayout(1)),
        "2b": Size("OpenGVLab/InternVL3-2B-hf", full=RecipeLayout(8), lora=RecipeLayout(1)),
        "8b": Size("OpenGVLab/InternVL3-8B-hf", full=RecipeLayout(8, tp=4), lora=RecipeLayout(1, recompute=True)),
        "14b": Size("OpenGVLab/InternVL3-14B-hf", full=RecipeLayout(8, tp=8), lora=RecipeLayout(1, recompute=True)),
        "38b": Size(
            "OpenGVLab/InternVL3-38B-hf",
            full=RecipeLayout(128, tp=8, pp=2, recompute=True),
            lora=RecipeLayout(2, tp=2, recompute=True),
        ),
        "78b": Size(
            "OpenGVLab/InternVL3-78B-hf",
            full=RecipeLayout(256, tp=8, pp=4, recompute=True),
            lora=RecipeLayout(4, tp=4, recompute=True),
        ),
    },
    "internvl3_5": {
        "1b": Size("OpenGVLab/InternVL3_5-1B-HF", full=RecipeLayout(8), lora=RecipeLayout(1)),
        "2b": Size("OpenGVLab/InternVL3_5-2B-HF", full=RecipeLayout(8), lora=RecipeLayout(1)),
        "4b": Size("OpenGVLab/InternVL3_5-4B-HF", full=RecipeLayout(8, tp=2), lora=RecipeLayout(1)),
        "8b": Size("OpenGVLab/InternVL3_5-8B-HF", full=RecipeLayout(8, tp=4), lora=RecipeLayout(1, recompute=True)),
        "14b": Size("OpenGVLab/InternVL3_5-14B-HF", full=RecipeLayout(8, tp=8), lora=RecipeLayout(1, recompute=True)),
        "38b": Size(
            "OpenGVLab/InternVL3_5-38B-HF",
            full=RecipeLayout(128, tp=8, pp=2, recompute=True),
            lora=RecipeLayout(2, tp=2, recompute=True),
        ),
        "30b_a3b": Size(
            "OpenGVLab/InternVL3_5-30B-A3B-HF",
            full=RecipeLayout(16, tp=2, ep=8, recompute=True),
            lora=RecipeLayout(2, ep=2, recompute=True),
        ),
        "241b_a28b": Size(
            "OpenGVLab/InternVL3_5-241B-A28B-HF",
            full=RecipeLayout(256, tp=2, pp=8, ep=8, recompute=True),
            lora=RecipeLayout(16, tp=2, pp=2, ep=8, recompute=True),
        ),
    },
    "qwen2_5_vl": {
        "3b": Size("Qwen/Qwen2.5-VL-3B-Instruct", full=RecipeLayout(8, tp=2), lora=RecipeLayout(1)),
        "7b": Size("Qwen/Qwen2.5-VL-7B-Instruct", full=RecipeLayout(8, tp=4), lora=RecipeLayout(1, recompute=True)),
        "32b": Size(
            "Qwen/Qwen2.5-VL-32B-Instruct",
            full=RecipeLayout(16, tp=4, pp=2, recompute=True),
            lora=RecipeLayout(2, tp=2, recompute=True),
        ),
        "72b": Size(
            "Qwen/Qwen2.5-VL-72B-Instruct",
            full=RecipeLayout(32, tp=8, pp=4, recompute=True),
            lora=RecipeLayout(4, tp=4, recompute=True),
        ),
    },
}
