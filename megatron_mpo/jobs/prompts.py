"""Go through the prompts of a command that generates."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.config import Config
from megatron_mpo.data.dataset import skips_too_many
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError
from megatron_mpo.generation.prompts import RolloutPrompt, read_prompt
from megatron_mpo.jobs.job_data import JobData, usable_data
from megatron_mpo.records import ExampleKind


def prompt_data(command: str, cfg: Config, output: Path) -> JobData:
    """Check the examples, and cache them in the form that `read_prompts` needs."""
    if any(Path(path).resolve() == output.resolve() for path in cfg.dataset.data_path):
        raise UserError("--output must not be one of --data-path.")
    return usable_data(command, cfg, ExampleKind.PROMPTS, keep_originals=True)


def read_prompts(data: JobData) -> Iterator[RolloutPrompt]:
    """Each usable example once, in file order."""
    repeats = collections.Counter[str]()
    for index in np.unique(data.selection.train.indices).tolist():
        prompt = read_prompt(data.selection.catalog, index, data.cfg.dataset, data.preprocessor)
        repeats[prompt.digest] += 1
        yield dataclasses.replace(prompt, repeat=repeats[prompt.digest])


def with_bad_example_policy(
    data: JobData, work: Callable[[RolloutPrompt], list[Any]]
) -> Callable[[RolloutPrompt], list[Any]]:
    """Wrap `work`, so that --on-bad-row also applies to bad examples that are only found while it runs."""
    skipped, total = itertools.count(1), len(np.unique(data.selection.train.indices))

    def guarded(prompt: RolloutPrompt) -> list[Any]:
        try:
            return work(prompt)
        except BadExample as fault:
            if data.cfg.dataset.on_bad_row == "error":
                advice = "Fix the example, or pass --on-bad-row skip."
                raise UserError(f"{prompt.origin}: {fault.detail}. {advice}") from None
            if skips_too_many(count := next(skipped), count / total, data.cfg.dataset):
                raise UserError(
                    f"{prompt.origin}: {fault.detail}. That makes {count:,} of {total:,} examples skipped. Fix the "
                    "cause, or raise --max-skipped-fraction, and run the same command again."
                ) from None
            data.console.say(f"Skipped {prompt.origin}: {fault.detail}.")
            return []

    return guarded
