"""The driver, the ways to stop and the hooks, as `jobs/train.py` wires them, on an engine with no model."""

import json
import math
import signal
import threading
import time

import pytest

from megatron_mpo import UserError
from megatron_mpo.checkpoint import locate
from megatron_mpo.errors import RankError
from megatron_mpo.training import saving
from megatron_mpo.training.state import BY_CALLBACK, EARLY_STOP, RunState, Stop
from tests.support import rows, runs
from tests.support.fake_engine import train_on_fake_engine

pytestmark = pytest.mark.quick


class Run:
    def __init__(self, model, folder):
        self.folder, self.events = folder / "run", []
        self._data = rows.write_jsonl(folder / "a.jsonl", rows.pairs(folder, [0] * 6))
        self._held_out, self._model = rows.write_jsonl(folder / "b.jsonl", rows.pairs(folder, [0], seed=1)), model

    def __call__(self, script=None, *, callback=lambda event: None, evaluates=False, **options):
        options = {"train_iters": 5, "global_batch_size": 1, "save": self.folder, "tensorboard": False} | options
        if evaluates:
            options["valid_data_path"] = self._held_out
        self.events = []
        callbacks = [lambda event: self.events.append(f"{event.kind} {event.step}"), callback]
        return train_on_fake_engine(runs.config(self._model, self._data, "sft", **options), script, callbacks)

    def manifests(self):
        found = locate.checkpoints(self.folder)
        return {step: json.loads((path / "manifest.json").read_text()) for step, path in found.items()}

    def saved(self):
        """The steps that have updated the weights of each checkpoint."""
        return {step: manifest["updated"] for step, manifest in self.manifests().items()}


@pytest.fixture
def run(checkpoint, tmp_path):
    return Run(checkpoint("qwen3"), tmp_path)


def raising(error):
    def fail():
        raise error

    return fail


def terminate():
    signal.raise_signal(signal.SIGTERM)


def test_a_step_is_logged_then_saved_then_evaluated(run):
    result = run(train_iters=3, save_interval=2, eval_interval=2, eval_at_start=True, evaluates=True)
    expected = "evaluation 0, step 1, step 2, save 2, evaluation 2, step 3, save 3, evaluation 3"
    assert ", ".join(run.events) == expected
    assert (result.step, result.stopped_by, result.checkpoint.name) == (3, None, "iter_0000003")


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        ({}, {"exit_interval": 2}, "--exit-interval"),
        ({("forward_backward", 2): terminate}, {}, "SIGTERM"),
        ({("optim_step", 2): terminate}, {"exit_interval": 2}, "SIGTERM"),
        ({}, {"callback": lambda event: event.step == 2 and event.stop(), "exit_interval": 2}, "a callback"),
    ],
    ids=["limit", "signal", "signal over limit", "callback over limit"],
)
def test_a_stop_saves_its_step_once_and_a_resume_takes_the_rest(script, options, reason, run):
    assert run(script, **options).stopped_by == reason
    assert run.events == ["step 1", "step 2", "save 2"]
    assert run().stopped_by is None and run.saved() == {2: [1, 2], 5: [1, 2, 3, 4, 5]}
    assert len({line["line"] for line in runs.steps_of(run.folder)}) == 5, "no example may come twice in an epoch"


@pytest.mark.parametrize(
    ("call", "fault", "error", "message"),
    [
        ("forward_backward", lambda: math.nan, UserError, "At step 3 the loss is nan, in 1 examples such as .*a.jsonl"),
        ("optim_step", lambda: math.inf, UserError, "At step 3 the gradient is not finite"),
        ("forward_backward", raising(ZeroDivisionError("by 0")), ZeroDivisionError, "by 0"),
        ("forward_backward", raising(SystemExit(0)), RankError, "tried to exit"),
    ],
    ids=["loss", "gradient", "exception", "exit"],
)
def test_a_failed_step_saves_the_one_before_and_prunes_nothing(call, fault, error, message, run):
    with pytest.raises(error, match=message):
        run({(call, 3): fault}, save_interval=1, most_recent_k=1)
    assert run.saved() == {1: [1], 2: [1, 2]} and [line["step"] for line in runs.steps_of(run.folder)] == [1, 2]


