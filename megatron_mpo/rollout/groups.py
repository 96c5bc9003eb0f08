"""A *group* is a prompt with its trajectories. Reward groups, pair and measure them, and write them to files."""

import collections
import itertools
import json
import math
import os
import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.config.user_code import JUDGE
from megatron_mpo.data.chat.transcript import for_template
from megatron_mpo.data.formats.rollouts import FORMAT_VERSION, OF_A_TURN, join_turns, prompt_checksum
from megatron_mpo.records import Episode, MetricSums, Trajectory
from megatron_mpo.rollout.prompts import Prompts, RolloutPrompt
from megatron_mpo.rollout.trl_forms import group_of, observation_of

LENGTH = "completions/mean_length"
_FIELDS = {"text": "text", "token_ids": "token_ids", "logprobs": "sampler_logprobs", "finish_reason": "truncated"}
_FIELDS |= {name: name for name in ("temperature", "prompt_checksum", "reward", "rewards", "weight_version")}
_FIELDS |= {"top_token_ids": "top_token_ids", "top_logprobs": "top_logprobs", "old_logprobs": "logprobs"}
_FIELDS |= {name: name for name in ("extra", "weight_versions", "advantage")}
"""Each field of a stored rollout, with the field of `Trajectory` that holds it."""
_OF_AN_EPISODE = {"observation": "observation", "limit": "limit", "num_calls": "calls", "num_failures": "failures"}


@dataclass(frozen=True)
class TrajectoryGroup:
    prompt: RolloutPrompt
    trajectories: list[Trajectory]
    seed: int  # of its samples, and of any draw among them

    @property
    def rewards(self) -> list[float]:
        """The trajectories' rewards, leaving out any for which every function returned None."""
        return [each.reward for each in self.trajectories if each.reward is not None]

    def rewarded(self, prompts: Prompts, temperature: float) -> "TrajectoryGroup":
        """The group as it was sampled, with its rewards and with what its log-probs are conditioned on."""
        prompt, step = self.prompt, max((each.weight_version or 0 for each in self.trajectories), default=0)
        whole = prompt_checksum(prompt.encoded)  # each turn of an episode has its own
        complete = [
            replace(each, temperature=temperature, prompt_checksum=None if each.episode else whole)
            for each in prompts.rewards.complete(group_of(prompts, prompt, self.trajectories, step))
        ]
        return replace(self, trajectories=complete)

    def line(self, folder: Path, options: DatasetConfig) -> dict[str, Any]:
        """Its line in a rollouts file in `folder`. A file's log-probs are from before top-p, so it gets no others."""
        own = (
            replace(each, sampler_logprobs=None, logprobs=None) if each.nuclei else each for each in self.trajectories
        )
        return self.columns_in(folder, options) | {"rollouts": list(map(to_fields, own))}

    def columns_in(self, folder: Path, options: DatasetConfig) -> dict[str, Any]:
        """The example's columns for a file in `folder`, with a `media_root` if its media need one to be found."""
        prompt = self.prompt
        root = prompt.reader.media.of_example(prompt.columns).root.resolve()
        # Where --media-root is given, it may be given again for this file, and must then change nothing.
        path = str(root) if options.media_root else os.path.relpath(root, folder.resolve())
        has_media = bool(prompt.encoded.media or prompt.columns.keys() & {"teacher_prompt", "teacher_images"})
        sequences = (each for own in self.trajectories if own.episode for each in own.episode.sequences)
        has_media = has_media or any(isinstance(media.files[0], str) for each in sequences for media in each.media)
        column: dict[str, Any] = (
            {"media_root": path} if has_media and (path != "." or "media_root" in prompt.columns) else {}
        )
        return prompt.original | column | ({"tools": prompt.tools} if prompt.tools else {})


def to_fields(trajectory: Trajectory) -> dict[str, Any]:
    """A sampled trajectory, as a rollouts file holds it."""
    fields: dict[str, Any] = {name: getattr(trajectory, field) for name, field in _FIELDS.items()}
    fields |= {"finish_reason": "length" if trajectory.truncated else "stop", "extra": trajectory.extra or None}
    fields = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in fields.items()
        if value is not None or (name == "reward" and trajectory.rewards)
    }
    if not (episode := trajectory.episode):
        return fields
    waiting = {name: iter(fields.pop(name)) for name in ("token_ids", *OF_A_TURN) if name in fields}
    messages = [
        each | {name: list(itertools.islice(values, len(each["token_ids"]))) for name, values in waiting.items()}
        if "token_ids" in each
        else each
        for each in episode.messages
    ]
    own = {name: value for name, field in _OF_AN_EPISODE.items() if (value := getattr(episode, field)) is not None}
    return {"format_version": FORMAT_VERSION, **fields, **own, "messages": messages}


