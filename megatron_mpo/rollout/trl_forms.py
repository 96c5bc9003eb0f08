"""Give a user's environments and rewards their arguments as TRL does: with messages, and with images as PIL's."""

import copy
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from megatron_mpo.data.chat.spans import cut, joined, text_span
from megatron_mpo.data.chat.transcript import for_template, turns_of
from megatron_mpo.data.formats.turns import media_count, text_in
from megatron_mpo.data.media.decoding import decode_image
from megatron_mpo.data.media.processor import MediaProcessor, expand_prompt
from megatron_mpo.records import Message, Trajectory
from megatron_mpo.rollout.prompts import Prompts, RolloutPrompt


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


def with_batched_rewards(
    prompts: Prompts, prompt: RolloutPrompt, group: list[Trajectory], environments: list[Any] | None = None
) -> list[Trajectory]:
    """Add the values of the rewards that take lists: given `environments`, of those that read them, and else of all."""

    def arguments() -> dict[str, list[Any]]:
        observations = [json.dumps(each.episode and each.episode.observation) for each in group]
        rows = list(map(functools.cache(lambda text: row_of(prompt, json.loads(text))), observations))
        lists = {"prompts" if name == "prompt" else name: [row[name] for row in rows] for name in rows[0]}
        lists["completions"] = [_completion(prompt, each) for each in group]
        lists["completion_ids"] = [_completion_ids(each, prompts.preprocessor.media) for each in group]
        return lists | ({"environments": environments} if environments else {})

    return prompts.rewards.of_group(group, arguments, prompt.origin, of_environments=bool(environments))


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
