"""Attention for a draft model: each block attends to its sample's context before its anchor, and to all of itself.

A block starts at its *anchor*, a token of the micro-batch, and has one *slot* for each draft token that it predicts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention

from megatron_mpo.uploads import upload

BLOCKS_PER_MASK = 32


class BlockAttention:
    """The attention function of one forward pass, shared by all layers so that its masks are built once.

    The queries are the blocks' slots. The keys are `context` tokens, followed by the slots in the same order.
    `starts` and `anchors` are [blocks], ascending and on the host. Block i attends to context[starts[i]:anchors[i]].
    If the context has prefix trees, `subtree_ends` is as in `Blocks`, and confines a block to its anchor's path.
    """

    def __init__(
        self,
        starts: Tensor,
        anchors: Tensor,
        *,
        slots: int,
        context: int,
        device: torch.device,
        flex: bool,
        subtree_ends: Tensor | None = None,
    ) -> None:
        self._spans, self._slots, self._context, self._device = (starts, anchors), slots, context, device
        self._flex = flex
        first, anchor = (upload(each, device) for each in self._spans)
        ends = upload(torch.full((context,), context + 1) if subtree_ends is None else subtree_ends, device)

        def mask_mod(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
            block = (query // slots).clamp(max=len(anchor) - 1)  # FlexAttention also passes padded indices
            is_on_path = (first[block] <= key) & (anchor[block] < ends[key.clamp(max=len(ends) - 1)])
            # The context at the anchor itself is masked: in decoding, the target has not yet processed that token.
            return (is_on_path & (key < anchor[block])) | ((key - context) // slots == block)

        self._mask_mod = mask_mod

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend. The three inputs and the result are [tokens, heads, size]."""
        if self._flex:
            attend = _compiled_for(flex_attention.flex_attention, self._device.type)
            return attend(*_batched(query, key, value), **self._flex_options)[0].transpose(0, 1)
        key_indices, masks = self._masks
        queries, keys = zip(*(mask.shape for mask in masks), strict=True)
        splits = query.split(queries), key[key_indices].split(keys), value[key_indices].split(keys)
        outputs = [
            F.scaled_dot_product_attention(*_batched(*heads), mask, enable_gqa=True)[0].transpose(0, 1)
            for *heads, mask in zip(*splits, masks, strict=True)
        ]
        return torch.cat(outputs)

    @functools.cached_property
    def _flex_options(self) -> dict[str, Any]:
        queries = len(self._spans[0]) * self._slots
        # Unless it is compiled, create_block_mask materializes the dense mask.
        create = _compiled_for(flex_attention.create_block_mask, self._device.type)
        mask = create(self._mask_mod, None, None, queries, self._context + queries, self._device)
        # For few queries Inductor would choose its decoding kernel, which refuses some of these shapes.
        return {"block_mask": mask, "enable_gqa": True, "kernel_options": {"FORCE_USE_FLEX_ATTENTION": True}}

    @functools.cached_property
    def _masks(self) -> tuple[Tensor, list[Tensor]]:
        """The concatenated key indices, and a dense mask, for each group of `BLOCKS_PER_MASK` blocks.

        A group's indices and mask cover only the keys that the group can attend to.
        """
        arange = functools.partial(torch.arange, device=self._device)
        starts, anchors = (each.tolist() for each in self._spans)
        key_indices, masks = [], []
        for first in range(0, len(anchors), BLOCKS_PER_MASK):
            stop = min(first + BLOCKS_PER_MASK, len(anchors))
            queries = arange(first * self._slots, stop * self._slots)
            key_indices.append(torch.cat([arange(starts[first], anchors[stop - 1]), self._context + queries]))
            masks.append(self._mask_mod(None, None, queries[:, None], key_indices[-1]))
        return torch.cat(key_indices), masks


def uses_flex(device: torch.device, head_size: int) -> bool:
    """Whether to use FlexAttention, which has no backward pass on a CPU and needs a head size of at least 16."""
    return device.type == "cuda" and head_size >= 16


@functools.cache
def _compiled_for(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    if device_type != "cuda":
        return function
    # Micro-batches of many sizes, with and without gradients, need more graphs than the default recompile limit.
    # Past that limit torch falls back to eager mode, where the masks are dense.
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(function, dynamic=True))


def _batched(*heads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (each.transpose(0, 1)[None] for each in heads)
    return query, key, value
