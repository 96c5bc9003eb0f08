"""Train on a workload with this package and with TRL, check that the first steps agree, and tabulate the speeds."""

import contextlib
import functools
import importlib
import io
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from benchmarks import calling, harness
from benchmarks.harness import DEVICE
from benchmarks.profiles import Profile, StepClock
from benchmarks.stepping import open_stepper
from benchmarks.workloads import Workload, any_reward
from megatron_mpo import Config, recipes
from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.config.overrides import override
from megatron_mpo.kernels.flash import kernel_for
from megatron_mpo.resolve.flops import FlopCount

LR, GRPO_BETA = 1e-6, 0.04
GROUP, NEW_TOKENS = 8, 128
COMPARED = {"mpo": ("logps/chosen", "logps/rejected"), "grpo": ("reward", "completions/mean_length", "grad_norm")}


@dataclass(frozen=True)
class Result:
    step_seconds: list[float]  # of the timed steps, as are the tokens and the FLOPs
    memory: float  # peak MB
    first_step: dict[str, float]
    profiles: list[Profile]
    step_tokens: Sequence[float] = ()
    step_flops: Sequence[float] = ()
    sampling: float = 0.0  # of `seconds`
    attention: str = ""  # our kernel's name

    @property
    def seconds(self) -> float:
        return statistics.mean(self.step_seconds)


def config(work: Workload, **options: Any) -> Config:
    cfg = getattr(recipes, f"{work.recipe}_config")()
    loss = {"bco_shift": "none"} if work.recipe == "mpo" else {"beta": GRPO_BETA, "reference": "model"}
    if work.recipe == "grpo_online":
        loss |= {"rewards": "benchmarks.workloads:any_reward", "num_generations": GROUP, "max_new_tokens": NEW_TOKENS}
    if work.has_tools:
        loss |= {"tools": "benchmarks.calling:look", "max_new_tokens": calling.EPISODE_TOKENS}
        loss |= {"max_turn_tokens": calling.TURN_TOKENS}
    paths = {"pretrained_checkpoint": work.checkpoint, "data_path": work.data, "data_cache_path": work.data.parent}
    same = {"shuffle": False, "lr": LR, "lr_decay_style": "constant", "lr_warmup_iters": 0}
    size = {"global_batch_size": work.batch_size, "train_iters": work.steps}
    precision = {"precision": "fp32" if work.dtype == torch.float32 else "bf16"}
    override(cfg, loss | paths | same | size | precision | options)
    return cfg


def ours(work: Workload, options: dict[str, Any]) -> Result:
    prepare_megatron(Platform.detect())
    importlib.import_module("megatron_mpo.engine.megatron")  # before the peak is reset, as TRL's imports are

    harness.reset_peak()
    values, tokens, flops, clock = [], [], [], StepClock(steps=work.steps, profiled=work.profiled_steps)
    playing = calling.in_ours() if work.has_tools else contextlib.nullcontext()
    with contextlib.redirect_stdout(io.StringIO()), playing, open_stepper(config(work, **options)) as trainer:
        arch = trainer.context.config.spec.arch
        count = None if arch.generic else FlopCount(trainer.context.config)
        attention = "transformers" if arch.generic else kernel_for(DEVICE, work.dtype, arch.head_size).name
        clock.tick()
        for batch in trainer.batches():
            values.append(trainer.train_step(batch))
            clock.tick()
            tokens.append(batch.tokens)
            flops.append(count(batch.load).total if count else 0)
    timed = slice(len(clock.seconds) - work.timed_steps, len(clock.seconds))
    sampling = statistics.mean(each.get("sampling_seconds", 0) for each in values[timed])
    return Result(
        clock.seconds[timed],
        harness.peak(),
        values[0],
        clock.profiles,
        tokens[timed],
        flops[timed],
        sampling,
        attention,
    )


