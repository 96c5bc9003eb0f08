"""The sizes and CRC-32s of a checkpoint's files."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World

Entries = dict[str, dict[str, int]]
"""Each file's "bytes" and "crc32", by its path within the checkpoint."""


def measure(folder: Path, files: Iterable[Path]) -> Entries:
    return {path.relative_to(folder).as_posix(): _entry(path) for path in sorted(files) if path.is_file()}


class Checksums:
    """Checks every file's size and the content of the small ones at once. `verify` checks the files of tensors.

    `damaged` makes the error for a reason.
    """

    def __init__(
        self, folder: Path, entries: Mapping[str, dict[str, int]], damaged: Callable[[str], UserError]
    ) -> None:
        self._folder, self._entries, self._damaged = folder, entries, damaged
        for name, entry in entries.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != entry["bytes"]:
                raise damaged(f"{name} is missing, or has the wrong size")
        self._check(name for name in entries if not name.endswith(".distcp"))
        self._unchecked = sorted(name for name in entries if name.endswith(".distcp"))

    def verify(self, world: World) -> None:
        """The ranks split the work."""
        with world.sync_errors(f"Reading {self._folder}"):
            self._check(self._unchecked[world.rank :: world.size])
        self._unchecked = []

    def _check(self, names: Iterable[str]) -> None:
        for name in names:
            if _entry(self._folder / name) != self._entries[name]:
                raise self._damaged(f"{name} does not match its checksum")


def _entry(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return {"bytes": path.stat().st_size, "crc32": checksum}
