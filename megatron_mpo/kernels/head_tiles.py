"""The fused head's kernels over a tile of logits, in plain torch and in C++. The first are the reference.

`stats` holds each row's running softmax statistics, as [4, rows] in float32. With z the row's logits so far, they are

    row_max = max z
    sum_exp = sum exp(z - row_max)
    sum_exp_sq = sum exp(z - row_max)^2
    the label's logit, or 0
"""

import enum
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from megatron_mpo.kernels import backends
from megatron_mpo.kernels.backends import run_cpp


class DivergenceKind(enum.IntEnum):
    """The kinds of divergence. The C++ and Triton kernels rely on these numbers."""

    L1 = 0
    FORWARD_KL = 1
    REVERSE_KL = 2
    JENSEN_SHANNON = 3


@dataclass(frozen=True)
class Divergence:
    """A sum over the vocabulary of some f(q, p), for a student's q and a teacher's p."""

    kind: DivergenceKind
    share: float = 0.5  # the teacher's weight in the Jensen-Shannon mixture

    @classmethod
    def generalised(cls, share: float) -> Self:
        """GKD's generalised Jensen-Shannon divergence, arXiv:2306.13649: KL(p || q) at 0, and KL(q || p) at 1."""
        if 0 < share < 1:
            return cls(DivergenceKind.JENSEN_SHANNON, share)
        return cls(DivergenceKind.FORWARD_KL if share == 0 else DivergenceKind.REVERSE_KL)

    def terms(self, log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        """The terms f of the divergence, and the *pull* q df/dq, from which the logits' gradient follows.

        The pull may be off by a multiple of q, which cancels in the gradient of a softmax.
        """
        q, p = log_q.exp(), log_p.exp()
        if self.kind == DivergenceKind.L1:
            return (q - p).abs(), q * (q - p).sign()
        if self.kind == DivergenceKind.FORWARD_KL:
            return p * (log_p - log_q), -p
        if self.kind == DivergenceKind.REVERSE_KL:
            pull = q * (log_q - log_p)
            return pull, pull
        log_mix = torch.logaddexp(log_p + math.log(self.share), log_q + math.log1p(-self.share))
        pull = (1 - self.share) * q * (log_q - log_mix)
        return self.share * p * (log_p - log_mix) + pull, pull


class TorchTiles:
    """The tile kernels in plain torch, and the base class of the other backends.

    A tile is [rows, columns], float32 and contiguous, and starts at `first_column` of the vocabulary.
    """

    name = "plain torch"

    def fold(self, logits: Tensor, labels: Tensor, stats: Tensor, first_column: int) -> None:
        """Merge a tile into the running softmax statistics, `stats`."""
        row_max, sum_exp, sum_exp_sq, picked = stats
        new_max = torch.maximum(row_max, logits.amax(1))
        shrink = (row_max - new_max).exp()
        terms = (logits - new_max[:, None]).exp_()
        sum_exp.mul_(shrink).add_(terms.sum(1))
        sum_exp_sq.mul_(shrink.square()).add_(terms.square_().sum(1))
        row_max.copy_(new_max)
        column, inside = locate(labels - first_column, logits.shape[1])
        picked.copy_(logits.gather(1, column)[:, 0].where(inside, picked))

    def gradient(
        self, logits: Tensor, labels: Tensor, stats: Tensor, upstream: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        """The gradient of a tile of logits: `upstream` x (one-hot label - softmax).

        `stats` must cover the whole vocabulary. `logits` may be overwritten.
        """
        row_max, sum_exp, _, _ = stats
        grad = logits.sub_(row_max[:, None]).exp_().mul_((-upstream / sum_exp)[:, None])
        column, inside = locate(labels - first_column, logits.shape[1])
        return grad.scatter_add_(1, column, upstream.where(inside, 0)[:, None]).to(dtype)

    def compare(self, student: Tensor, teacher: Tensor, stats: Tensor, sums: Tensor, divergence: Divergence) -> None:
        """Add each row's f and pull to `sums` [2, rows]. Overwrite `student` with q, and `teacher` with the pull.

        `stats` is [2, 4, rows]: the student's and the teacher's, over the whole vocabulary.
        """
        log_q, log_p = (
            z - z_stats[0, :, None] - z_stats[1, :, None].log()
            for z, z_stats in zip((student, teacher), stats, strict=True)
        )
        value, pull = divergence.terms(log_q, log_p)
        sums += torch.stack([value.sum(1), pull.sum(1)])
        student.copy_(log_q.exp())
        teacher.copy_(pull)

    def blend(
        self, q: Tensor, pull: Tensor, labels: Tensor, scales: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        """The gradient of the student's logits: scales[0] x q + scales[1] x pull + scales[2] x one-hot label.

        `q` may be overwritten.
        """
        grad = q.mul_(scales[0, :, None]).addcmul_(pull, scales[1, :, None])
        column, inside = locate(labels - first_column, q.shape[1])
        return grad.scatter_add_(1, column, scales[2].where(inside, 0)[:, None]).to(dtype)


def locate(column: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Clamp column indices into a tile. Returns them as [rows, k] for a gather, and whether each was inside it."""
    clamped = column.clamp(0, width - 1)
    return clamped.view(len(column), -1), clamped == column


class CppTiles(TorchTiles):
    """The backend on a CPU, which calls the kernels in csrc/."""

    def __init__(self) -> None:
        self.name = f"C++ ({backends.instruction_set()})"

    def fold(self, logits: Tensor, labels: Tensor, stats: Tensor, first_column: int) -> None:
        run_cpp("fold", logits, labels, stats, first_column)

    def gradient(
        self, logits: Tensor, labels: Tensor, stats: Tensor, upstream: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        run_cpp("gradient", logits, labels, stats, upstream, first_column)
        return logits.to(dtype)

    def compare(self, student: Tensor, teacher: Tensor, stats: Tensor, sums: Tensor, divergence: Divergence) -> None:
        run_cpp("compare", student, teacher, stats, sums, int(divergence.kind), divergence.share)

    def blend(
        self, q: Tensor, pull: Tensor, labels: Tensor, scales: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        run_cpp("blend", q, pull, labels, scales, first_column)
        return q.to(dtype)
