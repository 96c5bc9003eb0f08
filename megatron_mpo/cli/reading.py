"""Read a command line's arguments, ours and other trainers', into options. A wrong one does not stop the reading."""

import dataclasses
import re
import sys
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import yaml
from pydantic.fields import FieldInfo

from megatron_mpo.cli.arguments import Argument, truth
from megatron_mpo.cli.porting.rows import Alias, Derived, Refused, Row, Table
from megatron_mpo.cli.porting.table import ROWS
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import leaf_name, override
from megatron_mpo.config.schema import FIELDS, SECTION_OF, CommandLine
from megatron_mpo.config.section import flag
from megatron_mpo.errors import ConfigErrors, UserError, did_you_mean


class OptionReader:
    """Call `read`, and then `apply` with the config that the recipe and the file give.

    The command has some of the schema's `options`, and its `own` flags. One that does not train takes only those flags
    of other trainers that are aliases of its own.
    """

    def __init__(self, command: str, options: Collection[str], own: Mapping[str, FieldInfo], *, trains: bool) -> None:
        self.errors = ConfigErrors()
        self.own: dict[str, Any] = {}  # the values of the command's own flags
        self._command, self._own_fields, self._fields = (
            command,
            own,
            {name: FIELDS[name] for name in options} | dict(own),
        )
        self._flags = {each: name for name, field in self._fields.items() for each in flags_of(name, field)}
        self._table = Table(ROWS if trains else _rows_for(self._flags) if options else ())
        self._notes, self._options = CommandLine(), dict[str, Any]()
        self._arguments: list[Argument] = []
        self._waiting: list[tuple[Argument, list[Row]]] = []  # those that can only be judged with the other options

    def read(self, arguments: list[Argument]) -> None:
        self._arguments = arguments
        for argument in arguments:
            rows = [row for row in self._table.rows_of(argument) if row.covers(argument)]
            with self.errors.collecting():
                if not rows:
                    self._read_ours(argument, argument)
                elif rows[0].when or isinstance(rows[0], Derived | Refused):
                    self._waiting.append((argument, rows))
                else:
                    self._accept(argument, rows[0])

    def _set_options(self, cfg: Config) -> None:
        cfg.command_line.spellings = dict(self._notes.spellings)
        cfg.command_line.harmless = list(self._notes.harmless)
        with self.errors.collecting():
            override(cfg, self._options)

    def apply(self, cfg: Config) -> None:
        """Set the options in `cfg`, and judge the arguments that have waited for them."""
        self._set_options(cfg)
        refusals: dict[str, list[str]] = {}
        for argument, rows in self._waiting:
            row = next(row for row in rows if not row.when or row.when.holds(cfg))
            with self.errors.collecting():
                if isinstance(row, Refused):
                    instead = row.instead and row.instead(cfg, argument, self._arguments)
                    advice = f"{row.text}. Here that is {instead}" if instead else row.text
                    refusals.setdefault(advice, []).append(str(argument))
                elif isinstance(row, Derived):
                    self._options |= row.derive(cfg, _only_value(argument))
                else:
                    self._accept(argument, row)
            self._set_options(cfg)
        self.errors.add(*(f"{', '.join(typed)}: {advice}." for advice, typed in refusals.items()))

    def _accept(self, argument: Argument, row: Row) -> None:
        if isinstance(row, Alias):
            for ours in row.rewrite(argument):
                self._read_ours(ours, argument)
        elif len(argument.values) > 1:
            raise UserError(no_such_option(argument.values[1], self._flags))
        else:
            self._notes.harmless.append(str(argument))

    def _read_ours(self, argument: Argument, given: Argument) -> None:
        """`given` is what the user typed for it."""
        if argument.flag not in self._flags and (rows := self._table.rows_of(argument)) and not _is_option(argument):
            choices = dict.fromkeys(value for row in rows for value in row.values.split())
            raise UserError(f"{argument.typed} cannot be {' '.join(argument.values)!r}. Give {' or '.join(choices)}.")
        if argument.flag in self._flags:
            name = self._flags[argument.flag]
        elif not argument.is_dotted:
            aliases = (key for key, rows in self._table.by_flag.items() if any(isinstance(r, Alias) for r in rows))
            raise UserError(no_such_option(argument.typed, [*self._flags, *aliases]))
        elif (name := leaf_name(argument.typed)) not in self._flags.values():
            raise UserError(f"{self._command} has no use for {SECTION_OF[name]}.{name}.")
        if argument.is_dotted:
            value = _from_text(name, argument.values[0])
        else:
            value = _value(name, self._fields[name], argument, given.typed)
        if name in self._own_fields:
            _keep_last(self.own, name, value, flag=flag(name))
            return
        _keep_last(self._options, name, value, flag=flag(name))
        self._notes.spellings.pop(name, None)
        if given.flag != argument.flag:
            self._notes.spellings[name] = given.typed


