"""Flags generated from the config's schema."""

import argparse
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from megatron_mpo import recipes
from megatron_mpo.cli.arguments import split_arguments, truth
from megatron_mpo.cli.reading import OptionReader, kinds_of, no_such_option
from megatron_mpo.cli.recipes import load_recipe, recipe_name
from megatron_mpo.config import Config
from megatron_mpo.config.complaints import ConfigErrors
from megatron_mpo.config.overrides import override, read_yaml
from megatron_mpo.config.schema import FIELDS, SECTION_OF, DatasetConfig
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError

_OPTION = "option"
_METAVARS = {int: "N", float: "X", dict: "JSON"}
TRAINING_OPTIONS = frozenset(SECTION_OF.keys() - {"top_logprobs", "method", "kept_fraction"})
DATA_OPTIONS = frozenset({*DatasetConfig.model_fields, "pretrained_checkpoint", "seed"}) - {
    *("shuffle", "pairs_per_prompt", "share_prompt", "truncate_responses", "valid_data_path", "valid_fraction"),
    *("loss_turns", "loss_scale", "mock_data", "valid_shares", "train_empty_think", "min_reward"),
}
"""The options of every command that reads examples."""
CALIBRATION_OPTIONS = DATA_OPTIONS | {
    *("shuffle", "precision", "truncate_responses", "valid_data_path", "valid_fraction", "valid_shares", "min_reward"),
}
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
    """An argument parser that accepts underscores for hyphens and `--switch true`, and refuses abbreviations."""

    def __init__(self, command: str, description: str | None = None, **options: Any) -> None:
        super().__init__(f"megatron-mpo {command}", description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(self._plain(arguments))
        typed = {_hyphenated(argument): argument for argument in arguments}
        strays = (each.typed for each in split_arguments([typed.get(word, word) for word in unknown]))
        ConfigErrors(no_such_option(stray, self._option_string_actions) for stray in strays).raise_if_any()
        return parsed

    def _plain(self, arguments: Sequence[str]) -> list[str]:
        """The arguments as argparse takes them: with hyphens, and with no value after a switch."""
        words: list[str] = []
        for word in map(_hyphenated, arguments):
            name, equals, value = word.partition("=")
            for part in (name, value) if equals and self._is_switch(name) else (word,):
                if not (words and self._is_switch(words[-1])) or truth(part) is None:
                    words.append(part)
                elif not truth(part):
                    name = words.pop().removeprefix("--")
                    opposite = f"--{name[3:]}" if name.startswith("no-") else f"--no-{name}"
                    if self._is_switch(opposite):
                        words.append(opposite)
        return words

    def _is_switch(self, word: str) -> bool:
        return word.startswith("--") and getattr(self._option_string_actions.get(word), "nargs", None) == 0


class ConfigParser(Parser):
    """Builds a config from a recipe, overridden by a YAML file, overridden by flags and `section.option=value`.

    `only` names the options that the command offers. `defaults` holds the command's own defaults for some of them, and
    `helps` its own help texts. It reads the `unlisted` options too, so that its job can say why it refuses them.
    """

    def __init__(
        self,
        command: str,
        description: str,
        *,
        only: Collection[str],
        defaults: Mapping[str, Any] | None = None,
        helps: Mapping[str, str] | None = None,
        unlisted: Collection[str] = (),
    ) -> None:
        epilog = (
            "Each option can also be written section.option=value, and a switch can be followed by true or false. The "
            "defaults shown are the mpo recipe's. docs/porting.md lists the flags of other trainers that are accepted."
        )
        super().__init__(command, description, usage="%(prog)s [options] [section.option=value ...]", epilog=epilog)
        self._only, self._own_defaults = only, defaults or {}
        self.add_argument(
            "--recipe",
            default="mpo",
            type=recipe_name,
            help="Defaults to start from: a name that `megatron-mpo recipes` lists, or FILE.py[:NAME]. (default: mpo)",
        )
        self.add_argument(
            "--config",
            type=Path,
            metavar="FILE",
            help="YAML file of options by section. It overrides the recipe, and flags override it.",
        )
        for title, section in recipes.mpo_config().sections():
            if fields := {name: field for name, field in type(section).model_fields.items() if name in only}:
                is_whole = len(fields) == len(type(section).model_fields)
                group = self.add_argument_group(title, type(section).__doc__ if is_whole else None)
                for name, field in fields.items():
                    default = self._own_defaults.get(name, getattr(section, name))
                    _add_flag(group, name, field, default, (helps or {}).get(name, field.description))
        for name in unlisted:
            _add_flag(self, name, FIELDS[name], None, argparse.SUPPRESS)

    def parse_config(self, arguments: Sequence[str]) -> tuple[Config, argparse.Namespace]:
        cfg, parsed, complaints = self.read_config(arguments)
        if self._only is not TRAINING_OPTIONS:  # a plan needs no data
            from megatron_mpo.data.readers.sources import check_locations  # too slow for --help

            with complaints.collecting():
                check_locations(cfg.dataset)
        complaints.raise_if_any()
        return cfg, parsed

    def read_config(self, arguments: Sequence[str]) -> tuple[Config, argparse.Namespace, ConfigErrors]:
        """The config without the arguments that are wrong, and the complaints about those.

        It raises them itself only if it cannot tell what the other arguments would change.
        """
        flags = {
            name: action.const if action.dest == _OPTION else None
            for name, action in self._option_string_actions.items()
        }
        reader = OptionReader(self.prog, flags, trains=self._only is TRAINING_OPTIONS)
        reader.read(split_arguments(arguments))
        cfg = None
        with reader.complaints.collecting():
            parsed = self.parse(reader.own_words)
            cfg = self._before_flags(parsed)
        reader.apply(cfg or Config())
        if cfg is None:
            raise reader.complaints.error()
        return cfg, parsed, reader.complaints

    def _before_flags(self, parsed: argparse.Namespace) -> Config:
        cfg = load_recipe(parsed.recipe)
        for name, value in self._own_defaults.items():
            if not cfg.section_of(name).given(name):
                cfg.section_of(name).set_default(name, value)
        if parsed.config:
            override(cfg, read_yaml(parsed.config))
        return cfg


class _Listed(argparse.Action):
    """A flag that is only listed."""


def _add_flag(group: Any, name: str, field: FieldInfo, default: Any, text: str | None) -> None:
    """Add an option's flags for the help to list. `OptionReader` reads them, and not argparse."""
    kinds = kinds_of(field)
    shown = " ".join(map(str, default)) if isinstance(default, list) else default
    text = f"{text} (default: {shown})" if shown not in (None, "") else text
    common = {"action": _Listed, "dest": _OPTION, "const": name, "help": text}
    if bool in kinds:
        group.add_argument(flag(name), flag(f"no_{name}"), nargs=0, **common)
        return
    group.add_argument(
        flag(name), *ALIASES.get(name, ()), nargs="+" if list in kinds else None, metavar=metavar(field), **common
    )


def metavar(field: FieldInfo) -> str:
    """The placeholder for an option's value in the help. It is empty for a switch."""
    kinds = kinds_of(field)
    choices = "|".join(kind for kind in kinds if isinstance(kind, str))
    return "" if bool in kinds else choices or (next((_METAVARS[kind] for kind in _METAVARS if kind in kinds), "TEXT"))


def _hyphenated(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument
