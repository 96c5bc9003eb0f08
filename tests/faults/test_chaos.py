"""Run the same command again, after anything, and it ends with the weights of an unbroken run.

CHAOS_SEEDS=50 runs that many seeds. A seed fixes the faults and their delays, but not what the run is doing by then.
"""

import contextlib
import dataclasses
import functools
import io
import math
import os
import random
import resource
import signal
import sys
import threading
import time
import zlib
from unittest import mock

import pytest

from megatron_mpo import cli
from megatron_mpo.jobs import opening
from megatron_mpo.records import MetricSums
from tests.support import rows, runs
from tests.support.faults import around_each_step
from tests.support.ranks import outcomes
from tests.support.vllm_double import Double

STEPS = 16
SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
ANYWHERE = ("SIGKILL", *SIGNALS, "full disk", "exit", "exception", "dead logger")
OF_PAIRS = (*ANYWHERE, "no media", "NaN")
OF_REWARDS = ("reward raises", "reward exits", "reward hangs")
MAY_LOSE_STEPS = ("SIGKILL", "full disk")
ONLINE = f"--recipe grpo_online --rewards {__name__}:reward --num-generations 2 --max-new-tokens 2"
# What each command adds to the model and the data, and the faults that it meets.
COMMANDS = {
    "README's": ("--save {0}/run", OF_PAIRS),
    "only an export": ("--tensor-model-parallel-size 2", OF_PAIRS),
    "every option": (
        "--save {0}/run --load {0}/run --lora-rank 2 --export-adapter {0}/adapter --async-save --save-interval 4 "
        "--most-recent-k 2 --save-interval-in-mins 0.005 --export-shard-gb 0.0002",
        OF_PAIRS,
    ),
    "online": (f"--save {{0}}/run {ONLINE}", (*OF_REWARDS, *SIGNALS, "SIGKILL")),
    "server": (f"--save {{0}}/run {ONLINE} --server {{1}} --retries 0", (*OF_REWARDS, "garbage reply", "SIGKILL")),
}


@dataclasses.dataclass(frozen=True)
class Hit:
    """A fault in `step`, or for step 0, once the ranks have met. One from outside the process comes after `delay`."""

    fault: str | None = None
    step: int = 0
    delay: float = 0
    ranks: tuple[int, ...] = ()
    size: int = 0


def reward(text, row):
    fault = os.environ.get("CHAOS_FAULT")
    if fault == "reward raises":
        raise KeyError("label")
    if fault == "reward exits":
        sys.exit(0)
    if fault == "reward hangs":
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
        time.sleep(9999)
    return zlib.crc32(text.encode()) / 2**32


def strike_from_outside(hit, folder):
    if hit.fault == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (hit.size, resource.RLIM_INFINITY))
    elif hit.fault == "no media":
        (folder / "media").rename(folder / "away")
        if hit.size % 2:  # it is back before the run has ended
            time.sleep(0.05)
            (folder / "away").rename(folder / "media")
    elif hit.fault.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[hit.fault])


def strike_from_inside(hit, folder):
    from torch.utils.tensorboard import SummaryWriter

    os.environ["CHAOS_FAULT"] = hit.fault
    if hit.fault == "NaN":
        means = MetricSums.means
        MetricSums.means = lambda *arguments: means(*arguments) | {"loss": math.nan}
    elif hit.fault == "dead logger":
        SummaryWriter.add_scalar = mock.Mock(side_effect=ConnectionResetError)
    elif hit.fault == "garbage reply":
        (folder / "garbage").touch()
    elif hit.fault in ("exit", "exception"):
        raise SystemExit(0) if hit.fault == "exit" else ZeroDivisionError("chaos")


def attempt(line, folder, hit):
    """On a rank: the command's exit status, the last step that it finished, and the seconds that a step takes."""

    timer, times, finished = threading.Timer(hit.delay, strike_from_outside, (hit, folder)), [], [0]
    open_weights = opening.open_run_weights

    def reach(step):
        times.append(time.monotonic())
        if step >= hit.step and int(os.environ["RANK"]) in hit.ranks and timer.ident is None:
            timer.start()
            strike_from_inside(hit, folder)

    opening.open_run_weights = lambda *arguments: reach(0) or open_weights(*arguments)
    around_each_step(before=reach, after=finished.append)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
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
        except ZeroDivisionError:
            status = 1
    timer.cancel()
    if timer.is_alive():
        timer.join()
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return status, finished[-1], (times[-1] - times[0]) / len(times) if times else 0


