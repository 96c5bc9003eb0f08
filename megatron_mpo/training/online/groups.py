"""A *group* is a prompt with the rollouts that were sampled for it. This module samples and rewards groups."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_mpo.data.cache.catalog import Problem
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, bad_examples_error
from megatron_mpo.data.limits import BadExample
from megatron_mpo.generation.generator import Outcome, Request, RolloutFields, Sampling
from megatron_mpo.generation.prompts import Prompt, read_prompt
from megatron_mpo.generation.rewards.weighted import Rewards
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.online.sampler import Sampler


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    rollouts: list[RolloutFields]  # as in a rollouts file
    seed: int  # of its samples, and of any draw among them

    @property
    def rewards(self) -> list[float]:
        return [rollout["reward"] for rollout in self.rollouts]


class GroupSampler:
    """Samples and rewards a group of rollouts for each prompt. All ranks make the same calls."""

    def __init__(self, context: TrainContext, sampler: Sampler, sampling: Sampling, *, group_size: int) -> None:
        self._context, self._sampler, self._sampling, self._group_size = context, sampler, sampling, group_size
        self._rewards = Rewards.of(context.config.cfg.generation)

    def submit(
        self, indices: Sequence[int], seeds: Sequence[int], on_skip: Callable[[Problem], None]
    ) -> Callable[[], list[Group]]:
        """Start to sample the catalog's examples `indices`. The result waits for the groups, and rewards them."""
        prompts = [prompt_at(self._context, index) for index in indices]
        requests = [
            Request(each.sample, each.encoded, self._group_size, seed)
            for each, seed in zip(prompts, seeds, strict=True)
        ]
        wait = self._sampler.submit(requests, self._sampling)

        def groups() -> list[Group]:
            sampled = wait()
            found = self._usable(prompts, sampled.outcomes, seeds, on_skip)
            return self._rewarded(found, {"weight_version": sampled.version})

        return groups

    def _usable(
        self, prompts: list[Prompt], outcomes: list[Outcome], seeds: Sequence[int], on_skip: Callable[[Problem], None]
    ) -> list[Group]:
        groups, problems = [], []
        for prompt, outcome, seed in zip(prompts, outcomes, seeds, strict=True):
            if isinstance(outcome, BadExample):
                problems.append(self._context.data.catalog.problem(prompt.index, outcome))
            else:
                groups.append(Group(prompt, outcome, seed))
        if problems and self._context.config.cfg.dataset.on_bad_row == "error":
            raise bad_examples_error(problems[:PROBLEMS_SHOWN], len(problems))
        for problem in problems:
            on_skip(problem)
        return groups

    def _rewarded(self, groups: list[Group], fields: RolloutFields) -> list[Group]:
        """One rank rewards each group, since a user's function may be slow, or answer differently each time."""
        world, own = self._context.world, []
        with world.sync_errors("Computing the rewards"):
            for group in groups[world.rank :: world.size]:
                own.append(group.prompt.scored(group.rollouts, self._rewards, self._sampling.temperature))
        return [
            Group(group.prompt, [rollout | fields for rollout in rollouts], group.seed)
            for group, rollouts in zip(groups, world.interleave(own), strict=True)
        ]


def prompt_at(context: TrainContext, index: int) -> Prompt:
    return read_prompt(context.data.catalog, index, context.config.cfg.dataset, context.preprocessor)


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """The means over some groups' rollouts, under TRL's keys."""
    if not (rollouts := [rollout for group in groups for rollout in group.rollouts]):
        return {}
    logprobs = [logprob for rollout in rollouts for logprob in rollout["logprobs"]]
    values = {
        "entropy": -statistics.fmean(logprobs),  # an unbiased estimate, since the tokens were sampled
        "completions/mean_length": len(logprobs) / len(rollouts),
        "completions/clipped_ratio": statistics.fmean(rollout["finish_reason"] == "length" for rollout in rollouts),
    }
    if "reward" in rollouts[0]:
        spreads = [statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0.0 for group in groups]
        values["reward"] = statistics.fmean(rollout["reward"] for rollout in rollouts)
        values["reward_std"] = statistics.fmean(spreads)
        values["frac_reward_zero_std"] = statistics.fmean(spread == 0 for spread in spreads)
        for name in rollouts[0]["rewards"]:
            values[f"rewards/{name}/mean"] = statistics.fmean(rollout["rewards"][name] for rollout in rollouts)
    return values
