"""What a reward is given: a response, or a prompt's whole group of them."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_mpo.data.formats.turns import turn
from megatron_mpo.records import Media, Message, Sample, Trajectory
from megatron_mpo.rollout.rewards.extraction import after_thought

DETAILS = ("messages", "images", "finish_reason", "source", "token_ids")
"""What a user's `f(text, row)` gets too, if it has a parameter of that name without a default."""


@dataclass(frozen=True)
class Response:
    text: str  # of an episode, its last turn
    row: Mapping[str, Any]  # the columns of its example
    opening: str = ""  # what the prompt holds of the assistant's turn, such as a <think>
    is_cut_off: bool = False
    prompt: Sample | None = None  # with any observation that began its episode
    details: Mapping[str, Callable[[], Any]] = field(default_factory=dict)  # each is made only if it is asked for
    earlier_turns: Callable[[], tuple[tuple[Message, ...], tuple[Media, ...]]] = lambda: ((), ())  # of an episode

    def whole(self) -> Sample:
        """The prompt with this response, as a pair would have it. Reasoning that was cut off is closed.

        Tags for reasoning in any other order are dropped, since a chat template would drop text with them.
        """
        assert self.prompt
        if isinstance(self.prompt.prompt, str):
            return dataclasses.replace(self.prompt, responses=(self.text,), teacher=None)
        text = self.opening + self.text
        text += "\n</think>" if text.rfind("<think>") > text.rfind("</think>") else ""
        if re.findall("</?think>", text) not in ([], ["</think>"], ["<think>", "</think>"]) or re.match(
            r"(?s)\s*[^<\s].*<think>", text
        ):
            text = re.sub("</?think>", "", text)
        earlier, media = self.earlier_turns()
        responses = ((*earlier, turn("assistant", text)),)
        return dataclasses.replace(self.prompt, responses=responses, media=self.prompt.media + media, teacher=None)

    @property
    def conclusion(self) -> str:
        """What follows the reasoning. A response that was cut off has none, since it might have gone on to another."""
        return "" if self.is_cut_off else after_thought(self.opening + self.text)


@dataclass(frozen=True)
class Group:
    trajectories: list[Trajectory]  # with the values of the rewards that have been computed so far
    responses: list[Response]  # one for each
    where: str  # the example's file and line
    keywords: Callable[[], dict[str, Any]] = dict  # for a reward in TRL's form


def ground_truth(example: Mapping[str, Any], column: str) -> Any:
    """The value of a column, or of a field inside one as in `reward_model.ground_truth`. None if it is empty."""
    value: Any = example
    for name in [column] if column in example else column.split("."):
        if isinstance(value, str) and value.lstrip().startswith("{"):  # a CSV cell
            value = json.loads(value)
        value = value.get(name) if isinstance(value, Mapping) else None
    return None if value in ("", []) else value
