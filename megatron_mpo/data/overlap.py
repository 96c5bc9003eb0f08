"""Find the prompts and images that examples share, by their content, to keep held-out examples apart from training."""

from dataclasses import dataclass, field

import numpy as np


def _none() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class Overlap:
    """How the held-out examples were kept apart from the training examples."""

    DETAIL = "the held-out example has a prompt or an image that is also trained on"

    left_out: np.ndarray = field(default_factory=_none)  # held-out examples, by their index in the catalog
    note: str = ""  # for the user
