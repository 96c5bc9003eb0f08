"""Attention within the segments of a packed micro-batch. The cost is quadratic only in each segment's length."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from megatron_mpo.kernels import cpp
from megatron_mpo.kernels.attention_cpp import HEAD_MULTIPLE, cpp_attention
from megatron_mpo.kernels.prefix_attention import with_gathered_keys
from megatron_mpo.records import Segments

# Older releases of torch have no `enable_gqa`, and need as many key heads as query heads.
_VARLEN_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


def segment_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, *, scale: float) -> Tensor:
    """Attention within `segments`. `query` and the result are [tokens, heads, size].

    The number of key and value heads must divide the number of query heads.
    """
    on_cpp, size = cpp.supports(query.device), value.shape[2]
    # The fast kernels need one head size for all three, and padding with zeros changes no score.
    padded = max(size, query.shape[2])
    padded += -padded % HEAD_MULTIPLE if on_cpp else 0
    if not size == query.shape[2] == padded:
        query, key, value = (F.pad(heads, (0, padded - heads.shape[2])) for heads in (query, key, value))
        return segment_attention(query, key, value, segments, scale=scale)[..., :size]
    if on_cpp:
        return cpp_attention(query, key, value, segments, scale)
    attend = _flash if uses_flash(query.device, query.dtype, size) else _sdpa_per_segment
    if attend is _flash and not _VARLEN_SUPPORTS_GQA and (group := query.shape[1] // key.shape[1]) > 1:
        # Before any gathering, so that the tensors which the kernel saves are the gathered ones.
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if segments.key_indices is None:
        # A view of the values would keep queries and keys alive, and cuDNN has mishandled strides.
        return attend(query, key, value.contiguous(), segments, scale)
    return with_gathered_keys(attend, query, key, value, segments, scale)


def kernel_name(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    if cpp.supports(device):
        return "C++"
    return "flash" if uses_flash(device, dtype, head_size) else "SDPA"


def uses_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and head_size % 8 == 0 and head_size <= 256


def _flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    longest = max(segments.query_lengths), max(segments.key_lengths)
    # Without a window torch may choose cuDNN, which builds and caches a plan for each new micro-batch shape.
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0) if segments.causal else (longest[1], longest[1])}
    if query.shape[1] > key.shape[1]:
        options["enable_gqa"] = True
    out = varlen_attn(query, key, value, segments.cu_seqlens_q, segments.cu_seqlens_k, *longest, **options)
    assert isinstance(out, Tensor)
    return out


def _sdpa_per_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    # Use split, whose backward pass makes one gradient tensor. Each slice would make its own, of the full length.
    splits = query.split(segments.query_lengths), key.split(segments.key_lengths), value.split(segments.key_lengths)
    outputs = []
    for q, k, v in zip(*splits, strict=True):
        mask = None
        if segments.causal and len(q) < len(k):  # is_causal would align to the top left
            mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=segments.causal and mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
