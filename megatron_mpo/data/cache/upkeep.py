"""Find, measure and prune the cache's entries, and keep those of running jobs from being pruned.

An *entry* is the folder of one data file's examples, of one reference's scores, of one judge's verdicts, or of
examples that were mocked or given in memory. A job holds a shared lock on one byte of a common file for each entry that
it uses, until its process ends.
"""

import collections
import contextlib
import errno
import fcntl
import functools
import math
import os
import re
import shutil
import time
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.errors import UserError

LOCK = "in-use.lock"
_ENTRY = re.compile(r"(?:rows|scores|verdicts|mock|memory)-v\d+/[0-9a-f]{32}(?:-originals)?")
_REMOVED = ".removed"
_KINDS = {"rows": "Examples", "scores": "Reference scores", "mock": "Mock examples", "memory": "Examples from Python"}
_KINDS |= {"verdicts": "Verdicts of a judge"}


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int  # in bytes
    last_use: float  # as `time.time` gives it


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write `path` in the cache."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Writing to the data cache failed, at {path}: {error.strerror or error}. Name another folder with "
            "--data-cache-path, or make room with `megatron-mpo cache --prune`."
        ) from error


def hold(entry: Path) -> None:
    """Keep an entry, which need not exist yet, for as long as this process lives, and record that it was used."""
    root = entry.parents[1]
    try:
        fcntl.lockf(_open_for_holding(root), fcntl.LOCK_SH, 1, _byte_of(entry))
    except OSError as error:
        reason = error.strerror or error
        warnings.warn(
            f"The cache {root} cannot be locked ({reason}), so do not prune it during this job.", stacklevel=1
        )
    with contextlib.suppress(OSError):  # it is new, or read-only, and only the order of pruning depends on this
        os.utime(entry)


@functools.cache  # closing any descriptor of the file would drop all of the process's locks
def _open_for_holding(root: Path) -> int:
    root.mkdir(parents=True, exist_ok=True)
    return os.open(root / LOCK, os.O_RDONLY | os.O_CREAT, 0o666)


def describe(root: Path) -> dict[str, str]:
    """What the cache holds, as the lines of the cache command."""
    by_kind = collections.defaultdict(list)
    for entry in _entries(root):
        kind, _, version = entry.path.parent.name.partition("-v")
        by_kind[f"{_KINDS[kind]}, version {version}"].append(entry)
    lines = {
        kind: f"{_amount(entries)}, the oldest last used on {time.strftime('%F', time.localtime(entries[0].last_use))}"
        for kind, entries in sorted(by_kind.items())
    }
    return {"Cache": str(root), **lines, "Total": _amount([each for entries in by_kind.values() for each in entries])}


def prune(root: Path, *, older_than_days: float | None, max_gb: float | None) -> dict[str, str]:
    """Remove the entries that are too old, and the least recently used beyond the size. With neither limit, all."""
    has_limit = older_than_days is not None or max_gb is not None
    most_bytes = max_gb * 1e9 if max_gb is not None else math.inf if has_limit else -1
    oldest = -math.inf if older_than_days is None else time.time() - older_than_days * 86_400
    removed: list[Entry] = []
    in_use: list[Entry] = []
    try:
        _finish_removals(root)
        found = _entries(root)
        left = sum(entry.size for entry in found)
        for entry in found:
            if entry.last_use < oldest or left > most_bytes:
                is_removed = _remove(entry.path)
                (removed if is_removed else in_use).append(entry)
                left -= entry.size * is_removed
    except OSError as error:
        raise UserError(f"Pruning {root} failed: {error}") from error
    return {"Removed": _amount(removed)} | ({"Kept for running jobs": _amount(in_use)} if in_use else {})


def _amount(entries: list[Entry]) -> str:
    size = sum(entry.size for entry in entries)
    shown = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    return f"{shown} in {len(entries):,} {'entry' if len(entries) == 1 else 'entries'}"


def _entries(root: Path) -> list[Entry]:
    """The entries under `root`, from the least recently used. Whatever else the folder holds is left out."""
    paths = (path for path in root.glob("*/*") if _ENTRY.fullmatch(path.relative_to(root).as_posix()))
    found = [
        Entry(path, _size(path), path.stat().st_mtime) for path in paths if path.is_dir() and not path.is_symlink()
    ]
    return sorted(found, key=lambda entry: entry.last_use)


def _remove(entry: Path) -> bool:
    """Remove an entry, unless another process holds it."""
    descriptor, doomed = os.open(entry.parents[1] / LOCK, os.O_RDWR | os.O_CREAT, 0o666), entry.with_suffix(_REMOVED)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(entry))
        entry.rename(doomed)  # so that a job finds all of it or none
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES) and error.filename is None:
            return False
        raise
    finally:
        os.close(descriptor)
    shutil.rmtree(doomed)
    return True


def _finish_removals(root: Path) -> None:
    """Remove what an interrupted pruning left."""
    for path in root.glob(f"*/*{_REMOVED}"):
        if _ENTRY.fullmatch(path.relative_to(root).with_suffix("").as_posix()):
            shutil.rmtree(path)


def _byte_of(entry: Path) -> int:
    return zlib.crc32(entry.name.encode()) // 2  # without the version, so that an entry's older form is held with it


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.glob("[!.]*"))  # a hidden file is being written, and may vanish
