"""Read what each framework adds to a native Megatron checkpoint: the model that it names, and the run's options."""

import argparse
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from megatron_mpo.checkpoint.dcp import Inert
from megatron_mpo.checkpoint.distributed import MODEL_FILES
from megatron_mpo.checkpoint.model_files import has_tokenizer, read_json
from megatron_mpo.errors import UserError

_BRIDGE_KEYS = ("checkpoint.hf_source_path", "model.extra_checkpoint_metadata.hf_model_id", "model.hf_model_id")


@dataclass(frozen=True)
class RunOptions:
    """The options of the run that saved a checkpoint, as `file` records them."""

    file: Path
    values: dict[str, Any]  # under Megatron's names
    named: tuple[Any, ...] = ()  # what may be the folder or Hub name of its Hugging Face model

    @property
    def names(self) -> list[str]:
        return [name for name in self.named if name and isinstance(name, str)]

    @property
    def named_folders(self) -> list[Path]:
        return [Path(name) for name in self.names if (Path(name) / "config.json").is_file()][:1]


def own_configs(iteration: Path) -> list[Path]:
    """The checkpoint's folder that holds a config.json, if one does."""
    iteration = iteration.absolute()
    return [
        each for each in (iteration / MODEL_FILES, iteration, iteration.parent) if (each / "config.json").is_file()
    ][:1]


def named_model(iteration: Path) -> str | None:
    """A folder or Hub name. Of several, the first that is a folder on this machine, or else the last."""
    if configs := own_configs(iteration):
        return str(configs[0])
    names = options.names if (options := _framework_options(iteration)) else []
    return next((name for name in names if Path(name).is_dir()), names[-1] if names else None)


def tokenizers(iteration: Path, options: RunOptions) -> list[Path]:
    """The folders with the tokenizer of the run: beside its config, in Bridge's tokenizer/, or as Megatron-LM names."""
    folders = [*own_configs(iteration), iteration / "tokenizer"]
    if isinstance(named := options.values.get("tokenizer_model"), str):
        folders.append(Path(named))
    return [each for each in folders if has_tokenizer(each)]


def run_options(iteration: Path) -> tuple[RunOptions, tuple[str, ...]]:
    """The options that the folder records, and a remark for the user if nothing there describes the model."""
    options = _framework_options(iteration) or RunOptions(path := iteration / "common.pt", _megatron_args(path))
    if options.values or own_configs(iteration):
        return options, ()
    return options, (
        f"{iteration} has no readable record of its options, so only shapes are compared with the config.",
    )


def _framework_options(iteration: Path) -> RunOptions | None:
    if (path := iteration / "run_config.yaml").is_file():  # Megatron-Bridge and NeMo-RL
        try:
            config = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(
                f"{path} is not plain YAML. Restore it, or remove it and give --hf-model: {error}"
            ) from None
        model = _lookup(config, "model")
        return RunOptions(
            path, model if isinstance(model, dict) else {}, tuple(_lookup(config, key) for key in _BRIDGE_KEYS)
        )
    if (path := iteration.absolute().parent / "args.json").is_file():  # ms-swift
        args = read_json(path)
        overrides = extra if isinstance(extra := args.get("megatron_extra_kwargs"), dict) else {}
        return RunOptions(path, args | overrides, (args.get("model_dir"), args.get("model")))
    return None


def _lookup(value: Any, key: str) -> Any:
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _megatron_args(path: Path) -> dict[str, Any]:
    """Megatron-LM's `args`, or nothing. A stand-in takes the place of each class and function, so no code runs."""
    try:
        unknown = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - {"argparse.Namespace"}
        with torch.serialization.safe_globals([argparse.Namespace, *((Inert, name) for name in unknown)]):
            return vars(torch.load(path, map_location="cpu", weights_only=True)["args"])
    except (OSError, pickle.UnpicklingError, RuntimeError, ValueError, LookupError, TypeError):
        return {}  # `run_options` says so
