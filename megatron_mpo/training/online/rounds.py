"""A *round* is one batch of rollouts, and the optimizer steps that are taken on it."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.errors import UserError
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.online.groups import Group, prompt_at

FILE = "round.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class RolloutBatch:
    first_step: int
    batches: list[list[Group]]  # one for each step of a pass over the round
    metrics: dict[str, float]  # of all the groups that were sampled, also those that were dropped
    lost: list[SkippedExample] = dataclasses.field(default_factory=list)  # the prompts that could not be sampled
    sampled: int = 0  # how many could
    dropped: list[Group] = dataclasses.field(default_factory=list)  # by --dynamic-sample, for equal rewards

    def groups(self, step: int) -> list[Group]:
        return self.batches[(step - self.first_step) % len(self.batches)]

    @property
    def content(self) -> bytes:
        """The round as a checkpoint in the middle of it holds it. The weights that sampled it are gone by then."""
        batches = [
            [{"index": group.prompt.index, "seed": group.seed, "rollouts": group.rollouts} for group in batch]
            for batch in self.batches
        ]
        stored = {"first_step": self.first_step, "batches": batches, "metrics": self.metrics}
        return json.dumps({"format_version": FORMAT_VERSION, **stored}).encode()

    @classmethod
    def read(cls, checkpoint: Path, context: TrainContext) -> Self:
        if (stored := read_json(checkpoint / FILE))["format_version"] != FORMAT_VERSION:
            raise UserError(f"{checkpoint / FILE} is from a later release of megatron_mpo. Resume with that.")
        is_bad = context.data.catalog.summaries["bad"]
        batches = [
            [
                Group(prompt_at(context, each["index"]), each["rollouts"], each["seed"])
                for each in batch
                if not is_bad[each["index"]]
            ]
            for batch in stored["batches"]
        ]
        return cls(stored["first_step"], batches, stored["metrics"])
