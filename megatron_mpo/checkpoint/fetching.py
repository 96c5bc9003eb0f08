"""Keep a job's ranks to one commit of each repository on the Hub. Checking a command line needs it, and no torch."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import WeakFileLock

COMMITS: dict[str, str] = {}
"""Of each model that this process has found, so that its files are of one version and the Hub is asked once."""


def fetch_in_turn(fetch: Callable[..., Any], *, commit: str | None) -> Path:
    """Call one of the Hub's download functions. Of the ranks that share a cache and a commit, one asks the Hub."""
    if not commit or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Path(fetch(revision=commit))
    with contextlib.suppress(LocalEntryNotFoundError):
        return Path(fetch(revision=commit, local_files_only=True))
    if constants.HF_HUB_OFFLINE:  # the cache may then be read-only
        return Path(fetch(revision=commit))
    (locks := Path(constants.HF_HUB_CACHE, ".locks")).mkdir(parents=True, exist_ok=True)
    with WeakFileLock(locks / f"megatron_mpo-{commit}.lock"):
        return Path(fetch(revision=commit))
