"""Read and validate an example's `rollouts` column."""

import dataclasses
import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megatron_mpo.config.user_code import JUDGE
from megatron_mpo.data.formats import unread
from megatron_mpo.data.formats.turns import is_masked, text_in, text_of, to_turns
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import Columns
from megatron_mpo.records import EncodedSample, Episode, ExampleKind, Trajectory

FORMAT_VERSION = 2  # which an episode has. A rollout of one turn is still of version 1
PER_TOKEN = ("logprobs", "sampler_logprobs", "top_token_ids", "top_logprobs", "weight_versions", "nuclei")
"""The fields of `Trajectory` that have a value for each sampled token, beside `token_ids`."""
OF_A_TURN = ("logprobs", "old_logprobs", "top_token_ids", "top_logprobs")  # and their names in a file
FINISH_REASONS = {
    "stop": False,
    "eos": False,
    "tool_calls": False,
    "length": True,
    "abort": True,
    "content_filter": True,
}
"""For each finish reason, whether it means that the response is truncated."""


def read_rollouts(
    example: Columns, example_kind: ExampleKind, *, needs_rewards: bool = False
) -> list[tuple[str, Trajectory]]:
    """Each rollout's text, and those of its recorded values that the job needs."""
    listed = example.get("rollouts")
    if not (isinstance(listed, list) and listed and all(isinstance(each, dict) for each in listed)):
        raise BadExample("missing field", "the example must have rollouts, as a list of objects")
    needs_rewards = needs_rewards or example_kind is ExampleKind.REWARDED
    if needs_rewards and any(each.get("reward") is None and not _is_abstention(each) for each in listed):
        raise BadExample("missing field", "a rollout has no reward")
    return [
        _episode(each, example_kind)
        if each.get("messages")
        else (text_of(each.get("text"), "a rollout's text"), _rollout(each, example_kind))
        for each in listed
    ]


def join_turns(messages: Sequence[Mapping[str, Any]]) -> tuple[tuple[dict[str, Any], ...], dict[str, Any]]:
    """An episode's messages without their values for each token, and those values of its trained turns end to end."""
    trained = [
        each
        for each in messages
        if each["role"] == "assistant" and not is_masked(to_turns(each, "a turn", role="assistant")[0])
    ]
    values = {}
    for name in ("token_ids", *OF_A_TURN):
        if parts := [each[name] for each in trained if each.get(name) is not None]:
            if len(parts) < len(trained):
                raise BadExample("ambiguous", f"only some of an episode's turns have {name}")
            if not all(
                isinstance(each[name], list) and len(each[name]) == len(each.get("token_ids") or ()) for each in trained
            ):
                raise BadExample("ambiguous", f"a turn's {name} need token_ids of the same length")
            values[name] = list(itertools.chain(*parts))
    bare = (
        {name: value for name, value in each.items() if name not in OF_A_TURN and value is not None}
        for each in messages
    )
    return tuple(bare), values


def _episode(fields: dict[str, Any], example_kind: ExampleKind) -> tuple[str, Trajectory]:
    """The last turn's text, and a trajectory whose episode has yet to be encoded."""
    messages = fields["messages"]
    if not (isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)):
        raise BadExample("wrong type", "a rollout's messages must be a list of objects, each with a role")
    if not messages[0]["role"] == messages[-1]["role"] == "assistant":
        raise BadExample(
            "wrong type", "a rollout's messages follow the prompt, and must begin and end with the assistant's"
        )
    if outside := [name for name in ("token_ids", *OF_A_TURN, "prompt_checksum") if fields.get(name) is not None]:
        advice = (
            "Give each assistant message its own. If they are only a note, pass --rename-columns rollouts.messages="
        )
        raise BadExample("ambiguous", f"a rollout has messages and {outside[0]}. {advice}")
    turns, values = join_turns(messages)
    for each in turns:
        _numbers(each, "token_ids", 1)
    own = {name: value for name, value in fields.items() if name not in ("messages", "observation")}
    rollout = _rollout(own | values, example_kind)
    if rollout.logprobs is None and rollout.top_logprobs is None:  # only those depend on their exact context
        turns = tuple({name: value for name, value in each.items() if name != "prompt_checksum"} for each in turns)
    text = fields.get("text") or text_in(to_turns(turns[-1], "a turn", role="assistant")[0])
    episode = Episode(turns, fields.get("observation") or None)
    return text_of(text, "a rollout's text"), dataclasses.replace(rollout, episode=episode)


