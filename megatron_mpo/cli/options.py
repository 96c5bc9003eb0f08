"""Flags generated from the config's schema."""

import argparse
import difflib
import math
import os
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from pydantic.fields import FieldInfo

from megatron_mpo import recipes
from megatron_mpo.cli.recipes import load_recipe
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import leaf_name, override, read_yaml
from megatron_mpo.config.schema import SECTION_OF, DatasetConfig
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError

_DOTTED = re.compile(r"(?:--)?([A-Za-z_]+\.[\w.-]+)=(.*)", re.DOTALL)
_METAVARS = {int: "N", float: "X", dict: "JSON"}
TRAINING_OPTIONS = frozenset(name for name, section in SECTION_OF.items() if section not in ("generation", "pairs"))
DATA_OPTIONS = frozenset({*DatasetConfig.model_fields, "pretrained_checkpoint", "seed"}) - {
    *("shuffle", "pairs_per_prompt", "share_prompt", "truncate_responses", "valid_data_path", "valid_fraction"),
    *("loss_turns", "mock_data"),
}
"""The options of every command that reads examples."""
CALIBRATION_OPTIONS = DATA_OPTIONS | {"shuffle", "precision", "truncate_responses", "valid_data_path", "valid_fraction"}
ALIASES = {
    "num_generations": ("--num-rollouts", "-n"),
    "served_model_name": ("--model",),
    "kept_fraction": ("--kept-share",),
}
"""Other flags that set the same option."""


def inference_helps(model: str) -> dict[str, str]:
    """Help texts for a command that runs a model and does not train it. `model` says which model that is."""
    return {
        "pretrained_checkpoint": f"{model}: a Hugging Face folder or Hub name.",
        "precision": "Precision to run the model in. By default bf16 on a GPU and fp32 on a CPU. fp8 is refused.",
    }


def bounded(kind: type[float], least: float, most: float = math.inf) -> Callable[[str], float]:
    """An argparse type for a finite number from `least` to `most`, inclusive."""

    def number(text: str) -> float:
        if not (least <= (value := kind(text)) <= most and math.isfinite(value)):
            raise argparse.ArgumentTypeError(
                f"{text} is not from {least:g}" + (f" to {most:g}" if most < math.inf else " up")
            )
        return value

    return number


