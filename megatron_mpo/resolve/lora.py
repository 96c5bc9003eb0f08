"""Resolve a run's LoRA options, against each other and against an adapter that it starts from, and size the adapter."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.weight_mapping import WeightMappings
from megatron_mpo.config.schema import OptimizerConfig, PeftConfig
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.lora.adapter import Adapter, Settings
from megatron_mpo.models.lora.targets import WholeWeights, all_sites, choose_sites
from megatron_mpo.models.work import rules_with_one_expert


def resolve_lora(peft: PeftConfig) -> None:
    """Fill in the rank and alpha: from --lora-adapter if there is one, and otherwise alpha from the rank."""
    if peft.lora_adapter:
        if not Path(peft.lora_adapter).is_dir():
            raise UserError(f"--lora-adapter {peft.lora_adapter} is not a folder.")
        found = Settings.read(locate.model_files(peft.lora_adapter))
        for name, value in (("lora_rank", found.rank), ("lora_alpha", found.alpha)):
            if peft.given(name) and getattr(peft, name) != value:
                raise UserError(
                    f"{flag(name)} is {getattr(peft, name):g}, but --lora-adapter has {value:g}. Remove it."
                )
            peft.set_default(name, value)
    if peft.lora_rank and not peft.lora_alpha:
        peft.set_default("lora_alpha", 2 * peft.lora_rank)


def check_part_rates(options: OptimizerConfig, adapter: Adapter) -> None:
    """Refuse a learning rate for a part of the model that the adapter leaves alone."""
    trained = [*(site.parameter for site in adapter.sites), *adapter.whole.rules]
    for name, part in (("vision_lr", "vision.backbone."), ("projector_lr", "vision.projector.")):
        if getattr(options, name) and not any(each.startswith(part) for each in trained):
            raise UserError(
                f"{flag(name)} would have no effect, because the adapter has no layer there. Remove it, or adapt that "
                "part too, as --lora-targets all-linear does."
            )


def choose_adapter(
    peft: PeftConfig,
    arch: Architecture,
    rules: WeightMappings,
    trains: Callable[[str], bool],
    *,
    resumed: Collection[str] = (),
) -> Adapter | None:
    """The adapter that the run trains, if any. `trains` says by a weight's name whether it is left unfrozen.

    `resumed` names the tensors of the checkpoint that it resumes from. Their sites take the place of the default.
    """
    if not (peft.lora_rank and peft.lora_alpha):
        return None
    candidates, weights = all_sites(arch, rules), WholeWeights.of(arch, rules)
    settings = Settings(peft.lora_rank, peft.lora_alpha, peft.lora_dropout)
    if peft.lora_adapter:
        adapter = Adapter.open(peft.lora_adapter, candidates, weights)
        if arch.is_reward_model and "head.weight" not in adapter.whole.rules:
            raise UserError(f"--lora-adapter {peft.lora_adapter} has no score, so it is not a reward model's.")
        return dataclasses.replace(adapter, settings=settings)
    whole = weights.choose([*(peft.modules_to_save or ()), *["score"] * arch.is_reward_model], trains)
    if not (free := [site for site in candidates if trains(site.parameter) and site.parameter not in whole.rules]):
        raise UserError("--modules-to-save leaves no layer for LoRA. Name fewer modules, or remove --lora-rank.")
    begun = [] if peft.lora_targets else [site for site in free if f"{site.name}.lora_A.weight" in resumed]
    return Adapter(settings, begun or choose_sites(free, peft.lora_targets), whole=whole)


@dataclass(frozen=True)
class AdapterSizes:
    """Weights go by their names in the weight table. A layer's first expert stands for all of them."""

    added: dict[str, int]  # the parameters that LoRA adds to each weight
    whole: frozenset[str]  # the weights that train whole beside it


def adapter_sizes(peft: PeftConfig, arch: Architecture, trains: Callable[[str], bool]) -> AdapterSizes:
    """Count the parameters that LoRA adds and trains. A run without LoRA has none."""
    added: dict[str, int] = collections.Counter()
    if not (adapter := choose_adapter(peft, arch, rules_with_one_expert(arch), trains)):
        return AdapterSizes(added, frozenset())
    for site in adapter.sites:
        added[site.parameter] += sum(math.prod(rule.local_shape(1)) for rule in site.rules(adapter.settings.rank))
    return AdapterSizes(added, frozenset(adapter.whole.rules))
