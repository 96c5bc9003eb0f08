"""Play groups of episodes at once, on any `ResponseGenerator`."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from megatron_mpo.data.chat.tool_calls import CallParser
from megatron_mpo.rollout.episode import RunningEpisode, Setting
from megatron_mpo.rollout.prompts import PromptRequest, Prompts
from megatron_mpo.rollout.sampler import Attempt, Outcome, ResponseGenerator
from megatron_mpo.rollout.trl_forms import group_of

T = TypeVar("T")
R = TypeVar("R")


class Episodes:
    """Samples a group of episodes for each request, in place of single turns."""

    def __init__(self, prompts: Prompts) -> None:
        assert prompts.toolbox
        self._prompts, self._rewarding = prompts, prompts.toolbox.rewarding
        # Calls may come from many threads. An episode that began and then queued would hold its environment.
        self._room = weakref.WeakKeyDictionary[ResponseGenerator, threading.Semaphore]()
        arguments = (prompts.options.chat_template_kwargs or {}) | {"tools": prompts.toolbox.any_schemas}
        # An environment may have only `reset` and a reward, and then the template need not know of tools.
        self._parse = CallParser(prompts.preprocessor.chat, arguments) if arguments["tools"] else None

    def __call__(
        self,
        generator: ResponseGenerator,
        requests: Sequence[PromptRequest],
        *,
        then: Callable[[PromptRequest, Outcome], R],
    ) -> list[R]:
        """On a server each episode goes at its own pace. In this process a batch's episodes take each turn together.

        Returns what `then` does, which is called as each group ends.
        """
        setting = Setting(self._prompts, self._parse, generator.sampling.max_tokens, threading.Event())
        count = max((request.count for request in requests), default=1)
        size = max(1, generator.batch_size // count)
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        room = self._room.setdefault(generator, threading.Semaphore(max(1, generator.concurrency // count)))

        def play(batch: Sequence[PromptRequest]) -> list[R]:
            with room:
                outcomes = self._play(generator, setting, batch)
            return list(map(then, batch, outcomes))

        try:
            played = _at_once(play, batches, setting.stop, generator.concurrency // count)
            return [each for batch in played for each in batch]
        finally:
            setting.stop.set()

    def _play(self, generator: ResponseGenerator, setting: Setting, requests: Sequence[PromptRequest]) -> list[Outcome]:
        groups = [
            [RunningEpisode(setting, request, tree=tree, number=number) for number in range(request.count)]
            for tree, request in enumerate(requests)
        ]
        everyone, attempt = [each for group in groups for each in group], generator.for_episodes(len(requests))
        attempt = self._prompts.timeline.doing("sampling")(attempt)
        teams = [[each] for each in everyone] if generator.concurrency > 1 else [everyone]
        with contextlib.ExitStack() as leases:
            for each in everyone:
                leases.push(each.resources)
            try:
                with self._prompts.timeline.doing("tools"):
                    _at_once(RunningEpisode.begin, everyone, setting.stop)
                    _at_once(functools.partial(_take_turns, attempt, setting.stop), teams, setting.stop)
            except BaseException:
                setting.stop.set()  # before the environments are left, so that none gets a further call
                raise
            with self._prompts.timeline.doing("rewards"):
                return list(map(self._outcome, requests, groups))

    def _outcome(self, request: PromptRequest, group: list[RunningEpisode]) -> Outcome:
        """The rewards that read the environments are computed here, while each instance is as its episode left it."""
        if fault := next((each.fault for each in group if each.fault), None):
            return fault
        trajectories = [each.trajectory() for each in group]
        if not (instances := [each.environment.instance for each in group if each.environment]):
            return trajectories
        with self._rewarding:
            seen = group_of(self._prompts, request.prompt, trajectories, request.step, instances)
            return self._prompts.rewards.of_environments(seen)


def _take_turns(attempt: Attempt, stop: threading.Event, team: list[RunningEpisode]) -> None:
    while live := [each for each in team if not each.has_ended]:
        turns = attempt([each.request() for each in live])
        _at_once(lambda pair: pair[0].go_on(pair[1]), list(zip(live, turns, strict=True)), stop)
        if stop.is_set():
            raise _Abandoned


class _Abandoned(Exception):
    """Another episode has failed, or the job is stopping."""


def _at_once(work: Callable[[T], R], items: Sequence[T], stop: threading.Event, most: float = math.inf) -> list[R]:
    """Work in threads that do not keep a stopped job from exiting. The first error sets `stop`, and is raised."""
    if min(len(items), most) <= 1:
        return list(map(work, items))
    errors: list[BaseException] = []

    def guarded(item: T) -> Any:
        try:
            if stop.is_set():
                raise _Abandoned
            return work(item)
        except BaseException as error:
            errors.append(error)
            stop.set()

    with ThreadPool(int(min(len(items), most))) as pool:
        results = pool.map(guarded, items, chunksize=1)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, _Abandoned))
    return results
