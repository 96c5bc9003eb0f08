"""The gated delta net (arXiv:2412.06464) along each path of a prefix tree: a short convolution, then the delta rule.

Each value head has a state S [key size, value size]. A token decays it by exp(g), adds beta k (v - S'k)' to it, and
reads S'q. Queries and keys are first made unit vectors, and the queries are divided by the root of their size.
"""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from megatron_mpo.errors import UserError
from megatron_mpo.kernels import backends
from megatron_mpo.kernels.backends import float32_rows, run_cpp
from megatron_mpo.kernels.elementwise import rms_norm
from megatron_mpo.kernels.recurrent_layout import CHUNK, Edges, RecurrentLayout, VarlenSeqs
from megatron_mpo.versions import check_versions

UNIT_EPSILON = 1e-6  # added to a query's or a key's sum of squares
_FORGOTTEN = -30.0  # a log decay below this counts as a decay to 0, since subnormal numbers are slow on a CPU
Scan = Callable[[Sequence[Tensor], VarlenSeqs, Tensor | None], tuple[Tensor, Tensor]]
"""From the five inputs and each sequence's initial state (by default zeros), to the outputs and the final states."""


def causal_convolution(inputs: Tensor, weight: Tensor, layout: RecurrentLayout) -> Tensor:
    """Convolve each channel of `inputs` [tokens, channels] with its `weight` [channels, width], and apply SiLU.

    The last tap is the token's own. Only the inputs are kept for the backward pass.
    """
    weight = weight.T.float().contiguous()
    if backends.uses_cpp(inputs.device):
        return _CppConvolution.apply(inputs, weight, torch.from_numpy(layout.windows(len(weight))))
    return _TorchConvolution.apply(inputs, weight, layout.edges(len(weight)))


class _CppConvolution(torch.autograd.Function):
    """Takes inputs [tokens, channels], float32 weight [width, channels], and `RecurrentLayout.windows`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, windows)
        run_cpp("convolution", inputs.float(), weight, windows, None, out := weight.new_empty(inputs.shape), None)
        return out.to(inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight, windows = ctx.saved_tensors
        grad_inputs, grad_weight = weight.new_zeros(inputs.shape), torch.zeros_like(weight)
        run_cpp("convolution", inputs.float(), weight, windows, float32_rows(grad), grad_inputs, grad_weight)
        return grad_inputs.to(inputs.dtype), grad_weight, None


class _TorchConvolution(torch.autograd.Function):
    """Convolves the inputs as one sequence, and then corrects those at the edges."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, edges: Edges) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.edges = edges
        return F.silu(_convolve(inputs, weight, edges), inplace=True).to(inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (inputs, weight), edges = ctx.saved_tensors, ctx.edges
        grad = torch.ops.aten.silu_backward(grad.float(), _convolve(inputs, weight, edges))
        at_edges = grad.index_select(0, edges.rows)[:, None] * edges.is_inside
        grad.index_fill_(0, edges.rows, 0)
        grad_inputs, grad_weight = grad * weight[-1], (at_edges * _windows(inputs, edges)).sum(0)
        grad_weight[-1] += (grad * inputs).sum(0)
        for back in range(1, len(weight)):
            grad_inputs[:-back].addcmul_(grad[back:], weight[-1 - back])
            grad_weight[-1 - back] += (grad[back:] * inputs[:-back]).sum(0)
        grad_inputs.index_add_(0, edges.windows.flatten(), (at_edges * weight).flatten(0, 1))
        return grad_inputs.to(inputs.dtype), grad_weight, None


def _convolve(inputs: Tensor, weight: Tensor, edges: Edges) -> Tensor:
    out = inputs * weight[-1]
    for back in range(1, len(weight)):
        out[back:].addcmul_(inputs[:-back], weight[-1 - back])
    return out.index_copy_(0, edges.rows, (_windows(inputs, edges) * edges.is_inside * weight).sum(1))


def _windows(inputs: Tensor, edges: Edges) -> Tensor:
    return inputs.index_select(0, edges.windows.flatten()).view(*edges.windows.shape, inputs.shape[1])


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, layout: RecurrentLayout
) -> Tensor:
    """The outputs [tokens, value heads, value size]. A sequence starts from its parent's final state.

    `query` and `key` are [tokens, key heads, key size], and each head serves a group of consecutive value heads.
    `g` and `beta` are [tokens, value heads] in float32.
    """
    scan: Scan = _fla_scan if uses_fla(value.device, value.dtype) else float32_scan
    inputs = query, key, value, g, beta
    if len(layout.levels) == 1:
        return scan(inputs, layout.level_seqs[0], None)[0]
    by_seq = [each.split(layout.lengths) for each in inputs]
    outputs: dict[int, Tensor] = {}
    states: dict[int | None, Tensor] = {}
    for level, seqs in zip(layout.levels, layout.level_seqs, strict=True):
        initial = torch.stack([states[layout.parents[seq]] for seq in level]) if states else None
        out, final = scan([torch.cat([each[seq] for seq in level]) for each in by_seq], seqs, initial)
        outputs.update(zip(level, out.split(seqs.lengths), strict=True))
        states.update(zip(level, final.unbind(), strict=True))
    return torch.cat([outputs[seq] for seq in sorted(outputs)])


def kernel_name(device: torch.device, dtype: torch.dtype) -> str:
    if uses_fla(device, dtype):
        return "flash-linear-attention"
    return "C++" if backends.uses_cpp(device) else "torch"


