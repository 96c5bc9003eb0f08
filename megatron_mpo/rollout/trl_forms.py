"""Give a user's environments and rewards their arguments as TRL does: with messages, and with images as PIL's."""

import copy
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import transformers

from megatron_mpo.data.chat.spans import cut, joined, text_span
from megatron_mpo.data.chat.transcript import for_template, turns_of
from megatron_mpo.data.formats.turns import media_count, text_in
from megatron_mpo.data.media.decoding import decode_image
from megatron_mpo.data.media.processor import MediaProcessor, expand_prompt
from megatron_mpo.records import Media, Message, Trajectory
from megatron_mpo.rollout.prompts import Prompts, RolloutPrompt
from megatron_mpo.rollout.rewards.functions import in_range
from megatron_mpo.rollout.rewards.inputs import Group, Response


def row_of(prompt: RolloutPrompt, observation: Any = None) -> dict[str, Any]:
    """The example's columns, always with a `prompt`."""
    sample, row = (
        prompt.reader.with_observation(prompt.columns, prompt.sample, observation),
        copy.deepcopy(prompt.for_rewards),
    )
    images = [decode_image(each.files[0]) for each in sample.media if each.kind == "image"]
    own = images[: sum(each.kind == "image" for each in prompt.sample.media)]
    for name in row.keys() & {"image", "images"} if own else ():
        row[name] = own if isinstance(row[name], list) or len(own) > 1 else own[0]
    return row | {"prompt": sample.prompt if isinstance(sample.prompt, str) else _with_images(sample.prompt, images)}


def group_of(
    prompts: Prompts, prompt: RolloutPrompt, trajectories: list[Trajectory], step: int, environments: Any = None
) -> Group:
    """What the rewards see of a prompt's trajectories, which the weights of `step` have sampled."""
    source = prompts.catalog.source_of(prompt.index).name
    row_with = functools.cache(lambda observation: row_of(prompt, json.loads(observation)))

    def row(trajectory: Trajectory) -> dict[str, Any]:
        return row_with(json.dumps(observation_of(trajectory)))

    def messages(trajectory: Trajectory) -> list[Message]:
        asked, answer = row(trajectory)["prompt"], _completion(prompt, trajectory)
        if isinstance(answer, str):
            return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        return [*copy.deepcopy(asked), *answer]

    def response(each: Trajectory) -> Response:
        details: dict[str, Callable[[], Any]] = {
            "messages": lambda: messages(each),
            "images": lambda: _images_in(messages(each)),
            "finish_reason": lambda: "length" if each.truncated else "stop",
            "source": lambda: source,
            "token_ids": lambda: _completion_ids(each, prompts.preprocessor.media),
        }
        # An episode's last turn has a context of its own.
        opening = prompts.preprocessor.open_thought(each.episode.sequences[-1]) if each.episode else prompt.opening
        seen = prompt.reader.with_observation(prompt.columns, prompt.sample, observation_of(each))

        def earlier_turns() -> tuple[tuple[Message, ...], tuple[Media, ...]]:
            if not each.episode:
                return (), ()
            turns, media = prompt.reader.later_turns(prompt.columns, each.episode.messages)
            return tuple(map(for_template, turns[:-1])), media

        return Response(each.text, prompt.for_rewards, opening, each.truncated, seen, details, earlier_turns)

    def keywords() -> dict[str, Any]:
        rows = list(map(row, trajectories))
        lists = {name: [each.details[name]() for each in responses] for name in ("finish_reason", "source")}
        lists |= {"prompts" if name == "prompt" else name: [each[name] for each in rows] for name in rows[0]}
        lists["completions"] = [_completion(prompt, each) for each in trajectories]
        lists["completion_ids"] = [each.details["token_ids"]() for each in responses]
        return (
            lists
            | _trainers_parts(trajectories, step, prompts.steps)
            | ({"environments": environments} if environments else {})
        )

    responses = list(map(response, trajectories))
    return Group(trajectories, responses, prompt.origin, keywords)


def observation_of(trajectory: Trajectory) -> list[dict[str, Any]] | None:
    return trajectory.episode.observation if trajectory.episode else None


def _trainers_parts(trajectories: list[Trajectory], step: int, steps: int) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        for each in trajectories:
            each.metrics[f"rewards/logged/{name}"] = in_range(float(value), f"the metric {name}")

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for each, value in zip(trajectories, values, strict=True):
            each.extra[column] = json.loads(json.dumps(value, default=str))

    state = transformers.TrainerState(global_step=step, max_steps=steps)
    return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}


def _images_in(messages: Sequence[Message]) -> list[Any]:
    parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
    return [part["image"] for part in parts if part["type"] == "image"]


def _completion(prompt: RolloutPrompt, trajectory: Trajectory) -> str | list[Message]:
    if trajectory.episode:
        turns, media = prompt.reader.later_turns(prompt.columns, trajectory.episode.messages)
        return _with_images(list(map(for_template, turns)), (decode_image(each.files[0]) for each in media))
    return (
        trajectory.text
        if isinstance(prompt.sample.prompt, str)
        else [{"role": "assistant", "content": trajectory.text}]
    )


def _completion_ids(trajectory: Trajectory, processor: MediaProcessor) -> list[int] | None:
    """An episode's include those of its tools' results."""
    if not trajectory.episode:
        return None if trajectory.token_ids is None else trajectory.token_ids.tolist()
    ids = []
    for sequence in trajectory.episode.sequences:
        (context, _), whole = next(turns_of(sequence)), joined(sequence, text_span(sequence.responses[0]))
        ids += expand_prompt(cut(whole, len(context.prompt), len(whole.prompt)), processor).tokens.tolist()
    return ids


def _with_images(turns: Sequence[Message], images: Iterable[Any]) -> list[Message]:
    """The turns with each image in its part. Text alone is a string."""
    waiting = iter(images)

    def content(turn: Message) -> Any:
        parts = [part | {"image": next(waiting)} if part["type"] == "image" else dict(part) for part in turn["content"]]
        return parts if media_count([turn]) else text_in(turn)

    return [each | {"content": content(each)} for each in turns]
