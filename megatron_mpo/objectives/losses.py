"""The preference losses. Each maps a micro-batch's pairs to one value per pair. A new loss is one function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatron_mpo.config.schema import ObjectiveConfig


@dataclass(frozen=True)
class Pairs:
    """The log-probs of a micro-batch's pairs.

    Tensors are [pairs, 2], chosen then rejected. With `sft` as the only loss they are [examples, 1].
    """

    logps: Tensor  # the policy's summed log-probs, with ld_alpha applied
    plain_logps: Tensor  # the same without ld_alpha
    reference_logps: Tensor | None
    lengths: Tensor
    mean_length: float | None  # of the global batch's chosen responses, under --calculate-per-token-loss
    shift: float  # BCO's delta
    options: ObjectiveConfig
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # [pairs] for each of --pair-columns

    @property
    def log_ratios(self) -> Tensor:
        assert self.reference_logps is not None, "this loss must list 'reference' in its @loss decorator"
        return self.logps - self.reference_logps

    @property
    def rewards(self) -> Tensor:
        return self.options.beta * self.log_ratios

    @property
    def margin(self) -> Tensor:
        return difference(self.rewards)


def difference(both: Tensor) -> Tensor:
    """Chosen minus rejected."""
    return both[:, 0] - both[:, 1]


Formula = Callable[[Pairs], Tensor]


@dataclass(frozen=True)
class Loss:
    formula: Formula
    uses: frozenset[str]  # the options that it reads, plus "reference" and "rejected" if it needs those


LOSSES: dict[str, Loss] = {}
LIKE_DPO = ("rejected", "reference", "beta", "ld_alpha")


def loss(*uses: str) -> Callable[[Formula], Formula]:
    """Declare the options and inputs that a loss uses. A user's loss without this decorator uses `LIKE_DPO`.

    An input that no selected loss uses is not built, and an option that none uses is refused.
    """

    def register(formula: Formula) -> Formula:
        vars(formula)["uses"] = uses
        if formula.__module__ == __name__:  # a user's loss never takes a built-in one's name
            LOSSES[formula.__name__] = Loss(formula, frozenset(uses))
        return formula

    return register


@loss(*LIKE_DPO, "label_smoothing")
def sigmoid(pairs: Pairs) -> Tensor:
    """DPO, arXiv:2305.18290; with label smoothing, conservative DPO."""
    flip = pairs.options.label_smoothing
    return -(1 - flip) * logsigmoid(pairs.margin) - flip * logsigmoid(-pairs.margin)


@loss(*LIKE_DPO, "bco_shift")
def bco_pair(pairs: Pairs) -> Tensor:
    """BCO, arXiv:2404.04656: MPO's quality term."""
    chosen, rejected = (pairs.rewards - pairs.shift).unbind(1)
    return -logsigmoid(chosen) - logsigmoid(-rejected)


@loss("calculate_per_token_loss")
def sft(pairs: Pairs) -> Tensor:
    """The chosen response's mean negative log-likelihood: MPO's generation term."""
    return -pairs.plain_logps[:, 0] / (pairs.mean_length or pairs.lengths[:, 0])


@loss(*LIKE_DPO)
def hinge(pairs: Pairs) -> Tensor:
    """SLiC-HF, arXiv:2305.10425."""
    return torch.relu(1 - pairs.margin)


@loss(*LIKE_DPO)
def ipo(pairs: Pairs) -> Tensor:
    """IPO, arXiv:2310.12036, on length-normalized log-ratios."""
    return (difference(pairs.log_ratios / pairs.lengths) - 0.5 / pairs.options.beta) ** 2


@loss(*LIKE_DPO, "label_smoothing")
def robust(pairs: Pairs) -> Tensor:
    """Robust DPO, arXiv:2403.00409."""
    flip = pairs.options.label_smoothing
    return (-(1 - flip) * logsigmoid(pairs.margin) + flip * logsigmoid(-pairs.margin)) / (1 - 2 * flip)


@loss(*LIKE_DPO)
def sigmoid_norm(pairs: Pairs) -> Tensor:
    """DPO on length-normalized rewards."""
    return -logsigmoid(difference(pairs.rewards / pairs.lengths))


@loss(*LIKE_DPO, "label_smoothing")
def exo_pair(pairs: Pairs) -> Tensor:
    """EXO, arXiv:2402.00856."""
    flip, z = pairs.options.label_smoothing, pairs.margin
    return z.sigmoid() * (logsigmoid(z) - math.log1p(-flip)) + (-z).sigmoid() * (logsigmoid(-z) - math.log(flip))


@loss(*LIKE_DPO)
def nca_pair(pairs: Pairs) -> Tensor:
    """NCA, arXiv:2402.05369."""
    chosen, rejected = pairs.rewards.unbind(1)
    return -logsigmoid(chosen) - logsigmoid(-chosen) / 2 - logsigmoid(-rejected) / 2


@loss(*LIKE_DPO)
def sppo_hard(pairs: Pairs) -> Tensor:
    """SPPO with hard labels, arXiv:2405.00675."""
    chosen, rejected = pairs.log_ratios.unbind(1)
    target = 0.5 / pairs.options.beta
    return (chosen - target) ** 2 + (rejected + target) ** 2


@loss(*LIKE_DPO)
def apo_zero(pairs: Pairs) -> Tensor:
    """APO, arXiv:2408.06266, for chosen responses better than the model's own."""
    return 1 - difference(pairs.rewards.sigmoid())


@loss(*LIKE_DPO)
def apo_down(pairs: Pairs) -> Tensor:
    """APO, arXiv:2408.06266, for chosen responses worse than the model's own."""
    return pairs.rewards[:, 0].sigmoid() + 1 - pairs.margin.sigmoid()


@loss(*LIKE_DPO, "discopop_tau")
def discopop(pairs: Pairs) -> Tensor:
    """DiscoPOP, arXiv:2406.08414."""
    z = pairs.margin
    gate = z / pairs.options.discopop_tau
    # exp(-z) overflows where sigmoid(gate) has already underflowed to 0, so they are multiplied in log space.
    return -(-gate).sigmoid() * logsigmoid(z) + (logsigmoid(gate) - z).exp()


@loss(*LIKE_DPO, "label_smoothing")
def udpo(pairs: Pairs) -> Tensor:
    """Unbiased DPO under label noise."""
    odds = pairs.options.label_smoothing / (1 - pairs.options.label_smoothing)
    log_odds = math.log(odds) if odds else -math.inf
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return -scale * torch.logaddexp(logsigmoid(pairs.margin), log_odds + logsigmoid(-pairs.margin))


@loss("rejected", "beta", "ld_alpha", "simpo_gamma")
def simpo(pairs: Pairs) -> Tensor:
    """SimPO, arXiv:2405.14734."""
    return -logsigmoid(pairs.options.beta * difference(pairs.logps / pairs.lengths) - pairs.options.simpo_gamma)


@loss("rejected", "ld_alpha")
def orpo(pairs: Pairs) -> Tensor:
    """ORPO's odds-ratio term, arXiv:2403.07691. Mix it with `sft`."""
    # A response whose probability rounds to 1 would have infinite odds.
    logps = (pairs.logps / pairs.lengths).clamp(max=-torch.finfo(torch.float32).eps)
    return -logsigmoid(difference(logps - (-logps.expm1()).log()))
