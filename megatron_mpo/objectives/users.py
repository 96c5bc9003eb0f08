"""Call a function of the user's inside a loss, and turn whatever is wrong with it into a `UserError`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.config.user_code import describe_error
from megatron_mpo.errors import UserError


def checked(
    subject: str, formula: Callable[[Any], Any], inputs: Any, like: Tensor, *, each: str, trains: Sequence[str] = ()
) -> Tensor:
    """`formula` of the dataclass `inputs`. It must give a value for `each` entry of `like`.

    In training it must also have a gradient to one of the fields that `trains` names.
    """
    copies = {key: value.clone() for key, value in vars(inputs).items() if isinstance(value, Tensor)}
    try:
        values = formula(dataclasses.replace(inputs, **copies))  # it may change them in place
        fault = _fault(values, [copies[name] for name in trains], like.shape, each)
    except Exception as error:  # the user's function may raise anything
        raise UserError(f"{subject} failed: {describe_error(error)}") from error
    if fault:
        raise UserError(f"{subject} returned {fault}.")
    return values.to(like)


def _fault(values: object, logps: list[Tensor], shape: torch.Size, each: str) -> str | None:
    wanted = f"Return a tensor of shape {list(shape)}, with one value for each {each}"
    wanted += ": the trainer takes the mean" if logps else ""
    if not isinstance(values, Tensor):
        return f"a {type(values).__name__}. {wanted}"
    if values.shape != shape:
        return f"a tensor of shape {list(values.shape)}. {wanted}"
    if not (logps and logps[0].requires_grad):  # as in an evaluation
        return None
    # A trial of the formula's own backward pass, which would otherwise fail in the middle of the pipeline's schedule.
    found = values.requires_grad and torch.autograd.grad(values.sum(), logps, retain_graph=True, allow_unused=True)
    if not found or all(gradient is None for gradient in found):
        return (
            "values with no gradient, so it would train nothing. Compute them from the policy's log-probs with torch's "
            "operations, and without detach(), item() or numpy"
        )
    return None
