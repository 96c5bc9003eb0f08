"""A command: its own flags, the options of the schema that it offers, and its help."""

import argparse
import contextlib
import dataclasses
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NewType, Self

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from megatron_mpo import recipes
from megatron_mpo.cli.arguments import Argument, split_arguments, truth
from megatron_mpo.cli.reading import OptionReader, flags_of, kinds_of
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override, read_yaml
from megatron_mpo.config.schema import SECTION_OF
from megatron_mpo.config.section import Section, flag
from megatron_mpo.config.user_code import import_source
from megatron_mpo.errors import ConfigErrors, UserError, did_you_mean
from megatron_mpo.recipes.released import GPU_COUNTS

File = NewType("File", Path)
Folder = NewType("Folder", Path)
_METAVARS = {int: "N", float: "X", dict: "JSON", File: "FILE", Folder: "DIR"}
TRAINING_OPTIONS = frozenset(SECTION_OF.keys() - {"top_logprobs", "method", "kept_fraction"})
RECIPES: dict[str, Callable[[], Config]] = {
    name.removesuffix("_config"): each for name, each in vars(recipes).items() if name.endswith("_config")
}
_EPILOG = (
    "Each option can also be written section.option=value, and a switch can be followed by true or false. The defaults "
    "shown are the mpo recipe's. Many flags of TRL, ms-swift and Megatron are accepted too."
)


