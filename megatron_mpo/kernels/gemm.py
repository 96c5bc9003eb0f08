"""GEMMs that torch offers only in part: into float32 from half precision, and grouped by expert."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.kernels import backends

_ALIGNMENT = 16  # bytes, of each row of a grouped GEMM's operands


def operand(tensor: Tensor) -> Tensor:
    """Prepare an operand of `gemm`. Torch multiplies half-precision matrices into float32 only on a GPU."""
    return tensor if tensor.is_cuda else tensor.float()


def gemm(left: Tensor, right: Tensor, *, out: Tensor, add: bool) -> None:
    """Write `left @ right` to `out`, or add it. Autocast does not affect a GEMM that has `out`."""
    options: dict[str, Any] = {} if left.dtype == out.dtype else {"out_dtype": out.dtype}
    if add:
        torch.addmm(out, left, right, out=out, **options)
    else:
        torch.mm(left, right, out=out, **options)


def add_weight_gradient(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """Add a linear layer's weight gradient to its float32 buffer, without rounding it to the weight's dtype first."""
    gemm(operand(grad_output).T, operand(inputs), out=main_grad, add=True)


def float32_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` in float32, without float32 copies of the operands on a GPU."""
    return _Float32Linear.apply(inputs, weight)


class _Float32Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        out = inputs.new_empty(len(inputs), len(weight), dtype=torch.float32)
        gemm(operand(inputs), operand(weight).T, out=out, add=False)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), (for_inputs, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(inputs.dtype)
        return grad @ weight if for_inputs else None, grad.T @ inputs if for_weight else None


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix, in one kernel on Hopper and Blackwell.

    `rows` is [rows, inputs], sorted by expert, `weight` is [experts, outputs, inputs], and `ends` has the row at which
    each expert's rows end, as int32.
    """
    if not len(rows):  # the kernel cannot address an empty matrix, and the weight still needs its gradient
        return F.linear(rows, weight[0])
    outputs, inputs = weight.shape[1:]
    more_outputs, more_inputs = (-size % (_ALIGNMENT // rows.itemsize) for size in (outputs, inputs))
    if more_outputs or more_inputs:
        padded = F.pad(rows, (0, more_inputs)), F.pad(weight, (0, more_inputs, 0, more_outputs))
        return grouped_linear(*padded, ends)[:, :outputs].contiguous()
    return F.grouped_mm(rows.contiguous(), (weight if weight.mT.is_contiguous() else weight.contiguous()).mT, offs=ends)


def accumulating_linear(
    rows: Tensor, weight: Tensor, *, bias: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """`F.linear`, or with `ends` `grouped_linear`, whose GEMM adds the weight's gradient to its float32 `main_grad`.

    That is Megatron's `gradient_accumulation_fusion`. The weight must be under its DDP, and have no other use.
    """
    return _AccumulatingLinear.apply(rows, weight, bias, ends)


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, ends)
        ctx.weight = weight  # a saved tensor may come back without its attributes
        return F.linear(rows, weight, bias) if ends is None else grouped_linear(rows, weight, ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends), weight, (for_rows, _, for_bias, _) = ctx.saved_tensors, ctx.weight, ctx.needs_input_grad
        if ends is None:
            grad_rows = grad @ weight if for_rows else None
            add_weight_gradient(rows, grad, weight.main_grad)
        else:
            grad_rows = grouped_linear(grad, weight.mT, ends) if for_rows else None
            _add_grouped_gradient(rows, grad, ends, weight.main_grad)
        return grad_rows, _placeholder_gradient(weight), grad.sum(0) if for_bias else None, None


def _placeholder_gradient(weight: Any) -> Tensor | None:
    """What wakes DDP's hook, which is told to ignore it. One is enough for a pass: autograd would add up several."""
    weight.grad_added_to_main_grad, backward_pass = True, torch._C._current_graph_task_id()
    if vars(weight).get("placeholder_given_in") == backward_pass:
        return None
    weight.placeholder_given_in = backward_pass
    return torch.empty_like(weight)


def _add_grouped_gradient(inputs: Tensor, grad: Tensor, ends: Tensor, main_grad: Tensor) -> None:
    """`add_weight_gradient` for each expert's rows."""
    if backends.uses_triton(inputs):
        from megatron_mpo.kernels.experts_triton import add_grouped_gradient

        add_grouped_gradient(inputs, grad, ends, main_grad)
        return
    for buffer, (start, end) in zip(main_grad, itertools.pairwise([0, *ends.tolist()]), strict=True):
        add_weight_gradient(inputs[start:end], grad[start:end], buffer)
