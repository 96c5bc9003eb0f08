"""Find a model's config by its name. It needs no network for a released model that a family knows."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.model_files import write_json
from megatron_mpo.models.families import families


@contextlib.contextmanager
def configs_by_name() -> Iterator[Callable[[str], Path]]:
    """Yields a function from a model's name to a folder with its config."""
    with tempfile.TemporaryDirectory() as scratch:

        def files(name: str) -> Path:
            config = next(filter(None, (family.released_config(name) for family in families().values())), None)
            if config is None or Path(name).exists():
                return locate.model_files(name)
            (folder := Path(scratch) / name).mkdir(parents=True, exist_ok=True)
            write_json(folder / "config.json", config)
            return folder

        yield files
