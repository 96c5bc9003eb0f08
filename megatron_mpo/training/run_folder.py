"""The folder that keeps the work of a run with only exports, until they are whole."""

import dataclasses
import shutil
from pathlib import Path

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.model_files import TRACKER
from megatron_mpo.errors import UserError
from megatron_mpo.files import LOCK
from megatron_mpo.parallel.watchdog import STACKS
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.training.logging.metrics import CONFIG, FAILURE, METRICS, SKIPPED, SUPERSEDED
from megatron_mpo.training.logging.mirrors import WANDB_ID

MARK = ".temporary-run"
_OWN_FOLDERS = (".iter_*.partial", STACKS, "samples", "server-weights-*")
_OWN_FILES = (CONFIG, METRICS, SUPERSEDED, SKIPPED, FAILURE, WANDB_ID, locate.BEST, f".*{LOCK}", LOCK, MARK)


def with_run_folder(config: ResolvedConfig) -> ResolvedConfig:
    """If the run has only exports, give it a --save beside them."""
    options = config.cfg.checkpoint
    if options.save or not (export := options.export_hf or options.export_adapter or options.export_megatron):
        return config
    run = Path(f"{Path(export).resolve()}.unfinished")
    if not (run / MARK).exists() and {path.name for path in run.glob("*")} - {LOCK, STACKS}:
        raise UserError(
            f"The run would keep its checkpoints in {run}, which holds other files. Move it, or give --save."
        )
    cfg = config.cfg.editable_copy()
    cfg.checkpoint.save, cfg.logger.tensorboard = str(run), False
    return dataclasses.replace(config, cfg=cfg.freeze())


def remove(run: Path) -> None:
    """Remove what the run wrote, and then the folder. It must be unlocked, because NFS cannot delete an open file."""
    (run / TRACKER).unlink(missing_ok=True)
    for checkpoint in locate.checkpoints(run).values():
        folders.remove(checkpoint)
    for folder in (path for pattern in _OWN_FOLDERS for path in run.glob(pattern)):
        shutil.rmtree(folder)
    for file in (path for pattern in _OWN_FILES for path in run.glob(pattern)):
        file.unlink()
    run.rmdir()
