"""Plot the metrics.jsonl of one or several runs."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from megatron_mpo.errors import UserError
from megatron_mpo.jobs.report.charts import PANELS, drawable
from megatron_mpo.jobs.report.results import Curves, read_curves

_DASHES = ("-", "--", ":", "-.")


def render_picture(runs: Sequence[Path], kind: str) -> bytes:
    """The content of a file of the `kind` png, svg or pdf."""
    draw({str(run): read_curves(run) for run in runs}).savefig(file := io.BytesIO(), format=kind, dpi=100)
    return file.getvalue()


@matplotlib.rc_context({"text.parse_math": False})  # a name may have dollar signs
def draw(runs: Mapping[str, Curves]) -> Figure:
    """Plot training metrics as a running mean over the faint raw values, and held-out metrics as dots."""
    metrics = dict.fromkeys(name.removeprefix("eval/") for curves in runs.values() for name in curves)
    panels = {title: [name for name in metrics if re.fullmatch(pattern, name)] for title, pattern in PANELS.items()}
    panels = {title: names for title, names in panels.items() if names}
    if not panels:
        raise UserError(f"{', '.join(runs)}: no line has a loss, or any other metric to plot.")
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4 * columns, 2.9 * rows), layout="constrained")
    for position, (title, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, position, title=title, xlabel="step")
        axes.grid(alpha=0.25)
        # With one run, each metric has a colour. With several, each run has a colour and each metric a line style.
        styles: list[dict[str, Any]] = [
            {"color": f"C{n}"} if len(runs) == 1 else {"linestyle": _DASHES[n % 4]} for n in range(len(names))
        ]
        for number, curves in enumerate(runs.values()):
            for name, style in zip(names, styles, strict=True):
                style = {"color": f"C{number}", **style}
                if name in curves:
                    steps, values = drawable(curves[name]).T
                    axes.plot(steps, values, alpha=0.2, linewidth=0.7, **style)
                    axes.plot(steps, _running_mean(values), marker="." if len(steps) == 1 else "", **style)
                if f"eval/{name}" in curves:
                    axes.plot(*drawable(curves[f"eval/{name}"]).T, "o", color=style["color"], markeredgecolor="black")
        if len(names) > 1:
            axes.legend(
                [
                    Line2D([], [], color=style.get("color", "grey"), linestyle=style.get("linestyle"))
                    for style in styles
                ],
                names,
                fontsize="small",
            )
    if len(runs) > 1:
        keys = [Line2D([], [], color=f"C{number}") for number in range(len(runs))]
        figure.legend(keys, list(runs), loc="outside lower center", ncols=2)
    return figure


def _running_mean(values: np.ndarray) -> np.ndarray:
    """A centred moving average, over a fiftieth of the run."""
    window = np.ones(len(values) // 100 * 2 + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")
