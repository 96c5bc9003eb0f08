"""One episode: the model takes a turn, its calls are answered, and so on until it calls nothing or meets a limit."""

import contextlib
import copy
import dataclasses
import functools
import io
import math
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from megatron_mpo.data.batching.prefix_tree import items_of, tokens_of
from megatron_mpo.data.chat.tool_calls import CallParser
from megatron_mpo.data.chat.transcript import Transcript
from megatron_mpo.data.formats.rollouts import prompt_checksum
from megatron_mpo.data.formats.turns import turn
from megatron_mpo.data.limits import MEDIA_PER_EXAMPLE, BadExample
from megatron_mpo.data.media.decoding import decode_image, read_file
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.errors import UserError
from megatron_mpo.records import Episode, Message, Nuclei, Trajectory
from megatron_mpo.rollout import zoom
from megatron_mpo.rollout.prompts import PromptRequest, Prompts, seed_of
from megatron_mpo.rollout.rewards.functions import as_reward
from megatron_mpo.rollout.sampler import Outcome, Request
from megatron_mpo.rollout.tools import COLUMN, Caller, Environment, TimedOut, names_of
from megatron_mpo.rollout.trl_forms import row_of


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the episodes of one call to a sampler have in common."""

    prompts: Prompts
    parse: CallParser | None  # None if there are no tools
    max_tokens: int
    stop: threading.Event  # set when another episode has failed, or the job is stopping


class _Limit(Exception):
    """Its argument names the limit that ends the episode."""


class RunningEpisode:
    """After `begin`, its `request` and `go_on` take turns until it `has_ended`. Then close its `resources`."""

    def __init__(self, setting: Setting, request: PromptRequest, *, tree: int, number: int) -> None:
        assert setting.prompts.toolbox
        self._setting, self._prompts, self._toolbox = setting, setting.prompts, setting.prompts.toolbox
        self.prompt, self._tree, self._seed = request.prompt, tree, (request.seed, number)
        self._options, self._tokens_left, self._calls, self._failures = self._toolbox.options, setting.max_tokens, 0, 0
        self._messages: list[Message] = []  # up to its last turn
        self._results: list[Message] = []  # of that turn's calls. They count only once the model has read them
        self._turns: list[Trajectory] = []
        self._experts: list[np.ndarray] = []  # of each of its sequences
        self._last: Transcript  # before its last turn
        self._next: Transcript  # before the turn to come
        self._observation: list[dict[str, Any]] | None = None
        self._limit: str | None = None
        self.resources, self.has_ended = contextlib.ExitStack(), False
        self.environment: Environment | None = None
        self.fault: BadExample | None = None  # of its prompt

    def begin(self) -> None:
        kind = self._toolbox.kind_of(self.prompt.for_rewards)
        self.environment = self.resources.enter_context(self._toolbox.lease(kind))
        self._caller = self.resources.enter_context(contextlib.closing(Caller()))
        try:
            if self.environment:
                row = {name: value for name, value in row_of(self.prompt).items() if name != COLUMN or kind is None}
                self._observation = self._reset(self.environment, row)
            self._last = self._next = self._prompts.transcript(self.prompt, self._observation)
        except BadExample as fault:
            self.fault, self.has_ended = fault, True
        self._deadline = self._prompts.timeline.clock() + (self._options.episode_timeout or math.inf)

    def request(self) -> Request:
        most = min(self._tokens_left, self._options.max_turn_tokens or self._tokens_left)
        seed, coming = seed_of(*self._seed, len(self._turns)), self._next
        return Request(
            coming.history,
            coming.context,
            1,
            seed,
            max_tokens=most,
            tree=self._tree,
            placeholder_tokens=coming.for_server,
        )

    def go_on(self, outcome: Outcome) -> None:
        """Take the model's turn, and answer its calls unless the episode ends with it."""
        self.has_ended = True
        if isinstance(outcome, BadExample) and not self._turns:
            self.fault = outcome
        elif isinstance(outcome, BadExample):  # as when the episode has more images than a server takes
            self._limit = _announced("sampler", outcome)
        else:
            self._last = self._next
            message = self._message(outcome[0])
            self._note_experts(outcome[0])
            self._turns.append(dataclasses.replace(outcome[0], routed_experts=()))
            self._messages += [*self._results, message]
            try:
                self._answer(message, outcome[0])
            except _Limit as limit:
                (self._limit,) = limit.args

    def trajectory(self) -> Trajectory:
        turns = self._turns
        sequences = self._last.sequences(turns[-1].token_ids)
        logprobs = [each.sampler_logprobs for each in turns if each.sampler_logprobs is not None]
        return dataclasses.replace(
            turns[-1],
            token_ids=np.concatenate([np.asarray(each.token_ids) for each in turns]),
            sampler_logprobs=np.concatenate(logprobs) if logprobs else None,
            weight_version=turns[0].weight_version,
            weight_versions=_versions_by_token(turns),
            routed_experts=tuple(self._experts),
            nuclei=Nuclei.joined([each.nuclei for each in turns]),
            rewards=self._rewards(),
            episode=Episode(
                tuple(self._messages), self._observation, self._limit, self._calls, self._failures, sequences
            ),
        )

    def _note_experts(self, sampled: Trajectory) -> None:
        """A turn reports its whole context again. The earlier turns keep the experts that they were sampled with."""
        for rows in sampled.routed_experts:
            if len(self._experts) > len(self._last.closed):
                self._experts[-1] = np.concatenate([self._experts[-1], rows[len(self._experts[-1]) :]])
            else:
                self._experts.append(rows)

    def _reset(self, environment: Environment, row: dict[str, Any]) -> list[dict[str, Any]] | None:
        subject = f"{self.prompt.origin}: {environment.name}.reset"
        if (seen := environment.run(subject, functools.partial(environment.instance.reset, **row))) is None:
            return None
        try:
            return _parts([{"type": "text", "text": seen}] if isinstance(seen, str) else seen)
        except (TypeError, BadExample) as error:
            raise UserError(f"{subject} must return None, a string or content parts: {error}") from None

    def _rewards(self) -> dict[str, float | None] | None:
        if not ((environment := self.environment) and hasattr(environment.instance, "get_reward")):
            return None
        subject, was_spoiled = f"{self.prompt.origin}: {environment.name}.get_reward", environment.caller.is_spoiled
        try:
            return {environment.name: as_reward(environment.run(subject, environment.instance.get_reward), subject)}
        except UserError as error:
            if not was_spoiled:
                raise
            # The call that timed out may hold a lock, and a model must not be able to stop the job by that.
            warnings.warn(f"After a time-out, an episode has no reward of its environment's. {error}", stacklevel=1)
            return {environment.name: None}

    def _message(self, sampled: Trajectory) -> Message:
        context, tokens = self._last.context, np.asarray(sampled.token_ids).tolist()
        message = {"role": "assistant", "content": sampled.text}
        if (parse := self._setting.parse) and not sampled.truncated:
            opening = self._prompts.preprocessor.open_thought(context)
            message = parse(tokens, sampled.text, context=context.prompt.tolist(), opening=opening, tools=self._schemas)
        return message | {"token_ids": tokens, "prompt_checksum": prompt_checksum(context)}

    @property
    def _schemas(self) -> list[dict[str, Any]]:
        return self._last.history.template_options.get("tools", [])

    def _answer(self, message: Message, sampled: Trajectory) -> None:
        """Make the turn's calls and prepare the next turn, or raise `_Limit`."""
        tokens = np.asarray(sampled.token_ids)
        if sampled.truncated:
            raise _Limit("tokens" if len(tokens) == self._tokens_left else "turn_tokens")
        if not message.get("tool_calls"):
            return
        if np.isin(tokens, self._prompts.preprocessor.media.feature_ids).any():
            raise _Limit("image_token")  # the next request would take it for a placeholder
        if len(self._turns) == self._options.max_turns:
            raise _Limit("turns")
        results = self._call_all([call["function"] for call in message["tool_calls"]])
        coming = self._after(message, tokens, results)
        left = self._tokens_left - (self._size(coming, share=True) - self._size(self._last, share=True))
        if not self._prompts.options.share_prompt:  # each branch then has its own prompt, and must fit all the same
            left = int(
                min(left, self._prompts.longest + self._setting.max_tokens - self._size(coming, share=False) + 1)
            )
        if left <= 0:
            raise _Limit("tokens")
        media, most = len(coming.context.media), self._options.max_episode_images
        at_first = len(self.prompt.encoded.media) + sum(part["type"] == "image" for part in self._observation or ())
        if media > MEDIA_PER_EXAMPLE or (most is not None and media - at_first > most):
            raise _Limit("images")
        self._seconds_left()
        self._next, self._results, self._tokens_left, self.has_ended = coming, results, left, False

    def _after(self, message: Message, tokens: np.ndarray, results: list[Message]) -> Transcript:
        """A fault is the model's if the template cannot write its turn even before the plainest results."""
        (own,), _ = self.prompt.reader.later_turns(self.prompt.columns, [message])
        try:
            replies, media = self.prompt.reader.later_turns(self.prompt.columns, results)
            if self._prompts.preprocessor.chat.estimate_if_huge(replies, room=self._tokens_left):
                raise _Limit("tokens")
            return self._last.after(own, tokens, replies, media)
        except BadExample as fault:
            try:
                self._last.after(own, tokens, [each | turn("tool", "!") for each in results], ())
            except BadExample as own_fault:
                raise _Limit(_announced("template", own_fault)) from None
            raise UserError(f"{self.prompt.origin}: a tool's result cannot be shown to the model: {fault}.") from None

    def _size(self, transcript: Transcript, *, share: bool) -> int:
        """The tokens that the episode would take in a micro-batch, if its next turn were of one token."""
        example = transcript.sequences(np.zeros(1, np.int32))
        return tokens_of(items_of([example], self._prompts.preprocessor.media, completions=1, share=share))

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - self._prompts.timeline.clock()) <= 0 or self._setting.stop.is_set():
            raise _Limit("time")
        return seconds

    def _call_all(self, calls: list[dict[str, Any]]) -> list[Message]:
        """Whatever goes wrong in a tool is an observation, worded as TRL words it. A turn waits for one time-out."""
        results, has_timed_out = [], False
        for call in calls:
            seconds = min(self._options.tool_timeout, self._seconds_left())
            self._calls += 1
            try:
                if has_timed_out:
                    raise TimedOut("The call was not made, because the one before it took too long.")
                caller, tool = self._tool(call["name"])
                # The tool may change its arguments, and the message must stay.
                result = caller(functools.partial(tool, **copy.deepcopy(call["arguments"])), seconds)
                content: Any = _parts(result) if isinstance(result, list) else _text(result)
            except Exception as error:
                self._failures += 1
                content, has_timed_out = _text({"error": str(error)}), isinstance(error, TimedOut)
            results.append({"role": "tool", "name": call["name"], "content": content})
        return results

    def _tool(self, name: str) -> tuple[Caller, Callable[..., Any]]:
        if name not in names_of(self._schemas):
            raise ValueError(f"Tool {name} not found.")
        for tool in self._toolbox.functions:
            if tool.__name__ == name:
                return self._caller, tool
        if self.environment and (method := next((x for x in self.environment.tools if x.__name__ == name), None)):
            if self.environment.caller.is_spoiled:
                raise RuntimeError("The environment is still busy with a call that took too long.")
            return self.environment.caller, method
        return self._caller, functools.partial(zoom.zoom, self._prompts.preprocessor.media, self._last.context)


