"""What `plan` and `train --dry-run` print. Both plan for GPUs, whatever this machine has."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace

from megatron_mpo.config import Config
from megatron_mpo.config.gpus import GIB, GPUS, Gpu
from megatron_mpo.config.overrides import override, to_yaml
from megatron_mpo.config.section import flag
from megatron_mpo.data.selecting import Sources
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.plan.estimate import Estimate
from megatron_mpo.jobs.plan.online import describe_sampling
from megatron_mpo.jobs.plan.search import SEARCHED, Search, configs_by_name, planned_platform
from megatron_mpo.jobs.plan.timing import as_range
from megatron_mpo.jobs.plan.workload import Workload, assumed_workload, measured_workload
from megatron_mpo.models.families import read_model
from megatron_mpo.resolve.resolved import ResolvedConfig, resolve
from megatron_mpo.resolve.sources import config_source
from megatron_mpo.training.resume import find_checkpoint
from megatron_mpo.training.run_folder import check_can_finish
from megatron_mpo.training.summary import config_summary

_MILLION = 10**6
WRITE_RATES = (10e9, 2e9)  # bytes a second that a cluster's shared file system is assumed to take


def dry_run(
    cfg: Config,
    *,
    gpus: int | None,
    recipe_gpus: int | None,
    gpu: Gpu,
    gpu_gib: float,
    example_tokens: int | None,
    response_tokens: int | None = None,
) -> str:
    """The resolved config, as YAML that --config takes on any machine, with the estimates below it as comments."""
    if not cfg.checkpoint.pretrained_checkpoint:
        return f"{to_yaml(cfg)}\n# Plan: none yet, without --pretrained-checkpoint"
    fewest = math.lcm(recipe_gpus or 1, _fewest_ranks(cfg))
    with configs_by_name() as find:
        world_size = gpus or int(os.environ.get("WORLD_SIZE", fewest))
        config = resolve(cfg, planned_platform(cfg), world_size=world_size, find=find)
    Sources.find(cfg.dataset, download=False)
    check_can_finish(config.cfg)
    find_checkpoint(cfg.checkpoint)
    lines = [f"{title}: {text}" for title, text in config_summary(config).items()]
    if config.spec.arch.generic:
        lines.append("Time and memory are modelled only for --engine megatron.")
    else:
        workload = assumed_workload(config, example_tokens, _if_online(config, response_tokens))
        lines += describe(estimate := Estimate(config, workload), gpu, gpu_gib)
        if recipe_gpus not in (None, world_size):
            lines += _better_layout(cfg, estimate, gpu, gpu_gib)
    portable = config.cfg.editable_copy()
    override(portable, {name: getattr(cfg.model, name) for name in ("precision", "transformer_impl")})
    return to_yaml(portable, omit=config.ignored) + "".join(f"\n# {line}" for line in lines)


def _better_layout(cfg: Config, own: Estimate, gpu: Gpu, gpu_gib: float) -> Iterator[str]:
    """A recipe's layout was chosen for another number of GPUs."""
    with configs_by_name() as find:
        search = Search(cfg.editable_copy(), own.config.spec.layout.world, find)
        ranked = search.ranked((Estimate(each, own.workload) for each in search.allowed()), own.workload, gpu, gpu_gib)
    for best in ranked[:1]:
        ours, theirs = (sum(time.seconds for time in each.step_times(gpu)) for each in (own, best))
        if (flags := _flags_for(best.config.cfg, cfg)) and (theirs < ours or not own.fits(gpu_gib)):
            yield f"A better layout exists, at {seconds_a_step(best, gpu)} seconds a step. Add: {' '.join(flags)}"


