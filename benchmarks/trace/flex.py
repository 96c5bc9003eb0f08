"""A stand-in for FlexAttention, which only Inductor can run. Its mask sets its FLOPs, at flash attention's rate."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from benchmarks.trace.device import FakeDevice
from benchmarks.trace.operations import attention_kernel, require, size_of

SAMPLED_QUERIES = 64


def install(device: FakeDevice) -> None:
    def create_block_mask(
        mask_mod: Callable[..., Tensor], _b: Any, _h: Any, queries: int, keys: int, where: Any
    ) -> Any:
        sample = torch.arange(0, queries, max(1, queries // SAMPLED_QUERIES), device=where)
        mask = mask_mod(None, None, sample[:, None], torch.arange(keys, device=where))
        return (queries, keys), int(mask.sum()) * queries / len(sample)

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, pairs: float) -> Tensor:
            out = torch.empty_like(query)
            _, heads, queries, size = query.shape
            shape = {"runs": [(queries, pairs / queries)], "heads": heads, "size": size, "causal": False}
            ctx.kernel = functools.partial(attention_kernel, **shape)
            ctx.save_for_backward(query, key, value, out)
            device.record(ctx.kernel("flex_attention", size_of([query, key, value, out]), backward=False))
            return out

        @staticmethod
        def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
            device.record(ctx.kernel("flex_attention_backward", 2 * size_of(ctx.saved_tensors), backward=True))
            return *map(torch.empty_like, ctx.saved_tensors[:3]), None

    def attend(query: Tensor, key: Tensor, value: Tensor, *, block_mask: Any, **_: Any) -> Tensor:
        lengths, pairs = block_mask
        require(lengths == (query.shape[2], key.shape[2]), "FlexAttention's mask is for other lengths")
        require(query.dtype == key.dtype == value.dtype, "FlexAttention has operands of several dtypes")
        return Attend.apply(query, key, value, pairs)

    attend.records_itself = True
    flex_attention.flex_attention, flex_attention.create_block_mask = attend, create_block_mask
