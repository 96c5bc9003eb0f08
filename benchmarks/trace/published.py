"""Runs whose speed on one H100 others have published, to hold the time model to: SFT with LoRA, on text, in bf16."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.trace.events import VERSIONS
from benchmarks.trace.model_files import write_model_files
from benchmarks.trace.report import Result
from benchmarks.workloads import WORDS
from megatron_mpo import recipes
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.models.families.llama import decoder_config

SEQUENCES, TEMPLATE_TOKENS = 32, 32  # in a step; left for the chat template and a question


@dataclass(frozen=True)
class Run:
    """Each micro-batch is one sequence, nearly all of it supervised."""

    source: str
    tokens_a_second: int
    seq_length: int
    config: dict[str, Any]


def _model(kind: str, *sizes: int, vocab: int) -> dict[str, Any]:
    return decoder_config(sizes, vocab=vocab, rope_theta=1e6) | {"model_type": kind, "tie_word_embeddings": False}


RUNS = {
    "qwen3_8b_lora": Run(
        "Megatron-Bridge's model card", 8429, 2048, _model("qwen3", 36, 4096, 32, 8, 12_288, vocab=151_936)
    ),
    "qwen2_5_7b_lora": Run(
        "NeMo Automodel's performance summary", 14_110, 4096, _model("qwen2", 28, 3584, 28, 4, 18_944, vocab=152_064)
    ),
}


def configure(name: str, folder: Path) -> Config:
    run, rng, cfg = RUNS[name], random.Random(0), recipes.sft_config()
    answers = (" ".join(rng.choices(WORDS, k=run.seq_length - TEMPLATE_TOKENS)) for _ in range(SEQUENCES))
    chats = (
        {"messages": [{"role": "user", "content": WORDS[number]}, {"role": "assistant", "content": answer}]}
        for number, answer in enumerate(answers)
    )
    (data := folder / "chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    paths = {"pretrained_checkpoint": write_model_files(folder / "model", run.config), "data_path": data}
    sizes = {"seq_length": run.seq_length, "global_batch_size": SEQUENCES, "lora_rank": 16, "train_iters": 2}
    override(cfg, paths | sizes | {"data_cache_path": folder / "cache", "num_workers": 1})
    return cfg


def comparison(name: str, result: Result) -> str:
    run = RUNS[name]
    ratios = (f"{result.step_tokens / result.seconds(each) / run.tokens_a_second:.2f} on {each}" for each in VERSIONS)
    return f"{name}: the model over the {run.tokens_a_second:,} tokens a second of {run.source}: {', '.join(ratios)}"