def _versions_by_token(turns: list[Trajectory]) -> np.ndarray | None:
    if len({each.weight_version for each in turns}) == 1 and all(each.weight_versions is None for each in turns):
        return None
    versions = (each.weight_version if each.weight_versions is None else each.weight_versions for each in turns)
    return np.concatenate(
        [np.full(len(np.asarray(x.token_ids)), own, np.int32) for x, own in zip(turns, versions, strict=True)]
    )  # type: ignore[arg-type]


def _announced(limit: str, fault: BadExample) -> str:
    warnings.warn(f"Some episodes end early, because the {limit} cannot take their next turn: {fault}.", stacklevel=1)
    return limit


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()


def _parts(result: Any) -> Any:
    """Content parts, with each image as a data URI. A list of anything else is a value, and becomes text."""
    if not isinstance(result, list):
        raise TypeError(f"it is of type {type(result).__name__}")
    if not result or not all(isinstance(part, dict) and part.get("type") in ("text", "image") for part in result):
        return [{"type": "text", "text": _text(result)}]
    return [
        {"type": "text", "text": _text(part["text"])} if part["type"] == "text" else _image_part(part["image"])
        for part in result
    ]


def _image_part(image: Any) -> dict[str, str]:
    if isinstance(image, Image.Image):
        (image if image.mode in ("1", "L", "P", "RGB", "RGBA") else image.convert("RGB")).save(
            file := io.BytesIO(), "PNG"
        )
        content = file.getvalue()
    else:
        content = read_file(image if isinstance(image, bytes) else os.fspath(image))
    decode_image(content)
    return {"type": "image", "image": data_uri(content, Image.MIME[str(Image.open(io.BytesIO(content)).format)])}
