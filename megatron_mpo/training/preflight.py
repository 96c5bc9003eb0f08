"""Check at the start that this machine has what a run needs, and that its outputs can be written."""

import importlib.util
import time
from pathlib import Path

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import MANIFEST
from megatron_mpo.checkpoint.export import is_export
from megatron_mpo.compat.modelopt import require_modelopt
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import read_yaml
from megatron_mpo.config.schema import CheckpointConfig
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError
from megatron_mpo.files import LOCK
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.training.logging.metrics import CONFIG

EXPORTS = ("export_adapter", "export_hf", "export_megatron")
_SECONDS_TO_APPEAR = 60  # NFS may remember for this long that a file was missing


def check_shared(run: Path, world: World) -> None:
    """Refuse a run's folder that some rank does not see, before there is work to lose. The folder must be locked."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not all(sees := world.all_gather((run / LOCK).exists())):
        if world.broadcast(time.monotonic() > deadline):
            raise UserError(
                f"Rank {sees.index(False)} does not see {world.broadcast(run)}, where the run keeps its checkpoints. "
                "Give a --save folder on a file system that all nodes share."
            )
        time.sleep(0.5)


def check_can_finish(cfg: Config) -> None:
    if cfg.logger.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb-project needs wandb. Install the package's extra: pip install '.[wandb]'")
    if cfg.model.quantize:
        require_modelopt()
    _check_outputs(cfg.checkpoint)


def check_has_reference(config: ResolvedConfig) -> None:
    """Refuse an `eval` in which the model would be its own reference, or an adapter would not have its run's."""
    cfg = config.cfg
    if cfg.checkpoint.reference_checkpoint or cfg.online.on_policy or not config.objective.needs_reference:
        return
    checkpoint = locate.model_files(name).parent if (name := cfg.peft.lora_adapter) else config.model.folder.parent
    is_of_a_run = (checkpoint / MANIFEST).is_file() and (checkpoint / CONFIG).is_file()
    run = read_yaml(checkpoint / CONFIG) if is_of_a_run else {}
    separate, start, adapter = map(run.get, ("reference_checkpoint", "pretrained_checkpoint", "lora_adapter"))
    if cfg.peft.lora_adapter and not (separate or adapter):
        return
    used = separate or (f"{start} with the adapter {adapter} merged in" if adapter else start)
    hint = (
        f"The run that saved {checkpoint} used {used}" if used else "It is usually the model that training began with"
    )
    raise UserError(
        f"The loss ({config.objective}) compares the model with a reference. Give --reference-checkpoint. {hint}."
    )


def check_existing_exports(options: CheckpointConfig, *, steps_left: int) -> None:
    """An export can be this run's only if the run has taken its last step."""
    for name in EXPORTS:
        if (path := getattr(options, name)) and steps_left > 0 and is_export(Path(path)):
            raise UserError(
                f"{flag(name)} {path} already holds an export, and this run has {steps_left:,} steps to go. "
                "Name a new folder."
            )


def _check_outputs(options: CheckpointConfig) -> None:
    named = {flag(name): getattr(options, name) for name in (*EXPORTS, "save")}
    paths = {name: Path(path) for name, path in named.items() if path}
    may_resume = options.load or (options.save and locate.checkpoints(paths["--save"]))
    for name, path in paths.items():
        if name == "--save":
            folders.check_writable(path, name)
            continue
        if not is_export(path):
            folders.check_vacant(path, name)
        elif not may_resume:  # or else it may be this run's, as is checked later
            raise UserError(
                f"{name} {path} is not empty: it holds a finished export. If this command wrote it, nothing is left "
                "to do. To train again, name a new folder."
            )
        for other in paths.keys() - {name}:
            if paths[other].resolve().is_relative_to(path.resolve()):
                raise UserError(f"{name} {path} would hold the folder of {other}. Name another.")
