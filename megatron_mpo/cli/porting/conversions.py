"""The conditions and the arithmetic behind those rows of the table that are more than a change of name."""

import math
import os
import re
from pathlib import Path

from megatron_mpo.cli.arguments import Argument
from megatron_mpo.cli.porting.rows import Condition
from megatron_mpo.config import Config
from megatron_mpo.errors import UserError


def _trains_on_pairs(cfg: Config) -> bool:
    from megatron_mpo.objectives.choice import KIND_OF  # it imports torch, which is too slow for --help
    from megatron_mpo.objectives.preference import PreferenceObjective, is_users

    names = (name for name in cfg.objective.loss_types if name in KIND_OF or is_users(name))
    return any("rejected" in KIND_OF.get(name, PreferenceObjective).uses_of(name) for name in names)


def _set_by(option: str, flag: str) -> Condition:
    return Condition(
        f"with `{flag}`", lambda cfg: cfg.command_line.spellings.get(option, "").replace("-", "_")[2:] == flag[2:]
    )


ON_PAIRS = Condition("with a loss on pairs", _trains_on_pairs)
ON_SFT = Condition("in SFT", lambda cfg: cfg.objective.loss_types == ["sft"])
RESUMING = Condition("with `--load`", lambda cfg: cfg.checkpoint.load)
WITH_LORA = Condition("with LoRA", lambda cfg: cfg.peft.lora_rank or cfg.peft.lora_adapter)
EVALUATING = Condition("with held-out examples", lambda cfg: cfg.dataset.valid_data_path or cfg.dataset.valid_fraction)
WITH_MCORE_MODEL = _set_by("pretrained_checkpoint", "--mcore_model")
WITH_MCORE_REFERENCE = _set_by("reference_checkpoint", "--mcore_ref_model")


def subset_as_folder(location: str) -> str:
    """ms-swift's owner/name:subset as our owner/name/subset. Here a colon names a split."""
    if Path(location.partition("#")[0]).exists():
        return location
    return re.sub(r"(?i)^(?:hf::)?([\w.-]+/[\w.-]+)(?::([\w.+=-]+))?(#\d+)?$", _with_subset, location)


def _with_subset(found: re.Match[str]) -> str:
    return "/".join(filter(None, found.group(1, 2))) + (found[3] or "")


def lora_defaults(cfg: Config, _: str) -> dict[str, object]:
    if cfg.peft.lora_adapter:
        return {}
    return {"lora_rank": cfg.peft.lora_rank or 8, "lora_alpha": cfg.peft.lora_alpha or 32}


def with_sft_term(cfg: Config, weight: str) -> dict[str, object]:
    names = cfg.objective.loss_types
    if "sft" in names:
        raise UserError("--rpo_alpha adds an sft term, and the loss has one. Give its weight in --loss-weights.")
    return {"loss_types": [*names, "sft"], "loss_weights": [*(cfg.objective.loss_weights or [1] * len(names)), weight]}


def both_clips(cfg: Config, epsilon: str) -> dict[str, object]:
    return {"clip_low": epsilon} | ({} if cfg.objective.given("clip_high") else {"clip_high": epsilon})


def pair_length(cfg: Config, argument: Argument, others: list[Argument]) -> str | None:
    return f"--seq-length {2 * length}" if (length := _count(argument)) else None


def global_batch(cfg: Config, argument: Argument, others: list[Argument]) -> str | None:
    """The product of the two factors, and of the data-parallel size if a launcher has said how many ranks there are."""
    ranks = os.environ.get("WORLD_SIZE") or os.environ.get("NPROC_PER_NODE", "")
    factors = {each.flag: _count(each) for each in others}
    size, steps = factors.get("--per-device-train-batch-size", 1), factors.get("--gradient-accumulation-steps")
    if not (size and steps and ranks.isdigit()):
        return None
    model = cfg.model
    sizes = model.tensor_model_parallel_size, model.pipeline_model_parallel_size, model.context_parallel_size
    return f"--global-batch-size {size * steps * max(1, int(ranks) // math.prod(sizes))}"


def _count(argument: Argument) -> int | None:
    return int(text) if (text := " ".join(argument.values)).isdecimal() else None
