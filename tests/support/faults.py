"""Make something happen at a given point of a run. These functions run on a rank."""

import os
import signal

from megatron_mpo import train
from megatron_mpo.training import driver


def around_each_step(*, before=lambda step: None, after=lambda step: None):
    """Both get the step's number. `after` comes before the run counts the step as finished."""
    take_step = driver.take_step

    def step(work, *arguments):
        before(work.step)
        metrics = take_step(work, *arguments)
        after(work.step)
        return metrics

    driver.take_step = step


def train_with(cfg, action, *arguments, after_step, rank=0):
    """One rank calls `action` when that step has been computed. The next step's media may be decoded already."""
    around_each_step(after=lambda step: step == after_step and int(os.environ["RANK"]) == rank and action(*arguments))
    train(cfg)


def exit_status(function, *arguments):
    """The status that a script would end with, if it called `function`."""
    try:
        function(*arguments)
    except KeyboardInterrupt:
        return 130
    except SystemExit as stop:
        return stop.code
    return 0


def send(*numbers):
    for number in numbers:
        signal.raise_signal(number)