def no_such_option(typed: str, known: Iterable[str]) -> str:
    hint = did_you_mean(typed.replace("_", "-"), known)
    if not hint and not typed.startswith("-"):
        hint = " If it is a value, the flag before it takes no more."
    return f"There is no option {typed}.{hint or ' It is not supported. --help lists the options.'}"


def flags_of(name: str, field: FieldInfo) -> list[str]:
    if bool in kinds_of(field):
        return [flag(name), flag(f"no_{name}")]
    return [flag(name), "-n"] if name == "num_generations" else [flag(name)]


def kinds_of(field: FieldInfo) -> list[Any]:
    """The types and literal values that an option's annotation is made of."""

    def kinds(annotation: Any) -> Iterator[Any]:
        yield typing.get_origin(annotation) or annotation
        for argument in typing.get_args(annotation):
            yield from kinds(argument)

    return list(kinds(field.annotation))


def _rows_for(flags: Mapping[str, str]) -> Iterator[Row]:
    """The rows of the flags that the command lacks, and that stand for flags which it has."""
    aliases = [row for row in ROWS if isinstance(row, Alias) and row.text.split()[0] in flags]
    wanted = {each for row in aliases for each in row.flags.split() if each.replace("_", "-") not in flags}
    for row in ROWS:
        if (row in aliases or isinstance(row, Refused)) and (names := wanted.intersection(row.flags.split())):
            yield dataclasses.replace(row, flags=" ".join(names))


def _keep_last(values: dict[str, Any], key: str, value: Any, *, flag: str) -> None:
    if values.get(key, value) != value:
        print(f"warning: {flag} is given twice. {value} replaces {values[key]}.", file=sys.stderr)
    values[key] = value


def _is_option(argument: Argument) -> bool:
    section, _, leaf = argument.typed.replace("-", "_").partition(".")
    return argument.is_dotted and SECTION_OF.get(leaf) == section


def _value(name: str, field: FieldInfo, argument: Argument, typed: str) -> Any:
    kinds, values = kinds_of(field), argument.values
    if bool in kinds:
        if (is_on := truth(" ".join(values) or "true")) is None:
            raise UserError(f"{typed} is a switch, and cannot be {' '.join(values)!r}. Give true, false or no value.")
        return is_on == (argument.flag == flag(name))
    return values if list in kinds and values else _only_value(Argument(typed, values))


def _only_value(argument: Argument) -> str:
    if len(argument.values) != 1:
        raise UserError(
            f"Argument {argument.typed}: expected one argument, and got {' '.join(argument.values) or 'none'}."
        )
    return argument.values[0]


def _from_text(name: str, text: str) -> Any:
    if text in ("null", "None"):
        return None
    if list not in kinds_of(FIELDS[name]):
        return text
    try:
        return yaml.load(text, yaml.BaseLoader) if text.startswith("[") else re.split(r"[,\s]+", text.strip())
    except yaml.YAMLError:
        raise UserError(f"{SECTION_OF[name]}.{name} cannot be {text!r}. Write a list as [a, b].") from None
