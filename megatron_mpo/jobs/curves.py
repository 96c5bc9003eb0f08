"""Read a run's metrics.jsonl as curves, for the reports."""

import collections
import math
from pathlib import Path

import numpy as np

from megatron_mpo.errors import UserError
from megatron_mpo.training.log import METRICS, read_metrics, step_of

Curves = dict[str, list[tuple[int, float]]]
LARGEST_DRAWN = 1e100  # an axis, with its margins and its ticks, would overflow long before a value does

PANELS = {  # each panel's title, and a pattern for the metrics that it shows
    "Loss": r"loss",
    "Loss terms": r"loss/.*|kl",
    "Rewards": r"rewards/(chosen|rejected|margins)|(generated/)?(reward|rewards/.*/mean)",
    "Accuracy": r"(rewards|logps)/accuracies|accept_rate|generated/accuracy",
    "Entropy": r"entropy",
    "Sampling": r"sampling/.*",
    "Gradient norm": r"grad_norm",
    "Tokens per second": r"tokens_per_second",
}


def read_curves(run: Path) -> Curves:
    """Read each metric's (step, value) points. A last line that is still being written is skipped."""
    path, curves = run / METRICS if run.is_dir() else run, collections.defaultdict(list)
    try:
        for number, (line, values) in enumerate(read_metrics(path), start=1):
            if values:
                for name, value in values.items():
                    curves[name].append((step_of(values), float(value)))
            elif line.endswith("\n"):
                raise UserError(f"{path}:{number} is not a line of metrics.")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not curves:
        raise UserError(f"{path} has no steps yet.")
    return dict(curves)


def drawable(curve: list[tuple[int, float]]) -> np.ndarray:
    """The curve as [points, 2], with NaN for the values that no axis can hold, and 0 for those that none can tell."""
    points = np.array(curve, float)
    size = np.abs(points[:, 1])
    points[size > LARGEST_DRAWN, 1], points[size < 1 / LARGEST_DRAWN, 1] = math.nan, 0
    return points
