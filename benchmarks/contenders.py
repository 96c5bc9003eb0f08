"""Train on a workload with this package and with TRL, check that the first steps agree, and tabulate the speeds."""

import contextlib
import importlib
import io
import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from benchmarks import harness
from benchmarks.harness import DEVICE
from benchmarks.workloads import Workload
from megatron_mpo import Config, recipes
from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.config.overrides import override
from megatron_mpo.resolve.flops import FlopCount
from megatron_mpo.training.launch import open_trainer

LR, GRPO_BETA = 1e-6, 0.04
COMPARED = {"mpo": ("logps/chosen", "logps/rejected"), "grpo": ("reward", "completions/mean_length", "grad_norm")}


@dataclass(frozen=True)
class Result:
    seconds: float  # per step
    memory: float  # peak MB
    first_step: dict[str, float]
    tokens: float = math.nan  # per step
    flops: float = math.nan  # per step


def config(work: Workload, **options: Any) -> Config:
    cfg = recipes.mpo_config() if work.recipe == "mpo" else recipes.grpo_config()
    loss = {"bco_shift": "none"} if work.recipe == "mpo" else {"beta": GRPO_BETA, "reference": "model"}
    paths = {"pretrained_checkpoint": work.checkpoint, "data_path": work.data, "data_cache_path": work.data.parent}
    same = {"shuffle": False, "lr": LR, "lr_decay_style": "constant", "lr_warmup_iters": 0}
    size = {"global_batch_size": work.batch_size, "train_iters": work.steps}
    precision = {"precision": "fp32" if work.dtype == torch.float32 else "bf16"}
    override(cfg, loss | paths | same | size | precision | options)
    return cfg


def ours(work: Workload, options: dict[str, Any]) -> Result:
    prepare_megatron(Platform.detect())
    importlib.import_module("megatron_mpo.training.loop")  # before the peak is reset, as TRL's imports are

    harness.reset_peak()
    values, tokens, flops = [], 0, 0.0
    with contextlib.redirect_stdout(io.StringIO()), open_trainer(config(work, **options)) as trainer:
        count = FlopCount(trainer.context.config)
        ends = [harness.now()]
        for batch in trainer.batches():
            values.append(trainer.train_step(batch))
            ends.append(harness.now())
            if len(values) > work.steps - work.timed_steps:
                tokens += batch.tokens
                flops += count(batch.load).total
    timed = work.timed_steps
    return Result(_seconds_per_step(work, ends), harness.peak(), values[0], tokens / timed, flops / timed)


