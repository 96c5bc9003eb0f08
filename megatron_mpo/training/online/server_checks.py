"""What a vLLM server lacks for a run, judged by the settings that it reports."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from megatron_mpo.generation.replies import ServedModel
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.serving import adapter_flags


def lacks(context: TrainContext, settings: Any, model: ServedModel, *, mode: str) -> Iterator[str]:
    """Each sentence names a flag to start the server with."""
    cfg, config = context.config.cfg, settings["vllm_config"]
    if cfg.online.on_policy:
        yield from _logprobs(context, config["model_config"]["logprobs_mode"])
    if mode == "adapter":
        yield from _lora(context, config["lora_config"], settings["vllm_env"])
    elif config["parallel_config"]["worker_cls"].endswith("CPUWorker") and context.config.spec.arch.tied:
        yield "On a CPU, vLLM does not update a tied output layer. Train with --lora-rank, or serve on a GPU."
    if mode == "nccl" and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
        yield """--weight-sync-mode nccl needs the server's --weight-transfer-config '{"backend": "nccl"}'."""

    data, new = context.data, cfg.generation.max_new_tokens
    prompts = np.union1d(data.train.indices if cfg.online.on_policy else data.valid.indices, data.valid.indices)
    longest = 1 + int(data.catalog.summaries["prompts"][prompts, 0].max(initial=0))  # the count omits the last token
    if model.max_model_len and longest + new > model.max_model_len:
        yield (
            f"It takes {model.max_model_len:,} tokens, and the longest prompt has {longest:,} before its "
            f"--max-new-tokens {new}. Start it with --max-model-len {longest + new} or more."
        )


def _logprobs(context: TrainContext, mode: str) -> Iterator[str]:
    """vLLM's log-probs are from before both the temperature and top-p, or from after both."""
    options = context.config.cfg.generation
    suits = {"raw_logprobs": options.temperature == 1, "processed_logprobs": options.top_p == 1}
    if not suits.get(mode):
        yield (
            f"Training needs log-probs at --temperature {options.temperature:g} and from before top-p, and the "
            f"server's are {mode}. Start it with --logprobs-mode {max(suits, key=suits.__getitem__)}."
        )


def _lora(context: TrainContext, lora: dict[str, Any] | None, variables: dict[str, Any]) -> Iterator[str]:
    adapter = context.weights.adapter
    assert adapter
    flags = f"Start it with {adapter_flags(adapter)}, or use --weight-sync-mode disk."
    if not variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        yield "It takes no adapter while it runs. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
    if not lora:
        yield f"It has LoRA turned off. {flags}"
    elif lora["max_lora_rank"] < adapter.settings.rank:
        yield f"It takes adapters of at most rank {lora['max_lora_rank']}. {flags}"
    elif adapter.adapts_vision and not lora["enable_tower_connector_lora"]:
        yield f"It would drop the part of the adapter that is on the vision encoder. {flags}"
    if lora and lora.get("target_modules"):
        yield "It would drop the part of the adapter that is outside its --lora-target-modules. Start it without."
