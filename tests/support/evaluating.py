"""Configs for `eval` and for the runs that it scores, and what it writes."""

import contextlib
import io
import json
import re

import pytest

from megatron_mpo.cli import main
from tests.support import rows, runs


def eval_config(model, data, recipe="mpo", **options):
    return runs.config(model, [], recipe, **{"valid_data_path": data, "global_batch_size": 2} | options)


def lines_of(output):
    return rows.read_jsonl(output / "examples.jsonl")


def assert_as_the_trainer(summary, run, but="step"):
    sizes = "examples", "independent_examples", "prompts"
    ours = summary["metrics"] | {name: summary[name] for name in sizes if name in summary}
    for name, source in summary["sources"].items() if len(summary["sources"]) > 1 else ():
        ours |= {f"sources/{name}/{key}": value for key, value in source["metrics"].items()}
    ours = {f"eval/{key}": value for key, value in ours.items() if not re.search("reference/|difference/", key)}
    theirs = {key: value for key, value in runs.evaluations_of(run)[-1].items() if not re.search(but, key)}
    assert ours == pytest.approx(theirs, rel=1e-6, abs=2e-6)
    gap = max(abs(ours[key] - value) / max(1, abs(value)) for key, value in theirs.items())
    print(f"{len(ours)} metrics differ from the trainer's by {gap:.1e}")


def training(start, data, run, recipe="mpo", **options):
    fixed = {"train_iters": 2, "lr": 3e-3, "lr_warmup_iters": 0, "global_batch_size": 2, "tensorboard": False}
    return runs.config(start, data, recipe, valid_data_path=data, valid_shares="prompts", save=run, **fixed | options)


def summary_of(output):
    return json.loads((output / "metrics.json").read_text())


def printed_by(directory, arguments):
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["eval", *arguments.split()])
    return printed.getvalue()
