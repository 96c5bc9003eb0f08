"""A *group* is a prompt with its trajectories. Sample groups, reward them, pair them, and write them to files."""

import collections
import itertools
import os
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.batch_source import OnSkip
from megatron_mpo.data.formats.rollouts import prompt_checksum
from megatron_mpo.data.limits import BadExample
from megatron_mpo.parallel.world import World
from megatron_mpo.records import Trajectory
from megatron_mpo.rollout.prompts import Prompts, RolloutPrompt
from megatron_mpo.rollout.rewards.weighted import Rewards
from megatron_mpo.rollout.sampler import Sampler, Sampling

_FIELDS = {"text": "text", "token_ids": "token_ids", "logprobs": "sampler_logprobs", "finish_reason": "truncated"}
_FIELDS |= {name: name for name in ("temperature", "prompt_checksum", "reward", "rewards", "weight_version")}
_FIELDS |= {"top_token_ids": "top_token_ids", "top_logprobs": "top_logprobs", "old_logprobs": "logprobs"}
"""Each field of a stored rollout, with the field of `Trajectory` that holds it."""


@dataclass(frozen=True)
class TrajectoryGroup:
    prompt: RolloutPrompt
    trajectories: list[Trajectory]
    seed: int  # of its samples, and of any draw among them

    @property
    def rewards(self) -> list[float]:
        """The trajectories' rewards, leaving out any for which every function returned None."""
        return [each.reward for each in self.trajectories if each.reward is not None]

    def rewarded(self, rewards: Rewards, temperature: float) -> "TrajectoryGroup":
        """The group as it was sampled, with its rewards and with what its log-probs are conditioned on."""
        prompt, checksum = self.prompt, prompt_checksum(self.prompt.encoded)
        scored = (
            rewards(each, prompt.for_rewards, prompt.origin, opening=prompt.opening) for each in self.trajectories
        )
        complete = [replace(each, temperature=temperature, prompt_checksum=checksum) for each in scored]
        return replace(self, trajectories=complete)

    def line(self, folder: Path, options: DatasetConfig) -> dict[str, Any]:
        """Its line in a rollouts file in `folder`, with a `media_root` column if its media need one to be found."""
        prompt = self.prompt
        root = prompt.reader.media.of_example(prompt.columns).root.resolve()
        # Where --media-root is given, it may be given again for this file, and must then change nothing.
        path = str(root) if options.media_root else os.path.relpath(root, folder.resolve())
        has_media = prompt.encoded.media or prompt.columns.keys() & {"teacher_prompt", "teacher_images"}
        column = {"media_root": path} if has_media and (path != "." or "media_root" in prompt.columns) else {}
        return prompt.original | column | {"rollouts": list(map(to_fields, self.trajectories))}


def to_fields(trajectory: Trajectory) -> dict[str, Any]:
    """A sampled trajectory, as a rollouts file holds it."""
    fields: dict[str, Any] = {name: getattr(trajectory, field) for name, field in _FIELDS.items()}
    fields["finish_reason"] = "length" if trajectory.truncated else "stop"
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in fields.items()
        if value is not None or (name == "reward" and trajectory.rewards)
    }


def from_fields(fields: Mapping[str, Any]) -> Trajectory:
    """The inverse of `to_fields`, for what a run has written itself. `data/formats/` checks a user's file."""
    values = {_FIELDS[name]: np.array(value) if isinstance(value, list) else value for name, value in fields.items()}
    values |= {"token_ids": np.array(fields["token_ids"], np.int32), "truncated": fields["finish_reason"] == "length"}
    return Trajectory(**values)  # type: ignore[arg-type]


