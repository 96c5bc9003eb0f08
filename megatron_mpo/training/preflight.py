"""Check at the start that this machine has what a run needs, and that its outputs can be written."""

import importlib.util
from pathlib import Path

from megatron_mpo.checkpoint import folders
from megatron_mpo.checkpoint.export import is_export
from megatron_mpo.compat.modelopt import require_modelopt
from megatron_mpo.config import Config
from megatron_mpo.config.schema import CheckpointConfig
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError

EXPORTS = ("export_adapter", "export_hf", "export_megatron")


def check_can_finish(cfg: Config) -> None:
    if cfg.logger.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb-project needs wandb. Install the package's extra: pip install '.[wandb]'")
    if cfg.model.quantize:
        require_modelopt()
    _check_outputs(cfg.checkpoint)


def check_existing_exports(options: CheckpointConfig, *, steps_left: int) -> None:
    """An export can be this run's only if the run has taken its last step."""
    for name in EXPORTS:
        if (path := getattr(options, name)) and steps_left > 0 and is_export(Path(path)):
            raise UserError(
                f"{flag(name)} {path} already holds an export, and this run has {steps_left:,} steps to go. "
                "Name a new folder."
            )


def _check_outputs(options: CheckpointConfig) -> None:
    named = {flag(name): getattr(options, name) for name in ("save", *EXPORTS)}
    paths = {name: Path(path) for name, path in named.items() if path}
    for name, path in paths.items():
        if name == "--save":
            folders.check_writable(path, name)
            continue
        if not (options.load and is_export(path)):  # or else it may be this run's, as is checked later
            folders.check_vacant(path, name)
        for other in paths.keys() - {name}:
            if paths[other].resolve().is_relative_to(path.resolve()):
                raise UserError(f"{name} {path} would hold the folder of {other}. Name another.")
