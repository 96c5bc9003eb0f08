"""Read and write a LoRA adapter's tensors in PEFT's files, names and shapes."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_mpo.checkpoint import folders
from megatron_mpo.checkpoint.export import write_note
from megatron_mpo.checkpoint.huggingface import save_tensors
from megatron_mpo.checkpoint.model_files import ADAPTER_CONFIG, read_json, write_files
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.errors import UserError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
EXPERT_STACKS = ("gate_up_proj", "down_proj")
"""transformers holds all of a layer's experts in these two parameters, however they are stored."""
_PREFIX = "base_model.model."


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
    return stored.keys() == expected.keys() and all(
        torch.equal(each, expected[name].to(each.dtype)) for name, each in stored.items()
    )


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
    first, second = EXPERT_STACKS
    is_inner = stack == first and _is_targeted(f"{module}.{second}", stacks)
    return f"{module}.base_layer" if is_inner else module


def _is_targeted(name: str, targets: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


class PeftStore(WeightStore):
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
            options = (f"{module.removesuffix('.base_layer')}.{stack}" for stack in EXPERT_STACKS)
            stack = next(
                (each for each in options if _is_targeted(each, stacks) and _peft_name(each, stacks) == module), None
            )
            if stack and tensor.ndim == 2:
                if matrix == "lora_A" and tensor.shape[0] % experts == 0:
                    tensor = tensor.unflatten(0, (experts, -1))
                elif matrix != "lora_A" and tensor.shape[1] % experts == 0:
                    tensor = tensor.unflatten(1, (-1, experts)).permute(2, 0, 1)
            self._values[f"{stack or module}.{matrix}.weight"] = tensor
        self.tensors = {name: TensorInfo.of(each) for name, each in self._values.items()}

    def fill(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            chunk.data.copy_(self._values[chunk.name][chunk.box])

    def released_fingerprints(self) -> list[str]:
        with (self.path / ADAPTER_WEIGHTS).open("rb") as file:
            return [hashlib.file_digest(file, "sha256").hexdigest()]
