"""A JSON Lines output that a job appends to, and can resume after an interruption."""

import collections
import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from megatron_mpo.errors import UserError
from megatron_mpo.files import locked
from megatron_mpo.rollout.prompts import RolloutPrompt

FORMAT_VERSION = 1
Records = list[dict[str, Any]]


@dataclass(frozen=True)
class Identity:
    """A setting that earlier releases recorded in another form, such as a model's fingerprint."""

    value: Any
    accepts: Callable[[Any], bool] = lambda _: False  # whether another recorded value stands for the same thing


class Journal:
    """An open output file, and the keys of the prompts that are already done in it.

    Under `field`, each line records the job's `settings`, its prompt's key ("row"), and how many lines that prompt
    produced ("lines"). A file may lack the `optional` settings, and then goes on without them.
    """

    def __init__(self, file: IO[bytes], field: str, settings: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
        self._file, self._field, self._optional = file, field, optional
        known = {name: value for name, value in optional.items() if value is not None}
        given = {"format_version": FORMAT_VERSION, **settings, **known}
        self._identities = {name: value for name, value in given.items() if isinstance(value, Identity)}
        self.settings = json.loads(json.dumps(given, default=lambda identity: identity.value))
        self.done: set[str] = set()
        self.lines = 0
        file.seek(0)
        complete_bytes = pending = 0
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n") and line.startswith(self._line_prefix[: len(line)]):
                break  # the last write was interrupted
            (key, lines), pending = self._read_header(line, number), pending + 1
            if pending == lines:
                self.done.add(key)
                complete_bytes, self.lines, pending = file.tell(), self.lines + pending, 0
        file.truncate(complete_bytes)  # a prompt with only some of its lines is done again

    @property
    def _line_prefix(self) -> bytes:
        return f'{{"{self._field}": {{'.encode()

    def add(self, key: str, records: Records) -> None:
        header = {self._field: self.settings | {"row": key, "lines": len(records)}}
        self._file.write("".join(json.dumps(header | record | header) + "\n" for record in records).encode())
        self._file.flush()
        os.fsync(self._file.fileno())
        self.lines += len(records)

    def records(self) -> Iterator[dict[str, Any]]:
        """What the file holds."""
        self._file.seek(0)
        return map(json.loads, self._file)

    def fill(
        self,
        prompts: Iterable[RolloutPrompt],
        work: Callable[[RolloutPrompt], list[Any]],
        *,
        finish: Callable[[RolloutPrompt, list[Any]], Records] = lambda _, results: results,
        threads: int,
        advance: Callable[[int], None],
    ) -> None:
        """Run `work` in threads on each prompt that is not done, `finish` its results in this one, and append in order.

        If the work fails on one prompt, what it has already done for others is still written.
        """
        running: collections.deque[tuple[RolloutPrompt, Future[list[Any]]]] = collections.deque()

        def write(prompt: RolloutPrompt, future: Future[list[Any]]) -> None:
            self.add(prompt.key, finish(prompt, future.result()))
            advance(1)

        def write_first() -> None:
            prompt, future = running.popleft()
            if isinstance(future.exception(), UserError):
                pool.shutdown(cancel_futures=True)
                for other, its_future in running:
                    if not its_future.cancelled() and not its_future.exception():
                        write(other, its_future)
            write(prompt, future)

        pool = ThreadPoolExecutor(threads)
        try:
            for prompt in (prompt for prompt in prompts if prompt.key not in self.done):
                running.append((prompt, pool.submit(work, prompt)))
                if len(running) >= 4 * threads:
                    write_first()
            while running:
                write_first()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _read_header(self, line: bytes, number: int) -> tuple[str, int]:
        """Check a line's settings against this job's, and return its prompt's key and number of lines."""
        try:
            settings = json.loads(line)[self._field]
            key, lines = settings.pop("row"), settings.pop("lines")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{self._file.name}:{number} was not written by this command. Name another --output."
            ) from None
        for name, value in self._optional.items():
            if name not in settings:
                self.settings.pop(name, None)
            elif value is None:  # this job does not know it
                self.settings[name] = settings[name]
        for name, identity in self._identities.items():
            if name in settings and settings[name] != self.settings.get(name) and identity.accepts(settings[name]):
                self.settings[name] = settings[name]
        names = sorted(settings | self.settings)
        if changed := [name for name in names if settings.get(name) != self.settings.get(name)]:
            before, now = settings.get(changed[0]), self.settings.get(changed[0])
            raise UserError(
                f"{self._file.name} was started with {changed[0]} {before}, not {now}. "
                "Restore that setting, or name another --output."
            )
        return key, lines


@contextlib.contextmanager
def open_journal(path: Path, field: str, settings: Mapping[str, Any], **optional: Any) -> Iterator[Journal]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path), path.open("a+b") as file:
            yield Journal(file, field, settings, optional)
    except OSError as error:
        raise UserError(f"Writing {path} failed: {error}") from error
