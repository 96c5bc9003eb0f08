"""A LoRA adapter: its settings, its sites in the model, and the weights that it starts from."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.huggingface import HuggingFaceStore, has_weights
from megatron_mpo.checkpoint.model_files import ADAPTER_CONFIG, read_json
from megatron_mpo.checkpoint.peft import PeftStore
from megatron_mpo.checkpoint.store import CopyFrom, FreshStore, RandomInit, WeightStore
from megatron_mpo.checkpoint.weight_mapping import TensorInfo
from megatron_mpo.errors import UserError
from megatron_mpo.models.lora.targets import Site, WholeWeights
from megatron_mpo.models.weights import SCORE, Weights, WeightTable
from megatron_mpo.parallel.world import World

BASE_NAME = "base_model_name_or_path"  # a key of its config
CLASSIFIES = "SEQ_CLS"  # the task type of a reward model's adapter
VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # those that its --max-lora-rank takes, from its default up
# The PEFT settings that may have any value. Any other, if it is on, changes what the adapter computes.
_ALLOWED_SETTINGS = frozenset(
    {
        *("r", "lora_alpha", "use_rslora", "peft_type", "peft_version", "task_type", "revision", "auto_mapping"),
        *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("base_model_name_or_path", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
        *("modules_to_save", "modules_to_tie", "ensure_weight_tying"),
    }
)


@dataclass(frozen=True)
class Settings:
    rank: int
    alpha: float
    dropout: float = 0.0  # the run's own: that of a stored adapter is not read

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_json(path := folder / ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA" or not isinstance(rank := config.get("r"), int) or rank < 1:
            raise UserError(f"{path} does not describe a LoRA adapter.")
        for name, value in config.items():
            keeps_base = name == "init_lora_weights" and value in (True, "gaussian", "eva", "orthogonal")
            if value not in (None, False, "none", {}, []) and name not in _ALLOWED_SETTINGS and not keeps_base:
                raise UserError(f"{path}: {name} is not supported, only plain LoRA.")
        return cls(rank, config.get("lora_alpha", 8) * (math.sqrt(rank) if config.get("use_rslora") else 1))


@dataclass(frozen=True)
class Adapter:
    """An adapter's settings and sites. Its tensors are named after their sites, and stacked by expert in MoE layers."""

    settings: Settings
    sites: list[Site]
    initial_weights: WeightStore | None = None  # the weights to start from; None for a new adapter
    base_name: str | None = None  # a Hub name or an absolute path
    whole: WholeWeights = field(default_factory=WholeWeights)

    @classmethod
    def open(cls, name: str, model_sites: Iterable[Site], model_weights: WholeWeights) -> Self:
        """Open a PEFT folder, or a checkpoint of a LoRA run, given all the sites and weights of the base model."""
        model_sites, folder = list(model_sites), Path(name)
        checkpoint = locate.own_checkpoint(folder)
        experts = max((site.expert[1] for site in model_sites if site.expert), default=1)
        store = DistributedStore(checkpoint) if checkpoint else PeftStore(folder, experts)
        sites = [site for site in model_sites if f"{site.name}.lora_A.weight" in store.tensors]
        adapter = cls(Settings.read(store.model_files), sites, store, whole=model_weights.among(store.tensors))
        tied = {} if checkpoint else adapter.whole.tied  # a run keeps them tied, and PEFT may not have
        for one, other in tied.items():
            if not ({one, other} <= store.tensors.keys() and torch.equal(store.read(one), store.read(other))):
                raise UserError(
                    f"The adapter {name} has trained {one} apart from {other}, which the model ties to it. Merge it "
                    "with PEFT, set tie_word_embeddings to false, and give that as --pretrained-checkpoint."
                )
        expected = {key: info.shape for key, info in adapter.table(torch.float32).tensors.items()}
        if not expected or expected != (found := {key: info.shape for key, info in store.tensors.items()}):
            mismatch = min(store.tensors, default="") if not expected else min(expected.items() ^ found.items())[0]
            raise UserError(
                f"The adapter {name} does not fit the model, at {mismatch or 'any layer'}. "
                "Give the base model that it was trained on."
            )
        return adapter

    @property
    def adapts_vision(self) -> bool:
        return any(site.part == "vision" for site in self.sites)

    @property
    def vllm_obstacle(self) -> str | None:
        """Why vLLM cannot apply the whole of the adapter under any flags, if it cannot."""
        if self.whole.rules:
            return "vLLM takes no adapter that has modules which train whole"
        if site := next((site for site in self.sites if not site.is_in_vllm), None):
            where = {"vision": "vision encoder", "experts": "experts"}.get(site.part, site.name.rpartition(".")[2])
            return f"vLLM cannot apply an adapter on this model's {where}"
        stacks = collections.Counter(name.rpartition(".")[0] for name in self.config.get("target_parameters", ()))
        if 1 in stacks.values():
            return "vLLM takes an adapter on the experts only if it is on both gate_up_proj and down_proj"
        if self.settings.rank > VLLM_RANKS[-1]:
            return f"vLLM takes no adapter of a rank above {VLLM_RANKS[-1]}"
        return None

    def other_base(self, base: WeightStore) -> str | None:
        """A doubt about `base` that `check_base` cannot settle, since the stored adapter only names its own."""
        if not (store := self.initial_weights) or locate.recorded_base(store):
            return None
        named = read_json(store.model_files / ADAPTER_CONFIG).get(BASE_NAME)
        if not named or has_weights(Path(named)) or Path(named).name == Path(self.base_name or "").name:
            return None
        return f"it names {named} as its base, and nothing shows that to be the same weights"

    def table(self, dtype: torch.dtype) -> WeightTable:
        rules = {
            f"{site.parameter} {site.name} {x}": mapping
            for site in self.sites
            for x, mapping in zip("AB", site.rules(self.settings.rank), strict=True)
        }
        rules |= self.whole.rules
        tensors = {
            each.name: TensorInfo(each.stored_shape, dtype) for mapping in rules.values() for each in mapping.sources
        }
        tensors |= {other: tensors[name] for name, other in self.whole.tied.items()}
        return WeightTable(rules, tensors, self.whole.tied)

    def start(self, base: WeightStore, dtype: torch.dtype, *, seed: int) -> Weights:
        """The values to start from: `initial_weights`, or else B = 0, A drawn as in PEFT, and the weights of `base`."""
        table, whole = self.table(dtype), self.whole.tensors

        def origin(name: str, info: TensorInfo) -> CopyFrom | RandomInit:
            if self.initial_weights:
                return CopyFrom(self.initial_weights, name)
            if name in whole:
                return CopyFrom(base, whole[name])
            return RandomInit(spread=info.shape[-1] ** -0.5 if ".lora_A." in name else 0.0, uniform=True)

        origins = {name: origin(name, info) for name, info in table.tensors.items()}
        for name, source in origins.items():
            if isinstance(source, CopyFrom) and (stored := source.store.tensors[source.name]).dtype == torch.float32:
                table.tensors[name] = stored
        return Weights(FreshStore(table.tensors, origins, {ADAPTER_CONFIG: self.config}, seed=seed), table)

    @property
    def config(self) -> dict[str, Any]:
        modules = list(dict.fromkeys(site.name for site in self.sites if not site.expert))
        stacks = list(dict.fromkeys(site.name for site in self.sites if site.expert))
        alpha = self.settings.alpha
        return {
            "peft_type": "LORA",
            "task_type": CLASSIFIES if SCORE in self.whole.tensors else "CAUSAL_LM",
            BASE_NAME: self.base_name,
            "r": self.settings.rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": 0.0 if stacks else self.settings.dropout,  # PEFT refuses dropout with target_parameters
            "bias": "none",
            "target_modules": modules,
            **({"target_parameters": stacks} if stacks else {}),
            **({"modules_to_save": self.whole.modules} if self.whole.rules else {}),
        }


def check_base(adapter: WeightStore, base: WeightStore, world: World) -> None:
    """Refuse a base that the stored `adapter` was not trained on, by its record or by the folder that it names.

    Every rank must call it, since they share the hashing of that folder.
    """
    with world.sync_errors(f"Reading {adapter.path}"):
        named = read_json(adapter.model_files / ADAPTER_CONFIG).get(BASE_NAME)
        fingerprint, other = locate.recorded_base(adapter), None
        if not fingerprint and named and has_weights(Path(named)) and not Path(named).samefile(base.path):
            other = HuggingFaceStore(Path(named))
    if all(world.all_gather(other is not None)) and other:
        other.cache = base.cache
        other.share_fingerprint(world)
        fingerprint = other.fingerprint
    if difference := world.on_main(f"Reading {base.path}", lambda: fingerprint and base.difference_from(fingerprint)):
        raise UserError(
            f"The adapter {adapter.path} was not trained from {base.path}, which has {difference}. "
            f"Name its base model{f', which was in {named}' if named else ''}."
        )
