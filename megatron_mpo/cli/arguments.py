"""Split a command line into flags with their values, so that each can be judged on its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron_mpo.config import Config

_DOTTED = re.compile(r"(?:--)?([A-Za-z_]+\.[\w.-]+)=(.*)", re.DOTALL)
_FLAG = re.compile(r"(--[^\s=]+)(?:=(.*))?|(-[hn])=?(\d+)?", re.DOTALL)


@dataclass(frozen=True)
class Argument:
    """A flag with the values that follow it, a `section.option=value`, or a word that belongs to no flag."""

    typed: str  # the flag, the dotted name or the word, as it was typed
    values: list[str] = field(default_factory=list)
    is_dotted: bool = False

    @property
    def flag(self) -> str:
        return self.typed.replace("_", "-")

    def __str__(self) -> str:
        return ("=" if self.is_dotted else " ").join([self.typed, *self.values])


def split_arguments(words: Sequence[str]) -> list[Argument]:
    arguments: list[Argument] = []
    for word in words:
        current = arguments[-1].flag if arguments and arguments[-1].typed.startswith("-") else None
        dotted = _DOTTED.fullmatch(word)
        if dotted and current == "--rewards" and dotted[1].partition(".")[0] not in Config.model_fields:
            dotted = None  # my.module.function=0.5 is a reward
        if dotted:
            arguments.append(Argument(dotted[1], [dotted[2]], is_dotted=True))
        elif found := _FLAG.fullmatch(word):
            typed, *values = (part for part in found.groups() if part is not None)
            arguments.append(Argument(typed, values))
        elif current:
            arguments[-1].values.append(word)
        else:
            arguments.append(Argument(word))
    return arguments


def truth(text: str) -> bool | None:
    """What the value after a switch says, or None if it is not a truth value."""
    return {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}.get(text.lower())
