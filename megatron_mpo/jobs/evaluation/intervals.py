"""Confidence intervals, over examples or prompts that are taken to be independent."""

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95
_Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def of_accuracy(values: Sequence[float]) -> list[float]:
    """Wilson's score interval, for values that are 0 or 1."""
    right, count = sum(values), len(values)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [min(1.0, max(0.0, (right + _Z**2 / 2 + side) / (count + _Z**2))) for side in (-half, half)]


def of_accuracy_difference(differences: Sequence[float]) -> list[float]:
    """Agresti and Min's interval for matched pairs, for differences that are -1, 0 or 1.

    It adds half a prompt to each cell of the two-by-two table, so it has a width even if the models always agree.
    """
    net, disagreements, count = sum(differences), sum(map(abs, differences)) + 1, len(differences) + 2
    half = _Z * math.sqrt(disagreements - net**2 / count)
    return [min(1.0, max(-1.0, (net + side) / count)) for side in (-half, half)]


def of_mean(values: Sequence[float]) -> list[float] | None:
    """The normal approximation, or None if the values are all the same and so say nothing of their spread."""
    if len(set(values)) < 2:
        return None
    mean, half = statistics.fmean(values), _Z * statistics.stdev(values) / math.sqrt(len(values))
    return [mean - half, mean + half]
