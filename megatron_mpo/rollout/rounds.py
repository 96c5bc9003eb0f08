"""The rollouts of one round: what every rank knows of them, the examples that they become, and their checkpoint."""

import functools
import io
import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from megatron_mpo.checkpoint.distributed import RANK_FILE, DistributedStore
from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.chat.transcript import with_rollout
from megatron_mpo.data.dataset import Dataset
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError, check_format
from megatron_mpo.parallel.world import World
from megatron_mpo.records import EncodedExample, Example, ExampleKind, MetricSums, Nuclei, Trajectory
from megatron_mpo.rollout.group_sampler import Draw, Finished
from megatron_mpo.rollout.groups import TrajectoryGroup, from_fields, group_sums, ranked_pairs, to_fields
from megatron_mpo.rollout.prompts import Prompts

FILE, FORMAT_VERSION = "round.json", 3  # up to version 2 it held the rollouts itself


class Score(NamedTuple):
    """Of one trajectory."""

    reward: float | None
    rewards: dict[str, float | None] | None
    truncated: bool


@dataclass(frozen=True, slots=True)
class Summary:
    """What every rank knows of a group."""

    scores: list[Score]
    version: int  # of the weights that wrote its oldest token
    examples: int  # that the loss makes of it
    has_signal: bool  # whether the loss has a better and a worse response to compare
    sums: MetricSums


Group = Finished[Summary]


@dataclass(frozen=True)
class GroupsForLoss:
    """Turns a group into the examples that a loss takes: the group whole, or pairs of its responses."""

    example_kind: ExampleKind
    max_pairs: int

    def summarize(self, group: TrajectoryGroup) -> Summary:
        examples, takes_pairs = len(self._parts(group)), self.example_kind is ExampleKind.PAIRS
        return Summary(
            scores=[Score(each.reward, each.rewards, each.truncated) for each in group.trajectories],
            version=min(each.weight_version or 0 for each in group.trajectories),
            examples=examples,
            has_signal=bool(examples) if takes_pairs else len(set(group.rewards)) > 1,
            sums=group_sums(group),
        )

    def examples(self, groups: Sequence[Group], dataset: Dataset) -> list[Example]:
        """The groups' training examples. A group's share its prompt and common responses in the prefix tree."""
        handles, examples = dataset.examples(np.array([each.draw.index for each in groups], int)), []
        for handle, each in zip(handles, groups, strict=True):
            parts = self._parts(each.group) if each.group else [()] * each.summary.examples
            loads = (functools.partial(_encoded, each.group, part) for part in parts)
            examples += [replace(handle, load=load, holder=each.holder) for load in loads]
        return examples

    def _parts(self, group: TrajectoryGroup) -> Sequence[Sequence[Trajectory]]:
        if self.example_kind is ExampleKind.PAIRS:
            return ranked_pairs(group.trajectories, self.max_pairs, random.Random(group.seed))
        return [group.trajectories]


def _encoded(group: TrajectoryGroup | None, trajectories: Sequence[Trajectory]) -> EncodedExample:
    assert group, "only its holder can load a sampled example"
    if trajectories[0].episode:
        return (*itertools.chain(*(with_rollout(x.episode.sequences, x) for x in trajectories if x.episode)),)
    responses = tuple(np.asarray(each.token_ids) for each in trajectories)
    return (replace(group.prompt.encoded, responses=responses, rollouts=tuple(trajectories)),)


@dataclass(frozen=True)
class RolloutBatch:
    """The groups of one round."""

    first_step: int
    batches: list[list[Group]]  # one for each step of a pass over the round
    metrics: dict[str, float]  # of all the groups that were sampled, also those that were dropped
    lost: list[SkippedExample] = field(default_factory=list)  # the prompts that could not be sampled
    sampled: int = 0  # how many could
    dropped: list[Summary] = field(default_factory=list)  # by --dynamic-sample, for equal rewards

    def groups(self, step: int) -> list[Group]:
        return self.batches[(step - self.first_step) % len(self.batches)]

    def index_file(self) -> dict[str, bytes]:
        batches = [
            [{**x.draw._asdict(), "number": x.number, "holder": x.holder} for x in each] for each in self.batches
        ]
        stored = {"first_step": self.first_step, "batches": batches, "metrics": self.metrics}
        return {FILE: json.dumps({"format_version": FORMAT_VERSION, **stored}).encode()}

    def holders_file(self, rank: int) -> dict[str, bytes]:
        """The groups that this rank holds, as an npz file."""
        arrays: dict[str, Any] = {}
        for each in itertools.chain(*self.batches):
            for place, rollout in enumerate(each.group.trajectories if each.group else ()):
                fields, key = to_fields(rollout) | {"sequences": len(rollout.routed_experts)}, f"{each.number}/{place}"
                arrays[key] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
                arrays |= {f"{key}/experts/{n}": rows for n, rows in enumerate(rollout.routed_experts)}
                arrays |= {f"{key}/{name}": x for name, x in vars(rollout.nuclei).items()} if rollout.nuclei else {}
        np.savez(content := io.BytesIO(), **arrays)
        return {RANK_FILE.format(rank): content.getvalue()} if arrays else {}


def read_round(checkpoint: DistributedStore, prompts: Prompts, for_loss: GroupsForLoss, world: World) -> RolloutBatch:
    """The round that a checkpoint was saved in the middle of. Any number of ranks can share its groups."""
    with world.sync_errors("Reading the checkpoint"):
        stored, is_bad = read_json(checkpoint.path / FILE), prompts.catalog.summaries["bad"]
        check_format(checkpoint.path / FILE, stored["format_version"], FORMAT_VERSION)
        batches = [[each for each in batch if not is_bad[each["index"]]] for batch in stored["batches"]]
        entries = list(itertools.chain(*batches))
        own = {n: _read_group(checkpoint, prompts, entries[n]) for n in range(world.rank, len(entries), world.size)}
    summaries = world.interleave(list(map(for_loss.summarize, own.values())))
    groups = (
        Finished(n, Draw(entry["index"], entry["seed"]), n % world.size, summaries[n], own.get(n))
        for n, entry in enumerate(entries)
    )
    return RolloutBatch(stored["first_step"], [[next(groups) for _ in each] for each in batches], stored["metrics"])


def _read_group(checkpoint: DistributedStore, prompts: Prompts, entry: dict[str, Any]) -> TrajectoryGroup:
    if "rollouts" in entry:
        rollouts = list(map(from_fields, entry["rollouts"]))
    else:
        with np.load(checkpoint.path / RANK_FILE.format(entry["holder"])) as arrays:
            keys = itertools.takewhile(arrays.__contains__, (f"{entry['number']}/{n}" for n in itertools.count()))
            rollouts = [_read_rollout(arrays, key) for key in keys]
    try:
        prompt = prompts.read(entry["index"])
        return TrajectoryGroup(prompt, [prompts.encoded_again(prompt, each) for each in rollouts], entry["seed"])
    except BadExample as fault:
        where = prompts.catalog.where(entry["index"])
        raise UserError(f"{checkpoint.path} holds rollouts of {where} that cannot be trained on: {fault}.") from None


def _read_rollout(arrays: Any, key: str) -> Trajectory:
    fields = json.loads(arrays[key].tobytes())
    experts = tuple(arrays[f"{key}/experts/{number}"] for number in range(fields.pop("sequences")))
    nuclei = Nuclei(arrays[f"{key}/ids"], arrays[f"{key}/sizes"]) if f"{key}/ids" in arrays else None
    return replace(from_fields(fields), routed_experts=experts, nuclei=nuclei)
