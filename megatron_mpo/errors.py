"""The errors that are shown without a traceback."""

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator

_OUT_OF_MEMORY = re.compile(r"(?i)out of memory|not enough memory|can(?:'t|not) allocate memory|bad_alloc")


class UserError(Exception):
    """An error that the user can fix, in an option, a file or a run. Its message says where, what, and what to do."""


class RankError(UserError):
    """A `UserError` that the other ranks do not have, so its own rank must print it."""


class StopBetweenSteps(UserError):
    """Every rank raises it, with the weights and the optimizer as the last step left them. So the run can save."""


@contextlib.contextmanager
def between_steps() -> Iterator[None]:
    """Mark work that changes no weight, and whose `UserError` all ranks share unless it is a `RankError`."""
    try:
        yield
    except (RankError, StopBetweenSteps):
        raise
    except UserError as error:
        raise StopBetweenSteps(str(error)) from error


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space, if `typed` may be a slip for one of `known`."""

    def is_slip(name: str) -> bool:
        """Word for word. Another word is another thing, as cispo is not ipo."""
        ours, theirs = (re.findall(r"[^\W_]+", each) for each in (name, typed))
        ratios = (difflib.SequenceMatcher(None, *pair).ratio() for pair in zip(ours, theirs, strict=True))
        is_same = "".join(ours) == "".join(theirs) or (len(theirs) > 1 and ours[:-1] == theirs)
        return is_same or (len(ours) == len(theirs) and all(x >= 0.76 for x in ratios))

    return "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(typed, list(filter(is_slip, known)), n=1))


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator and Pillow's decoders say so only in their messages."""
    is_typed = isinstance(error, MemoryError) or getattr(error, "errno", None) in (errno.ENOMEM, errno.EAGAIN)
    return is_typed or (isinstance(error, RuntimeError | OSError) and bool(_OUT_OF_MEMORY.search(str(error))))


def check_format(path: object, version: int, known: int) -> None:
    """Refuse a stored file whose format is later than the `known` version."""
    if version > known:
        raise UserError(
            f"{path} is from a later release: it has format version {version}, and this one reads {known}. "
            "Upgrade megatron_mpo."
        )


class _SeveralErrors(UserError):
    """Its arguments are the messages."""

    def __str__(self) -> str:
        return "\n  - ".join([f"There are {len(self.args)} things to change:", *self.args])


class ConfigErrors:
    """Collects all that is wrong with a job's options, so that one launch shows it all. Each message is kept once."""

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