def suggest_layouts(
    cfg: Config,
    *,
    gpus: int,
    top: int,
    gpu: Gpu,
    gpu_gib: float,
    example_tokens: int | None,
    response_tokens: int | None = None,
) -> Iterator[str]:
    """The fastest `top` layouts that fit, each with the flags that choose it."""
    with configs_by_name() as find:
        model = read_model(find(config_source(cfg.checkpoint, "pretrained_checkpoint")), cfg.model.engine)
        model.arch.refuse_if_generic("plan")
        search = Search(cfg.editable_copy(), gpus, find)
        configs = search.allowed()
        workload = _workload(configs[0], example_tokens, _if_online(configs[0], response_tokens))
        estimates = [Estimate(config, workload) for config in configs]
        fitting = search.ranked(estimates, workload, gpu, gpu_gib)
    if not fitting and cfg.generates and not cfg.generation.server:
        yield "No layout leaves each rank room to sample by itself, so these are for a run with --server."
        served, lengths = cfg.editable_copy(), {"example_tokens": example_tokens, "response_tokens": response_tokens}
        override(served, {"server": "http://host:8000/v1", "weight_sync_dir": "."})
        yield from suggest_layouts(served, gpus=gpus, top=top, gpu=gpu, gpu_gib=gpu_gib, **lengths)
        return
    if not fitting:
        raise _nothing_fits(cfg, min(estimates, key=lambda each: each.needed))
    for each in fitting[:top]:
        yield (
            f"{each.config.spec.layout}: {each.needed / GIB:.0f} GiB a GPU, pipeline bubble "
            f"{each.step_times(gpu)[0].bubble:.0%}, an estimated {seconds_a_step(each, gpu)} seconds a step"
        )
        yield "    " + (" ".join(_flags_for(each.config.cfg, cfg)) or "(no further flags)")
    yield "\nFor the first layout:"
    yield from describe(fitting[0], gpu, gpu_gib)


def _if_online(config: ResolvedConfig, response_tokens: int | None) -> int | None:
    if response_tokens and not config.cfg.online.on_policy:
        raise UserError("--response-tokens would have no effect, because the run is not online. Remove it.")
    return response_tokens


def _workload(config: ResolvedConfig, example_tokens: int | None, response_tokens: int | None) -> Workload:
    """The user's data, unless a length is given. A released model's config comes without its tokenizer."""
    if example_tokens or not config.cfg.dataset.data_path:
        return assumed_workload(config, example_tokens, response_tokens)
    if not config.model.has_tokenizer:
        try:
            config = resolve(config.cfg, config.platform, world_size=config.spec.layout.world)
        except UserError as error:
            assumed = assumed_workload(config, None, response_tokens)
            return replace(assumed, origin=f"{assumed.origin}, since the data cannot be tokenized ({error})")
    return measured_workload(config, response_tokens)


def _flags_for(chosen: Config, cfg: Config) -> list[str]:
    """The flags that turn `cfg` into `chosen`."""
    return [_as_flag(name, value) for name in SEARCHED if (value := chosen.value_of(name)) != cfg.value_of(name)]


