"""Sample and reward groups on a job's ranks. A group stays on one rank, its *holder*, and the others get a summary."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from megatron_mpo.data.batch_source import OnSkip
from megatron_mpo.data.limits import BadExample
from megatron_mpo.parallel.world import World
from megatron_mpo.rollout.groups import TrajectoryGroup
from megatron_mpo.rollout.play import play_of
from megatron_mpo.rollout.prompts import Prompts, RolloutPrompt
from megatron_mpo.rollout.sampler import Play, Sampler, Sampling

T = TypeVar("T")


class Draw(NamedTuple):
    index: int  # type: ignore[assignment]  # of the prompt, in the catalog
    seed: int


@dataclass(frozen=True, slots=True)
class Finished(Generic[T]):
    number: int  # among the draws, in the order in which they were submitted
    draw: Draw
    holder: int
    summary: T
    group: TrajectoryGroup | None  # on its holder


class GroupSampler:
    """All ranks make the same calls, within the sampler's `holding`."""

    def __init__(
        self, prompts: Prompts, sampler: Sampler, world: World, sampling: Sampling, group_size: int = 1
    ) -> None:
        self.prompts, self.sampler, self.world, self.sampling, self._size = (
            prompts,
            sampler,
            world,
            sampling,
            group_size,
        )
        self.running: dict[int, tuple[Draw, int]] = {}  # by its number, each draw that is under way, and its holder
        self._own: dict[int, tuple[int, RolloutPrompt]] = {}  # by the sampler's ticket, this rank's with their numbers
        self._numbers = itertools.count()

    @functools.cached_property
    def _play(self) -> Play:
        return play_of(self.prompts)

    def submit(self, draws: Sequence[Draw], on_skip: OnSkip, version: int) -> None:
        """Start to sample a group for each draw, on the rank that has the fewest."""
        loads, prompts, faults = collections.Counter(holder for _, holder in self.running.values()), {}, {}
        with self.world.sync_errors("Reading the prompts"):
            for draw in draws:
                holder, number = min(self.sampler.ranks, key=loads.__getitem__), next(self._numbers)
                self.running[number], loads[holder] = (draw, holder), loads[holder] + 1
                try:
                    if holder == self.world.rank:
                        prompts[number] = self.prompts.to_sample(draw.index)
                except BadExample as fault:
                    faults[number] = fault
            requests = [each.request(self._size, self.running[n][0].seed, version) for n, each in prompts.items()]
        self._skip(self.world.all_gather(faults), on_skip)
        self._own |= zip(self.sampler.submit(requests, self.sampling, self._play), prompts.items(), strict=True)

    def collect(
        self, summarize: Callable[[TrajectoryGroup], T], on_skip: OnSkip, *, for_all: bool
    ) -> list[Finished[T]]:
        """The groups that have ended, in the order of their draws. It waits for all, or else a short while for one."""
        found = self._poll(summarize, on_skip, for_all=for_all)
        while for_all and self.running:
            found += self._poll(summarize, on_skip, for_all=True)
        return sorted(found, key=lambda each: each.number)

    def _poll(self, summarize: Callable[[TrajectoryGroup], T], on_skip: OnSkip, *, for_all: bool) -> list[Finished[T]]:
        outcomes, groups, faults = self.sampler.poll(list(self._own), for_all=for_all), {}, {}
        with self.world.interruptible("Computing the rewards"), self.prompts.timeline.doing("rewards"):
            for ticket, outcome in outcomes.items():
                number, prompt = self._own.pop(ticket)
                if isinstance(outcome, BadExample):
                    faults[number] = outcome
                else:
                    group = TrajectoryGroup(prompt, outcome, self.running[number][0].seed)
                    groups[number] = group.rewarded(self.prompts, self.sampling.temperature)
            own = {number: summarize(group) for number, group in groups.items()}
        summaries, all_faults = zip(*self.world.all_gather((own, faults)), strict=True)
        self._skip(all_faults, on_skip)
        pairs = (pair for of_rank in summaries for pair in of_rank.items())
        return [Finished(number, *self.running.pop(number), each, groups.get(number)) for number, each in pairs]

    def _skip(self, by_rank: Sequence[dict[int, BadExample]], on_skip: OnSkip) -> None:
        faults = dict(collections.ChainMap(*by_rank))
        for skipped in self.prompts.skip([(self.running.pop(n)[0].index, faults[n]) for n in sorted(faults)]):
            on_skip(skipped)
