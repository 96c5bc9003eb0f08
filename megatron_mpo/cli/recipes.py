"""List the recipes."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from megatron_mpo import recipes
from megatron_mpo.config import Config
from megatron_mpo.errors import UserError, did_you_mean

BUILT_IN: dict[str, Callable[[], Config]] = {
    name.removesuffix("_config"): each for name, each in vars(recipes).items() if name.endswith("_config")
}


def run(arguments: Sequence[str]) -> None:
    if arguments:
        print(f"usage: megatron-mpo recipes\n\n{__doc__}")
        if list(arguments) not in (["-h"], ["--help"]):
            raise UserError(f"There is no option {arguments[0]}.")
        return
    width = max(map(len, BUILT_IN))
    for name, recipe in BUILT_IN.items():
        print(f"{name:<{width}}  {recipe.__doc__}")


def recipe_name(text: str) -> str:
    """A built-in recipe may also go by its function's name, as in Megatron-Bridge."""
    return name if (name := text.removesuffix("_config")) in BUILT_IN else text


def load_recipe(name: str) -> Config:
    """Load a built-in recipe by name, or the function NAME_config given as FILE.py:NAME.

    NAME can be left out if the file defines only one such function.
    """
    path, _, chosen = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not path.endswith(".py"):
        if name not in BUILT_IN:
            hint = did_you_mean(name, BUILT_IN)
            raise UserError(f"There is no recipe {name}.{hint} `megatron-mpo recipes` lists them.")
        return BUILT_IN[name]()
    if not Path(path).is_file():
        raise UserError(f"--recipe {path} does not exist.")
    with _running_user_file(path):
        names = runpy.run_path(path, run_name="recipe")
    defined = {
        key.removesuffix("_config"): each
        for key, each in names.items()
        if key.endswith("_config") and getattr(each, "__module__", None) == "recipe"
    }
    chosen = chosen.removesuffix("_config") or (next(iter(defined)) if len(defined) == 1 else "")
    if chosen not in defined:
        raise UserError(
            f"Choose one of the file's NAME_config functions with --recipe {path}:NAME. "
            f"It has: {', '.join(defined) or 'none'}."
        )
    with _running_user_file(path):
        cfg = defined[chosen]()
    if not isinstance(cfg, Config):
        raise UserError(f"{chosen}_config in {path} must return a Config.")
    return cfg


@contextlib.contextmanager
def _running_user_file(path: str) -> Iterator[None]:
    """Run code from the user's recipe file, and report any exception with its line in that file.

    The file may import the modules beside it, as a script can.
    """
    sys.path.append(folder := str(Path(path).resolve().parent))
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f"{path}:{lines[-1]}" if lines else path
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            raise UserError(f"{where} sets {first['loc'][0]} to {first['input']!r}. {first['msg']}.") from None
        raise UserError(f"{where} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
