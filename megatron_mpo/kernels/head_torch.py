"""The head's passes over a tile of logits, in plain torch: the definition that the other back ends follow.

`stats` is [4, rows] in float32. With z a row's logits so far, it holds

    peak = max z      mass = sum exp(z - peak)      squares = sum exp(z - peak)^2      the label's logit, or 0
"""

import torch
from torch import Tensor


class TorchTiles:
    """`logits` is [rows, columns], float32 and contiguous, and starts at `first_column` of the vocabulary."""

    name = "plain torch"

    def fold(self, logits: Tensor, labels: Tensor, stats: Tensor, first_column: int) -> None:
        """Merge the tile into `stats`."""
        peak, mass, squares, picked = stats
        new_peak = torch.maximum(peak, logits.amax(1))
        shrink = (peak - new_peak).exp()
        terms = (logits - new_peak[:, None]).exp_()
        mass.mul_(shrink).add_(terms.sum(1))
        squares.mul_(shrink.square()).add_(terms.square_().sum(1))
        peak.copy_(new_peak)
        column, inside = _locate(labels - first_column, logits.shape[1])
        picked.copy_(logits.gather(1, column)[:, 0].where(inside, picked))

    def gradient(
        self, logits: Tensor, labels: Tensor, stats: Tensor, upstream: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        """`upstream` x (one-hot label - softmax), given the whole vocabulary's `stats`. It may overwrite `logits`."""
        peak, mass, _, _ = stats
        grad = logits.sub_(peak[:, None]).exp_().mul_((-upstream / mass)[:, None])
        column, inside = _locate(labels - first_column, logits.shape[1])
        return grad.scatter_add_(1, column, upstream.where(inside, 0)[:, None]).to(dtype)


def _locate(column: Tensor, width: int) -> tuple[Tensor, Tensor]:
    clamped = column.clamp(0, width - 1)
    return clamped[:, None], clamped == column