def refuse_several_ranks(command: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(f"{command} runs in one process. Start it without torchrun.")


class Parser(argparse.ArgumentParser):
    """An argument parser that accepts underscores for hyphens, refuses abbreviations, and has one-line errors."""

    def __init__(self, command: str, description: str | None = None, **options: Any) -> None:
        super().__init__(f"megatron-mpo {command}", description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args([_hyphenated(argument) for argument in arguments])
        if unknown:
            close = difflib.get_close_matches(unknown[0].partition("=")[0], self._option_string_actions, n=1)
            hint = f"Did you mean {close[0]}?" if close else "--help lists the options."
            typed = next(argument for argument in arguments if _hyphenated(argument) == unknown[0])
            raise UserError(f"There is no option {typed}. {hint}")
        return parsed


class ConfigParser(Parser):
    """Builds a config from a recipe, overridden by a YAML file, overridden by flags and `section.option=value`.

    `only` names the options that the command offers. `defaults` holds the command's own defaults for some of them, and
    `helps` its own help texts.
    """

    def __init__(
        self,
        command: str,
        description: str,
        *,
        only: Collection[str],
        defaults: Mapping[str, Any] | None = None,
        helps: Mapping[str, str] | None = None,
    ) -> None:
        epilog = "Each option can also be written section.option=value. The defaults shown are the mpo recipe's."
        super().__init__(command, description, usage="%(prog)s [options] [section.option=value ...]", epilog=epilog)
        self._only, self._own_defaults = only, defaults or {}
        self.add_argument(
            "--recipe",
            default="mpo",
            help="Defaults to start from: a name that `megatron-mpo recipes` lists, or FILE.py[:NAME]. (default: mpo)",
        )
        self.add_argument(
            "--config",
            type=Path,
            metavar="FILE",
            help="YAML file of options by section. It overrides the recipe, and flags override it.",
        )
        self.add_argument("--set", action=_Collect, dest="options", help=argparse.SUPPRESS)
        for title, section in recipes.mpo_config().sections():
            if fields := {name: field for name, field in type(section).model_fields.items() if name in only}:
                is_whole = len(fields) == len(type(section).model_fields)
                group = self.add_argument_group(title, type(section).__doc__ if is_whole else None)
                for name, field in fields.items():
                    default = self._own_defaults.get(name, getattr(section, name))
                    _add_flag(group, name, field, default, (helps or {}).get(name, field.description))

    def parse_config(self, arguments: Sequence[str]) -> tuple[Config, argparse.Namespace]:
        dotted = (_DOTTED.fullmatch(argument) for argument in arguments)
        if "--rewards" in arguments:  # my.module.function=0.5 is then a reward, unless it begins with a section
            dotted = (m if m and m[1].partition(".")[0] in Config.model_fields else None for m in dotted)
        parsed = self.parse(
            [f"--set={m[1]}={m[2]}" if m else plain for m, plain in zip(dotted, arguments, strict=True)]
        )
        options = parsed.options or {}
        if unsupported := [name for name in options if name not in self._only]:
            raise UserError(f"{self.prog} has no use for {SECTION_OF[unsupported[0]]}.{unsupported[0]}.")
        cfg = load_recipe(parsed.recipe)
        for name, value in self._own_defaults.items():
            if not cfg.section_of(name).given(name):
                cfg.section_of(name).set_default(name, value)
        if parsed.config:
            override(cfg, read_yaml(parsed.config))
        override(cfg, options)
        if self._only is not TRAINING_OPTIONS:  # a plan needs no data, and `train` checks for itself
            from megatron_mpo.data.readers.sources import check_locations  # too slow for --help

            check_locations(cfg.dataset)
        return cfg, parsed


class _Collect(argparse.Action):
    """Collects options by leaf name. If one is given twice, the later value wins and a warning is printed."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        assert option_string is not None
        name = self.const
        if name is None:  # section.option=value
            path, _, text = values.partition("=")
            name = leaf_name(path)
            values = _from_text(name, text)
        elif self.nargs == 0:
            values = option_string == flag(name)
        options = namespace.options = namespace.options or {}
        if options.setdefault(name, values) != values:
            print(f"warning: {flag(name)} is given twice. {values} replaces {options[name]}.", file=sys.stderr)
            options[name] = values


def _add_flag(group: Any, name: str, field: FieldInfo, default: Any, text: str | None) -> None:
    kinds = list(_kinds(field.annotation))
    shown = " ".join(map(str, default)) if isinstance(default, list) else default
    text = f"{text} (default: {shown})" if shown not in (None, "") else text
    common = {"action": _Collect, "dest": "options", "const": name, "help": text}
    if bool in kinds:
        group.add_argument(flag(name), flag(f"no_{name}"), nargs=0, **common)
        return
    group.add_argument(
        flag(name), *ALIASES.get(name, ()), nargs="+" if list in kinds else None, metavar=metavar(field), **common
    )


def metavar(field: FieldInfo) -> str:
    """The placeholder for an option's value in the help. It is empty for a switch."""
    kinds = list(_kinds(field.annotation))
    choices = "|".join(kind for kind in kinds if isinstance(kind, str))
    return "" if bool in kinds else choices or (next((_METAVARS[kind] for kind in _METAVARS if kind in kinds), "TEXT"))


def _kinds(annotation: Any) -> Iterator[Any]:
    """The types and literal values that an annotation is made of."""
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _kinds(argument)


def _from_text(name: str, text: str) -> Any:
    if text in ("null", "None"):
        return None
    if list not in _kinds(type(Config().section_of(name)).model_fields[name].annotation):
        return text
    try:
        return yaml.load(text, yaml.BaseLoader) if text.startswith("[") else re.split(r"[,\s]+", text.strip())
    except yaml.YAMLError:
        raise UserError(f"{SECTION_OF[name]}.{name} cannot be {text!r}. Write a list as [a, b].") from None


def _hyphenated(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument
