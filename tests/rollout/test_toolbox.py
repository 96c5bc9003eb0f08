"""A job that ends leaves each environment once, whatever other threads are doing with it."""

import contextlib
import signal
import threading
import time

import pytest

from megatron_mpo.config.schema import EpisodeConfig
from megatron_mpo.parallel.signals import Interrupted, Signals, in_thread
from megatron_mpo.rollout.tools import Toolbox

EVENTS, UNDER_WAY = [], threading.Event()


class Sandbox:
    slow = None

    def reset(self):
        pass

    def __enter__(self):
        self._do("enter")

    def __exit__(self, *_):
        self._do("exit")

    def _do(self, event):
        if event == self.slow:
            UNDER_WAY.set()
            time.sleep(0.3)
        EVENTS.append(event)


@pytest.mark.parametrize("slow", ["enter", "exit"])
def test_closing_waits_for_an_environment_that_another_thread_enters_or_leaves(slow, monkeypatch):
    def failing_episode():
        with contextlib.suppress(ZeroDivisionError), toolbox.lease(None):
            raise ZeroDivisionError

    toolbox = Toolbox(EpisodeConfig(environment=f"{__name__}:Sandbox"), None)
    failing_episode()  # it spoils the instance that the toolbox has kept
    monkeypatch.setattr(Sandbox, "slow", slow)
    EVENTS.clear()
    UNDER_WAY.clear()
    episode = in_thread(failing_episode, "episode")
    assert UNDER_WAY.wait(60)
    toolbox.close()
    assert EVENTS == ["enter", "exit"]
    episode.result(60)
    assert EVENTS == ["enter", "exit"]


def test_a_second_signal_does_not_cut_the_cleaning_up_short():
    """Slurm signals every process, and torchrun passes its own signal on."""
    signals, cleaned = Signals(), []
    with signals.catching(), pytest.raises(Interrupted), signals.interrupting(), contextlib.ExitStack() as stack:
        stack.callback(lambda: cleaned.append(signal.raise_signal(signal.SIGTERM)))
        signal.raise_signal(signal.SIGTERM)
    assert cleaned == [None]