def _nothing_fits(cfg: Config, least: Estimate) -> UserError:
    config = least.config
    is_full_finetune = not (config.cfg.peft.lora_rank or config.draft)
    remedies = {
        "--reference cache": is_full_finetune
        and config.objective.needs_reference
        and cfg.objective.reference == "model",
        "--lora-rank": is_full_finetune,
        "--optimizer-cpu-offload": not (cfg.optimizer.optimizer_cpu_offload or cfg.peft.lora_rank),
        "a lower --seq-length": True,
    }
    return UserError(
        f"No layout fits: {config.spec.layout} needs the least, {least.needed / GIB:.0f} GiB a GPU. "
        f"Add GPUs, or try {' or '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )


def _as_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    if value is None:
        value = "none" if name == "recompute_granularity" else 1
    return f"{flag(name)} {value}"


def _fewest_ranks(cfg: Config) -> int:
    model = cfg.model
    experts = model.expert_model_parallel_size * (model.expert_tensor_parallel_size or 1)
    dense = model.tensor_model_parallel_size * model.context_parallel_size
    return model.pipeline_model_parallel_size * math.lcm(dense, experts)


def describe(estimate: Estimate, gpu: Gpu, gpu_gib: float) -> Iterator[str]:
    """An estimate as lines of text."""
    yield from _time_and_cost(estimate)
    yield f"Pipeline bubble: {estimate.step_times(gpu)[0].bubble:.0%} of a step"
    yield _saving(estimate, gpu)
    yield from _memory(estimate)
    if estimate.sampler:
        how = (
            "For a server that shares its GPU"
            if estimate.config.cfg.generation.server
            else "To sample without --server"
        )
        yield f"{how}, each rank needs {estimate.sampler / GIB:.1f} GiB in place of activations."
    if estimate.config.cfg.online.on_policy:
        yield from describe_sampling(estimate, gpu, gpu_gib)
    verdict = "fits" if estimate.fits(gpu_gib) else "does not fit"
    yield f"It {verdict}: {estimate.needed / GIB:.1f} GiB with reserves, on GPUs of {gpu_gib:g} GiB"


def seconds_a_step(estimate: Estimate, gpu: Gpu) -> str:
    return as_range(*(time.seconds for time in estimate.step_times(gpu)))


def _time_and_cost(estimate: Estimate) -> Iterator[str]:
    options, examples = estimate.config.cfg.train, estimate.workload.examples
    if options.train_iters or examples:
        in_an_epoch = math.ceil((examples or 0) / options.global_batch_size)
        steps = options.train_iters or math.ceil((options.epochs or 1) * in_an_epoch)
        length = f"for {steps:,} steps"
    else:
        steps, length = round(_MILLION / options.global_batch_size), "for a million examples"
    yield f"Modelled time, with {estimate.config.spec.tuning.flash_attention}, from {estimate.workload.origin}:"
    yield f"{'GPU':>9}{'seconds a step':>20}{f'GPU-hours {length}':>36}"
    for name, gpu in GPUS.items():
        seconds = [time.seconds for time in estimate.step_times(gpu)]
        hours = (each * steps * estimate.config.spec.layout.world / 3600 for each in seconds)
        remark = "" if estimate.fits(gpu.memory_gib) else f"  (it needs more than this GPU's {gpu.memory_gib:g} GiB)"
        yield f"{name:>9}{as_range(*seconds):>20}{as_range(*hours):>36}{remark}"
    if estimate.config.cfg.online.on_policy:
        yield "Those times are of training alone."


def _saving(estimate: Estimate, gpu: Gpu) -> str:
    options, size = estimate.config.cfg.checkpoint, estimate.checkpoint_bytes
    seconds, rates = [size / rate for rate in WRITE_RATES], " to ".join(f"{x / 1e9:g}" for x in sorted(WRITE_RATES))
    said = (
        f"A checkpoint takes {size / 1e9:,.1f} GB, and {as_range(*seconds)} seconds to save at an assumed {rates} GB/s"
    )
    if options.save_interval and not options.async_save:
        between = (options.save_interval * time.seconds for time in estimate.step_times(gpu))
        shares = " to ".join(f"{x:.0%}" for x in sorted(a / b for a, b in zip(seconds, between, strict=True)))
        said += f". Every {options.save_interval:,} steps, that adds {shares} to the times above"
    return said


def _memory(estimate: Estimate) -> Iterator[str]:
    spec, tokens = estimate.config.spec, estimate.config.cfg.dataset.seq_length
    yield f"Estimates in GiB for each rank, in {spec.precision}, with a full micro-batch of {tokens:,} tokens:"
    names = ("weights", "gradients", "optimizer", "reference", "activations", "total")
    yield f"{'ranks':>9}{'parameters':>16}" + "".join(f"{name:>13}" for name in names)
    per_stage = spec.layout.world // spec.layout.pipeline
    for number, rank in enumerate(estimate.ranks):
        label = f"{number * per_stage}-{(number + 1) * per_stage - 1}" if per_stage > 1 else str(number)
        yield f"{label:>9}{rank.parameters:>16,}" + "".join(f"{getattr(rank, name) / GIB:>13.1f}" for name in names)
