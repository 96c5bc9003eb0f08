"""Collect all that is wrong with a run's options, so that one launch shows it all."""

import contextlib
from collections.abc import Iterable, Iterator

from megatron_mpo.errors import UserError


class _SeveralErrors(UserError):
    """Its arguments are the messages."""

    def __str__(self) -> str:
        return "\n  - ".join([f"There are {len(self.args)} things to change:", *self.args])


class ConfigErrors:
    """Messages for the user, each kept once."""

    def __init__(self, messages: Iterable[str] = ()) -> None:
        self.messages = list(messages)

    def __bool__(self) -> bool:
        return bool(self.messages)

    def add(self, *messages: str) -> None:
        self.messages += [message for message in messages if message not in self.messages]

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Keep a `UserError` of this block for `raise_if_any`, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.add(*(error.args if isinstance(error, _SeveralErrors) else [str(error)]))

    def error(self) -> UserError:
        return (UserError if len(self.messages) == 1 else _SeveralErrors)(*self.messages)

    def raise_if_any(self) -> None:
        if self.messages:
            raise self.error()