def from_fields(fields: Mapping[str, Any]) -> Trajectory:
    """The inverse of `to_fields`, for what a run has written itself. `data/formats/` checks a user's file.

    An episode comes without its sequences.
    """
    episode = None
    if "messages" in fields:
        messages, per_token = join_turns(fields["messages"])
        episode = Episode(messages, **{field: fields.get(name) for name, field in _OF_AN_EPISODE.items()})  # type: ignore[arg-type]
        fields = {name: value for name, value in fields.items() if name in _FIELDS} | per_token
    values = {_FIELDS[name]: np.array(value) if isinstance(value, list) else value for name, value in fields.items()}
    values |= {"token_ids": np.array(fields["token_ids"], np.int32), "truncated": fields["finish_reason"] == "length"}
    return Trajectory(**values, episode=episode)  # type: ignore[arg-type]


def completion_of(trajectory: Trajectory) -> str | list[dict[str, Any]]:
    """What a file of pairs holds of a trajectory: its text, or an episode's messages without their tokens."""
    return list(map(for_template, trajectory.episode.messages)) if trajectory.episode else trajectory.text


def whole_responses(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    """The distinct responses that can be in a pair. A cut-off one cannot, since a pair also trains its ending."""
    whole = (each for each in trajectories if (each.episode or each.text.strip()) and not each.truncated)
    return list({json.dumps([observation_of(each), completion_of(each)]): each for each in whole}.values())


def ranked_pairs(trajectories: Iterable[Trajectory], most: int, rng: random.Random) -> list[tuple[Trajectory, ...]]:
    """Draw up to `most` of the pairs of a response with one of a lower reward. One without a reward is in none.

    Two episodes are a pair only if their environment began them alike, or they would answer different prompts.
    """
    scored = [(each.reward, each) for each in whole_responses(trajectories) if each.reward is not None]
    candidates = [
        (one, other)
        for (high, one), (low, other) in itertools.permutations(scored, 2)
        if high > low and observation_of(one) == observation_of(other)
    ]
    return list(rng.sample(candidates, min(len(candidates), most)))


def group_sums(group: TrajectoryGroup) -> MetricSums:
    """A group's part of the means over a round's trajectories, under TRL's keys."""
    trajectories = group.trajectories
    logprobs = np.concatenate([each.sampler_logprobs for each in trajectories if each.sampler_logprobs is not None])
    pairs: dict[str, tuple[float, float]] = {
        "entropy": (-math.fsum(logprobs), len(logprobs)),  # an unbiased estimate, since the tokens were sampled
        LENGTH: (len(logprobs), len(trajectories)),
        "completions/clipped_ratio": (sum(each.truncated for each in trajectories), len(trajectories)),
    }
    episodes = [each.episode for each in trajectories if each.episode]
    for name, mean in episode_metrics(episodes).items():
        count = sum(each.calls for each in episodes) if name == "tools/failure_frequency" else len(episodes)
        pairs[name] = mean * count, count
    parts = [MetricSums(*({name: pair[n] for name, pair in pairs.items()} for n in (0, 1)))]
    if any(each.rewards for each in trajectories):
        spread = statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0.0
        records = [*map(reward_metrics, trajectories), {"reward_std": spread, "frac_reward_zero_std": spread == 0}]
        parts += [MetricSums(record, dict.fromkeys(record, 1)) for record in records]
    return MetricSums.of(parts)


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    calls = sum(each.calls for each in episodes)
    turns = (sum(message["role"] == "assistant" for message in each.messages) for each in episodes)
    return {
        "tools/call_frequency": calls / len(episodes),
        "tools/failure_frequency": sum(each.failures for each in episodes) / max(1, calls),
        "episodes/mean_turns": statistics.fmean(turns),
        "episodes/ended_by_limit": statistics.fmean(each.limit is not None for each in episodes),
    }


def reward_metrics(trajectory: Trajectory) -> dict[str, float]:
    """A trajectory's reward and its parts, under the keys of their means. One that is None is left out."""
    values = trajectory.rewards or {}
    parts = {f"rewards/{name}/mean": value for name, value in values.items()} | trajectory.metrics
    if JUDGE in values:
        parts["judge/failure_frequency"] = float(values[JUDGE] is None)
    return {key: value for key, value in {"reward": trajectory.reward, **parts}.items() if value is not None}


def known_means(records: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each key, over the records that have it."""
    columns = collections.defaultdict(list)
    for record in records:
        for key, value in record.items():
            columns[key].append(value)
    return {key: statistics.fmean(values) for key, values in columns.items()}
