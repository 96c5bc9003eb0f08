"""Run the same command again, after anything, and it ends with the weights of an unbroken run.

CHAOS_SEEDS=50 runs that many seeds. A seed fixes the faults and their delays, but not what the run is doing by then.
"""

import contextlib
import io
import os
import random
import resource
import signal
import threading
import time

import pytest

from megatron_mpo import cli
from tests.support import rows, runs
from tests.support.ranks import outcomes

FAULTS = ("SIGKILL", "SIGTERM", "SIGINT", "full disk", "no media")
STEPS = 16


def strike(fault, folder, size):
    if fault == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    elif fault == "no media":
        (folder / "media").rename(folder / "away")
        if size % 2:  # it is back before the run has ended
            time.sleep(0.05)
            (folder / "away").rename(folder / "media")
    else:
        os.kill(os.getpid(), signal.Signals[fault])


def attempt(line, folder, fault=None, step=0, delay=0, ranks=(), size=0):
    """On a rank: the command's exit status, its output, and the seconds that a step takes.

    The fault comes `delay` seconds after the start of `step`, or for step 0, after the ranks have met.
    """
    from megatron_mpo.training import context
    from megatron_mpo.training.trainer import Trainer

    timer, times = threading.Timer(delay, strike, (fault, folder, size)), []
    open_weights, take_step = context.open_run_weights, Trainer.train_step

    def reach(now):
        times.append(time.monotonic())
        if now >= step and int(os.environ["RANK"]) in ranks and timer.ident is None:
            timer.start()

    context.open_run_weights = lambda config: reach(0) or open_weights(config)
    Trainer.train_step = lambda self, batch: reach(self.step + 1) or take_step(self, batch)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cli._SECONDS_FOR_FIRST_RANK = status = 0
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        try:
            try:
                cli.main(line.split())
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except SystemExit as stop:
            status = stop.code
        except KeyboardInterrupt:  # it came after the command had returned
            status = 130
    timer.cancel()
    if timer.is_alive():
        timer.join()
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return status, said.getvalue(), (times[-1] - times[0]) / len(times) if times else 0


def command(model, folder, is_lora):
    (folder / "media").mkdir()
    rows.write_jsonl(folder / "pairs.jsonl", rows.pairs(folder / "media", [1, 1, 0, 2] * 4))
    lora = f"--lora-rank 2 --export-adapter {folder}/adapter" if is_lora else "--tensor-model-parallel-size 2"
    return (
        f"train --pretrained-checkpoint {model} --data-path {folder}/pairs.jsonl --data-cache-path {folder}/cache "
        f"--save {folder}/run --load {folder}/run --export-hf {folder}/model --export-shard-gb 0.0002 {lora} "
        f"--train-iters {STEPS} --global-batch-size 4 --lr 1e-3 --valid-fraction 0.25 --eval-interval 3 "
        "--async-save --save-interval 2 --most-recent-k 2 --num-workers 1 --distributed-timeout-minutes 1"
    )


def results_in(folder):
    """The exported weights, and the metrics without their timings."""
    files = {path.relative_to(folder): path.read_bytes() for path in folder.glob("[!.]*/*.safetensors")}
    return files, runs.repeatable_metrics(folder / "run")


@pytest.fixture(scope="module")
def unbroken(checkpoint, tmp_path_factory):
    found = {}
    for is_lora in (False, True):
        folder = tmp_path_factory.mktemp("unbroken")
        status, _, seconds = outcomes(2, attempt, command(checkpoint(), folder, is_lora), folder)[0].value
        assert status == 0 and len(runs.steps_of(folder / "run")) == STEPS
        found[is_lora] = results_in(folder), seconds
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", "3"))))
@pytest.mark.slow_after(1)
def test_a_run_that_is_hit_again_and_again_ends_as_the_unbroken_one(seed, unbroken, checkpoint, tmp_path):
    rng, is_lora = random.Random(seed), seed % 3 > 0
    line, (expected, seconds) = command(checkpoint(), tmp_path, is_lora), unbroken[is_lora]
    # The last comes in the last step, or in the save, the evaluation or the exports that follow it.
    steps = [*sorted(max(0, each) for each in rng.sample(range(-3, STEPS - 4), len(FAULTS) - 1)), STEPS, 0]
    for fault, step in zip([*rng.sample(FAULTS, len(FAULTS)), None], steps, strict=True):
        ranks = [rng.randrange(2)] if fault in ("SIGKILL", "no media") or rng.random() < 0.5 else [0, 1]
        hit = fault, step, rng.uniform(0, 2 * seconds), ranks if fault else (), rng.choice([0, 1501, 30_000, 30_001])
        results = outcomes(2, attempt, line, tmp_path, *hit)
        if (tmp_path / "away").exists():
            (tmp_path / "away").rename(tmp_path / "media")
        statuses = [each.crash or each.value[0] for each in results]
        print(f"{fault}: {[str(each)[:150] for each in statuses]}", "Stopped by" in str(results[0].value))
        assert all(not each.crash or each.crash.startswith("exit -") for each in results), statuses  # no traceback
        if fault is None or (statuses == [0, 0] and "Stopped by" not in results[0].value[1]):
            assert statuses == [0, 0] and results_in(tmp_path) == expected
