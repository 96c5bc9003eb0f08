"""Find the Hugging Face model that a native Megatron checkpoint names, in the files that each framework adds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from megatron_mpo.checkpoint.distributed import MODEL_FILES
from megatron_mpo.checkpoint.store import read_json
from megatron_mpo.errors import UserError

_BRIDGE_KEYS = ("checkpoint.hf_source_path", "model.extra_checkpoint_metadata.hf_model_id", "model.hf_model_id")


def named_model(iteration: Path) -> str | None:
    """A folder or Hub name. Of several, the first that is a folder on this machine, or else the last."""
    iteration = iteration.absolute()
    for folder in (iteration / MODEL_FILES, iteration, iteration.parent):
        if (folder / "config.json").is_file():
            return str(folder)
    names = [name for name in _names(iteration) if name and isinstance(name, str)]
    return next((name for name in names if Path(name).is_dir()), names[-1] if names else None)


def _names(iteration: Path) -> Iterator[Any]:
    if (path := iteration / "run_config.yaml").is_file():  # Megatron-Bridge and NeMo-RL
        try:
            config = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not plain YAML, so give the model as --hf-model: {error}") from None
        for key in _BRIDGE_KEYS:
            value = config
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            yield value
    if (path := iteration.parent / "args.json").is_file():  # ms-swift
        yield from map(read_json(path).get, ("model_dir", "model"))
