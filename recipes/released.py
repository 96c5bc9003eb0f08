"""Make the recipe FAMILY_SIZE_TASK for each released model in the table of sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.recipes import generic
from megatron_mpo.recipes.sizes import SIZES, RecipeLayout, Size

Recipe = Callable[[], Config]


@dataclass(frozen=True)
class _Task:
    title: str
    kind: str  # the field of `Size` that has its layout
    base: Recipe
    options: Mapping[str, Any] = field(default_factory=dict)


_LORA = {"lora_rank": 16, "lr": 5e-5}
_VIDEO = {"seq_length": 16_384, "global_batch_size": 128, "video_fps": 2.0, "video_max_frames": 128}
_VIDEO |= {"video_max_pixels": 3 * generic.VIDEO_MAX_PIXELS}
# MLAfication's settings for Qwen3-8B, arXiv:2610.17202.
_RECOVERY = {"train_only_attention": True, "lr": 1e-4, "seq_length": 4096, "lr_warmup_fraction": 0.06}
_TASKS = {
    "mpo": _Task("MPO", "full", generic.mpo_config),
    "dpo": _Task("DPO", "full", generic.dpo_config),
    "sft": _Task("SFT", "full", generic.sft_config),
    "dspark": _Task("A DSpark draft", "draft", generic.dspark_config),
    "mpo_lora": _Task("MPO with LoRA", "lora", generic.mpo_config, _LORA),
    "dpo_lora": _Task("DPO with LoRA", "lora", generic.dpo_config, _LORA | {"lr": 1e-5}),
    "sft_lora": _Task("SFT with LoRA", "lora", generic.sft_config, _LORA | {"lr": 1e-4}),
    "mpo_video": _Task("MPO on long videos", "video", generic.mpo_config, _VIDEO),
    "mla_distill": _Task("Recovery after to-mla", "mla", generic.distill_config, _RECOVERY),
}
_ALL = {
    f"{family}_{size_name}_{task_name}": (size, task, layout)
    for family, sizes in SIZES.items()
    for size_name, size in sizes.items()
    for task_name, task in _TASKS.items()
    if (layout := getattr(size, task.kind))
}
GPU_COUNTS: dict[str, int] = {name: layout.gpus for name, (*_, layout) in _ALL.items()}
"""The number of GPUs that each recipe's layout is for."""


def _recipe(name: str, size: Size, task: _Task, layout: RecipeLayout) -> Recipe:
    # After to-mla the released model is the teacher, and the user names the converted one.
    model = {"teacher_checkpoint" if task.kind == "mla" else "pretrained_checkpoint": size.model}

    def config() -> Config:
        cfg = task.base()
        override(cfg, {**task.options, **model, **layout.options})
        return cfg.as_defaults()

    config.__name__ = config.__qualname__ = f"{name}_config"
    config.__module__ = __package__  # where pickle finds it
    config.__doc__ = f"{task.title} for {size.model}: {layout}."
    return config


BY_FUNCTION_NAME = {f"{name}_config": _recipe(name, *parts) for name, parts in _ALL.items()}
"""The recipes, by the names of their functions."""
