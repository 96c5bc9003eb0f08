"""The weighted sum of rewards that --rewards names: the built-in ones, and the user's own functions."""

import contextlib
import dataclasses
import functools
import inspect
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from megatron_mpo.config.schema import GenerationConfig
from megatron_mpo.config.user_code import FORMS, describe_error, import_function, source_checksum
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.signals import Interrupted
from megatron_mpo.parallel.world import World
from megatron_mpo.records import Trajectory
from megatron_mpo.rollout.awaiting import awaited
from megatron_mpo.rollout.rewards.answers import answer_reward, as_option, check_truth
from megatron_mpo.rollout.rewards.boxes import iou_reward, true_boxes
from megatron_mpo.rollout.rewards.extraction import after_thought
from megatron_mpo.rollout.rewards.time_limit import call_within

READ_TRUTH = ("answer", "iou")
BUILT_IN = (*READ_TRUTH, "format")
BUILT_IN_VERSION = 2  # rises when a built-in reward pays differently, so that no output mixes two rules
BAD_TRUTH = "ground truth"  # the cause of a bad example
TIMEOUT_SECONDS = 300.0
LARGEST = 1e38  # an advantage is a float32
_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "environments"}
_MARKS_AN_ANSWER = re.compile(r"(?is)final answer\W*\w|\\boxed\{.+\}|<answer>.+</answer>")


@dataclass(frozen=True)
class Response:
    text: str
    opening: str  # what the prompt holds of the assistant's turn, such as a <think>
    is_cut_off: bool

    @property
    def conclusion(self) -> str:
        """What follows the reasoning. A response that was cut off has none, since it might have gone on to another."""
        return "" if self.is_cut_off else after_thought(self.opening + self.text)


Reward = Callable[[Response, Mapping[str, Any]], Any]
"""Computes a reward from a response and the columns of its example. None means that it does not apply."""


@dataclass(frozen=True)
class Batched:
    """A reward in TRL's form. It takes lists by keyword, and returns a value for each of its `completions`."""

    function: Callable[..., Any]
    reads_environments: bool


def ground_truth(example: Mapping[str, Any], column: str) -> Any:
    """The value of a column, or of a field inside one as in `reward_model.ground_truth`. None if it is empty."""
    value: Any = example
    for name in [column] if column in example else column.split("."):
        if isinstance(value, str) and value.lstrip().startswith("{"):  # a CSV cell
            value = json.loads(value)
        value = value.get(name) if isinstance(value, Mapping) else None
    return None if value in ("", []) else value


def checked_truth(reward: str, example: Mapping[str, Any], column: str) -> Any:
    """The ground truth as the built-in `reward` takes it. Raises `BadExample` if that cannot use it."""
    try:
        if (truth := ground_truth(example, column)) is None:
            raise ValueError(f"the {reward} reward needs the column {column}")
        if reward == "iou":
            true_boxes(truth)
        else:
            check_truth(truth := as_option(truth, example))
    except ValueError as error:
        raise BadExample(BAD_TRUTH, f"{error}. See --answer-column") from None
    return truth


