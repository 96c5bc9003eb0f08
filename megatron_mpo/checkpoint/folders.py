"""Write a folder atomically, by one job at a time, and never over existing files."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron_mpo.errors import UserError
from megatron_mpo.files import locked

_BEGUN: dict[Path, contextlib.ExitStack] = {}  # the lock of each folder, from `begin` to `finish` or `abandon`


def check_vacant(target: Path, flag: str) -> None:
    """Check that `target` can become a new output folder, so that a job fails before its work and not after."""
    check_writable(target, flag)
    check_writable(target.resolve().parent, flag)  # the folder is staged in its parent, then renamed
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
    """Lock `target`, and create an empty staging folder for it. Any left by an earlier attempt is removed."""
    if target not in _BEGUN:
        lock = contextlib.ExitStack()
        lock.enter_context(locked(target))
        _BEGUN[target] = lock
    staging = staging_path(target)
    if staging.exists():
        shutil.rmtree(staging)
    staging.mkdir(parents=True)
    return staging


def finish(target: Path) -> None:
    """Flush the staged files to disk, then rename the staging folder to `target`."""
    staging = staging_path(target)
    for path in (*staging.rglob("*"), staging):
        flush(path)
    staging.rename(target)
    flush(target.parent)
    _BEGUN.pop(target).close()


def abandon(target: Path) -> None:
    """Remove what this process has staged. If `begin` was refused, the staging folder is another job's, and stays."""
    if target in _BEGUN:
        with _BEGUN.pop(target):
            shutil.rmtree(staging_path(target), ignore_errors=True)  # the error that led here is the one to report


def remove(folder: Path) -> None:
    """Delete a folder under another name, so that a half-deleted one is never taken for whole."""
    shutil.rmtree(staging_path(folder), ignore_errors=True)  # an earlier removal may have been cut off
    shutil.rmtree(folder.rename(staging_path(folder)))


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a staging folder that becomes `target` on success. For a folder that one process writes."""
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
        _BEGUN.pop(target).close()
        raise UserError(
            f"The files are in {staging_path(target)}, which could not be renamed to {target}: {error}"
        ) from error


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
