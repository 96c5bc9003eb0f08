"""Make preference pairs of scored responses."""

import itertools
import random
from collections.abc import Mapping


def ranked_pairs(scores: Mapping[str, float | None], most: int, rng: random.Random) -> list[tuple[str, str]]:
    """Draw up to `most` of the pairs of a text with one that scores lower. A text without a score is in none."""
    known = {text: score for text, score in scores.items() if score is not None}
    candidates = [(one, other) for one, other in itertools.permutations(known, 2) if known[one] > known[other]]
    return rng.sample(candidates, min(len(candidates), most))
