"""The weighted sum of the rewards that --rewards names, and when and where each of them is computed."""

import concurrent.futures
import dataclasses
import math
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from multiprocessing.pool import ThreadPool
from typing import Any, Self

from megatron_mpo.config import Config
from megatron_mpo.config.user_code import JUDGE, MODEL, source_checksum
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.signals import in_pool
from megatron_mpo.parallel.world import World
from megatron_mpo.records import Sample, Trajectory
from megatron_mpo.rollout.rewards.functions import (
    BUILT_IN,
    BUILT_IN_VERSION,
    READ_TRUTH,
    Call,
    Reward,
    built_in_rewards,
    checked_truth,
    in_range,
    users_reward,
)
from megatron_mpo.rollout.rewards.inputs import Group
from megatron_mpo.rollout.rewards.judge import Judge
from megatron_mpo.rollout.rewards.model import LocalRewardModel, ServedRewardModel, reward_model_of
from megatron_mpo.rollout.rewards.time_limit import TIMEOUT_SECONDS

POLL_SECONDS = 0.2  # so that a thread which waits does not keep a stopped job from exiting
Values = list[dict[str, float | None]]  # for each response of a group, by reward


class Rewards:
    """`start` begins the concurrent rewards of a group as soon as it is sampled, and `complete` computes the rest."""

    def __init__(self, cfg: Config, *, timeout: float) -> None:
        options, self._timeout = cfg.generation, timeout  # seconds for one call
        self.answer_column, self._concurrency = options.answer_column or "answer", options.concurrency
        self.judge, self._judges_after_answer = None, cfg.judge.judge_after_answer
        self._model: LocalRewardModel | ServedRewardModel | None = None
        self.named: dict[str, Reward] = {}
        self.weights: dict[str, float] = {}
        built_in = built_in_rewards(self.answer_column, options)
        for name, equals, weight in (spec.partition("=") for spec in options.rewards):
            if name in self.named or not re.fullmatch(r"-?\d*\.?\d+", weight if equals else "1"):
                raise UserError(
                    f"--rewards takes each name once, as NAME or NAME=WEIGHT, so it cannot take {name}{equals}{weight}."
                )
            if name == JUDGE:
                self.judge = Judge(cfg, timeout=timeout)
                built_in[name] = Reward(self.judge, is_concurrent=True, limits_itself=True)
            if name == MODEL:
                self._model = reward_model_of(cfg, timeout)
                built_in[name] = Reward(self._model, is_concurrent=self._model.is_concurrent)
            self.named[name] = built_in.get(name) or users_reward(name, is_thread_safe=options.threaded_rewards)
            self.weights[name] = float(weight or 1)
        if self.judge and self._judges_after_answer:
            most = max(self.weights[JUDGE] * value for value in self.judge.rubric.bounds)
            if not most <= self.weights["answer"]:
                raise UserError(
                    "With --judge-after-answer, the judge could pay a wrong answer more than a right one earns. Bound "
                    "its verdicts with --judge-range, and give it no more weight than answer."
                )
        self._pool: ThreadPool | None = None  # an executor's threads would keep a stopped job from exiting
        self._lock, self._is_closed = threading.Lock(), False

    @classmethod
    def of(cls, cfg: Config, world: World | None = None) -> Self:
        """By default a reward is interrupted while the other ranks of `world` still wait, so that the run can save."""
        longest = world.timeout.total_seconds() / 2 if world and world.size > 1 else math.inf
        return cls(cfg, timeout=cfg.generation.reward_timeout or min(TIMEOUT_SECONDS, longest))

    @property
    def checks_examples(self) -> bool:
        return any(name in (*READ_TRUTH, JUDGE) for name in self.named)

    @property
    def code(self) -> dict[str, Any]:
        """What identifies each function: a built-in one's version, a model's identity, or a user's checksum."""
        known: dict[str, Any] = dict.fromkeys(BUILT_IN, BUILT_IN_VERSION) | self.identities
        return {name: known.get(name) or source_checksum(name) for name in self.named}

    @property
    def identities(self) -> dict[str, Any]:
        """Of the judge and the reward model, if there are any. Finding them asks a server, or reads weights."""
        return {name: each.identity for name, each in ((JUDGE, self.judge), (MODEL, self._model)) if each}

    def load(self) -> None:
        """Load any reward model, which no time limit should cover."""
        if self._model:
            self._model.load()

    def check(self, row: Mapping[str, Any], prompt: Sample | None = None) -> None:
        """Raise `BadExample` if a built-in reward cannot use the example."""
        for name in READ_TRUTH:
            if name in self.named:
                checked_truth(name, row, self.answer_column)
        if self.judge and prompt:
            self.judge.check(row, prompt)

    def start(self, group: Group) -> Callable[[], list[Trajectory]]:
        """Any thread may call it. The result waits, and gives the trajectories with the concurrent rewards' values."""
        values = _values_of(group)
        if self._judges_after_answer:
            self._compute(group, values, ["answer"])
        calls = list(self._calls(group, values, [name for name, each in self.named.items() if each.is_concurrent]))
        running = [self._submit(call) for _, call in calls]

        def wait() -> list[Trajectory]:
            for (name, call), result in zip(calls, running, strict=True):
                _store(values, name, call, result())
            return _with_values(group, values)

        return wait

    def of_environments(self, group: Group) -> list[Trajectory]:
        """The trajectories with the values of the rewards that read their environments, computed in this thread."""
        values = _values_of(group)
        self._compute(group, values, [name for name, each in self.named.items() if each.reads_environments])
        return _with_values(group, values)

    def complete(self, group: Group) -> list[Trajectory]:
        """The trajectories with the values that they lack, computed in this thread, and with their sums."""
        self.load()
        values = _values_of(group)
        self._compute(group, values, sorted(self.named, key=lambda name: name == JUDGE))
        # An environment's own reward comes first.
        values = [
            {name: own[name] for name in (*own.keys() - self.named, *self.named) if name in own} for own in values
        ]
        return [
            dataclasses.replace(each, reward=self._sum(own, group.where))
            for each, own in zip(_with_values(group, values), values, strict=True)
        ]

    def close(self) -> None:
        """Begin no further call, and wait for none."""
        with self._lock:
            self._is_closed = True
            if self._pool:
                self._pool.close()
        for each in filter(None, (self.judge, self._model)):
            each.close()

    def _sum(self, values: Mapping[str, float | None], where: str) -> float | None:
        """As in TRL, a None is left out. But the judge's is a failure, which the other terms would turn into a 0."""
        terms = [self.weights.get(name, 1) * value for name, value in values.items() if value is not None]
        if not terms or values.get(JUDGE, 0) is None:
            return None
        return in_range(sum(terms), f"{where}: the weighted sum of the rewards")

    def _calls(self, group: Group, values: Values, names: Collection[str]) -> Iterable[tuple[str, Call]]:
        for name in names:
            places = [place for place, own in enumerate(values) if name not in own]
            if name == JUDGE and self._judges_after_answer:
                places = [place for place in places if not values[place]["answer"]]
            subject = f"{group.where}: the reward {name}"
            yield from ((name, call) for call in self.named[name].calls(group, places, subject, self._timeout))

    def _compute(self, group: Group, values: Values, names: Collection[str]) -> None:
        for name, call in self._calls(group, values, names):
            _store(values, name, call, call.values())

    def _submit(self, call: Call) -> Callable[[], list[Any]]:
        def run() -> list[Any]:
            self._refuse_if_closed()
            return call.values()

        def result() -> list[Any]:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._refuse_if_closed()
            return future.result()

        with self._lock:
            self._refuse_if_closed()
            self._pool = self._pool or ThreadPool(self._concurrency)
            future = in_pool(self._pool, run)
        return result

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise UserError("The rewards were abandoned.")


def _values_of(group: Group) -> Values:
    return [dict(each.rewards or {}) for each in group.trajectories]


def _store(values: Values, name: str, call: Call, results: list[Any]) -> None:
    for place, value in zip(call.places, results, strict=True):
        values[place][name] = value


def _with_values(group: Group, values: Values) -> list[Trajectory]:
    return [
        dataclasses.replace(each, rewards=own or None) for each, own in zip(group.trajectories, values, strict=True)
    ]
