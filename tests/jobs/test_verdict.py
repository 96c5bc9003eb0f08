"""The report's verdict, from the metrics that a run or an evaluation has stored."""

import json

import pytest
import yaml

from megatron_mpo.jobs.report.results import read_results
from megatron_mpo.jobs.report.verdict import verdict
from tests.support import rows

PAIRS = {"rewards/margins": 0.1, "loss": 0.5, "examples": 100}


@pytest.mark.parametrize(
    ("evaluations", "headline", "detail"),
    [
        # Wilson's intervals are 48.3 to 70.7 and 69.2 to 87.7, whose halves add in squares.
        (
            [{"generated/accuracy": x / 70, "prompts": 70} for x in (42, 56)],
            "Better than the starting model",
            "from 60.0% to 80.0%: a gain of +20.0 points (95% interval +4.8 to +34.0)",
        ),
        (
            [PAIRS | {"rewards/accuracies": 0.7}],
            "Better than the starting model",
            "70.0% (95% interval 60.4% to 78.1%)",
        ),
        (
            [PAIRS | {"rewards/accuracies": 0.7, "independent_examples": 10}],
            "No clear difference from the starting model",
            "70.0% (95% interval 39.7% to 89.2%)",
        ),
        ([PAIRS | {"rewards/accuracies": 0.3}], "Worse than the starting model", "Chance is 50%"),
        ([PAIRS | {"rewards/accuracies": 0.55}], "No clear difference from the starting model", "55.0%"),
        ([PAIRS | {"rewards/accuracies": 0, "rewards/margins": 0}], "No different from the starting model", ""),
        ([{"rewards/accuracies": 0.9}], "Ahead of the starting model", "gives an interval"),  # an earlier release's
        ([{"loss": 2}, {"loss": 1}], "Lower loss than the starting model", "from 2 to 1"),
        ([{"generated/accuracy": 0.5}], "Nothing to compare it with", "--eval-at-start"),
    ],
)
def test_a_runs_verdict(evaluations, headline, detail, tmp_path):
    lines = [{f"eval/{key}": x for key, x in (own | {"step": step}).items()} for step, own in enumerate(evaluations)]
    rows.write_jsonl(tmp_path / "metrics.jsonl", lines)
    (tmp_path / "run_config.yaml").write_text(yaml.safe_dump({"objective": {"reference": "model"}}))
    said = verdict(read_results(tmp_path, "run"))
    assert said.headline == headline and detail in said.detail


@pytest.mark.parametrize(("prompts", "headline"), [(6, "Worse than"), (5, "No clear difference from")])
def test_a_loss_on_every_prompt_is_judged_by_the_sign_test(prompts, headline, tmp_path):
    metrics = {"generated/reward": 0, "reference/generated/reward": 1, "difference/generated/reward": -1}
    summary = {"format_version": 1, "examples": prompts, "prompts": prompts, "metrics": metrics, "sources": {}}
    (tmp_path / "metrics.json").write_text(json.dumps(summary))
    assert verdict(read_results(tmp_path, "eval")).headline == f"{headline} the reference"