@dataclass(frozen=True)
class Rewards:
    """A weighted sum of reward functions."""

    named: dict[str, tuple[Reward | Batched, float]]  # each function with its weight
    answer_column: str
    timeout: float  # seconds for one call of a function

    @classmethod
    def of(cls, options: GenerationConfig, world: World | None = None) -> Self:
        """By default a reward is interrupted while the other ranks of `world` still wait, so that the run can save."""
        longest = world.timeout.total_seconds() / 2 if world and world.size > 1 else math.inf
        return cls.parse(
            options.rewards,
            answer_column=options.answer_column or "answer",
            format_pattern=options.format_pattern,
            timeout=options.reward_timeout or min(TIMEOUT_SECONDS, longest),
        )

    @classmethod
    def parse(
        cls,
        specs: Sequence[str],
        *,
        answer_column: str,
        format_pattern: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> Self:
        """Parse --rewards. Each spec is answer, iou, format or a user's function, optionally followed by =WEIGHT."""
        truth = functools.partial(checked_truth, column=answer_column)
        built_in: dict[str, Reward] = {
            "answer": lambda response, row: answer_reward(response.conclusion, truth("answer", row)),
            "iou": lambda response, row: iou_reward(response.conclusion, truth("iou", row)),
            "format": _format_reward(format_pattern),
        }
        named: dict[str, tuple[Reward | Batched, float]] = {}
        for name, equals, weight in (spec.partition("=") for spec in specs):
            if name in named or not re.fullmatch(r"-?\d*\.?\d+", weight if equals else "1"):
                raise UserError(
                    f"--rewards takes each name once, as NAME or NAME=WEIGHT, so it cannot take {name}{equals}{weight}."
                )
            named[name] = built_in.get(name) or _imported(name), float(weight or 1)
        return cls(named, answer_column, timeout)

    @property
    def reads_truth(self) -> bool:
        return any(name in READ_TRUTH for name in self.named)

    @property
    def code(self) -> dict[str, Any]:
        """What identifies each function's code: the version of a built-in one, and the checksum of a user's."""
        return {name: BUILT_IN_VERSION if name in BUILT_IN else source_checksum(name) for name in self.named}

    def check(self, example: Mapping[str, Any]) -> None:
        """Raise `BadExample` if a built-in reward cannot use the example's ground truth."""
        for name in READ_TRUTH:
            if name in self.named:
                checked_truth(name, example, self.answer_column)

    def of_group(
        self, group: list[Trajectory], arguments: Callable[[], Mapping[str, Any]], where: str, *, of_environments: bool
    ) -> list[Trajectory]:
        """Give a prompt's trajectories the values that they lack of the `Batched` functions.

        With `of_environments`, those that read none are left for the main thread.
        """
        batched = {name: reward for name, (reward, _) in self.named.items() if isinstance(reward, Batched)}
        for name, reward in batched.items() if group else ():
            if (reward.reads_environments or not of_environments) and name not in (group[0].rewards or {}):
                subject = f"{where}: the reward {name}"
                values = self._call(functools.partial(reward.function, **arguments()), subject)
                if not isinstance(values, Collection) or isinstance(values, str) or len(values) != len(group):
                    raise UserError(f"{subject} must return a list with a value for each of {len(group)} completions.")
                added = [
                    (each.rewards or {}) | {name: as_reward(value, subject)}
                    for each, value in zip(group, values, strict=True)
                ]
                group = [dataclasses.replace(each, rewards=own) for each, own in zip(group, added, strict=True)]
        return group

    def __call__(
        self, trajectory: Trajectory, example: Mapping[str, Any], where: str, *, opening: str = ""
    ) -> Trajectory:
        """The trajectory with the rewards that it lacks, and with their sum. An environment's has a weight of 1.

        As in TRL, a function that returns None is left out of the sum, and if all do then the sum is None.
        """
        response, values = Response(trajectory.text, opening, trajectory.truncated), dict(trajectory.rewards or {})
        for name, (function, _) in self.named.items():
            if not isinstance(function, Batched):
                subject = f"{where}: the reward {name}"
                values[name] = as_reward(self._call(functools.partial(function, response, example), subject), subject)
        weights = {name: weight for name, (_, weight) in self.named.items()}
        terms = [weights.get(name, 1) * value for name, value in values.items() if value is not None]
        total = _in_range(sum(terms), f"{where}: the weighted sum of the rewards") if terms else None
        return dataclasses.replace(trajectory, reward=total, rewards=values or None)

    def _call(self, function: Callable[[], Any], subject: str) -> Any:
        def call() -> Any:
            with _blaming(subject):
                return awaited(function(), cancel_after=self.timeout)

        late = f"{subject} did not return within {self.timeout:g} s. Fix it, or raise --reward-timeout."
        return call_within(self.timeout, call, message=late)


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, Interrupted):
        raise
    except BaseException as error:  # code that a reward runs may call sys.exit, and Math-Verify's time-out is one too
        raise UserError(f"{subject} failed: {describe_error(error)}") from error


def as_reward(value: Any, subject: str) -> float | None:
    if value is None:
        return None
    with _blaming(subject):
        number = float(value)
    return _in_range(number, subject)


def _in_range(value: float, subject: str) -> float:
    if not abs(value) <= LARGEST:
        raise UserError(f"{subject} is {value}. It must be a finite number of at most {LARGEST:g} in size, or None.")
    return value


def _format_reward(format_pattern: str | None) -> Reward:
    if not format_pattern:
        return lambda response, _: bool(_MARKS_AN_ANSWER.search(response.conclusion))
    try:
        matches = re.compile(format_pattern).fullmatch
    except re.error as error:
        raise UserError(f"--format-pattern is not a regular expression: {error}") from None
    return lambda response, _: bool(matches(response.opening + response.text) or matches(response.text))


def _imported(name: str) -> Reward | Batched:
    if not re.search(r".[:.]", name):
        raise UserError(f"There is no reward {name}. Name answer, iou, format, or your own as {FORMS}.")
    function = import_function(name, kind="reward")
    with contextlib.suppress(ValueError):  # a function of a C extension may have no signature
        parameters = inspect.signature(function).parameters
        if parameters.keys() & _TRL_ARGUMENTS or all(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            keys = getattr(getattr(function, "__code__", None), "co_consts", ())  # as in kwargs["environments"]
            return Batched(function, reads_environments="environments" in (*parameters, *keys))
    return lambda response, row: function(response.text, row)
