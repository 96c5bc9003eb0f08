"""What `plan` and `train --dry-run` print. Both plan for GPUs, whatever this machine has."""

import math
import os
from collections.abc import Iterator

from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override, to_yaml
from megatron_mpo.config.section import flag
from megatron_mpo.data.dataset import Sources
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.plan.estimate import GIB, Estimate, estimate
from megatron_mpo.jobs.plan.released import configs_by_name
from megatron_mpo.jobs.plan.search import SEARCHED, layouts, planned_platform
from megatron_mpo.resolve import resolve
from megatron_mpo.training.logging.summary import config_summary
from megatron_mpo.training.preflight import check_can_finish
from megatron_mpo.training.resume import find_checkpoint


def dry_run(cfg: Config, *, gpus: int | None, recipe_gpus: int, gpu_gib: float, example_tokens: int) -> str:
    """The resolved config, as YAML that --config takes on any machine, with the estimates below it as comments."""
    if not cfg.checkpoint.pretrained_checkpoint:
        return f"{to_yaml(cfg)}\n# Plan: none yet, without --pretrained-checkpoint"
    world_size = gpus or int(os.environ.get("WORLD_SIZE", math.lcm(recipe_gpus, _fewest_ranks(cfg))))
    with configs_by_name() as find:
        config = resolve(cfg, planned_platform(cfg), world_size=world_size, find=find)
    Sources.find(cfg.dataset, download=False)
    check_can_finish(config.cfg)
    find_checkpoint(cfg.checkpoint)
    lines = [f"{title}: {text}" for title, text in config_summary(config).items()]
    lines += estimate(config, gpu_gib=gpu_gib, example_tokens=example_tokens).lines()
    portable = config.cfg.editable_copy()
    override(portable, {name: getattr(cfg.model, name) for name in ("precision", "transformer_impl")})
    return to_yaml(portable, omit=config.ignored) + "".join(f"\n# {line}" for line in lines)


def suggest_layouts(cfg: Config, *, gpus: int, top: int, gpu_gib: float, example_tokens: int) -> Iterator[str]:
    """The best `top` layouts that fit, each with the flags that choose it."""
    with configs_by_name() as find:
        estimates = layouts(cfg, gpus, find, gpu_gib=gpu_gib, example_tokens=example_tokens)
    if not (fitting := [each for each in estimates if each.fits]):
        raise _nothing_fits(cfg, min(estimates, key=lambda each: each.needed))
    for each in fitting[:top]:
        model = each.config.cfg.model
        changed = [name for name in SEARCHED if getattr(model, name) != getattr(cfg.model, name)]
        yield f"{each.config.spec.layout}: {each.needed / GIB:.0f} GiB a GPU, pipeline bubble {each.bubble:.0%}"
        yield "    " + (" ".join(_as_flag(name, getattr(model, name)) for name in changed) or "(no further flags)")
    yield "\nFor the first layout:"
    yield from fitting[0].lines()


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
    return f"{flag(name)} {'none' if value is None else value}"


def _fewest_ranks(cfg: Config) -> int:
    model = cfg.model
    experts = model.expert_model_parallel_size * (model.expert_tensor_parallel_size or 1)
    dense = model.tensor_model_parallel_size * model.context_parallel_size
    return model.pipeline_model_parallel_size * math.lcm(dense, experts)
