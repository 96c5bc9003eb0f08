"""The cache command: show what the data cache holds, and prune it."""

import collections
import math
import time
from pathlib import Path

from megatron_mpo.data.cache import upkeep
from megatron_mpo.errors import UserError

_KINDS = {"rows": "Examples", "scores": "Reference scores", "mock": "Mock examples", "memory": "Examples from Python"}


def describe(root: Path) -> dict[str, str]:
    by_kind = collections.defaultdict(list)
    for entry in upkeep.entries(root):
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
    removed: list[upkeep.Entry] = []
    in_use: list[upkeep.Entry] = []
    try:
        upkeep.finish_removals(root)
        entries = upkeep.entries(root)
        left = sum(entry.size for entry in entries)
        for entry in entries:
            if entry.last_use < oldest or left > most_bytes:
                is_removed = upkeep.remove(entry.path)
                (removed if is_removed else in_use).append(entry)
                left -= entry.size * is_removed
    except OSError as error:
        raise UserError(f"Pruning {root} failed: {error}") from error
    return {"Removed": _amount(removed)} | ({"Kept for running jobs": _amount(in_use)} if in_use else {})


def _amount(entries: list[upkeep.Entry]) -> str:
    size = sum(entry.size for entry in entries)
    shown = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    return f"{shown} in {len(entries):,} {'entry' if len(entries) == 1 else 'entries'}"