def whole_responses(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    """One for each distinct text that can be in a pair. A cut-off one cannot, since a pair also trains its ending."""
    return list({each.text: each for each in trajectories if each.text.strip() and not each.truncated}.values())


def ranked_pairs(trajectories: Iterable[Trajectory], most: int, rng: random.Random) -> list[tuple[Trajectory, ...]]:
    """Draw up to `most` of the pairs of a response with one of a lower reward. One without a reward is in none."""
    scored = [(each.reward, each) for each in whole_responses(trajectories) if each.reward is not None]
    candidates = [(one, other) for (high, one), (low, other) in itertools.permutations(scored, 2) if high > low]
    return list(rng.sample(candidates, min(len(candidates), most)))


@dataclass(frozen=True)
class GroupSampler:
    """Samples and rewards a group for each prompt. All ranks make the same calls."""

    prompts: Prompts
    sampler: Sampler
    world: World
    sampling: Sampling
    group_size: int = 1

    def submit(
        self, indices: Sequence[int], seeds: Sequence[int], on_skip: OnSkip, version: int
    ) -> Callable[[int], list[TrajectoryGroup]]:
        """Start to sample the catalog's examples `indices`, as `Sampler.submit` does. The result also rewards them."""
        prompts = self._readable(indices, on_skip)
        requests = [prompt.request(self.group_size, seeds[place]) for place, prompt in prompts.items()]
        wait = self.sampler.submit(requests, self.sampling, version)

        def groups(version: int) -> list[TrajectoryGroup]:
            sampled, found, faults = wait(version), [], []
            for prompt, request, outcome in zip(prompts.values(), requests, sampled.outcomes, strict=True):
                if isinstance(outcome, BadExample):
                    faults.append((prompt.index, outcome))
                else:
                    trajectories = [replace(each, weight_version=sampled.version) for each in outcome]
                    found.append(TrajectoryGroup(prompt, trajectories, request.seed))
            for skipped in self.prompts.skip(faults):
                on_skip(skipped)
            return self._rewarded(found)

        return groups

    def _readable(self, indices: Sequence[int], on_skip: OnSkip) -> dict[int, RolloutPrompt]:
        """The prompts that all ranks can read and reward, by their place in `indices`."""
        prompts, own = {}, {}
        for place, index in enumerate(indices):
            try:
                prompts[place] = self.prompts.to_sample(index)
            except BadExample as fault:
                own[place] = fault
        faults = {place: fault for of_rank in self.world.all_gather(own) for place, fault in of_rank.items()}
        for skipped in self.prompts.skip((indices[place], fault) for place, fault in faults.items()):
            on_skip(skipped)
        return {place: prompt for place, prompt in prompts.items() if place not in faults}

    def _rewarded(self, groups: list[TrajectoryGroup]) -> list[TrajectoryGroup]:
        """One rank rewards each group, since a user's function may be slow, or answer differently each time."""
        world, own = self.world, []
        with world.interruptible("Computing the rewards"):
            for group in groups[world.rank :: world.size]:
                own.append(group.rewarded(self.prompts.rewards, self.sampling.temperature).trajectories)
        return [replace(group, trajectories=each) for group, each in zip(groups, world.interleave(own), strict=True)]


def group_metrics(groups: Sequence[TrajectoryGroup]) -> dict[str, float]:
    """The means over some groups' trajectories, under TRL's keys."""
    if not (trajectories := [each for group in groups for each in group.trajectories]):
        return {}
    logprobs = np.concatenate([each.sampler_logprobs for each in trajectories if each.sampler_logprobs is not None])
    values = {
        "entropy": -statistics.fmean(logprobs),  # an unbiased estimate, since the tokens were sampled
        "completions/mean_length": len(logprobs) / len(trajectories),
        "completions/clipped_ratio": statistics.fmean(each.truncated for each in trajectories),
    }
    if trajectories[0].rewards:
        spreads = [statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0.0 for group in groups]
        values |= known_means(map(reward_metrics, trajectories))
        values["reward_std"] = statistics.fmean(spreads)
        values["frac_reward_zero_std"] = statistics.fmean(spread == 0 for spread in spreads)
    return values


def reward_metrics(trajectory: Trajectory) -> dict[str, float]:
    """A trajectory's reward and its parts, under the keys of their means. One that is None is left out."""
    parts = {f"rewards/{name}/mean": value for name, value in (trajectory.rewards or {}).items()}
    return {key: value for key, value in {"reward": trajectory.reward, **parts}.items() if value is not None}


def known_means(records: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each key, over the records that have it."""
    columns = collections.defaultdict(list)
    for record in records:
        for key, value in record.items():
            columns[key].append(value)
    return {key: statistics.fmean(values) for key, values in columns.items()}