def theirs(work: Workload, micro_batch: int, use_liger: bool = False) -> Result:
    """Run TRL without its default gradient checkpointing, and with data loader workers where there are cores.

    Liger patches transformers for good, so a process must run it last.
    """
    import datasets
    import trl  # noqa: F401  before the peak is reset

    if use_liger:  # before the models are made, so that the reference has it too. TRL has a fused head of its own
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3_vl

        apply_liger_kernel_to_qwen3_vl(fused_linear_cross_entropy=False)
    clock = StepClock(steps=work.steps, profiled=work.profiled_steps)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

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
    make_trainer = {"mpo": _dpo_trainer, "grpo": _replaying_trainer, "grpo_online": _sampling_trainer}[work.recipe]
    trainer = make_trainer(work, settings, train_dataset=dataset, processing_class=processor, callbacks=[Clock()])
    with contextlib.redirect_stdout(io.StringIO()), calling.in_trl() if work.has_tools else contextlib.nullcontext():
        trainer.train()
    trainer.accelerator.free_memory()
    sampling = sum(getattr(trainer, "sampling_seconds", [])[-work.timed_steps :]) / work.timed_steps
    first_step = trainer.state.log_history[0]
    return Result(clock.seconds[-work.timed_steps :], harness.peak(), first_step, clock.profiles, sampling=sampling)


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


def _replaying_trainer(work: Workload, settings: dict[str, Any], **parts: Any) -> Any:
    """It replays the workload's rollouts, so that no time goes on sampling."""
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

    return _grpo_trainer(work, settings, reward, group, rollout_func=replay, **parts)


def _sampling_trainer(work: Workload, settings: dict[str, Any], **parts: Any) -> Any:
    """Its `sampling_seconds` lists how long each step has sampled."""

    def reward(completion_ids: list[Any], **_: Any) -> list[float]:
        return [any_reward(str(each)) for each in completion_ids]

    def timed(prompts: list[Any]) -> Any:
        start, generated = harness.now(), generate(prompts)
        trainer.sampling_seconds.append(harness.now() - start)
        return generated

    # A random model samples the image token too, which TRL's next forward pass cannot take.
    media = [parts["processing_class"].image_token_id, parts["processing_class"].video_token_id]
    sampling = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"suppress_tokens": media}}
    if work.has_tools:
        end, length = parts["processing_class"].tokenizer.eos_token_id, calling.TURN_TOKENS
        turn = {"suppress_tokens": media, "max_new_tokens": length, "forced_eos_token_id": end}
        sampling = {"max_completion_length": calling.EPISODE_TOKENS, "generation_kwargs": turn}
        parts["tools"] = [calling.look]
    trainer = _grpo_trainer(work, settings | sampling, reward, GROUP, **parts)
    generate, trainer._generate, trainer.sampling_seconds = trainer._generate, timed, []
    return trainer


def _grpo_trainer(work: Workload, settings: dict[str, Any], reward: Any, group: int, **parts: Any) -> Any:
    import trl

    parts["processing_class"].tokenizer.padding_side = "left"  # as GRPOTrainer requires
    arguments = trl.GRPOConfig(
        model_init_kwargs={"dtype": work.dtype},
        beta=GRPO_BETA,
        num_generations=group,
        gradient_accumulation_steps=work.batch_size * group // settings["per_device_train_batch_size"],
        shuffle_dataset=False,
        **settings,
    )
    return trl.GRPOTrainer(str(work.checkpoint), reward, args=arguments, **parts)


@functools.cache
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
                harness.check(f"TRL's {name}", result.first_step[name], expected[name], tolerance(work))
    baseline = min((result.seconds for result in rivals.values()), default=next(iter(results.values())).seconds)
    rate, rows = _gemm_rate(work.dtype), []
    for name, result in (rivals | results).items():
        for metric in COMPARED[work.recipe]:
            harness.check(f"{name}: {metric}", result.first_step[metric], expected[metric], tolerance(work))
        tokens, flops = (sum(each) / sum(result.step_seconds) for each in (result.step_tokens, result.step_flops))
        own = [f"{tokens:,.0f}", f"{flops / rate:.0%}" if flops else ""]
        shared = [f"{result.seconds:.2f}", f"{baseline / result.seconds:.2f}", f"{result.memory:,.0f}"]
        rows.append([name, *shared, *(own if name in results else ["", ""])])
    if micro_batches and not rivals:
        rows.append(["TRL", "not run: trl is not installed", "", "", "", ""])
    header = ["", "Seconds per step", "Speed-up", "Peak MB", "Tokens per second", "MFU (of measured GEMM rate)"]
    examples = "pairs" if work.recipe == "mpo" else "groups"
    return harness.table(f"Step: {title}; {examples} in a step: {work.batch_size}", header, rows)


def tolerance(work: Workload) -> float:
    return 1e-4 if work.dtype == torch.float32 else 2e-2
