"""Import a function of the user's that an option names, such as a loss or a reward."""

import functools
import importlib
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from megatron_mpo.config.code_identity import checksum_of_module, checksum_of_value
from megatron_mpo.errors import UserError

FORMS = "my.module:function or file.py:function"


def users_functions(losses: Iterable[str], rewards: Iterable[str]) -> list[str]:
    """The names of the losses and rewards that are not built in, without the rewards' weights."""
    names = [*losses, *(each.partition("=")[0] for each in rewards)]
    return [name for name in names if ":" in name or "." in name]


def import_function(name: str, *, kind: str) -> Callable[..., Any]:
    """The function that `name` gives in one of `FORMS`. `kind` says what it is, for messages.

    A module may be in the working directory, and a file may import the modules beside it.
    """
    source, path = _source_of(name)
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        module = _run_file(path, path.read_bytes()) if path else importlib.import_module(source)
        function = getattr(module, name[len(source) + 1 :])
    except (Exception, SystemExit) as error:  # the user's module may raise anything, or call sys.exit
        raise UserError(f"The {kind} {name} cannot be imported: {describe_error(error)}") from error
    if not callable(function):
        raise UserError(f"The {kind} {name} is of type {type(function).__name__}. Name a function.")
    return function


def source_checksum(name: str) -> str:
    """The identity of the user's function `name`: its module, and all of the user's code that it imports.

    A function of `__main__` stands only for itself and what it refers to, since the rest of a script or a notebook
    changes with each run. The files are read on each call, so call it when the job starts.
    """
    function = import_function(name, kind="function")
    source, path = _source_of(name)
    module = _run_file(path, path.read_bytes()) if path else sys.modules[source]
    return checksum_of_value(function) if source == "__main__" else checksum_of_module(module)


def has_source_checksum(name: str, recorded: str | int) -> bool:
    """Whether `name` is the code whose `source_checksum` was `recorded`.

    Release de7c3b7 recorded a number: the CRC-32 of the one file that defines the function.
    """
    if isinstance(recorded, str):
        return recorded == source_checksum(name)
    file = getattr(sys.modules[import_function(name, kind="function").__module__], "__file__", None)
    return recorded == (zlib.crc32(Path(file).read_bytes()) if file else 0)


def _source_of(name: str) -> tuple[str, Path | None]:
    """The module or file that `name` gives, and its path if it is a file."""
    source = name.rpartition(":" if ":" in name else ".")[0]
    return source, Path(source).expanduser().resolve() if source.endswith(".py") else None


@functools.cache  # by the text too, so that a later run in the same process sees an edit
def _run_file(path: Path, text: bytes) -> types.ModuleType:
    module = types.ModuleType(f"{path.stem}_{zlib.crc32(bytes(path)):08x}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(text, path, "exec"), vars(module))
    return module


def describe_error(error: BaseException) -> str:
    """An error from the user's code, with the last line of theirs that it passed through."""
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]) + "/", "<frozen")
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
