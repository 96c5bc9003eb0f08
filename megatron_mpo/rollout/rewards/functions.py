"""A reward function of any kind: built in, or the user's in either form, with the checks of what it returns."""

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_mpo.config.schema import GenerationConfig
from megatron_mpo.config.user_code import FORMS, describe_error, import_function
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.signals import Interrupted
from megatron_mpo.rollout.awaiting import awaited
from megatron_mpo.rollout.rewards.answers import answer_reward, as_option, check_truth
from megatron_mpo.rollout.rewards.boxes import iou_reward, true_boxes
from megatron_mpo.rollout.rewards.inputs import DETAILS, Group, Response, ground_truth
from megatron_mpo.rollout.rewards.time_limit import call_within

READ_TRUTH = ("answer", "iou")
BUILT_IN = (*READ_TRUTH, "format", "soft_overlong")
BUILT_IN_VERSION = 2  # rises when a built-in reward pays differently, so that no output mixes two rules
BAD_TRUTH = "ground truth"  # the cause of a bad example
LARGEST = 1e38  # an advantage is a float32
_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "environments"}
_MARKS_AN_ANSWER = re.compile(r"(?is)final answer\W*\w|\\boxed\{.+\}|<answer>.+</answer>")


@dataclass(frozen=True)
class Call:
    """One call of a reward function, which gives values for some of a group's responses."""

    places: list[int]
    values: Callable[[], list[Any]]


@dataclass(frozen=True)
class Reward:
    """Gives each response a number, or None if it does not apply."""

    function: Callable[..., Any]  # of a `Response`, or with `is_batched` of TRL's keywords
    is_batched: bool = False
    is_concurrent: bool = False  # whether it only waits for something else, so that many calls can run at once
    reads_environments: bool = False
    limits_itself: bool = False  # whether it keeps its own time limit, and words its own errors

    def calls(self, group: Group, places: list[int], subject: str, timeout: float) -> list[Call]:
        """The calls that give the values of the responses at `places`. `subject` names it in messages."""

        def result(*arguments: Any, **keywords: Any) -> Any:
            call = functools.partial(self.function, *arguments, **keywords)
            return call() if self.limits_itself else _within(timeout, call, subject)

        def of_one(place: int) -> list[Any]:
            return [as_reward(result(group.responses[place]), subject)]

        def of_all() -> list[Any]:
            values, count = result(**group.keywords()), len(group.responses)
            if not isinstance(values, Collection) or isinstance(values, str) or len(values) != count:
                raise UserError(f"{subject} must return a list with a value for each of {count} completions.")
            return [as_reward(value, subject) for value in values]

        if self.is_batched:
            return [Call(list(range(len(group.responses))), of_all)] if places else []
        return [Call([place], functools.partial(of_one, place)) for place in places]


def _within(timeout: float, function: Callable[[], Any], subject: str) -> Any:
    def call() -> Any:
        with _blaming(subject):
            return awaited(function(), cancel_after=timeout)

    late = f"{subject} did not return within {timeout:g} s. Fix it, or raise --reward-timeout."
    return call_within(timeout, call, message=late)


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
    return in_range(number, subject)


def in_range(value: float, subject: str) -> float:
    if not abs(value) <= LARGEST:
        raise UserError(f"{subject} is {value}. It must be a finite number of at most {LARGEST:g} in size, or None.")
    return value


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


def built_in_rewards(answer_column: str, options: GenerationConfig) -> dict[str, Reward]:
    truth = functools.partial(checked_truth, column=answer_column)
    return {
        "answer": Reward(lambda each: answer_reward(each.conclusion, truth("answer", each.row), each.row)),
        "iou": Reward(lambda response: iou_reward(response.conclusion, truth("iou", response.row))),
        "format": Reward(_format_reward(options.format_pattern)),
        "soft_overlong": Reward(_length_penalty(options.max_new_tokens, options.soft_punish_cache)),
    }


def _length_penalty(longest: int, cache: int | None) -> Callable[[Response], float]:
    """DAPO's, arXiv:2503.14476."""
    if (cache := cache or math.ceil(longest / 5)) > longest:
        raise UserError(f"--soft-punish-cache {cache} is over --max-new-tokens {longest}. Lower it.")

    def penalty(response: Response) -> float:
        if (tokens := response.details["token_ids"]()) is None:
            raise ValueError("the response has no token_ids to count")
        return max(-1.0, min(0.0, (longest - cache - len(tokens)) / cache))

    return penalty


def _format_reward(format_pattern: str | None) -> Callable[[Response], bool]:
    if not format_pattern:
        return lambda response: bool(_MARKS_AN_ANSWER.search(response.conclusion))
    try:
        matches = re.compile(format_pattern).fullmatch
    except re.error as error:
        raise UserError(f"--format-pattern is not a regular expression: {error}") from None
    return lambda response: bool(matches(response.opening + response.text) or matches(response.text))


def users_reward(name: str, *, is_thread_safe: bool) -> Reward:
    if not re.search(r".[:.]", name):
        raise UserError(f"There is no reward {name}. Name {', '.join(BUILT_IN)}, judge, model, or your own as {FORMS}.")
    function = import_function(name, kind="reward")
    is_concurrent = is_thread_safe or any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a function of a C extension may have no signature
        return Reward(lambda response: function(response.text, response.row), is_concurrent=is_concurrent)
    takes_any = [each.kind is each.VAR_KEYWORD for each in parameters.values()]
    if parameters.keys() & _TRL_ARGUMENTS or all(takes_any):
        constants = getattr(getattr(function, "__code__", None), "co_consts", ())  # as in kwargs["environments"]
        return Reward(
            lambda **given: function(**{key: given[key] for key in given if any(takes_any) or key in parameters}),
            is_batched=True,
            is_concurrent=is_concurrent,
            reads_environments="environments" in (*parameters, *constants),
        )
    asked = [key for key, each in list(parameters.items())[2:] if key in DETAILS and each.default is each.empty]
    return Reward(
        lambda response: function(response.text, response.row, **{key: response.details[key]() for key in asked}),
        is_concurrent=is_concurrent,
    )
