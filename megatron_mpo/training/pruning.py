"""Decide which of a run's checkpoints later ones replace, and remove them."""

from pathlib import Path

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import MANIFEST
from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.errors import UserError
from megatron_mpo.files import LOCK

TIMED = "timed"  # a key of the manifest: only the timer asked for this checkpoint


def prune(run: Path, *, keep: int | None) -> None:
    """No save may be under way."""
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
