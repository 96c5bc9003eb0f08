"""Import a function of the user's that an option names, such as a loss or a reward."""

import functools
import importlib
import sys
import traceback
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_mpo.errors import UserError

FORMS = "my.module:function or file.py:function"


def import_function(name: str, *, kind: str) -> Callable[..., Any]:
    """The function that `name` gives in one of `FORMS`. `kind` says what it is, for messages.

    A module may be in the working directory, and a file may import the modules beside it.
    """
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        module = _run_file(path, path.read_bytes()) if path else importlib.import_module(source)
        function = getattr(module, attribute)
    except Exception as error:  # the user's module may raise anything
        raise UserError(f"The {kind} {name} cannot be imported: {describe_error(error)}") from error
    if not callable(function):
        raise UserError(f"The {kind} {name} is of type {type(function).__name__}. Name a function.")
    return function


def source_checksum(name: str) -> int:
    """A checksum of the file that holds the user's function `name`. It does not cover what that file imports."""
    module = sys.modules[import_function(name, kind="function").__module__]
    return zlib.crc32(Path(file).read_bytes()) if (file := getattr(module, "__file__", None)) else 0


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
