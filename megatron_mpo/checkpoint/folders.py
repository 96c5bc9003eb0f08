"""Write a folder whole or not at all, and never over anything."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron_mpo.errors import UserError


def check_vacant(target: Path, flag: str) -> None:
    """Find out at the start, and not after the work, that a result could not be written."""
    check_writable(target, flag)
    check_writable(target.resolve().parent, flag)  # it is built beside its place, then renamed
    if target.resolve().is_mount():
        raise UserError(f"{flag} {target} is a mount point, which cannot be replaced. Name a folder inside it.")
    if target.is_dir() and any(target.iterdir()):
        raise UserError(f"{flag} {target} is not empty. Name a new folder.")


def check_writable(target: Path, flag: str) -> None:
    existing = next(path for path in (target.absolute(), *target.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"{flag} {target} cannot be written, because {existing} is not a writable folder.")


def staging_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def begin(target: Path) -> Path:
    """An empty folder to build `target` in. What an earlier attempt left there was never whole."""
    staging = staging_path(target)
    if staging.exists():
        shutil.rmtree(staging)
    staging.mkdir(parents=True)
    return staging


def finish(target: Path) -> None:
    """Make sure that the files are on disk, then give the folder its name."""
    staging = staging_path(target)
    for path in (*staging.rglob("*"), staging):
        _flush(path)
    staging.rename(target)
    _flush(target.parent)


def abandon(target: Path) -> None:
    shutil.rmtree(staging_path(target), ignore_errors=True)  # the error that led here is the one to report


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """`begin` and `finish`, for a folder that one process writes."""
    target = target.resolve()
    try:
        yield begin(target)
    except BaseException as error:
        abandon(target)
        if isinstance(error, OSError):
            raise UserError(f"Writing {target} failed: {error}") from error
        raise
    try:
        finish(target)
    except OSError as error:
        raise UserError(f"The files are in {staging_path(target)}, but cannot become {target}: {error}") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
