"""The kinds of row in the table of other trainers' flags, and how an argument finds its row."""

import contextlib
import fnmatch
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

from megatron_mpo.cli.arguments import Argument, truth
from megatron_mpo.config import Config

_BRIDGE_SECTIONS = ("model", "ddp", "dist", "train", "validation", "optimizer", "dataset", "checkpoint", "logger")


@dataclass(frozen=True)
class Condition:
    words: str  # for the docs
    holds: Callable[[Config], object]  # of the options that the rest of the command line gives


@dataclass(frozen=True)
class Row:
    """What some flags mean here, with certain values or with any."""

    flags: str  # separated by spaces, in their trainers' spelling
    text: str
    _: KW_ONLY
    values: str = ""  # shell patterns, separated by spaces. A switch on its own has the value true
    when: Condition | None = None

    def covers(self, argument: Argument) -> bool:
        given = " ".join(argument.values).lower() or "true"
        with contextlib.suppress(ValueError):
            given = f"{float(given):g}"
        return not self.values or any(
            truth(given) == truth(each) if each in ("true", "false") else fnmatch.fnmatchcase(given, each)
            for each in self.values.split()
        )


@dataclass(frozen=True, kw_only=True)
class Alias(Row):
    """`text` is our flag. It takes the given values, unless `text` has values too."""

    note: str = ""
    convert: Callable[[str], str] = str  # each value

    def rewrite(self, argument: Argument) -> list[Argument]:
        ours = (f"--{each}".split() for each in f" {self.text}".split(" --")[1:])
        return [
            Argument(flag, fixed)
            if fixed
            else Argument(flag, [*map(self.convert, argument.values)], argument.is_dotted)
            for flag, *fixed in ours
        ]


@dataclass(frozen=True, kw_only=True)
class Derived(Row):
    """`text` describes the options that `derive` gives, from the other options and the flag's one value."""

    derive: Callable[[Config, str], dict[str, object]]


class Harmless(Row):
    """`text` says why the run is the same without the flag."""


@dataclass(frozen=True, kw_only=True)
class Refused(Row):
    """`text` says how the flag differs, and what to do. `instead` gives our flags for this very command, if it can."""

    instead: Callable[[Config, Argument, list[Argument]], str | None] | None = None


class Table:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.by_flag: dict[str, list[Row]] = {}
        for row in rows:
            for flag in row.flags.split():
                self.by_flag.setdefault(_key(flag), []).append(row)

    def rows_of(self, argument: Argument) -> list[Row]:
        """The rows of the argument's flag, for any value. Megatron-Bridge names its options after these flags."""
        if rows := self.by_flag.get(key := _key(argument.typed)):
            return rows
        section, _, leaf = key.partition(".")
        return self.by_flag.get(f"--{leaf}", []) if section in _BRIDGE_SECTIONS else []


def _key(flag: str) -> str:
    return flag.replace("_", "-").lower()
