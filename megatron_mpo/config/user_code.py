"""Import the user's code that an option names, such as a loss, a reward or a recipe, and identify it.

Its checksum follows it into the user's other modules, and stops at installed libraries.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import re
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from megatron_mpo.config.schema import GRPO_FUNCTIONS, Config
from megatron_mpo.errors import UserError

FORMS = "my.module:function or file.py:function"
ZOOM = "zoom"  # the built-in tool
JUDGE, MODEL = "judge", "model"  # the rewards that another model gives
_ARGUMENT = "argument"  # stands for the module of an object that was passed to `train`
_arguments: dict[str, Any] = {}
_PLAIN = (bool, int, float, str, bytes, Path, type(None))


def users_functions(cfg: Config) -> list[str]:
    """The names of the losses, rewards, tools and environment that are not built in, without the rewards' weights."""
    rewards = (each.partition("=")[0] for each in cfg.generation.rewards)
    names = [*cfg.objective.loss_types, *rewards, *cfg.episodes.tools, cfg.episodes.environment or ""]
    names += [cfg.value_of(option) or "" for option in GRPO_FUNCTIONS]
    return [name for name in names if ":" in name or "." in name]


@contextlib.contextmanager
def named_arguments() -> Iterator[Callable[[Any], str]]:
    """Yield a function that names an object which a caller has passed, so that an option can hold it in this block."""

    def name_of(value: Any) -> str:
        stem = getattr(value, "__name__", type(value).__name__).strip("<>")
        names = (f"{_ARGUMENT}:{stem}{f'_{number}' if number > 1 else ''}" for number in itertools.count(1))
        _arguments[name := next(each for each in names if each not in _arguments)] = value
        return name

    try:
        yield name_of
    finally:
        _arguments.clear()


def import_value(name: str, *, kind: str) -> Any:
    """What `name` gives in one of `FORMS`. `kind` says what it is, for messages."""
    source = _source_of(name)
    if source == _ARGUMENT:
        if name not in _arguments:
            raise UserError(
                f"The {kind} {name} was an argument of megatron_mpo.train. Pass it again, or name it as {FORMS}."
            )
        return _arguments[name]
    try:
        return getattr(import_source(source), name[len(source) + 1 :])
    except (Exception, SystemExit) as error:  # the user's module may raise anything, or call sys.exit
        raise UserError(f"The {kind} {name} cannot be imported: {describe_error(error)}") from error


def import_function(name: str, *, kind: str) -> Callable[..., Any]:
    if not callable(function := import_value(name, kind=kind)):
        raise UserError(f"The {kind} {name} is of type {type(function).__name__}. Name a function.")
    return function


def source_checksum(name: str) -> str:
    """The identity of the user's function `name`: its module, and all of the user's code that it imports.

    A function of `__main__` stands only for itself and what it refers to, since the rest of a script or a notebook
    changes with each run. The files are read on each call, so call it when the job starts.
    """
    value, source = import_value(name, kind="function"), _source_of(name)
    return checksum_of_value(value) if source in ("__main__", _ARGUMENT) else checksum_of_module(import_source(source))


def has_source_checksum(name: str, recorded: str | int) -> bool:
    """Whether `name` is the code whose `source_checksum` was `recorded`.

    Release de7c3b7 recorded a number: the CRC-32 of the one file that defines the function.
    """
    if isinstance(recorded, str):
        return recorded == source_checksum(name)
    file = getattr(sys.modules[import_function(name, kind="function").__module__], "__file__", None)
    return recorded == (zlib.crc32(Path(file).read_bytes()) if file else 0)


def import_source(source: str) -> types.ModuleType:
    """A module, which may be in the working directory, or a .py file, which may import the modules beside it."""
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    return _run_file(path, path.read_bytes()) if path else importlib.import_module(source)


def _source_of(name: str) -> str:
    return name.rpartition(":" if ":" in name else ".")[0]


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


