"""Choose what a report draws, and lay out a metric's curves as SVG paths, thinned so that every spike stays."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_mpo.jobs.report.results import ReportInput

SPANS, MEAN_SPANS = 200, 50  # of a curve, each of which keeps its lowest and highest point, or gives its mean
LOG_RANGE = 30  # a curve that rises this many times above its median gets a log scale
LARGEST_DRAWN = 1e100  # an axis, with its margins and its ticks, would overflow long before a value does

PANELS = {  # each panel's title, and a pattern for the metrics that it shows
    "Loss": r"loss",
    "Loss terms": r"loss/.*|kl|teacher_kl|teachers/.*",
    "Rewards": r"rewards/(chosen|rejected|margins)|(generated/)?(reward|rewards/.*/mean)",
    "Accuracy": r"(rewards|logps)/accuracies|accept_rate|generated/accuracy",
    "Entropy": r"entropy",
    "Sampling": r"sampling/.*|judge/failure_frequency",
    "Gradient norm": r"grad_norm",
    "Tokens per second": r"tokens_per_second",
}


@dataclass(frozen=True)
class Series:
    run: int
    label: str
    is_held_out: bool
    points: str  # "x,y x,y ...", in percent of the plot from its top left
    means: str  # likewise, for a long curve of training
    readings: str  # JSON: every `step` or else the `first`, every value, and each span's last step and mean
    last: str  # its last reading


@dataclass(frozen=True)
class Chart:
    title: str
    steps: float  # that its width stands for
    series: list[Series]
    x_ticks: list[tuple[float, str]]  # each with its place in percent
    y_ticks: list[tuple[float, str]]
    notes: list[str]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def of_values(cls, values: np.ndarray) -> "_Axis":
        is_log = bool(values.min() > 0 and values.max() > LOG_RANGE * np.median(values))
        low, high = np.log10([values.min(), values.max()]) if is_log else (values.min(), values.max())
        margin = (high - low) / 20 or abs(high) / 10 or 1
        return cls(low - margin, high + margin, is_log)

    def place(self, values: np.ndarray) -> np.ndarray:
        return 100 * ((np.log10(values) if self.is_log else values) - self.low) / (self.high - self.low)

    def ticks(self, *, least_gap: float = 0) -> list[tuple[float, str]]:
        """A few round values, each as its place and its label."""
        rough = max((self.high - self.low) / 5, least_gap, 0.5 if self.is_log else 0)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(
            unit * each for each in ((10,) if self.is_log and unit < 1 else (1, 2, 5, 10)) if unit * each >= rough
        )
        values = gap * np.arange(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        values = 10**values if self.is_log else values
        digits = next((n for n in range(6, 17) if len({f"{each:.{n}g}" for each in values}) == len(values)), 17)
        return [
            (round(place, 1), f"{value:,.{digits}g}") for place, value in zip(self.place(values), values, strict=True)
        ]


def drawable(curve: list[tuple[int, float]]) -> np.ndarray:
    """The curve as [points, 2], with NaN for the values that no axis can hold, and 0 for those that none can tell."""
    points = np.array(curve, float)
    size = np.abs(points[:, 1])
    points[size > LARGEST_DRAWN, 1], points[size < 1 / LARGEST_DRAWN, 1] = math.nan, 0
    return points


def number(value: object) -> str:
    """Four significant digits, or a whole count."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return "not finite"
    if isinstance(value, tuple):
        return "{} ({} to {})".format(*map(number, value))
    if not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def chart(title: str, key: str, runs: Sequence[ReportInput]) -> Chart:
    """The chart of `key` in training and held out, for each run that has it."""
    curves, notes = [], []
    for index, run in enumerate(runs):
        for name in (name for name in (key, f"eval/{key}") if name in run.curves):
            label = f"{run.name}, {'training' if name == key else 'held out'}"
            points = drawable(run.curves[name])
            if not (is_finite := np.isfinite(points[:, 1])).all():
                lost = np.array(run.curves[name])[~is_finite]
                what = f"beyond ±{LARGEST_DRAWN:g} or not finite" if np.isfinite(lost[:, 1]).any() else "not finite"
                notes.append(f"{label}: {len(lost):,} {what}, first at step {lost[0, 0]:,.0f}")
            if is_finite.any():
                curves.append((index, label, name != key, run.curves[name], points[is_finite]))
    if not curves:
        return Chart(title, 1, [], [], [], notes)
    every = np.concatenate([points for *_, points in curves])
    across, up = _Axis(0, max(1, every[:, 0].max(), *(run.steps for run in runs))), _Axis.of_values(every[:, 1])

    def placed(points: np.ndarray) -> str:
        places = zip(across.place(points[:, 0]), 100 - up.place(points[:, 1]), strict=True)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in places)

    series = []
    for index, label, is_held_out, curve, points in sorted(curves, key=lambda curve: curve[2]):
        spans = [] if is_held_out or len(points) <= MEAN_SPANS else _spans(points, MEAN_SPANS)
        means = placed(np.array([span.mean(0) for span in spans])) if spans else ""
        last = f"{number(curve[-1][1])} at step {curve[-1][0]:,}"
        series.append(
            Series(index, label, is_held_out, placed(_extremes(points)), means, _readings(curve, spans), last)
        )
    return Chart(
        title + (" (log scale)" if up.is_log else ""),
        across.high,
        series,
        across.ticks(least_gap=max(1, across.high / 4)),
        up.ticks(),
        notes,
    )


def _readings(curve: list[tuple[int, float]], spans: Sequence[np.ndarray]) -> str:
    """Values are joined into one text, since a page would escape the quotes around each."""
    steps = [step for step, _ in curve]
    where = {"first": steps[0]} if steps == list(range(steps[0], steps[-1] + 1)) else {"steps": steps}
    means = [(span[-1, 0], number(float(span[:, 1].mean()))) for span in spans]
    return json.dumps(where | {"values": ";".join(number(value) for _, value in curve), "means": means})


def _spans(points: np.ndarray, most: int) -> list[np.ndarray]:
    return np.array_split(points, min(most, len(points)))


def _extremes(points: np.ndarray) -> np.ndarray:
    """The first and last of `points` [points, 2], and the lowest and highest of each span, in order of step."""
    extremes = (span[[span[:, 1].argmin(), span[:, 1].argmax()]] for span in _spans(points, SPANS))
    return np.unique(np.concatenate([points[[0, -1]], *extremes]), axis=0)