def _rollout(fields: dict[str, Any], example_kind: ExampleKind) -> Trajectory:
    if (version := fields.get("format_version") or 1) not in (1, FORMAT_VERSION):
        raise BadExample(
            "unsupported", f"a rollout has format version {version}, and this release reads {FORMAT_VERSION}"
        )
    if (reason := fields.get("finish_reason") or "stop") not in list(FINISH_REASONS):
        raise BadExample(
            "wrong type", f"a rollout's finish_reason is {reason!r:.30}, not one of {', '.join(FINISH_REASONS)}"
        )
    unread.check_rollout(fields, is_imitated=example_kind is ExampleKind.CHOSEN, is_cut_off=FINISH_REASONS[reason])
    token_ids = _numbers(fields, "token_ids", 1)

    def per_token(name: str, axes: int) -> np.ndarray | None:
        values = _numbers(fields, name, axes)
        if values is not None and (token_ids is None or len(values) != len(token_ids)):
            raise BadExample("ambiguous", f"a rollout's {name} need token_ids of the same length")
        return values

    found: dict[str, Any] = {}
    reward = _numbers(fields, "reward", 0)
    if example_kind is ExampleKind.REWARDED:
        temperature = _numbers(fields, "temperature", 0)
        if temperature is not None and temperature <= 0:
            raise BadExample("wrong type", "a rollout's temperature must be above 0: a greedy response is not sampled")
        found = {"temperature": temperature and float(temperature), "logprobs": per_token("logprobs", 1)}
    if example_kind is ExampleKind.TEACHER_TOP_K:
        found = {name: per_token(name, 2) for name in ("top_token_ids", "top_logprobs")}
        _check_teacher_top_k(*found.values())
    if any(found.get(name) is not None for name in ("logprobs", "top_logprobs")):
        found["prompt_checksum"] = fields.get("prompt_checksum")
    return Trajectory(None if reward is None else float(reward), FINISH_REASONS[reason], token_ids=token_ids, **found)


def _is_abstention(fields: dict[str, Any]) -> bool:
    """Whether every reward function returned None for the rollout, or the judge failed on it."""
    parts = fields.get("rewards")
    if not (isinstance(parts, dict) and parts):
        return False
    return parts.get(JUDGE, 0) is None or all(each is None for each in parts.values())


def _check_teacher_top_k(ids: np.ndarray | None, logprobs: np.ndarray | None) -> None:
    if ids is None or logprobs is None:
        raise BadExample(
            "missing field", "a rollout has no top_token_ids and top_logprobs, and there is no --teacher-checkpoint"
        )
    has_repeats = (np.diff(np.sort(ids, axis=1)) == 0).any()
    if ids.shape != logprobs.shape or has_repeats or np.exp(logprobs).sum(1).max() > 1.02:
        raise BadExample("wrong type", "top_token_ids and top_logprobs must be distinct tokens and their log-probs")


def _numbers(fields: dict[str, Any], name: str, axes: int) -> np.ndarray | None:
    """The field `name` as a range-checked array with `axes` dimensions, or None if it is absent."""
    if (value := fields.get(name)) is None:
        return None
    are_ids = name.endswith("ids")
    try:
        array = np.array(value)
    except ValueError:  # it is ragged
        array = np.array(None)
    if array.ndim == axes and array.size and array.dtype.kind in ("i" if are_ids else "ifb"):
        lowest, highest = (0, 2**31 - 1) if are_ids else (-1e38, 1e-3 if "logprobs" in name else 1e38)
        if ((lowest <= array) & (array <= highest)).all():
            return array.astype(np.int32 if are_ids else np.float32 if axes else np.float64)
    kind = "token ids" if are_ids else "log-probs" if axes else "a finite number"
    if axes == 2:
        kind = f"equally long lists of {kind}"
    raise BadExample("wrong type", f"a rollout's {name} must be {kind}, not {value!r:.40}")


def prompt_checksum(sample: EncodedSample) -> int:
    """A checksum of the prompt's tokens, and of the sizes and times of its media."""
    return zlib.crc32(sample.prompt.tobytes() + repr(sample.grids + sample.time_steps).encode())