def checksum_of_module(module: types.ModuleType) -> str:
    """It covers the text of `module` and of the modules that it imports, at any depth and inside functions too."""
    found: dict[Path, bytes] = {}
    own_package = module.__name__.partition(".")[0]  # it is the user's even if it is installed

    def visit(path: Path, package: str) -> None:
        found[path] = text = path.read_bytes()
        for name in _imported_names(text, package) if path.suffix == ".py" else ():
            spec = _find(name)
            if not spec or not spec.has_location or (origin := Path(str(spec.origin))) in found:
                continue
            if name.partition(".")[0] == own_package or not _is_library(name, origin):
                visit(origin, spec.parent or "")

    if file := getattr(module, "__file__", None):
        visit(Path(file), module.__package__ or "")
    return _checksum(hashlib.sha256(text).hexdigest() for text in found.values())


def checksum_of_value(function: Any) -> str:
    """It covers a callable's source, its bound values, and the functions, classes and constants that it names."""
    return _checksum(_describe(function, {}))


def _checksum(parts: Iterable[str]) -> str:
    return f"v2-{hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:24]}"


def _imported_names(text: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module which the code imports, with the packages above it."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # such a file cannot run, so it imports nothing
        return
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{each.name}" for each in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[: count + 1]) for count in range(len(parts)))


def _find(name: str) -> ModuleSpec | None:
    """Find a module without running it, or the packages above it."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    if not (above := _find(parent)) or not (folders := above.submodule_search_locations):
        return None
    spec = PathFinder.find_spec(name.rpartition(".")[2], list(folders))
    return importlib.util.spec_from_file_location(name, spec.origin) if spec and spec.origin else spec


def _is_library(name: str, path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or name.partition(".")[0] in (*sys.stdlib_module_names, "megatron_mpo")


def _describe(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, re.Pattern):
        yield repr((value.pattern, value.flags))
    elif id(value) not in seen:
        seen[id(value)] = value  # held, so that no other object gets its id
        for part in _parts(value):
            yield from _describe(part, seen)


def _parts(value: Any) -> Iterable[Any]:
    """What a value is made of. An object of a library, such as a client or a tensor, counts only by its class."""
    if isinstance(value, list | tuple):
        return (len(value), *value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(checksum_of_value, value))
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, types.ModuleType):
        file = getattr(value, "__file__", None)
        is_users = file and value.__name__ != "__main__" and not _is_library(value.__name__, Path(file))
        return (checksum_of_module(value) if is_users else value.__name__,)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        if value.__module__ != "__main__":
            return value.__qualname__, sys.modules.get(value.__module__)
        return value.__bases__, {name: each for name, each in vars(value).items() if not _is_bookkeeping(name, each)}
    attributes = getattr(value, "__dict__", {})
    if inspect.getattr_static(value, "__wrapped__", None):  # a static method, or a cached function
        return (value.__wrapped__,)
    return type(value), {} if _is_of_library(type(value)) else attributes


def _function_parts(function: types.FunctionType) -> list[Any]:
    """A decorator's wrapper reaches the function that it wraps through its closure."""
    bound = [
        function.__defaults__,
        function.__kwdefaults__,
        *(each.cell_contents for each in function.__closure__ or ()),
    ]
    if (module := function.__globals__.get("__name__")) != "__main__":
        return [function.__qualname__, sys.modules.get(str(module)), bound]
    codes = list(_nested_code(function.__code__))
    named = {name: function.__globals__.get(name) for code in codes for name in code.co_names}
    try:
        source: Any = inspect.getsource(function.__code__)
    except OSError:  # it was typed at the prompt, or given to python -c
        source = [(code.co_code, code.co_consts) for code in codes]
    return [source, bound, {name: each for name, each in named.items() if each is not None}]


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def _is_bookkeeping(name: str, member: Any) -> bool:
    """Whether Python put a member into a class, as it does with the number of its first line."""
    return name.startswith("__") and not isinstance(member, types.FunctionType)


def _is_of_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ != "__main__" and _is_library(kind.__module__, Path(file or ""))
