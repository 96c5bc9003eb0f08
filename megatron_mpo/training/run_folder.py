"""A run's folder and its exports: check and lock them at the start, prune checkpoints, and remove a temporary run.

A run with only exports keeps its work in a temporary folder beside them, until they are whole.
"""

import contextlib
import dataclasses
import importlib.util
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import MANIFEST
from megatron_mpo.checkpoint.export import is_export
from megatron_mpo.checkpoint.model_files import TRACKER, read_json
from megatron_mpo.compat.modelopt import require_modelopt
from megatron_mpo.config import Config
from megatron_mpo.config.schema import CheckpointConfig
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError
from megatron_mpo.files import LOCK
from megatron_mpo.parallel.watchdog import STACKS
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.rollout.source import SAMPLES
from megatron_mpo.training.log import CONFIG, FAILURE, METRICS, SKIPPED, SUPERSEDED, WANDB_ID

MARK = ".temporary-run"
TIMED = "timed"  # a key of the manifest: only the timer asked for this checkpoint
_SECONDS_TO_APPEAR = 60  # NFS may remember for this long that a file was missing
_OWN_FOLDERS = (".iter_*.partial", STACKS, SAMPLES, "server-weights-*")
_OWN_FILES = (CONFIG, METRICS, SUPERSEDED, SKIPPED, FAILURE, WANDB_ID, locate.BEST, f".*{LOCK}", LOCK, MARK)


def with_run_folder(config: ResolvedConfig) -> ResolvedConfig:
    """If the run has only exports, give it a --save beside them."""
    options = config.cfg.checkpoint
    if options.save or not (export := next(iter(options.exports.values()), None)):
        return config
    run = Path(f"{Path(export).resolve()}.unfinished")
    if not (run / MARK).exists() and {path.name for path in run.glob("*")} - {LOCK, STACKS}:
        raise UserError(
            f"The run would keep its checkpoints in {run}, which holds other files. Move it, or give --save."
        )
    cfg = config.cfg.editable_copy()
    cfg.checkpoint.save, cfg.logger.tensorboard = str(run), False
    return dataclasses.replace(config, cfg=cfg.freeze())


def remove_run(run: Path) -> None:
    """Remove what the run wrote, and then the folder. It must be unlocked, because NFS cannot delete an open file."""
    (run / TRACKER).unlink(missing_ok=True)
    for checkpoint in locate.checkpoints(run).values():
        folders.remove(checkpoint)
    for folder in (path for pattern in _OWN_FOLDERS for path in run.glob(pattern)):
        shutil.rmtree(folder)
    for file in (path for pattern in _OWN_FILES for path in run.glob(pattern)):
        file.unlink()
    run.rmdir()


def check_can_finish(cfg: Config) -> None:
    """Check at the start that this machine has what a run needs, and that its outputs can be written."""
    if cfg.logger.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb-project needs wandb. Install the package's extra: pip install '.[wandb]'")
    if cfg.model.quantize:
        require_modelopt()
    _check_outputs(cfg.checkpoint)


def _check_outputs(options: CheckpointConfig) -> None:
    paths = {flag(name): Path(path) for name, path in {**options.exports, "save": options.save}.items() if path}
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


def check_existing_exports(options: CheckpointConfig, *, steps_left: int) -> None:
    """An export can be this run's only if the run has taken its last step."""
    for name, path in options.exports.items():
        if steps_left > 0 and is_export(Path(path)):
            raise UserError(
                f"{flag(name)} {path} already holds an export, and this run has {steps_left:,} steps to go. "
                "Name a new folder."
            )


def _check_shared(run: Path, world: World) -> None:
    """Refuse a run's folder that some rank does not see, before there is work to lose. The folder must be locked."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not all(sees := world.all_gather((run / LOCK).exists())):
        if world.broadcast(time.monotonic() > deadline):
            raise UserError(
                f"Rank {sees.index(False)} does not see {world.broadcast(run)}, where the run keeps its checkpoints. "
                "Give a --save folder on a file system that all nodes share."
            )
        time.sleep(0.5)


@contextlib.contextmanager
def holding_outputs(options: CheckpointConfig, world: World) -> Iterator[None]:
    """Lock the run's folder, and the exports from the start, so that a second job is refused before it trains."""
    with contextlib.ExitStack() as locks:
        if options.save:
            locks.enter_context(world.locking(options.save))
            _check_shared(Path(options.save), world)
            world.watchdog.folder = Path(options.save)
        for export in options.exports.values():
            locks.enter_context(world.locking(None if is_export(Path(export)) else export, in_place=False))
        yield


def remove_replaced(run: Path, *, keep: int | None) -> None:
    for checkpoint in replaced_checkpoints(run, keep=keep):
        folders.remove(checkpoint)
    for lock in run.glob(f".iter_*{LOCK}"):  # of a save that was killed
        lock.unlink()


def replaced_checkpoints(run: Path, *, keep: int | None) -> list[Path]:
    """The checkpoints that need not stay, where `keep` is --most-recent-k. The best one always stays.

    A timed checkpoint stays while it is the latest, or among the latest `keep`. It never displaces one that was asked
    for, of which all stay, or the latest `keep`.
    """
    checkpoints = list(locate.checkpoints(run).values())
    asked_for = [each for each in checkpoints if not _is_timed(each)]
    kept = {*(asked_for[-keep:] if keep else asked_for), *checkpoints[-(keep or 1) :]}
    best = read_json(run / locate.BEST).get("checkpoint") if (run / locate.BEST).is_file() else None
    return [each for each in checkpoints if each not in kept and each.name != best]


def _is_timed(checkpoint: Path) -> bool:
    try:
        return read_json(checkpoint / MANIFEST).get(TIMED, False)
    except UserError:  # a damaged checkpoint is refused when it is loaded, and is no reason to stop this run
        return False
