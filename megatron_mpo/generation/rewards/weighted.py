"""The weighted sum of rewards that --rewards names: the built-in ones, and the user's own functions."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.config.schema import GenerationConfig
from megatron_mpo.config.user_code import FORMS, import_function
from megatron_mpo.errors import UserError
from megatron_mpo.generation.rewards.answers import answer_reward, truths_of
from megatron_mpo.generation.rewards.boxes import iou_reward, true_boxes

Reward = Callable[[str, Mapping[str, Any]], float]
"""Computes a reward from a response's text and the columns of its example."""

FORMAT_PATTERN = r"(?is).*(final answer\W*\w|\\boxed\{.+\}|<answer>.+</answer>).*"
_READS_TRUTH: dict[str, Callable[[Any], object]] = {"answer": truths_of, "iou": true_boxes}


def ground_truth(example: Mapping[str, Any], column: str) -> Any:
    """The value of a column, or of a field inside one as in `reward_model.ground_truth`. None if it is empty."""
    value: Any = example
    for name in [column] if column in example else column.split("."):
        if isinstance(value, str) and value.lstrip().startswith("{"):  # a CSV cell
            value = json.loads(value)
        value = value.get(name) if isinstance(value, Mapping) else None
    return None if value in ("", []) else value


@dataclass(frozen=True)
class Rewards:
    """A weighted sum of reward functions."""

    named: dict[str, tuple[Reward, float]]  # each function with its weight
    answer_column: str

    @classmethod
    def of(cls, options: GenerationConfig) -> "Rewards":
        column, pattern = options.answer_column or "answer", options.format_pattern or FORMAT_PATTERN
        return cls.parse(options.rewards, answer_column=column, format_pattern=pattern)

    @classmethod
    def parse(cls, specs: Sequence[str], *, answer_column: str, format_pattern: str) -> "Rewards":
        """Parse --rewards. Each spec is answer, iou, format or a user's function, optionally followed by =WEIGHT."""
        try:
            pattern = re.compile(format_pattern)
        except re.error as error:
            raise UserError(f"--format-pattern is not a regular expression: {error}") from None
        built_in: dict[str, Reward] = {
            "answer": lambda text, example: answer_reward(text, ground_truth(example, answer_column)),
            "iou": lambda text, example: iou_reward(text, ground_truth(example, answer_column)),
            "format": lambda text, _: pattern.fullmatch(text) is not None,
        }
        named = {}
        for name, equals, weight in (spec.partition("=") for spec in specs):
            if name in named or not re.fullmatch(r"-?\d*\.?\d+", weight if equals else "1"):
                raise UserError(
                    f"--rewards takes each name once, as NAME or NAME=WEIGHT, so it cannot take {name}{equals}{weight}."
                )
            named[name] = built_in.get(name) or _imported(name), float(weight or 1)
        return cls(named, answer_column)

    @property
    def reads_truth(self) -> bool:
        return bool(self.named.keys() & _READS_TRUTH)

    def check(self, example: Mapping[str, Any], where: str) -> None:
        """Refuse an example whose ground truth a built-in reward cannot use."""
        for name in self.named.keys() & _READS_TRUTH:
            try:
                if (truth := ground_truth(example, self.answer_column)) is None:
                    raise ValueError(f"the {name} reward needs the column {self.answer_column}")
                _READS_TRUTH[name](truth)
            except ValueError as error:
                raise UserError(f"{where}: {error}. See --answer-column.") from None

    def __call__(self, text: str, example: Mapping[str, Any], where: str, *, opening: str = "") -> dict[str, Any]:
        """Reward a response, and return the fields to add to its rollout.

        `opening` is a <think> that the prompt ends with. A response that never closes it has given no answer.
        """
        values = {}
        for name, (function, _) in self.named.items():
            try:
                values[name] = float(function(opening + text if name in _READS_TRUTH else text, example))
            except Exception as error:  # the user's function may raise anything
                raise UserError(f"{where}: the reward {name} failed: {error!r}") from error
            if not math.isfinite(values[name]):
                raise UserError(f"{where}: the reward {name} is {values[name]}. It must be a finite number.")
        total = sum(weight * values[name] for name, (_, weight) in self.named.items())
        return {"reward": total, "rewards": values} if values else {}


def _imported(name: str) -> Reward:
    if not re.search(r".[:.]", name):
        raise UserError(f"There is no reward {name}. Name answer, iou, format, or your own as {FORMS}.")
    return import_function(name, kind="reward")