@contextlib.contextmanager
def command(kind, checkpoint, folder):
    (folder / "media").mkdir()
    options, is_online = COMMANDS[kind][0], kind in ("online", "server")
    if is_online:
        model, examples = checkpoint("qwen3"), [{"prompt": [rows.user(word)]} for word in rows.WORDS[:8]]
    else:
        model, examples = checkpoint(), rows.pairs(folder / "media", [1, 1, 0, 2] * 4)
    rows.write_jsonl(folder / "data.jsonl", examples)
    with Double(model) if kind == "server" else contextlib.nullcontext() as server:
        if server:
            server.edit = lambda reply: garbled(reply) if (folder / "garbage").exists() else reply
        yield (
            f"train --pretrained-checkpoint {model} --data-path {folder}/data.jsonl --data-cache-path {folder}/cache "
            f"--export-hf {folder}/model {options.format(folder, server and server.url)} --train-iters {STEPS} "
            f"--global-batch-size {2 if is_online else 4} --lr 1e-3 --valid-fraction 0.25 --eval-interval 3 "
            "--num-workers 1 --distributed-timeout-minutes 0.8"  # while it connects, gloo waits five times as long
        )


def garbled(reply):
    reply["choices"][0]["logprobs"]["content"][0]["logprob"] = None
    return reply


def results_in(folder):
    """The exported weights, and the metrics without their timings."""
    files = {path.relative_to(folder): path.read_bytes() for path in folder.glob("[!.]*/*.safetensors")}
    return files, (folder / "run").exists() and runs.repeatable_metrics(folder / "run")


@pytest.fixture(scope="module")
def unbroken(checkpoint, tmp_path_factory):
    @functools.cache
    def results_of(kind):
        folder = tmp_path_factory.mktemp("unbroken")
        with command(kind, checkpoint, folder) as line:
            status, step, seconds = outcomes(2, attempt, line, folder, Hit(), timeout=300)[0].value
        assert (status, step) == (0, STEPS)
        return results_in(folder), seconds

    return results_of


def hits(rng, faults, seconds):
    """Five faults. The last comes in the last step, or in the save, the evaluation or the exports that follow it."""
    steps = [*sorted(max(0, each) for each in rng.sample(range(-3, STEPS - 4), 4)), STEPS]
    chosen = sorted(rng.sample(faults, 5), key="dead logger".__eq__)  # after that one, the run goes on to its end
    for fault, step in zip(chosen, steps, strict=True):
        on_all = fault in ("NaN", "exit", "exception", "dead logger") or rng.random() < 0.5
        ranks = (0, 1) if on_all and fault != "no media" else (rng.randrange(2),)
        step = max(step, 1) if fault in ("exit", "exception") else step
        yield Hit(fault, step, rng.uniform(0, 2 * seconds), ranks, rng.choice([0, 1501, 30_000, 30_001]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", len(COMMANDS)))))
@pytest.mark.slow_after(1)
def test_a_run_that_is_hit_again_and_again_ends_as_the_unbroken_one(seed, unbroken, checkpoint, tmp_path):
    kind = list(COMMANDS)[seed % len(COMMANDS)]
    expected, seconds = unbroken(kind)
    with command(kind, checkpoint, tmp_path) as line:
        for hit in (*hits(random.Random(seed), COMMANDS[kind][1], seconds), Hit()):
            results = outcomes(2, attempt, line, tmp_path, hit, timeout=300)
            (tmp_path / "garbage").unlink(missing_ok=True)
            if (tmp_path / "away").exists():
                (tmp_path / "away").rename(tmp_path / "media")
            statuses = [each.crash or each.value[0] for each in results]
            saved = max((int(path.name[5:]) for path in tmp_path.glob("[!.]*/iter_*")), default=0)
            print(f"{kind}: {hit.fault} in step {hit.step}; saved {saved}; {[str(each)[:150] for each in statuses]}")

            assert all(not each.crash or each.crash.startswith("exit -") for each in results), statuses  # no traceback
            if hit.fault is None or 0 in statuses:
                assert results_in(tmp_path) == expected
            assert hit.fault or statuses == [0, 0]
            if (tmp_path / "model").exists() and not saved:  # it has finished, and has removed its checkpoints
                assert results_in(tmp_path) == expected
                break
            if hit.fault not in MAY_LOSE_STEPS:
                assert all(saved >= each.value[1] for each in results if each.value)