def uses_fla(device: torch.device, dtype: torch.dtype) -> bool:
    """Not in float32, which flash-linear-attention would multiply in TF32."""
    return device.type == "cuda" and dtype != torch.float32


def check_fla(device: torch.device) -> None:
    """Refuse a machine on which flash-linear-attention is absent, or is known to compute wrong gradients."""
    import triton

    check_versions(["fla-core"])
    try:
        importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError as error:
        raise UserError(
            f"A gated delta net on a GPU needs flash-linear-attention ({error}). Install the package's fla extra."
        ) from None
    is_faulty = Version("3.4") <= Version(triton.__version__) < Version("3.7.1")
    if is_faulty and torch.cuda.get_device_capability(device)[0] == 9 and importlib.util.find_spec("tilelang") is None:
        raise UserError(
            f"Triton {triton.__version__} computes wrong gradients for a gated delta net on a Hopper GPU. "
            "Install Triton 3.7.1 or later, or tilelang."
        )


def _fla_scan(inputs: Sequence[Tensor], seqs: VarlenSeqs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, final = chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=seqs.cu_seqlens,
        cu_seqlens_cpu=seqs.cu_seqlens_cpu,
        chunk_indices=seqs.chunk_indices,  # its own would reach the device by a blocking copy
        chunk_size=CHUNK,
    )
    return out.squeeze(0), final


def float32_scan(inputs: Sequence[Tensor], seqs: VarlenSeqs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same scan in float32, in C++ or else in torch."""
    query, key, value, g, beta = (each.float() for each in inputs)
    size = key.shape[2]
    query, key = (
        rms_norm(each, each.new_full((size,), length * size**-0.5), UNIT_EPSILON / size)
        for each, length in ((query, size**-0.5), (key, 1.0))
    )
    if initial is None:
        initial = value.new_zeros(len(seqs.lengths), value.shape[1], size, value.shape[2])
    if backends.uses_cpp(value.device):
        out, final = _CppDeltaRule.apply(seqs.cu_seqlens_cpu, query, key, value, g, beta, initial)
    else:
        out, final = _chunked_scan(seqs, query, key, value, g, beta, initial)
    return out.to(inputs[2].dtype), final


class _CppDeltaRule(torch.autograd.Function):
    """Takes `cu_seqlens`, then in float32 the scaled queries and keys, the values, g, beta and the initial states."""

    @staticmethod
    def forward(ctx: Any, bounds: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta, initial = (each.contiguous() for each in inputs)
        out, errors, final = map(torch.empty_like, (value, value, initial))
        arguments = query, key, value, g.exp(), beta, initial, bounds, errors
        run_cpp("delta_rule", *arguments, out, final)
        ctx.save_for_backward(*arguments)
        return out, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_final: Tensor) -> tuple[Tensor | None, ...]:
        _, key, value, *others = arguments = ctx.saved_tensors
        by_head = [key.new_empty(*value.shape[:2], key.shape[2]) for _ in range(2)]
        grads = [torch.empty_like(each) for each in (value, *others[:3])]
        run_cpp("delta_rule_backward", *arguments, grad.contiguous(), grad_final.contiguous(), *by_head, *grads)
        if value.shape[1] > key.shape[1]:
            by_head = [each.unflatten(1, (key.shape[1], -1)).sum(2) for each in by_head]
        return None, *by_head, *grads


def _chunked_scan(
    seqs: VarlenSeqs, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """GEMMs within each chunk, and a loop over each sequence's chunks."""
    group = value.shape[1] // key.shape[1]
    query, key = (each[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for each in (query, key))
    by_seq = (each.split(seqs.lengths) for each in (query, key, value, g[..., None], beta[..., None]))
    outputs, finals = zip(*map(_scan_sequence, initial.unbind(), *by_seq), strict=True)
    return torch.cat(outputs), torch.stack(finals)


def _scan_sequence(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    tokens = len(inputs[0])
    chunk = min(CHUNK, tokens)
    # [chunks, heads, chunk, size]. Padding has g = 0 and beta = 0, so it leaves the state alone.
    query, key, value, g, beta = (
        F.pad(each, (0, 0, 0, 0, 0, -tokens % chunk)).unflatten(0, (-1, chunk)).transpose(1, 2).contiguous()
        for each in inputs
    )
    since_start = g.cumsum(2)
    between = _decay(since_start - since_start.mT).tril()
    # A token's update depends on the earlier ones in its chunk. The decays factor out of that triangular system.
    solved = torch.linalg.solve_triangular(
        beta * (key @ key.mT), beta.squeeze(3).diag_embed(), upper=False, unitriangular=True
    )
    parts = query, key, value, solved * between, (query @ key.mT) * between
    decays = _decay(since_start), _decay(since_start[:, :, -1:] - since_start)
    outputs = []
    for q, k, v, to_updates, scores, from_start, to_end in zip(*map(torch.unbind, (*parts, *decays)), strict=True):
        updates = to_updates @ torch.addcmul(v, from_start, k @ state, value=-1)
        outputs.append(torch.baddbmm(from_start * (q @ state), scores, updates).transpose(0, 1))
        state = torch.baddbmm(from_start[:, -1:] * state, k.mT, to_end * updates)
    return torch.cat(outputs)[:tokens], state


def _decay(log: Tensor) -> Tensor:
    """exp(`log`), for entries up to 0. Those above are for the caller to mask."""
    return log.clamp(_FORGOTTEN, -_FORGOTTEN).exp() * (log > _FORGOTTEN)