def test_a_failure_between_saves_is_saved_and_marked(run):
    with pytest.raises(OSError, match="gone"):
        run({("forward_backward", 4): raising(OSError("gone"))})
    assert run.saved() == {3: [1, 2, 3]} and run.manifests()[3]["after_failure"]


@pytest.mark.parametrize("by_signal", [False, True], ids=["the last step", "a signal"])
def test_the_last_step_is_saved_though_the_save_that_was_under_way_fails(by_signal, run, monkeypatch):
    write, is_last_step = saving.Snapshot.write, threading.Event()

    def failing(self, *arguments, **options):
        if self.metadata["step"] == 2:
            is_last_step.wait(10)
            time.sleep(0.5)
            raise UserError("the disk has gone for a moment")
        return write(self, *arguments, **options)

    monkeypatch.setattr(saving.Snapshot, "write", failing)
    options = {"save_interval": 2, "async_save": True, "callback": lambda event: event.step == 3 and is_last_step.set()}
    if by_signal:
        assert run({("optim_step", 3): terminate}, **options).stopped_by == "SIGTERM"
    else:
        with pytest.raises(UserError, match="for a moment"):
            run(train_iters=3, **options)
    assert run.saved() == {3: [1, 2, 3]}


def test_a_failure_in_the_middle_of_an_update_saves_nothing(run):
    with pytest.raises(RuntimeError, match="half done"):
        run({("optim_step", 3): raising(RuntimeError("half done"))})
    assert run.saved() == {}


def test_an_error_that_follows_a_signal_counts_as_the_signal(run):
    result = run({("forward_backward", 2): lambda: terminate() or raising(BrokenPipeError())()})
    assert result.stopped_by == "SIGTERM" and run.saved() == {1: [1]}


def test_skipped_steps_count_across_a_resume(run):
    script = {("forward_backward", 2): lambda: math.nan, ("optim_step", 4): lambda: math.nan}
    run(script, max_skipped_steps=1, exit_interval=3)
    with pytest.raises(UserError, match=r"At step 4 .* already skipped 1"):
        run(script, max_skipped_steps=1)
    assert run.saved() == {3: [1, 3]}


def test_early_stopping_keeps_the_best_checkpoint_and_a_resume_stays_stopped(run):
    script = {("forward", step): (lambda loss=loss: loss) for step, loss in enumerate([3, 1, 2, 2], start=1)}
    options = {"evaluates": True, "eval_interval": 1, "early_stopping_patience": 2, "most_recent_k": 1}
    for _ in range(2):
        result = run(script, **options)
        assert (result.step, result.stopped_by) == (4, "--early-stopping-patience")
        assert result.best_checkpoint.name == "iter_0000002" and run.saved().keys() == {2, 4}
    assert run.events == []


def test_an_evaluation_that_a_signal_prevented_is_made_up_for(run):
    assert run({("optim_step", 5): terminate}, evaluates=True).stopped_by == "SIGTERM"
    assert run.events[-2:] == ["step 5", "save 5"]
    assert run(evaluates=True).metrics["eval/step"] == 5 and run.events == ["evaluation 5"]


def test_a_last_checkpoint_whose_loss_is_not_finite_displaces_no_other(run):
    with pytest.raises(UserError, match=r"After step 5 the loss is nan.* No older checkpoint has been removed"):
        run({("forward", 5): lambda: math.nan}, save_interval=2, most_recent_k=1)
    assert run.saved().keys() == {4, 5}


def test_a_callbacks_exception_is_raised_after_the_save(run):
    with pytest.raises(KeyError):
        run(callback=lambda event: event.step == 2 and {}["missing"], evaluates=True, eval_interval=2)
    assert run.saved() == {2: [1, 2]} and runs.evaluations_of(run.folder) == []


def test_only_an_urgent_stop_holds_after_the_last_step():
    state = RunState(step=5, steps=5)
    for stop in (BY_CALLBACK, EARLY_STOP, Stop.by_limit("--exit-interval")):
        state.request(stop)
    assert state.stop is None
    state.request(Stop.by_signal("SIGTERM"))
    assert state.stop.reason == "SIGTERM"
