"""A LoRA adapter: create it or load it from PEFT's files, and export it for PEFT or merged into its base model."""

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.export import write_note
from megatron_mpo.checkpoint.fresh import CopyFrom, FreshStore, RandomInit
from megatron_mpo.checkpoint.huggingface import HuggingFaceStore, has_weights, save_tensors
from megatron_mpo.checkpoint.rules import Chunk, TensorInfo
from megatron_mpo.checkpoint.store import ADAPTER_CONFIG, EXPORT_NOTE, WeightStore, read_json, write_files
from megatron_mpo.errors import UserError
from megatron_mpo.models.lora.sites import STACKS, Site
from megatron_mpo.models.lora.whole import WholeWeights
from megatron_mpo.models.weights import Weights, WeightTable

ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_NAME, BASE_FINGERPRINT = "base_model_name_or_path", "base_fingerprint"  # keys of its config and its note
_PREFIX = "base_model.model."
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
        store = DistributedStore(checkpoint) if checkpoint else _PeftStore(folder, experts)
        sites = [site for site in model_sites if f"{site.name}.lora_A.weight" in store.tensors]
        adapter = cls(Settings.read(store.model_files), sites, store, whole=model_weights.among(store.tensors))
        for one, other in () if checkpoint else adapter.whole.tied.items():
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

    def other_base(self, base: WeightStore) -> str | None:
        """Why the adapter that it starts from seems to have been trained on other weights than `base`, if it does."""
        if not (store := self.initial_weights):
            return None
        named = read_json(store.model_files / ADAPTER_CONFIG).get(BASE_NAME)
        if isinstance(store, DistributedStore):
            fingerprint = store.manifest.get("frozen", {}).get("pretrained_checkpoint")
        else:
            fingerprint = (
                read_json(path).get(BASE_FINGERPRINT) if (path := store.path / EXPORT_NOTE).is_file() else None
            )
        if not fingerprint and named and named != self.base_name and has_weights(Path(named)):
            fingerprint = HuggingFaceStore(Path(named)).fingerprint
        if fingerprint:
            where = f", those of {named}" if named else ""
            return None if fingerprint == base.fingerprint else f"it was trained on other weights{where}"
        is_same_name = not named or Path(named).name == Path(self.base_name or "").name
        return None if is_same_name else f"it names {named} as its base, and nothing shows that to be the same weights"

    def table(self, dtype: torch.dtype) -> WeightTable:
        rules = {
            f"{site.parameter} {site.name} {x}": rule
            for site in self.sites
            for x, rule in zip("AB", site.rules(self.settings.rank), strict=True)
        }
        rules |= self.whole.rules
        tensors = {each.name: TensorInfo(each.stored_shape, dtype) for rule in rules.values() for each in rule.sources}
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
        return Weights(FreshStore(table.tensors, origins, {ADAPTER_CONFIG: self.config}, seed=seed), table)

    @property
    def config(self) -> dict[str, Any]:
        modules, stacks = (
            list(dict.fromkeys(site.name for site in self.sites if bool(site.expert) == stacked))
            for stacked in (False, True)
        )
        alpha = self.settings.alpha
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            BASE_NAME: self.base_name,
            "r": self.settings.rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": 0.0 if stacks else self.settings.dropout,  # PEFT refuses dropout with target_parameters
            "bias": "none",
            "target_modules": modules,
            **({"target_parameters": stacks} if stacks else {}),
            **({"modules_to_save": self.whole.modules} if self.whole.rules else {}),
        }


def export_for_peft(
    target: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor], note: Any, edited_files: Mapping[str, Any]
) -> None:
    """`edited_files` are those of the base model's files that the run has changed, such as its chat template."""
    with folders.staged(target) as staging:
        write_files(staging, {**edited_files, ADAPTER_CONFIG: config})
        save_tensors(staging / ADAPTER_WEIGHTS, _for_peft(config, tensors))
        write_note(staging, note)


def holds_adapter(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    stored, expected = _load_peft_weights(folder), _for_peft(config, tensors)
    return stored.keys() == expected.keys() and all(torch.equal(stored[name], expected[name]) for name in stored)


def _for_peft(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stacks = config.get("target_parameters") or []
    converted = {}
    for name, tensor in tensors.items():
        if ".lora_" not in name:
            converted[_PREFIX + name] = tensor.contiguous()
            continue
        site, matrix, _ = name.rsplit(".", 2)
        if tensor.ndim == 3:  # PEFT's shapes are [experts x rank, inputs] for A, and [outputs, rank x experts] for B
            tensor = tensor.flatten(0, 1) if matrix == "lora_A" else tensor.permute(1, 2, 0).flatten(1)
        converted[f"{_PREFIX}{_peft_name(site, stacks)}.{matrix}.weight"] = tensor.contiguous()
    return converted


def _load_peft_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / ADAPTER_WEIGHTS} cannot be read: {error}") from None


def _peft_name(site: str, stacks: Sequence[str]) -> str:
    """PEFT's module name for a site.

    PEFT wraps the experts' module once for each stacked parameter that it adapts, with the first innermost.
    """
    module, _, stack = site.rpartition(".")
    if not module.endswith(".experts"):
        return site
    first, second = STACKS.values()
    is_inner = stack == first and _is_targeted(f"{module}.{second}", stacks)
    return f"{module}.base_layer" if is_inner else module


def _is_targeted(name: str, targets: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


class _PeftStore(WeightStore):
    """The tensors of a PEFT adapter, under our names and in our shapes."""

    def __init__(self, path: Path, experts: int) -> None:
        self.path = self.model_files = path
        stacks = read_json(path / ADAPTER_CONFIG).get("target_parameters") or []
        self._values = {}
        for key, tensor in _load_peft_weights(path).items():
            if ".lora_" not in key:
                self._values[key.removeprefix(_PREFIX)] = tensor
                continue
            module, _, matrix = key.removeprefix(_PREFIX).removesuffix(".weight").rpartition(".")
            options = (f"{module.removesuffix('.base_layer')}.{stack}" for stack in STACKS.values())
            stack = next(
                (each for each in options if _is_targeted(each, stacks) and _peft_name(each, stacks) == module), None
            )
            is_a = matrix == "lora_A"
            if stack and tensor.ndim == 2 and tensor.shape[0 if is_a else 1] % experts == 0:
                tensor = (
                    tensor.unflatten(0, (experts, -1)) if is_a else tensor.unflatten(1, (-1, experts)).permute(2, 0, 1)
                )
            self._values[f"{stack or module}.{matrix}.weight"] = tensor
        self.tensors = {name: TensorInfo(tuple(each.shape), each.dtype) for name, each in self._values.items()}

    def fill(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            chunk.data.copy_(self._values[chunk.name][chunk.box])

    @functools.cached_property
    def fingerprint(self) -> str:
        with (self.path / ADAPTER_WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
