"""Say whether a model has got better: than what, on which data, by how much, and how surely."""

import math
from dataclasses import dataclass
from typing import Any

from megatron_mpo.intervals import of_share
from megatron_mpo.jobs.report.charts import number
from megatron_mpo.jobs.report.results import ACCURACY, MARGIN, REWARD, Metrics, ReportInput

PAIRS = "rewards/accuracies"
_NAMES = {ACCURACY: "accuracy", REWARD: "mean reward", "loss": "loss"}
_SIGN_TEST = 6  # prompts that all differ the same way by chance less than 5 times in 100
_FOR_AN_INTERVAL = "`megatron-mpo eval --reference-checkpoint` gives an interval."


@dataclass(frozen=True)
class Verdict:
    kind: str  # better, worse, unclear or none
    headline: str
    detail: str


def verdict(result: ReportInput) -> Verdict:
    """Generated answers decide if there is something to compare them with, and then pairs."""
    if not (scores := result.scores.get(None)):
        if data_of(result):
            return Verdict("none", "Not evaluated yet", "The run has held-out data, and no evaluation of it so far.")
        return Verdict("none", "Nothing was evaluated", "Train with --valid-data-path, or run `megatron-mpo eval`.")
    key = next((key for key in _NAMES if key in scores), None)
    compared = key and (_with_start(result, key) if result.is_run else _with_reference(scores, key))
    if PAIRS in scores and (key == "loss" or not compared):
        return _of_pairs(result, scores)
    found = f"Its {_NAMES[key]} is {_shown(scores[key], key)}. " if key else ""
    advice = "Train with --eval-at-start." if result.is_run else "Generate with --rewards and --reference-checkpoint."
    return compared or Verdict("none", "Nothing to compare it with", found + advice)


def weights_of(result: ReportInput) -> str:
    weights = str(result.option("checkpoint.pretrained_checkpoint") or "not recorded")
    if result.served:
        return f"the served model {result.served}"
    if result.is_run:
        return f"step {result.step or result.steps:,} of a run from {weights}"
    return weights + (f", with the adapter {adapter}" if (adapter := result.option("peft.lora_adapter")) else "")


def reference_of(result: ReportInput) -> str | None:
    if named := result.option("checkpoint.reference_checkpoint"):
        return str(named)
    return "the same weights without the adapter" if result.option("peft.lora_adapter") and not result.is_run else None


def data_of(result: ReportInput) -> str:
    """The examples that were evaluated, by the paths that run_config.yaml has now."""
    named = [
        str(x)
        for name in ("dataset.valid_data_path", "validation.eval_prompts_path")
        for x in result.option(name) or ()
    ]
    if fraction := result.option("dataset.valid_fraction"):
        named.append(f"a held-out {100 * fraction:g}% of {', '.join(result.option('dataset.data_path') or ())}")
    may_overlap = named and result.option("dataset.valid_shares") == "prompts"
    return ", ".join(named) + (" (it may be training data: --valid-shares prompts)" if may_overlap else "")


def _judged(than: str, low: float, high: float, detail: str) -> Verdict:
    if low > 0:
        return Verdict("better", f"Better than {than}", detail)
    if high < 0:
        return Verdict("worse", f"Worse than {than}", detail)
    return Verdict("unclear", f"No clear difference from {than}", detail)


def _with_reference(scores: Metrics, key: str) -> Verdict | None:
    if (gain := scores.get(f"difference/{key}")) is None:
        return None
    own, other = (_shown(_value(scores[name]), key) for name in (key, f"reference/{key}"))
    detail = f"Its {_NAMES[key]} is {own}, and the reference's {other}: a gain of {_shown(gain, key, is_gain=True)}."
    if isinstance(gain, tuple):
        return _judged("the reference", gain[1], gain[2], detail)
    sure = gain if scores.get("prompts", 0) >= _SIGN_TEST else 0
    return _judged("the reference", sure, sure, f"{detail} It is the same for every prompt, so it has no interval.")


def _with_start(run: ReportInput, key: str) -> Verdict | None:
    """A run logs only means, so the interval is Newcombe's for two shares. It ignores that the prompts are the same."""
    (step, first), (_, last) = run.curves[f"eval/{key}"][0], run.curves[f"eval/{key}"][-1]
    if step == run.step or not math.isfinite(last - first):
        return None
    than = f"step {step:,}" if step else "the starting model"
    detail = f"Its {_NAMES[key]} went from {_shown(first, key)} to {_shown(last, key)}"
    if key != ACCURACY or not (count := run.scores[None].get("prompts")):
        way = "Higher" if last > first else "Lower" if last < first else "No other"
        return Verdict("unclear", f"{way} {_NAMES[key]} than {than}", f"{detail}. {_FOR_AN_INTERVAL}")
    (low, high), (low_0, high_0), gain = of_share(last, count), of_share(first, count), last - first
    ends = gain - math.hypot(last - low, high_0 - first), gain + math.hypot(high - last, first - low_0)
    return _judged(than, *ends, f"{detail}: a gain of {_shown((gain, *ends), key, is_gain=True)}.")


def _of_pairs(result: ReportInput, scores: Metrics) -> Verdict:
    has_reference = result.option("objective.reference") is not None
    than = (
        ("the starting model" if result.is_run and not reference_of(result) else "the reference")
        if has_reference
        else "chance"
    )
    share = scores[PAIRS]
    if _value(scores.get(MARGIN)) == _value(share) == 0:
        return Verdict("unclear", f"No different from {than}", "It gives both responses of a pair the same reward.")
    if result.is_run and "examples" in scores:
        share = share, *of_share(share, scores.get("independent_examples") or scores["examples"])
    how = f"favours the chosen response more than {than} does" if has_reference else "prefers the chosen response"
    detail = f"It {how} in {_shown(share, PAIRS)} of the pairs. Chance is 50%."
    if not isinstance(share, tuple):
        return Verdict(
            "unclear", f"{'Ahead of' if share > 0.5 else 'Not ahead of'} {than}", f"{detail} {_FOR_AN_INTERVAL}"
        )
    return _judged(than, share[1] - 0.5, share[2] - 0.5, detail)


def _value(score: Any) -> Any:
    return score[0] if isinstance(score, tuple) else score


def _shown(score: Any, key: str, *, is_gain: bool = False) -> str:
    def one(value: float | None) -> str:
        if "accura" not in key or value is None:
            return number(value)
        return f"{100 * value:+.1f}" if is_gain else f"{value:.1%}"

    unit = " points" if is_gain and "accura" in key else ""
    if not isinstance(score, tuple):
        return one(score) + unit
    return f"{one(score[0])}{unit} (95% interval {one(score[1])} to {one(score[2])})"
