"""The kernels that compute one part of attention, behind one interface: FA4, torch's FA2 and FA3, C++ and plain torch.

Each takes [tokens, heads, size] and gives contiguous results. A log-sum-exp is [heads, tokens] in float32.
"""

import contextlib
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.errors import UserError
from megatron_mpo.kernels import backends
from megatron_mpo.kernels.backends import run_cpp
from megatron_mpo.segments import Part

QKV = tuple[Tensor, Tensor, Tensor]
"""The queries, the keys and the values, or their gradients."""

_SCORES = 2**24  # that the reference kernel holds at once
# Flash kernels take an upper bound for a run's length. With a bound of 1, FA2 assumes that no run is empty, and with
# one below its tile, FA4 compiles another kernel.
_LEAST_BOUND = 512


class FlashKernel:
    """The reference kernel, in plain torch. It serves any device, dtype and head size."""

    name = "torch"
    head_multiple = 1

    def forward(self, qkv: QKV, part: Part, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and each query's log-sum-exp."""
        query, key, _ = qkv
        q, k, v = _by_group(key.shape[1], *qkv)
        out, lse = q.new_zeros(query.shape), q.new_zeros(query.shape[1], len(query))
        for rows, keys, scores in _scores(q, k, part, scale):
            lse[:, rows] = scores.logsumexp(3).flatten(0, 1)
            out[rows] = (scores.softmax(3) @ v[:, :, keys]).flatten(0, 1).transpose(0, 1)
        return out.to(query.dtype), lse

    def backward(self, grad: Tensor, qkv: QKV, out: Tensor, lse: Tensor, part: Part, scale: float) -> QKV:
        key_heads = qkv[1].shape[1]
        q, k, v, upstream, output = _by_group(key_heads, *qkv, grad, out)
        lse, means = lse.view(*q.shape[:3], 1), (upstream * output).sum(3, keepdim=True)
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        for rows, keys, scores in _scores(q, k, part, scale):
            weights = (scores - lse[:, :, rows]).exp()
            grad_scores = scale * weights * (upstream[:, :, rows] @ v[:, :, keys].mT - means[:, :, rows])
            grad_q[:, :, rows] = grad_scores @ k[:, :, keys]
            grad_k[:, :, keys] += (grad_scores.mT @ q[:, :, rows]).sum(1, keepdim=True)
            grad_v[:, :, keys] += (weights.mT @ upstream[:, :, rows]).sum(1, keepdim=True)
        grads = [each.flatten(0, 1).transpose(0, 1).to(grad.dtype).contiguous() for each in (grad_q, grad_k, grad_v)]
        return grads[0], grads[1], grads[2]


def _by_group(groups: int, *tensors: Tensor) -> Iterator[Tensor]:
    """Each as [key heads, heads of a group, tokens, size], in float32 at least."""
    for each in tensors:
        yield each.to(torch.promote_types(each.dtype, torch.float32)).transpose(0, 1).unflatten(0, (groups, -1))


def _scores(query: Tensor, key: Tensor, part: Part, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """Blocks of queries, each with its keys and their scores."""
    starts = ([0, *itertools.accumulate(lengths)] for lengths in (part.query_lengths, part.key_lengths))
    for (first, end), (first_key, key_end) in zip(*map(itertools.pairwise, starts), strict=True):
        if first_key == key_end:
            continue
        step = max(1, _SCORES // (query.shape[0] * query.shape[1] * (key_end - first_key)))
        for start in range(first, end, step):
            rows = slice(start, min(start + step, end))
            keys = slice(first_key, rows.stop if part.causal else key_end)
            scores = scale * query[:, :, rows] @ key[:, :, keys].mT
            if part.causal:
                is_later = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(start - first + 1)
                scores = scores.masked_fill(is_later, -torch.inf)
            yield rows, keys, scores


class CppFlash(FlashKernel):
    """The kernel in csrc/attention.h. It computes in float32."""

    name = "C++"
    head_multiple = 16

    def forward(self, qkv: QKV, part: Part, scale: float) -> tuple[Tensor, Tensor]:
        query = qkv[0]
        out, lse = (query.new_empty(shape, dtype=torch.float32) for shape in (query.shape, query.shape[1::-1]))
        run_cpp("attention", *self._inputs(qkv), out, lse, *self._pattern(part, scale))
        return out.to(query.dtype), lse

    def backward(self, grad: Tensor, qkv: QKV, out: Tensor, lse: Tensor, part: Part, scale: float) -> QKV:
        query, key, _ = inputs = self._inputs(qkv)
        # A thread works on one key head of one run. A single key head is divided by query head, to keep them all busy.
        shape = len(key), key.shape[1] if key.shape[1] > 1 else query.shape[1], key.shape[2]
        grads = torch.empty_like(query), lse.new_empty(shape), lse.new_empty(shape)
        run_cpp("attention_backward", *inputs, out.float(), lse, grad.float(), *grads, *self._pattern(part, scale))
        grad_key, grad_value = (each if shape == key.shape else each.sum(1, keepdim=True) for each in grads[1:])
        return grads[0].to(grad.dtype), grad_key.to(grad.dtype), grad_value.to(grad.dtype)

    def _inputs(self, qkv: QKV) -> list[Tensor]:
        return [each.float().contiguous() for each in qkv]

    def _pattern(self, part: Part, scale: float) -> tuple[Any, ...]:
        return list(zip(part.query_lengths, part.key_lengths, strict=True)), scale, part.causal


class TorchFlash(FlashKernel):
    """torch's operators, which run its own FA2 unless FA3 has been activated."""

    head_multiple = 8

    def __init__(self, name: str) -> None:
        self.name = name

    def forward(self, qkv: QKV, part: Part, scale: float) -> tuple[Tensor, Tensor]:
        operator = torch.ops.aten._flash_attention_forward.default
        out, lse, *_ = operator(*qkv, *_runs(part).values(), 0.0, part.causal, False, scale=scale)
        return out.contiguous(), lse

    def backward(self, grad: Tensor, qkv: QKV, out: Tensor, lse: Tensor, part: Part, scale: float) -> QKV:
        seed = grad.new_empty(2, dtype=torch.uint64)  # of dropout, and never read
        operator, runs = torch.ops.aten._flash_attention_backward.default, _runs(part).values()
        grads = operator(grad, *qkv, out, lse, *runs, 0.0, part.causal, seed, seed, scale=scale)
        return grads[0].contiguous(), grads[1].contiguous(), grads[2].contiguous()


class Flash4(FlashKernel):
    """The package flash-attn-4. It is called directly, since torch 2.11's bridge cannot read what it returns."""

    name = "FA4"
    head_multiple = 8

    def __init__(self) -> None:
        self._package = importlib.import_module("flash_attn.cute.interface")

    def forward(self, qkv: QKV, part: Part, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._package._flash_attn_fwd(
            *map(Tensor.detach, qkv),
            softmax_scale=scale,
            causal=part.causal,
            return_lse=True,
            **_runs(part),
        )
        return out, lse

    def backward(self, grad: Tensor, qkv: QKV, out: Tensor, lse: Tensor, part: Part, scale: float) -> QKV:
        tensors = map(Tensor.detach, (*qkv, out, grad, lse))
        grads = self._package._flash_attn_bwd(*tensors, softmax_scale=scale, causal=part.causal, **_runs(part))
        return grads[0].contiguous(), grads[1].contiguous(), grads[2].contiguous()


def _runs(part: Part) -> dict[str, Any]:
    return {
        "cu_seqlens_q": part.cu_seqlens_q,
        "cu_seqlens_k": part.cu_seqlens_k,
        "max_seqlen_q": max(_LEAST_BOUND, *part.query_lengths),
        "max_seqlen_k": max(_LEAST_BOUND, *part.key_lengths),
    }


_on_gpu: FlashKernel = TorchFlash("FA2")


def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int) -> FlashKernel:
    if device.type == "cuda" and dtype in (torch.bfloat16, torch.float16) and head_size <= 256:
        return _on_gpu
    return CppFlash() if backends.uses_cpp(device) else FlashKernel()


@contextlib.contextmanager
def flash_attention(name: str) -> Iterator[None]:
    """Within the block, a GPU runs this version of flash attention: FA2, FA3 or FA4."""
    from torch.nn import attention

    global _on_gpu
    before = _on_gpu
    try:
        if name == "FA3":
            attention.activate_flash_attention_impl(name)
        _on_gpu = Flash4() if name == "FA4" else TorchFlash(name)
    except Exception as error:  # a package that is half installed raises whatever it likes
        raise UserError(
            f"Cannot load the flash attention {name}: {type(error).__name__}: {error}. "
            "Install it again, or pass --flash-attention-impl FA2."
        ) from error
    try:
        yield
    finally:
        _on_gpu = before
        if name == "FA3":
            attention.restore_flash_attention_impl()
