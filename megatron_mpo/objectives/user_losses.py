"""Import a loss of the user's, and check what it returns."""

import dataclasses
import functools

import torch
from torch import Tensor

from megatron_mpo.config.user_code import describe_error, import_function
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.losses import LIKE_DPO, LOSSES, Formula, Loss, Pairs

_USABLE = frozenset().union(*(each.uses for each in LOSSES.values() if "rejected" in each.uses))


def is_users(name: str) -> bool:
    return ":" in name


def user_loss(name: str) -> Loss:
    """Wrap a user's function as a loss term, whose formula raises `UserError` for whatever is wrong with it."""
    formula = import_function(name, kind="loss")
    uses = frozenset(getattr(formula, "uses", LIKE_DPO))
    if unknown := uses - _USABLE:
        raise UserError(f"The loss {name} lists {min(unknown)!r} in @loss, which takes {', '.join(sorted(_USABLE))}.")
    if "bco_shift" in uses and "rejected" not in uses:
        raise UserError(f"The loss {name} lists 'bco_shift' in @loss, which is a mean over both sides. Add 'rejected'.")
    return Loss(functools.partial(_checked, name, formula), uses)


def _checked(name: str, formula: Formula, pairs: Pairs) -> Tensor:
    if not (count := len(pairs.logps)):  # a micro-batch that only keeps its rank in step
        return pairs.logps.sum(1)
    copies = {key: value.clone() for key, value in vars(pairs).items() if isinstance(value, Tensor)}
    try:
        values = formula(dataclasses.replace(pairs, **copies))  # type: ignore[arg-type]  # it may change them in place
        fault = _fault(values, [copies["logps"], copies["plain_logps"]], count)
    except Exception as error:  # the user's function may raise anything
        raise UserError(f"The loss {name} failed: {describe_error(error)}") from error
    if fault:
        raise UserError(f"The loss {name} returned {fault}.")
    return values.to(pairs.logps)


def _fault(values: object, logps: list[Tensor], count: int) -> str | None:
    wanted = f"Return a tensor of shape [{count}], with one value for each pair: the trainer takes the mean"
    if not isinstance(values, Tensor):
        return f"a {type(values).__name__}. {wanted}"
    if values.shape != (count,):
        return f"a tensor of shape {list(values.shape)}. {wanted}"
    if not logps[0].requires_grad:  # an evaluation
        return None
    # A trial of the formula's own backward pass, which would otherwise fail in the middle of the pipeline's schedule.
    found = values.requires_grad and torch.autograd.grad(values.sum(), logps, retain_graph=True, allow_unused=True)
    if not found or all(gradient is None for gradient in found):
        return (
            "values with no gradient, so it would train nothing. Compute them from the policy's log-probs with torch's "
            "operations, and without detach(), item() or numpy"
        )
    return None
