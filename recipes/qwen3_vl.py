"""A recipe for each size of Qwen3-VL and each task, with a layout for a number of 80 GB GPUs.

The layouts are chosen by the planner's estimates. None has been timed on a cluster.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.config.tuned import TunedConfig
from megatron_mpo.recipes import generic


@dataclass(frozen=True)
class _Layout:
    gpus: int
    tensor: int = 1
    pipeline: int = 1
    virtual: int = 1
    context: int = 1
    expert: int = 1
    recompute: bool = False

    @property
    def options(self) -> dict[str, Any]:
        has_copies = self.gpus > self.tensor * self.pipeline
        return {
            "tensor_model_parallel_size": self.tensor,
            "sequence_parallel": self.tensor > 1,
            "pipeline_model_parallel_size": self.pipeline,
            "virtual_pipeline_model_parallel_size": self.virtual if self.virtual > 1 else None,
            "overlap_p2p_comm": self.virtual > 1,
            "context_parallel_size": self.context,
            "expert_model_parallel_size": self.expert,
            "recompute_granularity": "full" if self.recompute else None,
            "overlap_grad_reduce": has_copies,
            "overlap_param_gather": has_copies,
        }

    def __str__(self) -> str:
        sizes = {"TP": self.tensor, "PP": self.pipeline, "VPP": self.virtual, "CP": self.context, "EP": self.expert}
        parts = [f"{name}{size}" for name, size in sizes.items() if size > 1]
        if self.recompute:
            parts.append("full recompute")
        return ", ".join([f"{self.gpus} x 80 GB", *parts])


_LAYOUTS = {
    "2b": {
        "full": _Layout(8),
        "draft": _Layout(8),
        "lora": _Layout(1),
        "video": _Layout(8, tensor=2),
        "mla": _Layout(8),
    },
    "4b": {
        "full": _Layout(8, tensor=2),
        "draft": _Layout(8),
        "lora": _Layout(2, tensor=2),
        "video": _Layout(8, tensor=4),
        "mla": _Layout(8),
    },
    "8b": {
        "full": _Layout(8, tensor=4),
        "draft": _Layout(8),
        "lora": _Layout(1, recompute=True),
        "video": _Layout(8, tensor=4, recompute=True),
        "mla": _Layout(8, tensor=2),
    },
    "32b": {
        "full": _Layout(32, tensor=8),
        "draft": _Layout(8, tensor=2),
        "lora": _Layout(4, tensor=4, recompute=True),
        "mla": _Layout(8, tensor=8),
    },
    "30b_a3b": {
        "full": _Layout(16, tensor=4, expert=8, recompute=True),
        "draft": _Layout(8, expert=8),
        "lora": _Layout(4, expert=4, recompute=True),
        "video": _Layout(16, tensor=4, expert=8, recompute=True),
        "mla": _Layout(8, tensor=2, expert=8),
    },
    "235b_a22b": {
        "full": _Layout(128, tensor=4, pipeline=8, expert=8, recompute=True),
        "draft": _Layout(16, tensor=4, expert=16),
        "lora": _Layout(16, tensor=2, pipeline=2, expert=8, recompute=True),
    },
}

_TUNED = {
    ("8b", "full"): _Layout(8, tensor=2, context=2),
    ("30b_a3b", "full"): _Layout(16, tensor=2, expert=8, recompute=True),
    ("235b_a22b", "full"): _Layout(128, tensor=4, pipeline=8, virtual=3, expert=8, recompute=True),
}
"""Faster layouts, which hold only as long as the user changes nothing that they depend on. See `TunedConfig`."""

_LORA = {"lora_rank": 16, "lr": 5e-5}
_VIDEO = {"seq_length": 16_384, "global_batch_size": 128, "video_fps": 2.0, "video_max_frames": 128}
_VIDEO |= {"video_max_pixels": 3 * generic.VIDEO_MAX_PIXELS}
# MLAfication's settings for Qwen3-8B, arXiv:2610.17202.
_RECOVERY = {"train_only_attention": True, "lr": 1e-4, "seq_length": 4096, "lr_warmup_fraction": 0.06}
_TASKS: dict[str, tuple[str, str, Callable[[], Config], dict]] = {
    "mpo": ("MPO", "full", generic.mpo_config, {}),
    "dpo": ("DPO", "full", generic.dpo_config, {}),
    "sft": ("SFT", "full", generic.sft_config, {}),
    "dspark": ("A DSpark draft", "draft", generic.dspark_config, {}),
    "mpo_lora": ("MPO with LoRA", "lora", generic.mpo_config, _LORA),
    "dpo_lora": ("DPO with LoRA", "lora", generic.dpo_config, _LORA | {"lr": 1e-5}),
    "sft_lora": ("SFT with LoRA", "lora", generic.sft_config, _LORA | {"lr": 1e-4}),
    "mpo_video": ("MPO on long videos", "video", generic.mpo_config, _VIDEO),
    "mla_distill": ("Recovery after to-mla", "mla", generic.distill_config, _RECOVERY),
}

GPU_COUNTS: dict[str, int] = {}
"""The number of GPUs that each recipe's layout is for."""


