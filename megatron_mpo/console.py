"""Text and progress bars on the terminal."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rich.console
from rich import progress

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the control characters in `text`, so that a file's name or an example cannot steer the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _Terminal(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """Fall silent, but do not exit. Ctrl-C also ends a `tee`, and the run has yet to save."""
        with contextlib.suppress(SystemExit):
            super().on_broken_pipe()


class Console:
    """Prints text and progress bars, on one rank only. If the output is not a terminal, bars become plain lines."""

    def __init__(self, *, shown: bool) -> None:
        self._console = _Terminal(quiet=not shown, highlight=False, markup=False, emoji=False, soft_wrap=True)

    @property
    def is_terminal(self) -> bool:
        return self._console.is_terminal

    def say(self, text: str) -> None:
        try:
            self._console.print(printable(text))
        except OSError:  # the terminal has hung up, or the log's disk is full. There is nowhere to say so.
            self._console.quiet = True

    def facts(self, facts: Mapping[str, str]) -> None:
        """Print each name and its text on one line, in aligned columns."""
        width = max(map(len, facts))
        for name, text in facts.items():
            self.say(f"{name:<{width}}  {text}")

    @contextlib.contextmanager
    def counting(
        self, what: str, *, total: int | None = None, unit: str = "examples"
    ) -> Iterator[Callable[[int], None]]:
        """Show a progress bar, and yield the function that advances it. `total` may be unknown."""
        clock = progress.TimeElapsedColumn() if total is None else progress.TimeRemainingColumn()
        columns = "{task.description}", progress.BarColumn(), f"{{task.completed:,}} {unit}", clock
        # Refreshed from this thread, because worker processes are forked while the bar is shown.
        with self.bar(*columns, transient=True, auto_refresh=False) as bar:
            task, last_line = bar.add_task(what, total=total), time.monotonic()

            def advance(count: int) -> None:
                nonlocal last_line
                bar.update(task, advance=count, refresh=True)
                if not self._console.is_terminal and time.monotonic() - last_line > 30:
                    last_line = time.monotonic()
                    self.say(f"{what}: {bar.tasks[0].completed:,} {unit}")

            yield advance

    def bar(self, *columns: str | progress.ProgressColumn, **options: Any) -> progress.Progress:
        hidden = self._console.quiet or not self._console.is_terminal
        return progress.Progress(
            *columns, console=rich.console.Console(quiet=True) if hidden else self._console, disable=hidden, **options
        )