class Command(Section):
    """A subclass's fields are its flags, and its docstring opens its help."""

    name: ClassVar[str]
    positional: ClassVar[str | None] = None  # the field that takes the words which belong to no flag
    options: ClassVar[Collection[str]] = ()  # those of the schema that it offers
    unlisted: ClassVar[Collection[str]] = ()  # read too, so that its job can say why it refuses them
    defaults: ClassVar[Mapping[str, Any]] = {}  # its own, for some of `options`
    helps: ClassVar[Mapping[str, str]] = {}  # likewise
    is_one_process: ClassVar[bool] = False

    @classmethod
    def main(cls, words: Sequence[str]) -> None:
        command, cfg = cls.parse(words)
        if cls.is_one_process and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError(f"{cls.name} runs in one process. Start it without torchrun.")
        command.run(cfg)

    @classmethod
    def parse(cls, words: Sequence[str]) -> tuple[Self, Config]:
        """The command with its flags, and its config. One error has all that is wrong with them."""
        if "-h" in words or "--help" in words:
            print(cls.help())
            sys.exit(0)
        fields = {name: field for name, field in cls.model_fields.items() if name != cls.positional}
        trains = cls.options is TRAINING_OPTIONS
        reader = OptionReader(f"megatron-mpo {cls.name}", [*cls.options, *cls.unlisted], fields, trains=trains)
        arguments = split_arguments(words)
        if cls.positional:
            arguments, reader.own[cls.positional] = _take_positional(arguments, fields)
        reader.read(arguments)
        cfg = None
        with reader.errors.collecting():
            command = cls._of(reader.own)
            cfg = command.starting_config()
        reader.apply(cfg or Config())
        if cfg:
            command.check(cfg, words, reader.errors)
        reader.errors.raise_if_any()
        return command, cfg or Config()

    def starting_config(self) -> Config:
        """What the flags override."""
        return Config()

    def check(self, cfg: Config, words: Sequence[str], errors: ConfigErrors) -> None:
        """Add to `errors` what else is wrong with the command line, and can be told quickly."""

    def run(self, cfg: Config) -> None:
        raise NotImplementedError

    @classmethod
    def _of(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls(**values)
        except ValidationError as invalid:
            errors = ConfigErrors()
            for each in invalid.errors():
                name = str(each["loc"][0])
                typed = name.upper() if name == cls.positional else flag(name)
                is_missing = each["type"] == "missing" or each["input"] == []
                errors.add(
                    f"{typed} is required." if is_missing else f"{typed} cannot be {each['input']!r}. {each['msg']}."
                )
            raise errors.error() from None

    @classmethod
    def help(cls) -> str:
        """argparse only lays the help out. It parses nothing, since it would stop at the first wrong argument."""
        usage = " ".join(filter(None, ["%(prog)s", cls.positional and cls.positional.upper(), "[options]"]))
        page = argparse.ArgumentParser(f"megatron-mpo {cls.name}", usage, cls.__doc__, _EPILOG if cls.options else None)
        for name, field in cls.model_fields.items():
            if name == cls.positional:
                page.add_argument(name.upper(), help=field.description)
            else:
                _list_flag(page, name, field, None if field.is_required() else field.default, field.description)
        for title, section in recipes.mpo_config().sections():
            if fields := {name: field for name, field in type(section).model_fields.items() if name in cls.options}:
                is_whole = len(fields) == len(type(section).model_fields)
                group = page.add_argument_group(title, type(section).__doc__ if is_whole else None)
                for name, field in fields.items():
                    default = cls.defaults.get(name, getattr(section, name))
                    _list_flag(group, name, field, default, cls.helps.get(name, field.description))
        return page.format_help()


class ConfigCommand(Command):
    """Builds a config from a recipe, overridden by a YAML file, overridden by flags and `section.option=value`."""

    recipe: str = "mpo"
    """Defaults to start from: a name that `megatron-mpo recipes` lists, or FILE.py[:NAME]."""
    config: File | None = None
    """YAML file of options by section. It overrides the recipe, and flags override it."""

    @property
    def recipe_gpus(self) -> int | None:
        return GPU_COUNTS.get(self.recipe.removesuffix("_config"))

    def starting_config(self) -> Config:
        cfg = load_recipe(self.recipe)
        for name, value in self.defaults.items():
            if not cfg.section_of(name).given(name):
                cfg.section_of(name).set_default(name, value)
        if self.config:
            override(cfg, read_yaml(self.config))
        return cfg

    def check(self, cfg: Config, words: Sequence[str], errors: ConfigErrors) -> None:
        from megatron_mpo.data.readers.sources import check_locations  # too slow for --help

        with errors.collecting():
            check_locations(cfg.dataset)


def _take_positional(arguments: list[Argument], fields: Mapping[str, FieldInfo]) -> tuple[list[Argument], list[str]]:
    """The flags, and apart from them the words that no flag takes."""
    switches = {each for name, field in fields.items() if bool in kinds_of(field) for each in flags_of(name, field)}
    flags, words = [], []
    for argument in arguments:
        if not argument.typed.startswith("-"):
            words.append(str(argument))
            continue
        takes_none = argument.flag in switches and truth("".join(argument.values[:1])) is None
        count = 0 if takes_none else 1
        flags.append(dataclasses.replace(argument, values=argument.values[:count]))
        words += argument.values[count:]
    return flags, words


def _list_flag(group: Any, name: str, field: FieldInfo, default: Any, text: str | None) -> None:
    kinds = kinds_of(field)
    shown = " ".join(map(str, default)) if isinstance(default, list) else default
    text = f"{text} (default: {shown})" if shown not in (None, "") else text
    if bool in kinds:
        group.add_argument(*flags_of(name, field), action="store_true", help=text)
    else:
        group.add_argument(
            *flags_of(name, field), nargs="+" if list in kinds else None, metavar=metavar(field), help=text
        )


def metavar(field: FieldInfo) -> str:
    """The placeholder for an option's value in the help. It is empty for a switch."""
    kinds = kinds_of(field)
    choices = "|".join(kind for kind in kinds if isinstance(kind, str))
    return "" if bool in kinds else choices or (next((_METAVARS[kind] for kind in _METAVARS if kind in kinds), "TEXT"))


def load_recipe(name: str) -> Config:
    """Load a built-in recipe, which may go by its function's name too, or the function NAME_config of FILE.py:NAME.

    NAME can be left out if the file defines only one such function.
    """
    path, _, chosen = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not path.endswith(".py"):
        if not (recipe := RECIPES.get(name.removesuffix("_config"))):
            hint = did_you_mean(name, RECIPES)
            raise UserError(f"There is no recipe {name}.{hint} `megatron-mpo recipes` lists them.")
        return recipe()
    if not Path(path).is_file():
        raise UserError(f"--recipe {path} does not exist.")
    with _naming_the_line(path):
        module = import_source(path)
    defined = {
        key.removesuffix("_config"): each
        for key, each in vars(module).items()
        if key.endswith("_config") and getattr(each, "__module__", None) == module.__name__
    }
    chosen = chosen.removesuffix("_config") or (next(iter(defined)) if len(defined) == 1 else "")
    if chosen not in defined:
        raise UserError(
            f"Choose one of the file's NAME_config functions with --recipe {path}:NAME. "
            f"It has: {', '.join(defined) or 'none'}."
        )
    with _naming_the_line(path):
        cfg = defined[chosen]()
    if not isinstance(cfg, Config):
        raise UserError(f"{chosen}_config in {path} must return a Config.")
    return cfg


@contextlib.contextmanager
def _naming_the_line(path: str) -> Iterator[None]:
    """Report an exception of the user's recipe file with its line in that file."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == Path(path).resolve()]
        where = f"{path}:{lines[-1]}" if lines else path
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            raise UserError(f"{where} sets {first['loc'][0]} to {first['input']!r}. {first['msg']}.") from None
        raise UserError(f"{where} raised {type(error).__name__}: {error}") from error
