"""A *group* is a prompt with the rollouts that were sampled for it. This module samples and rewards groups."""

import collections
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, bad_examples_error
from megatron_mpo.data.limits import BadExample
from megatron_mpo.generation.generator import Request, RolloutFields, Sampling
from megatron_mpo.generation.prompts import RolloutPrompt, read_prompt
from megatron_mpo.generation.rewards.weighted import Rewards
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.online.sampler import Sampler


@dataclass(frozen=True)
class Group:
    prompt: RolloutPrompt
    rollouts: list[RolloutFields]  # as in a rollouts file
    seed: int  # of its samples, and of any draw among them

    @property
    def rewards(self) -> list[float]:
        """The rollouts' rewards, leaving out any rollout for which every function returned None."""
        return [rollout["reward"] for rollout in self.rollouts if rollout["reward"] is not None]


class GroupSampler:
    """Samples and rewards a group of rollouts for each prompt. All ranks make the same calls."""

    def __init__(self, context: TrainContext, sampler: Sampler, sampling: Sampling, *, group_size: int) -> None:
        self._context, self._sampler, self._sampling, self._group_size = context, sampler, sampling, group_size
        self._rewards = Rewards.of(context.config.cfg)

    def submit(
        self, indices: Sequence[int], seeds: Sequence[int], on_skip: Callable[[SkippedExample], None]
    ) -> Callable[[], list[Group]]:
        """Start to sample the catalog's examples `indices`. The result waits for the groups, and rewards them."""
        prompts = self._readable(indices, on_skip)
        requests = [Request(each.sample, each.encoded, self._group_size, seeds[n]) for n, each in prompts.items()]
        wait = self._sampler.submit(requests, self._sampling)

        def groups() -> list[Group]:
            sampled, found, faults = wait(), [], []
            for prompt, request, outcome in zip(prompts.values(), requests, sampled.outcomes, strict=True):
                if isinstance(outcome, BadExample):
                    faults.append((prompt.index, outcome))
                else:
                    found.append(Group(prompt, outcome, request.seed))
            self._skip(faults, on_skip)
            return self._rewarded(found, {"weight_version": sampled.version})

        return groups

    def _readable(self, indices: Sequence[int], on_skip: Callable[[SkippedExample], None]) -> dict[int, RolloutPrompt]:
        """The prompts that all ranks can read and reward, by their place in `indices`. Reading may open media."""
        prompts, own = {}, {}
        for place, index in enumerate(indices):
            try:
                prompts[place] = prompt_at(self._context, index)
                self._rewards.check(prompts[place].for_rewards)
            except BadExample as fault:
                own[place] = fault
        faults = {place: fault for of_rank in self._context.world.all_gather(own) for place, fault in of_rank.items()}
        self._skip([(indices[place], fault) for place, fault in faults.items()], on_skip)
        return {place: prompt for place, prompt in prompts.items() if place not in faults}

    def _skip(self, faults: list[tuple[int, BadExample]], on_skip: Callable[[SkippedExample], None]) -> None:
        """Apply --on-bad-row to faults, each with its example's index in the catalog."""
        problems = [self._context.data.catalog.problem(index, fault) for index, fault in faults]
        if problems and self._context.config.cfg.dataset.on_bad_row == "error":
            raise bad_examples_error(problems[:PROBLEMS_SHOWN], len(problems))
        for problem in problems:
            on_skip(problem)

    def _rewarded(self, groups: list[Group], fields: RolloutFields) -> list[Group]:
        """One rank rewards each group, since a user's function may be slow, or answer differently each time."""
        world, own = self._context.world, []
        with world.interruptible("Computing the rewards"):
            for group in groups[world.rank :: world.size]:
                own.append(group.prompt.scored(group.rollouts, self._rewards, self._sampling.temperature))
        return [
            Group(group.prompt, [rollout | fields for rollout in rollouts], group.seed)
            for group, rollouts in zip(groups, world.interleave(own), strict=True)
        ]


def prompt_at(context: TrainContext, index: int) -> RolloutPrompt:
    """The prompt of the catalog's example `index`. In online distillation it holds any that the teacher has too."""
    cfg = context.config.cfg
    prompt = read_prompt(context.data.catalog, index, cfg.dataset, context.preprocessor)
    if cfg.online.on_policy and context.config.teacher and (theirs := prompt.reader.teachers_prompt(prompt.columns)):
        return replace(prompt, encoded=replace(prompt.encoded, teacher=context.preprocessor(theirs)))
    return prompt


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
        values |= known_means(map(reward_metrics, rollouts))
        values["reward_std"] = statistics.fmean(spreads)
        values["frac_reward_zero_std"] = statistics.fmean(spread == 0 for spread in spreads)
    return values


def reward_metrics(rollout: RolloutFields) -> dict[str, float]:
    """A rollout's reward and its parts, under the keys of their means. One that is None is left out."""
    parts = {f"rewards/{name}/mean": value for name, value in rollout["rewards"].items()}
    return {key: value for key, value in {"reward": rollout["reward"], **parts}.items() if value is not None}


def known_means(records: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each key, over the records that have it."""
    columns = collections.defaultdict(list)
    for record in records:
        for key, value in record.items():
            columns[key].append(value)
    return {key: statistics.fmean(values) for key, values in columns.items()}
