"""The runs to trace: any recipe at its released size, and small cases with the released widths and few layers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.trace import published
from benchmarks.trace.model_files import write_model_files
from megatron_mpo.cli.command import TRAINING_OPTIONS, ConfigCommand
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.plan.search import configs_by_name
from megatron_mpo.recipes.released import GPU_COUNTS

FULL_SIZE = {  # with the flags of the faster layouts in docs/time_model.md
    "qwen3_vl_2b_mpo": "",
    "qwen3_vl_8b_mpo": "--tensor-model-parallel-size 2 --context-parallel-size 2",
    "qwen3_vl_30b_a3b_mpo": "--tensor-model-parallel-size 2 --recompute-method block --recompute-num-layers 36",
    "qwen3_vl_235b_a22b_mpo": "--virtual-pipeline-model-parallel-size 4 --overlap-p2p-comm",
}
SMALL = {
    "dense": "qwen3_vl_8b_mpo",
    "moe": "qwen3_vl_30b_a3b_mpo",
    "lora": "qwen3_vl_30b_a3b_mpo_lora",
    "draft": "qwen3_vl_2b_dspark",
    "mla": "qwen3_vl_8b_mla_distill",
    "delta_net": "qwen3_vl_8b_mpo",
}
SMALL_FLAGS = {"lora": "--tensor-model-parallel-size 2 --recompute-granularity none"}  # its faster layout
SMALL_MODELS = {"delta_net": "Qwen/Qwen3.5-9B"}  # in the place of the recipe's
SMALL_DEPTH = 3


class _Trace(ConfigCommand):
    name, options = "gpu-trace", TRAINING_OPTIONS

    gpus: int | None = None


def configure(name: str, flags: Sequence[str], folder: Path) -> tuple[Config, int]:
    """The config of a recipe or a small case with `train`'s flags, and its GPUs. Model files go into `folder`."""
    if name in published.RUNS:
        return published.configure(name, folder), 1
    recipe = SMALL.get(name, name)
    parsed, cfg = _Trace.parse(["--recipe", recipe, *SMALL_FLAGS.get(name, "").split(), *flags])
    if not (gpus := parsed.gpus or GPU_COUNTS.get(recipe)):
        raise UserError(f"The recipe {recipe} has no number of GPUs. Add --gpus.")
    options: dict[str, Any] = {
        "mock_data": True,
        "train_iters": 2,
        "num_workers": 1,
        "data_cache_path": folder / "cache",
    }
    teacher = cfg.checkpoint.teachers.get("")
    if not (student := SMALL_MODELS.get(name) or cfg.checkpoint.pretrained_checkpoint or teacher):
        raise UserError("Name the model with --pretrained-checkpoint. Only its config is read.")
    config = _config_of(student, is_small=name in SMALL)
    if not cfg.checkpoint.pretrained_checkpoint:
        config = _as_converted_to_mla(config)
    options["pretrained_checkpoint"] = write_model_files(folder / "model", config)
    if teacher:
        config = _config_of(teacher, is_small=name in SMALL)
        cfg.checkpoint.set_default("teacher_checkpoint", write_model_files(folder / "teacher", config))
    override(cfg, options)
    return cfg, gpus


def _config_of(name: str, *, is_small: bool) -> dict[str, Any]:
    with configs_by_name() as find:
        config = json.loads((find(name) / "config.json").read_text())
    if is_small:
        config["text_config"] |= {"num_hidden_layers": SMALL_DEPTH, "full_attention_interval": SMALL_DEPTH}
        config["vision_config"] |= {"depth": SMALL_DEPTH, "deepstack_visual_indexes": [0]}
    return config


def _as_converted_to_mla(config: Mapping[str, Any]) -> dict[str, Any]:
    """A quarter of each head keeps RoPE, and the latent is as wide as four heads."""
    text = config["text_config"]
    head_size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    pairs = [[list(range(head_size // 8))] * text["num_key_value_heads"]] * text["num_hidden_layers"]
    latent = {"kv_lora_rank": 4 * head_size, "mla_rope_pairs": pairs}
    return {**config, "model_type": f"{config['model_type']}_mla", "text_config": text | latent}
