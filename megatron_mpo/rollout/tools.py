"""The user's tools and environments, under TRL's contracts: their schemas, their instances, and their calls."""

import collections
import concurrent.futures
import contextlib
import functools
import inspect
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import transformers

from megatron_mpo.config.schema import EpisodeConfig
from megatron_mpo.config.user_code import FORMS, ZOOM, describe_error, import_function, import_value
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.processor import MediaProcessor
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.rollout.awaiting import awaited
from megatron_mpo.rollout.zoom import zoom_schema

Schema = dict[str, Any]
COLUMN = "environment"  # that chooses among several


class TimedOut(Exception):
    """A call has not returned in time. Unless it is async, it still runs."""


class Caller:
    """Makes calls in one thread, since an environment's connections may belong to the thread that made them.

    A thread cannot be killed. After a time-out it is left behind, and another takes its place.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._latest: Future[Any] | None = None
        self.is_spoiled = False  # whether a call was left running

    def __call__(self, function: Callable[[], Any], seconds: float) -> Any:
        """Call `function`, which may be async."""
        if self._latest and not self._latest.done():  # the job is stopping, and cleans up from another thread
            self.abandon()
        future = self._latest = Future[Any]()

        def run() -> None:
            try:
                future.set_result(awaited(function(), cancel_after=seconds + 0.1))
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:  # code that a model wrote may call sys.exit, or raise anything else
                future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))

        if not (calls := self._calls):
            calls = self._calls = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(calls,), name="tools", daemon=True).start()
        calls.put(run)
        try:
            if concurrent.futures.wait([future], seconds).not_done:
                raise TimedOut(f"The call did not return within {seconds:g} s.")
        finally:
            if not future.done():
                self.abandon()
        return future.result()

    def abandon(self) -> None:
        self.is_spoiled = True
        self.close()

    def close(self) -> None:
        if calls := self._calls:
            self._calls = None
            calls.put(None)

    @staticmethod
    def _serve(calls: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
        while call := calls.get():
            call()


class Environment:
    """One instance of a user's environment. Unlike a tool's failure, any other of its failures stops the job."""

    def __init__(self, seconds: float) -> None:
        self.caller, self._seconds = Caller(), seconds
        self.instance: Any = None
        self._opening_or_closing, self._is_closed = threading.Lock(), False

    def open(self, factory: Callable[[], Any]) -> None:
        with self._opening_or_closing:
            self.instance = self.run("Making the environment", factory)
            if not callable(getattr(self.instance, "reset", None)):
                raise UserError(f"The environment {self.name} has no reset method.")
            if enter := getattr(self.instance, "__enter__", getattr(self.instance, "__aenter__", None)):
                self.run(f"Entering {self.name}", enter)

    @property
    def name(self) -> str:
        return type(self.instance).__name__

    @property
    def tools(self) -> list[Callable[..., Any]]:
        """Its class is searched, because searching the instance would evaluate its properties."""
        names = (name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction))
        return [
            getattr(self.instance, name) for name in names if name not in ("reset", "get_reward") and name[0] != "_"
        ]

    def run(self, action: str, function: Callable[[], Any]) -> Any:
        if self._is_closed:
            raise UserError("The job has ended.")
        try:
            return self.caller(function, self._seconds)
        except TimedOut:
            raise UserError(f"{action} took over {self._seconds:g} s. Fix it, or raise --tool-timeout.") from None
        except Exception as error:
            raise UserError(f"{action} failed: {describe_error(error)}") from error

    def close(self) -> None:
        """Leave the instance once, and wait if another thread is opening or leaving it.

        The job may be failing for another cause, so a fault here is only reported.
        """
        with self._opening_or_closing:
            leave = getattr(self.instance, "__exit__", getattr(self.instance, "__aexit__", None))
            try:
                if leave and not self._is_closed:
                    self.run(f"Leaving {self.name}", functools.partial(leave, None, None, None))
            except UserError as error:
                print(f"Warning: {error}", file=sys.stderr, flush=True)
            finally:
                self._is_closed = True
                self.caller.close()


@dataclass(frozen=True)
class _Kind:
    """What the episodes of one kind of environment may call."""

    schemas: list[Schema]
    has_reward: bool


class Toolbox:
    """The tools of a job. It keeps each environment for later episodes, until `close`."""

    def __init__(self, options: EpisodeConfig, processor: MediaProcessor, world: World | None = None) -> None:
        self.rewarding = threading.Lock()  # for the rewards that read environments, which run one at a time
        self.options, self._lock = options, threading.Lock()
        self.functions = [_imported(name) for name in options.tools if name != ZOOM]
        self._factories = _factories(options.environment)
        self._idle: dict[str | None, list[Environment]] = collections.defaultdict(list)
        self._open: list[Environment] | None = []  # None once they are closed
        common = list(map(_schema, self.functions))
        if ZOOM in options.tools:
            common.insert(0, zoom_schema(processor))

        def probe() -> dict[str | None, _Kind]:
            return {name: self._probe(name, common) for name in self._factories} or {
                None: _Kind(_distinct(common), False)
            }

        try:
            self._kinds = world.on_main("Opening the environment", probe) if world else probe()
        except BaseException:
            self.close()
            raise

    @property
    def has_reward(self) -> bool:
        return any(kind.has_reward for kind in self._kinds.values())

    @property
    def any_schemas(self) -> list[Schema]:
        return max((kind.schemas for kind in self._kinds.values()), key=len)

    def kind_of(self, row: Mapping[str, Any]) -> str | None:
        if None in self._kinds:
            return None
        if (name := row.get(COLUMN)) not in list(self._kinds):
            detail = f"the example's {COLUMN} is {name!r:.40}, and --environment has {', '.join(map(str, self._kinds))}"
            raise BadExample("missing field", detail)
        return name

    def schemas(self, row: Mapping[str, Any], own: Sequence[Schema]) -> list[Schema]:
        """The tools that an example's prompt offers: its `own` if it lists any, and else all that it could call."""
        schemas = self._kinds[self.kind_of(row)].schemas
        if lacking := sorted(names_of(own) - names_of(schemas)):
            detail = f"the example lists the tool {lacking[0]}, which neither --tools nor --environment has"
            raise BadExample("unsupported", f"{detail}. Add it, or pass --rename-columns tools=")
        return list(own or schemas)

    @contextlib.contextmanager
    def lease(self, kind: str | None) -> Iterator[Environment | None]:
        """An instance for one episode. It serves later ones only if all went well, and is otherwise closed."""
        if not self._factories:
            yield None
            return
        with self._lock:
            if self._open is None:
                raise UserError("The job has ended.")
            if is_new := not self._idle[kind]:
                self._open.append(Environment(self.options.tool_timeout))
            environment = self._open[-1] if is_new else self._idle[kind].pop()
        try:
            if is_new:
                environment.open(self._factories[kind])
            yield environment
        except BaseException:
            environment.caller.is_spoiled = True
            raise
        finally:
            self._give_back(kind, environment)

    def close(self) -> None:
        with self._lock:
            environments, self._open = self._open or [], None
        for environment in environments:
            environment.close()

    def _give_back(self, kind: str | None, environment: Environment) -> None:
        with self._lock:
            if self._open is None:
                return
            if not environment.caller.is_spoiled:
                self._idle[kind].append(environment)
                return
        environment.close()
        with self._lock:  # only now, or the job could exit while this thread is leaving it
            if self._open:
                self._open.remove(environment)

    def _probe(self, kind: str | None, common: list[Schema]) -> _Kind:
        with self.lease(kind) as environment:
            assert environment
            schemas = _distinct(common + list(map(_schema, environment.tools)))
            return _Kind(schemas, hasattr(environment.instance, "get_reward"))