def theirs(work: Workload, micro_batch: int) -> Result:
    """Run TRL without its default gradient checkpointing, and with data loader workers where there are cores."""
    import datasets
    import trl  # noqa: F401  before the peak is reset

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(harness.now())

        on_train_begin = on_step_end

    harness.reset_peak()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated|You are using 'rollout_func'")
    dataset = datasets.Dataset.from_list(work.examples)
    if work.examples[0]["images"]:
        dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    else:
        dataset = dataset.remove_columns("images")
    settings = {
        "output_dir": str(work.data.parent / "trl"),
        "per_device_train_batch_size": micro_batch,
        "max_steps": work.steps,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "use_cpu": DEVICE.type == "cpu",
        "bf16": work.dtype == torch.bfloat16,
        "gradient_checkpointing": False,
        "dataloader_num_workers": 8 if DEVICE.type == "cuda" else 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    processor = transformers.AutoProcessor.from_pretrained(work.checkpoint)
    make_trainer = _dpo_trainer if work.recipe == "mpo" else _grpo_trainer
    trainer = make_trainer(work, settings, train_dataset=dataset, processing_class=processor, callbacks=[Clock()])
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    trainer.accelerator.free_memory()
    return Result(_seconds_per_step(work, ends), harness.peak(), trainer.state.log_history[0])


def _seconds_per_step(work: Workload, ends: list[float]) -> float:
    """`ends` has the time at which training began, and then that at which each step ended."""
    return (ends[-1] - ends[-1 - work.timed_steps]) / work.timed_steps


def _dpo_trainer(work: Workload, settings: dict[str, Any], **parts: Any) -> Any:
    import trl

    arguments = trl.DPOConfig(
        loss_type=["sigmoid", "bco_pair", "sft"],
        loss_weights=[0.8, 0.2, 1.0],
        gradient_accumulation_steps=work.batch_size // settings["per_device_train_batch_size"],
        train_sampling_strategy="sequential",
        max_length=None,
        **settings,
    )
    load = transformers.AutoModelForImageTextToText.from_pretrained
    return trl.DPOTrainer(*(load(work.checkpoint, dtype=work.dtype) for _ in range(2)), args=arguments, **parts)


def _grpo_trainer(work: Workload, settings: dict[str, Any], **parts: Any) -> Any:
    """It replays the workload's rollouts, so that no time goes on sampling."""
    import trl

    stored = (rollout for example in work.examples for rollout in example["rollouts"])
    group = len(work.examples[0]["rollouts"])

    def replay(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        encode, rollouts = trainer.processing_class.apply_chat_template, [next(stored) for _ in prompts]
        distinct = [encode(prompt, add_generation_prompt=True, tokenize=True)[0] for prompt in prompts[::group]]
        return {
            "prompt_ids": [ids for ids in distinct for _ in range(group)],
            "completion_ids": [rollout["token_ids"] for rollout in rollouts],
            "logprobs": None,
            "stored_reward": [rollout["reward"] for rollout in rollouts],
        }

    def reward(stored_reward: list[float], **_: Any) -> list[float]:
        return stored_reward

    arguments = trl.GRPOConfig(
        model_init_kwargs={"dtype": work.dtype},
        beta=GRPO_BETA,
        num_generations=group,
        gradient_accumulation_steps=work.batch_size * group // settings["per_device_train_batch_size"],
        shuffle_dataset=False,
        **settings,
    )
    return trl.GRPOTrainer(str(work.checkpoint), reward, args=arguments, rollout_func=replay, **parts)


def _gemm_rate(dtype: torch.dtype) -> float:
    """This machine's measured FLOP/s on a large square GEMM."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
    return 2 * side**3 / harness.median_seconds(lambda: matrix @ matrix, 9)


def compare(title: str, work: Workload, variants: dict[str, dict[str, Any]], micro_batches: tuple[int, ...]) -> str:
    """Tabulate each variant. Speed-up is over TRL's fastest setting, or over our first variant without TRL."""
    results = {name: harness.isolated(ours, work, options) for name, options in variants.items()}
    expected = next(iter(results.values())).first_step
    rivals = {}
    for size in micro_batches if harness.installed("trl") else ():
        rivals[f"TRL, micro-batch size {size}"] = result = harness.isolated(theirs, work, size)
        if size == 1 and work.recipe == "mpo":  # otherwise TRL pools the sft term over the micro-batch's tokens
            for name in ("loss", "grad_norm"):
                harness.check(f"TRL's {name}", result.first_step[name], expected[name], _tolerance(work))
    baseline = min((result.seconds for result in rivals.values()), default=next(iter(results.values())).seconds)
    rate, rows = _gemm_rate(work.dtype), []
    for name, result in (rivals | results).items():
        for metric in COMPARED[work.recipe]:
            harness.check(f"{name}: {metric}", result.first_step[metric], expected[metric], _tolerance(work))
        own = [f"{result.tokens / result.seconds:,.0f}", f"{result.flops / result.seconds / rate:.0%}"]
        shared = [f"{result.seconds:.2f}", f"{baseline / result.seconds:.2f}", f"{result.memory:,.0f}"]
        rows.append([name, *shared, *(own if name in results else ["", ""])])
    if micro_batches and not rivals:
        rows.append(["TRL", "not run: trl is not installed", "", "", "", ""])
    header = ["", "Seconds per step", "Speed-up", "Peak MB", "Tokens per second", "MFU (of measured GEMM rate)"]
    examples = "pairs" if work.recipe == "mpo" else "groups"
    return harness.table(f"Step: {title}; {examples} in a step: {work.batch_size}", header, rows)


def _tolerance(work: Workload) -> float:
    return 1e-4 if work.dtype == torch.float32 else 2e-2
