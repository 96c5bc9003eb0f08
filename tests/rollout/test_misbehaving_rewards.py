"""A user's reward that exits, hangs, overflows or abstains."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_mpo import UserError
from megatron_mpo.compat import CPU
from megatron_mpo.resolve.resolved import resolve
from megatron_mpo.rollout.rewards import time_limit
from tests.support import runs
from tests.support.online import rewarded, rewards_of


def runs_code(text, row):
    return eval(text, globals() | {"os": os, "sys": sys, "threading": threading})


def swallows_everything():
    with contextlib.suppress(BaseException):
        time.sleep(60)
    return 1


def retries_for_ever():
    while True:
        with contextlib.suppress(Exception):
            time.sleep(60)


def with_an_alarm():
    """As Math-Verify limits its own time. It returns 1 if its alarm went off."""

    def ring(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(60)
    except TimeoutError:
        return 1
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def reward_of(code, *, weight=1, seconds=60):
    return rewarded(rewards_of(f"{__name__}:runs_code={weight}", timeout=seconds), code, {}, "a.jsonl:3")


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(time_limit, "TICK_SECONDS", 0.02)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit(0)", "failed: SystemExit: 0"),
        ("(_ for _ in ()).throw(BaseException('late'))", "failed: BaseException: late"),
        ("'good'", "failed: ValueError"),
        ("1e39", r"is 1e\+39"),
        ("float('nan')", "is nan"),
    ],
)
def test_a_reward_that_exits_or_gives_no_float32_is_named_with_its_row(code, message):
    with pytest.raises(UserError, match=rf"a\.jsonl:3: the reward \S+:runs_code {message}"):
        reward_of(code)


def test_a_weight_cannot_push_the_sum_out_of_range():
    with pytest.raises(UserError, match=r"a\.jsonl:3: the weighted sum of the rewards is 1e\+39"):
        reward_of("1e38", weight=10)


@pytest.mark.parametrize(
    "code",
    [
        "time.sleep(60)",
        "threading.Event().wait(60)",
        "re.fullmatch('(a+)+b', 'a' * 34)",  # it keeps the GIL
        "9**9**8",
        "swallows_everything()",
        "retries_for_ever()",
        "with_an_alarm() and time.sleep(60)",
    ],
)
def test_a_reward_that_hangs_is_interrupted(code):
    began = time.monotonic()
    with pytest.raises(UserError, match=r"a\.jsonl:3: the reward \S+ did not return within 0.1 s.*--reward-timeout"):
        reward_of(code, seconds=0.1)
    assert time.monotonic() - began < 10


def test_outside_the_main_thread_a_reward_has_the_same_limits():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(reward_of, "2").result().reward == 2
        for code, message in (("time.sleep(5)", "did not return"), ("sys.exit(0)", "SystemExit")):
            with pytest.raises(UserError, match=message):
                pool.submit(reward_of, code, seconds=0.5).result()


def test_a_reward_may_use_the_alarm_signal_itself():
    assert reward_of("with_an_alarm()").reward == 1


def test_a_reward_that_cannot_be_interrupted_is_named_while_it_hangs(monkeypatch, capfd):
    monkeypatch.setattr(time_limit, "STUCK_SECONDS", 0.1)
    with pytest.raises(UserError, match="did not return"):
        reward_of("os.system('sleep 1; echo back >&2')", seconds=0.1)
    assert re.search(r"a\.jsonl:3: the reward .* cannot be interrupted.*\nback", capfd.readouterr().err)


def test_a_time_limit_that_the_other_ranks_would_not_wait_for_is_refused(checkpoint):
    cfg = runs.config(checkpoint(), "a.jsonl", "grpo_online", reward_timeout=3600)
    resolve(cfg, CPU, world_size=1)
    with pytest.raises(UserError, match="--distributed-timeout-minutes 120 or more"):
        resolve(cfg, CPU, world_size=2)
