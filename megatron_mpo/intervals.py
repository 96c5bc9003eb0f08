"""Confidence intervals, over prompts. Those are taken to be independent, and the pairs of one prompt are not."""

import math
import statistics
from collections.abc import Sequence

import scipy

CONFIDENCE = 0.95
_Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def independent_examples(sizes: Sequence[int]) -> float:
    """Kish's effective sample size, for prompts with these numbers of examples that each count as one observation."""
    return sum(sizes) ** 2 / sum(size**2 for size in sizes) if sizes else 0


def of_share(share: float, count: float) -> list[float]:
    """Wilson's score interval, for a share of `count` independent trials."""
    right = share * count
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [min(1.0, max(0.0, (right + _Z**2 / 2 + side) / (count + _Z**2))) for side in (-half, half)]


def of_accuracy(values: Sequence[float]) -> list[float]:
    """For one value a prompt, which is 0 or 1."""
    return of_share(statistics.fmean(values), len(values))


def of_pair_accuracy(by_prompt: Sequence[Sequence[float]]) -> list[float]:
    """For the values of each prompt's pairs. It is wide enough even if they are always right or wrong together."""
    sizes = list(map(len, by_prompt))
    return of_share(sum(map(sum, by_prompt)) / sum(sizes), independent_examples(sizes))


def of_accuracy_difference(differences: Sequence[float]) -> list[float]:
    """Agresti and Min's interval for matched pairs, for differences that are -1, 0 or 1.

    It adds half a prompt to each cell of the two-by-two table, so it has a width even if the models always agree.
    """
    net, disagreements, count = sum(differences), sum(map(abs, differences)) + 1, len(differences) + 2
    half = _Z * math.sqrt(disagreements - net**2 / count)
    return [min(1.0, max(-1.0, (net + side) / count)) for side in (-half, half)]


def of_mean(values: Sequence[float]) -> list[float] | None:
    """Student's t interval, or None if the values are all the same and so say nothing of their spread."""
    if len(set(values)) < 2:
        return None
    quantile = float(scipy.special.stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2))
    mean, half = statistics.fmean(values), quantile * statistics.stdev(values) / math.sqrt(len(values))
    return [mean - half, mean + half]


def of_pair_mean(by_prompt: Sequence[Sequence[float]]) -> list[float] | None:
    """For the values of each prompt's pairs, with the cluster-robust standard error of their mean."""
    count = sum(map(len, by_prompt))
    mean, size = sum(map(sum, by_prompt)) / count, count / len(by_prompt)
    return of_mean([mean + (sum(own) - len(own) * mean) / size for own in by_prompt])
