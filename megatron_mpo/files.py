"""Find the cache, write a file that others may be reading, and keep a second job away from an output."""

import contextlib
import fcntl
import json
import os
import socket
import threading
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from megatron_mpo.errors import UserError

LOCK = ".lock"
_HOLDERS: dict[Path, int] = {}  # the thread that holds each of this process's locks, which the system cannot tell


def cache_root(named: str | None) -> Path:
    """`named` is --data-cache-path."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatron_mpo"
    return Path(named or default).absolute()


def write_atomically(path: Path, content: Any) -> None:
    """Write through a temporary file, so that a reader sees the old content or the new, and never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, "".join(f"{json.dumps(record)}\n" for record in records).encode())


@contextlib.contextmanager
def locked(output: Path, *, in_place: bool = False) -> Iterator[None]:
    """Hold the lock of an output file or folder, or raise `UserError` if another job holds it. Blocks may nest.

    The lock is a hidden file beside `output`. A folder that is filled `in_place` is created, and has it inside.
    The system drops the lock when its process ends, however that happens.
    """
    real, thread = output.resolve(), threading.get_ident()
    path = real / LOCK if in_place else real.with_name(f".{real.name}{LOCK}")
    if _HOLDERS.get(path) == thread:
        yield
        return
    if _HOLDERS.setdefault(path, thread) != thread:
        raise UserError(f"Another thread is writing {output}. Wait for it, or name another output.")
    with contextlib.ExitStack() as stack:
        stack.callback(_HOLDERS.pop, path)
        created = [folder for folder in path.parents if not folder.exists()]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _take(stack.enter_context(path.open("a+", encoding="utf-8")), output)
        except OSError as error:
            raise UserError(f"Writing {output} failed: {error}") from error
        stack.callback(_remove, path, created)
        yield


def _take(file: IO[str], output: Path) -> None:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, this lock is not shared with forked workers
        is_ours = os.fstat(file.fileno()).st_nlink > 0  # or else its holder has just removed the file
    except (BlockingIOError, PermissionError):
        is_ours = False
    except OSError as error:
        warnings.warn(f"{output} cannot be locked ({error}), so nothing keeps a second job out of it.", stacklevel=1)
        return
    if not is_ours:
        file.seek(0)
        holder = f", as {said}" if (said := file.read(200)) else ""
        raise UserError(
            f"Another job is writing {output}{holder}. Wait for it, or name another output. "
            f"If its node has crashed, remove {file.name}."
        )
    file.truncate(0)
    os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())


def _remove(lock: Path, created: list[Path]) -> None:
    with contextlib.suppress(OSError):  # what is left blocks nothing, and the job's own error is the one to show
        lock.unlink()
        for folder in created:  # a job that is refused at its start leaves nothing. A full folder stays.
            folder.rmdir()
