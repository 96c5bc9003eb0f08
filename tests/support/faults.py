"""Make something happen at a given point of a run. These functions run on a rank."""

import os
import signal

from megatron_mpo import train


def train_with(cfg, action, *arguments, after_step, rank=0):
    """One rank calls `action` when that step has been computed. The next step's media may be decoded already."""
    from megatron_mpo.training.trainer import Trainer

    take_step = Trainer.train_step

    def step(self, batch):
        values = take_step(self, batch)
        if self.step == after_step and int(os.environ["RANK"]) == rank:
            action(*arguments)
        return values

    Trainer.train_step = step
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