def names_of(schemas: Sequence[Schema]) -> set[str]:
    return {schema["function"]["name"] for schema in schemas}


def _distinct(schemas: list[Schema]) -> list[Schema]:
    for name, count in collections.Counter(schema["function"]["name"] for schema in schemas).items():
        if count > 1:
            raise UserError(f"Two tools are named {name}, so the model could not tell them apart. Rename one.")
    return schemas


def _schema(function: Callable[..., Any]) -> Schema:
    try:
        return transformers.utils.get_json_schema(function)
    except Exception as error:  # it has exceptions of its own, and evaluates the user's annotations
        name = getattr(function, "__qualname__", function)
        raise UserError(f"The tool {name} needs type hints and a Google-style docstring: {error}") from None


def _imported(name: str) -> Callable[..., Any]:
    if ":" not in name and "." not in name:
        raise UserError(f"There is no tool {name}. Name {ZOOM}, or your own as {FORMS}.")
    return import_function(name, kind="tool")


def _factories(name: str | None) -> dict[str | None, Callable[[], Any]]:
    if not name:
        return {}
    value = import_value(name, kind="environment")
    factories = dict(value) if isinstance(value, Mapping) else {None: value}
    if not factories or not all(map(callable, factories.values())):
        raise UserError(f"The environment {name} must be a class or a function without arguments, or a dict of them.")
    return factories
