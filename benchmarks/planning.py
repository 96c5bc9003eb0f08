"""Measure what one rank of many does to load its part of a large step: its time, and its peak memory in Python.

Run it with `python -m benchmarks.planning`. The other ranks are not there: what they would send is computed beforehand.
"""

import contextlib
import dataclasses
import pickle
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness, workloads
from megatron_mpo.compat import CPU
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.batching.balancing import CostModel
from megatron_mpo.data.batching.loader import Loader, RankInfo
from megatron_mpo.data.selecting import Sources, select_examples
from megatron_mpo.models.families import read_model
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import Example, ExampleKind

PAIRS, RANKS, REPEATS = 4096, 256, 3
LENGTHS = workloads.Lengths(sides=(64, 128), prompts=(200, 800), responses=(200, 800))


class _Reached(BaseException):
    """A rank has come to a collective that the others have yet to reach. Its argument is what it sends."""


@dataclasses.dataclass
class _OneOfMany:
    """Stands in for `World`. `rounds` has what all the ranks send in each of the first all-gathers."""

    rank: int
    rounds: list[list[bytes]]
    size, device, done = RANKS, torch.device("cpu"), 0

    def all_gather(self, value: Any) -> list[Any]:
        if isinstance(value, tuple):  # the loader's last, in which the ranks agree
            return [value] * RANKS
        self.done += 1
        if self.done > len(self.rounds):
            raise _Reached(value)
        return list(map(pickle.loads, self.rounds[self.done - 1]))

    def sync_errors(self, _: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


def measure(folder: Path, per_prompt: int) -> list[str]:
    model = read_model(workloads.make_checkpoint(folder / "model", "tiny", torch.float32))
    data = workloads.make_pairs(folder / "pairs.jsonl", PAIRS, LENGTHS, per_prompt=per_prompt)
    options = DatasetConfig(data_path=[str(data)], data_cache_path=str(folder / "cache"), seq_length=8192)
    preprocessor, loads = model.preprocessor(options), []
    with join_world(CPU) as world:
        train = select_examples(
            Sources.find(options), preprocessor, options, world, example_kind=ExampleKind.PAIRS, seed=0
        ).train
    read = type(train).load
    type(train).load = lambda self, index: loads.append(index) or read(self, index)

    def load(rank: int, rounds: list[list[bytes]], examples: Callable[[], list[Example]]) -> None:
        place = {"layout": ParallelDims(world=RANKS), "data_rank": rank, "vision_rank": 0, "vision_cost": None}
        sizes = {"patch_bytes": 0, "prefetch_bytes": 0, "token_multiple": 1, "micro_batch_size": None}
        kind = {"dtype": torch.float32, "completions": 2, "has_rollouts": False, "shares_prompts": True}
        info = RankInfo(**place, **sizes, **kind, cost=CostModel(attended=1e-4))
        list(Loader(options, preprocessor.media, info, _OneOfMany(rank, rounds), on_skip=print).load([examples()]))

    def sent_by(rank: int) -> bytes | None:
        try:
            load(rank, rounds, lambda: examples)
        except _Reached as reached:
            return pickle.dumps(reached.args[0])
        return None

    def once() -> float:
        began = time.process_time()
        load(0, rounds, lambda: train.examples(train.indices))
        return time.process_time() - began

    examples, rounds = train.examples(train.indices), []
    while sent_by(0):
        rounds.append(list(map(sent_by, range(RANKS))))
    seconds = statistics.median(once() for _ in range(REPEATS))
    loads.clear()
    tracemalloc.start()
    once()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [str(per_prompt), f"{len(loads):,}", f"{seconds:.2f}", f"{peak / harness.MB:.1f}"]


def _row(per_prompt: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        return measure(Path(scratch), per_prompt)


if __name__ == "__main__":
    print(harness.machine(), end="\n\n")
    columns = ["Pairs for each prompt", "Examples loaded", "CPU seconds", "Peak MB"]
    harness.table(
        f"One rank of {RANKS}, in a step of {PAIRS:,} pairs", columns, (harness.isolated(_row, n) for n in (1, 4))
    )
