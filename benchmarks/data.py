"""Benchmark the data pipeline: indexing at MMPR's scale, packing efficiency, and refusal of oversized input.

Run it with `python -m benchmarks.data`. The largest data set takes 3 GB of disk.
"""

import argparse
import gzip
import itertools
import json
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import harness, workloads
from megatron_mpo.compat import CPU, prepare_megatron
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.batching.balancing import Limits, plan_micro_batches
from megatron_mpo.data.batching.prefix_tree import LossItem, PrefixNode, items_of, tokens_of
from megatron_mpo.data.chat.spans import text_span
from megatron_mpo.data.selecting import Sources, select_examples
from megatron_mpo.jobs.plan.search import configs_by_name
from megatron_mpo.models.families import read_model
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import EncodedSample, ExampleKind

PAIRS_PER_PROMPT, IMAGES = 15, 2000
BATCH, RANKS = 256, 8
HEADROOM = 2**29  # the bytes that refusing an input may allocate


def write_examples(path: Path, count: int) -> Path:
    """Write pairs in MMPR's format, 15 for each question. Texts are 10 and 20 tokens, and images 32 pixels wide."""
    rng = random.Random(0)
    responses = [" ".join(rng.choices(workloads.WORDS, k=20)) for _ in range(1000)]
    for number in range(IMAGES):
        Image.new("RGB", (32, 32), (number % 256, number // 256, 0)).save(path.with_name(f"{number}.png"))
    with path.open("w") as file:
        for number in range(count):
            prompt = number // PAIRS_PER_PROMPT
            example = {
                "image": f"{prompt % IMAGES}.png",
                "question": f"<image>\n{prompt} {responses[prompt % 1000][:15]}",
            }
            print(json.dumps(example | {"chosen": rng.choice(responses), "rejected": rng.choice(responses)}), file=file)
    return path


@dataclass(frozen=True)
class Start:
    """What a run does before its first step."""

    seconds: float  # to check and index
    first_step_seconds: float  # to shuffle, and to find the trees of 256 examples
    examples: int
    problems: list[str]
    memory: float  # peak MB of this process
    worker_memory: float


def index(checkpoint: Path, data: Path, pairs_per_prompt: int = 1, capped: bool = False) -> Start:
    options = DatasetConfig(data_path=[str(data)], data_cache_path=str(data.parent / "cache"))
    preprocessor = read_model(checkpoint).preprocessor(options)
    with join_world(CPU) as world:
        if capped:
            in_use = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) * 1024
            resource.setrlimit(resource.RLIMIT_DATA, (in_use + HEADROOM,) * 2)
        began = time.perf_counter()
        selection = select_examples(
            Sources.find(options), preprocessor, options, world, example_kind=ExampleKind.PAIRS, seed=0
        )
        indexed, train = time.perf_counter(), selection.train
    step = train.examples(train.epoch_order(0, seed=0, pairs_per_prompt=pairs_per_prompt)[:BATCH])
    items_of(
        [each.load() for each in step],
        preprocessor.media,
        completions=2,
        prompt_keys=[each.prompt_key for each in step],
    )
    seconds = indexed - began, time.perf_counter() - indexed
    # This process's own ru_maxrss may be inherited from its parent, so only the workers' peak is read that way.
    peaks = harness.peak(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return Start(*seconds, len(train), [problem.detail for problem in selection.problems(selection.bad)], *peaks)


def indexing(checkpoint: Path, counts: list[int]) -> Iterator[list[str]]:
    for count in counts:
        data = write_examples(checkpoint.parent / f"{count}.jsonl", count)
        for name, together in (("empty cache", 4), ("full cache", 1), ("full cache", 4)):
            start = harness.isolated(index, checkpoint, data, together)
            if start.examples != count:
                raise SystemExit(f"Of {count} examples, {start.examples} were found.")
            seconds = f"{start.seconds:.1f}", f"{start.first_step_seconds:.2f}"
            yield [f"{count:,}, {name}", str(together), *seconds, f"{start.memory:,.0f}", f"{start.worker_memory:,.0f}"]


def refusals(checkpoint: Path) -> Iterator[list[str]]:
    folder, pair = checkpoint.parent, {"question": "a", "chosen": "b", "rejected": "c"}
    Image.new("1", (20_000, 20_000)).save(folder / "huge.png")
    cases = {
        "an example of 1 GiB, gzipped": gzip.compress(b'{"a": "') + gzip.compress(b"a" * 2**24) * 64,
        "10 million levels of nesting": b'{"a": ' + b"[" * 10**7,
        "an image of 400 megapixels": json.dumps(pair | {"image": "huge.png"}).encode(),
        "a million images in one example": json.dumps(pair | {"image": ["0.png"] * 10**6}).encode(),
    }
    for name, content in cases.items():
        (folder / "limit.jsonl").write_bytes(content)
        start = harness.isolated(index, checkpoint, folder / "limit.jsonl", 1, True)
        (problem,) = start.problems
        if "limit" not in problem:
            raise SystemExit(f"{name} was refused for another reason: {problem}")
        yield [name, f"{start.seconds:.1f}"]


def _random_step(rng: np.random.Generator, per_prompt: int, capacity: int) -> list[LossItem]:
    """Lengths are log-normal around the means of MMPR's two question types. Pairs that do not fit are left out."""
    (chosen, rejected), items = workloads.ANSWERS[per_prompt], []
    while len(items) < BATCH:
        means = np.repeat([(80, 300, 350), (25, 211, 171)][rng.integers(2)], (1, chosen, rejected))
        question, *answers = (means * rng.lognormal(-0.18, 0.6, means.shape)).astype(int).tolist()
        rows, columns, none = *rng.integers(16, 37, 2).tolist(), np.zeros(0, np.int32)
        sample = EncodedSample(none, none, none, (), (), ((1, 2 * rows, 2 * columns),))
        prompt = PrefixNode(None, sample, sample, question + rows * columns)
        branches = [
            PrefixNode(prompt, sample, text_span(none), length, np.zeros(length, np.int32)) for length in answers
        ]
        for number in range(per_prompt):
            completions = (branches[number % chosen],), (branches[chosen + number % rejected],)
            if tokens_of([item := LossItem(example=len(items), completions=completions)]) <= capacity:
                items.append(item)
    return items[:BATCH]


def packing(steps: int = 50) -> Iterator[list[str]]:
    """Plan MMPR-like steps for Qwen3-VL-8B's shape. Work is that of the planner's own cost model."""
    prepare_megatron(CPU)
    from megatron_mpo.engine.batches import cost_model

    with configs_by_name() as files:
        cost = cost_model(read_model(files("Qwen/Qwen3-VL-8B-Instruct")).arch, encoder_trains=True)
    rng = np.random.default_rng(0)

    def work(items: list[LossItem]) -> float:
        return sum(map(cost, {node for item in items for node in item.nodes}))

    for capacity, per_prompt in itertools.product((4096, 16_384), workloads.ANSWERS):
        least = done = busiest = seconds = 0.0
        for _ in range(steps):
            items, began = _random_step(rng, per_prompt, capacity), time.perf_counter()
            plan = plan_micro_batches(items, Limits(ranks=RANKS, capacity=capacity), cost)
            seconds += time.perf_counter() - began
            loads = [sum(map(work, share)) for share in plan]
            least, done, busiest = least + work(items), done + sum(loads), busiest + RANKS * max(loads)
        shares = f"{done / least - 1:.1%}", f"{done / busiest:.1%}"
        yield [f"{capacity:,}", str(per_prompt), *shares, f"{seconds / steps * 1000:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[300_000, 3_000_000], help="Numbers of examples to index."
    )
    counts = parser.parse_args().rows
    print(harness.machine(), end="\n\n")
    header = ["--seq-length", "Pairs a prompt", "Work repeated", "Mean rank's work over the busiest's", "Milliseconds"]
    harness.table("Packing", header, packing())
    with tempfile.TemporaryDirectory() as scratch:
        model = workloads.make_checkpoint(Path(scratch) / "model", "tiny", torch.float32)
        harness.table(f"Refusal, with {HEADROOM >> 20} MiB to spare", ["Input", "Seconds"], refusals(model))
        header = ["Examples", "--pairs-per-prompt", "Seconds to index", "To shuffle and group", "Peak MB", "A worker's"]
        harness.table("Indexing", header, indexing(model, counts))
