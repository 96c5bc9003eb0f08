"""Benchmark the pause that a save causes, and an export's time and memory, on a model of 300 million parameters.

Run it with `python -m benchmarks.saving`. It writes three checkpoints of 4 GB.
"""

import contextlib
import functools
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness, workloads
from benchmarks.contenders import config
from benchmarks.stepping import open_stepper
from benchmarks.workloads import Lengths, Workload
from megatron_mpo.training.exporting import Exporter
from megatron_mpo.training.saving import Saver
from megatron_mpo.training.state import RunState

SAVES, SHARD_GB = 3, 0.15


def measure(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """On each rank: save after each step, or else export, and return the figures."""
    work = Workload(folder / "model", folder / "pairs.jsonl", 1, SAVES, torch.float32)
    cfg = config(work, reference="cache", **options)
    with contextlib.redirect_stdout(io.StringIO()), open_stepper(cfg) as trainer:
        context, engine = trainer.context, trainer.engine
        note = functools.partial(context.description.note, engine.objective)
        if cfg.checkpoint.export_hf:
            context.world.all_gather(None)
            before, began = harness.reset_peak(), time.perf_counter()
            Exporter(context.config, engine.weights, note(0), context.world).export_all()
            seconds = time.perf_counter() - began
            return {"seconds": seconds, "memory": context.world.all_gather((before, harness.peak()))}
        pauses, state = [], RunState(0, context.steps)
        with Saver(state, context.config.cfg.checkpoint, engine, note, context.world) as saver:
            saver.parts = [context.description, engine, trainer.source]
            for batch in trainer.batches():
                trainer.train_step(batch)
                state.step = trainer.step
                saver.wait()  # as in a real run, where saves are far apart
                began = time.perf_counter()
                saver.save()
                pauses.append(time.perf_counter() - began)
        return {"pauses": pauses, "parameters": context.weights.initial.table.parameter_count}


def on_ranks(ranks: int, folder: Path, **options: Any) -> dict[str, Any]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [str(folder), json.dumps(options, default=str)]
    subprocess.run([*launcher, f"--nproc-per-node={ranks}", "-m", "benchmarks.saving", *arguments], check=True)
    shutil.rmtree(folder / "out")
    return json.loads((folder / "result.json").read_text())


def pauses(folder: Path) -> Iterator[list[str]]:
    for is_async in (False, True):
        found = on_ranks(1, folder, save=folder / "out", async_save=is_async, tensorboard=False)
        first, *later = found["pauses"]
        name = "--async-save" if is_async else "Synchronous"
        yield [name, f"{found['parameters'] / 1e6:.0f}M", f"{first:.2f}", f"{statistics.mean(later):.2f}"]


def exports(folder: Path) -> Iterator[list[str]]:
    for lora_rank, ranks in ((None, 1), (None, 2), (None, 4), (16, 1), (16, 2)):
        options = {"export_shard_gb": SHARD_GB, "tensor_model_parallel_size": ranks, "lora_rank": lora_rank}
        found = on_ranks(ranks, folder, export_hf=folder / "out", **options)
        peaks = ", ".join(f"{peak:,.0f}" for _, peak in found["memory"])
        extra = max(peak - before for before, peak in found["memory"])
        yield ["Merged LoRA" if lora_rank else "Whole", str(ranks), f"{found['seconds']:.1f}", peaks, f"{extra:.0f}"]


def main() -> None:
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        workloads.make_checkpoint((folder := Path(scratch)) / "model", "300M", torch.float32)
        workloads.make_pairs(folder / "pairs.jsonl", SAVES, Lengths(None, (4, 8), (4, 8)))
        harness.table("Pause of a save", ["", "Parameters", "Seconds, first save", "Later saves"], pauses(folder))
        header = ["", "Ranks", "Seconds", "Each rank's peak MB", "Most MB added to a rank"]
        harness.table(f"Export, in shards of {SHARD_GB * 1000:.0f} MB", header, exports(folder))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:  # a rank that `on_ranks` has started. All have the same figures, within their timing.
        result = measure(Path(sys.argv[1]), json.loads(sys.argv[2]))
        if os.environ["RANK"] == "0":
            (Path(sys.argv[1]) / "result.json").write_text(json.dumps(result))