def _recipe(size: str, task: str) -> Callable[[], Config]:
    title, kind, base, options = _TASKS[task]
    layout, model = _LAYOUTS[size][kind], f"Qwen/Qwen3-VL-{size.upper().replace('_', '-')}-Instruct"
    # After to-mla the released model is the teacher, and the user names the converted one.
    options = options | {"teacher_checkpoint" if kind == "mla" else "pretrained_checkpoint": model}
    options |= layout.options
    tuned = _TUNED.get((size, kind))

    def config() -> Config:
        cfg = base()
        override(cfg, options)
        cfg.as_defaults()
        return TunedConfig.of(cfg, tuned.options, gpus=tuned.gpus) if tuned else cfg

    name = f"qwen3_vl_{size}_{task}"
    config.__name__ = config.__qualname__ = f"{name}_config"
    config.__doc__, GPU_COUNTS[name] = f"{title} for {model}: {tuned or layout}.", layout.gpus
    return config


qwen3_vl_2b_mpo_config = _recipe("2b", "mpo")
qwen3_vl_2b_dpo_config = _recipe("2b", "dpo")
qwen3_vl_2b_sft_config = _recipe("2b", "sft")
qwen3_vl_2b_dspark_config = _recipe("2b", "dspark")
qwen3_vl_2b_mpo_lora_config = _recipe("2b", "mpo_lora")
qwen3_vl_2b_dpo_lora_config = _recipe("2b", "dpo_lora")
qwen3_vl_2b_sft_lora_config = _recipe("2b", "sft_lora")
qwen3_vl_2b_mpo_video_config = _recipe("2b", "mpo_video")
qwen3_vl_2b_mla_distill_config = _recipe("2b", "mla_distill")
qwen3_vl_4b_mpo_config = _recipe("4b", "mpo")
qwen3_vl_4b_dpo_config = _recipe("4b", "dpo")
qwen3_vl_4b_sft_config = _recipe("4b", "sft")
qwen3_vl_4b_dspark_config = _recipe("4b", "dspark")
qwen3_vl_4b_mpo_lora_config = _recipe("4b", "mpo_lora")
qwen3_vl_4b_dpo_lora_config = _recipe("4b", "dpo_lora")
qwen3_vl_4b_sft_lora_config = _recipe("4b", "sft_lora")
qwen3_vl_4b_mpo_video_config = _recipe("4b", "mpo_video")
qwen3_vl_4b_mla_distill_config = _recipe("4b", "mla_distill")
qwen3_vl_8b_mpo_config = _recipe("8b", "mpo")
qwen3_vl_8b_dpo_config = _recipe("8b", "dpo")
qwen3_vl_8b_sft_config = _recipe("8b", "sft")
qwen3_vl_8b_dspark_config = _recipe("8b", "dspark")
qwen3_vl_8b_mpo_lora_config = _recipe("8b", "mpo_lora")
qwen3_vl_8b_dpo_lora_config = _recipe("8b", "dpo_lora")
qwen3_vl_8b_sft_lora_config = _recipe("8b", "sft_lora")
qwen3_vl_8b_mpo_video_config = _recipe("8b", "mpo_video")
qwen3_vl_8b_mla_distill_config = _recipe("8b", "mla_distill")
qwen3_vl_32b_mpo_config = _recipe("32b", "mpo")
qwen3_vl_32b_dpo_config = _recipe("32b", "dpo")
qwen3_vl_32b_sft_config = _recipe("32b", "sft")
qwen3_vl_32b_dspark_config = _recipe("32b", "dspark")
qwen3_vl_32b_mpo_lora_config = _recipe("32b", "mpo_lora")
qwen3_vl_32b_dpo_lora_config = _recipe("32b", "dpo_lora")
qwen3_vl_32b_sft_lora_config = _recipe("32b", "sft_lora")
qwen3_vl_32b_mla_distill_config = _recipe("32b", "mla_distill")
qwen3_vl_30b_a3b_mpo_config = _recipe("30b_a3b", "mpo")
qwen3_vl_30b_a3b_dpo_config = _recipe("30b_a3b", "dpo")
qwen3_vl_30b_a3b_sft_config = _recipe("30b_a3b", "sft")
qwen3_vl_30b_a3b_dspark_config = _recipe("30b_a3b", "dspark")
qwen3_vl_30b_a3b_mpo_lora_config = _recipe("30b_a3b", "mpo_lora")
qwen3_vl_30b_a3b_dpo_lora_config = _recipe("30b_a3b", "dpo_lora")
qwen3_vl_30b_a3b_sft_lora_config = _recipe("30b_a3b", "sft_lora")
qwen3_vl_30b_a3b_mpo_video_config = _recipe("30b_a3b", "mpo_video")
qwen3_vl_30b_a3b_mla_distill_config = _recipe("30b_a3b", "mla_distill")
qwen3_vl_235b_a22b_mpo_config = _recipe("235b_a22b", "mpo")
qwen3_vl_235b_a22b_dpo_config = _recipe("235b_a22b", "dpo")
qwen3_vl_235b_a22b_sft_config = _recipe("235b_a22b", "sft")
qwen3_vl_235b_a22b_dspark_config = _recipe("235b_a22b", "dspark")
qwen3_vl_235b_a22b_mpo_lora_config = _recipe("235b_a22b", "mpo_lora")
qwen3_vl_235b_a22b_dpo_lora_config = _recipe("235b_a22b", "dpo_lora")
qwen3_vl_235b_a22b_sft_lora_config = _recipe("235b_a22b", "sft_lora")
