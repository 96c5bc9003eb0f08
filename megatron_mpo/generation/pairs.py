"""Make preference pairs of scored responses."""

import itertools
import random
from collections.abc import Mapping


def ranked_pairs(scores: Mapping[str, float], most: int, rng: random.Random) -> list[tuple[str, str]]:
    """Draw up to `most` of the pairs of a text with one that scores lower."""
    candidates = [(one, other) for one, other in itertools.permutations(scores, 2) if scores[one] > scores[other]]
    return rng.sample(candidates, min(len(candidates), most))
