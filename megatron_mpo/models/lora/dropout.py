"""LoRA's dropout, with a mask for each token that depends on neither the layout nor the packing.

Each row of an adapter's input has a key, and so does each of its features. Keys are random odd 32-bit numbers, and an
input is dropped if the product of its two keys, which wraps around, is among the lowest values. That is multiply-shift
hashing: any rank can compute any part of a mask, and the backward pass computes it again in place of keeping it.

A row's key follows from the seed, the step and what the row *is*: a place in a prompt, in a response or in a picture.
So a prompt has the same mask for all its responses, whether it is computed once or for each of them.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.batching.prefix_tree import LossItem, nodes_of
from megatron_mpo.parallel import context_parallel
from megatron_mpo.records import PackedBatch
from megatron_mpo.uploads import upload

T = TypeVar("T")
_KEY_BYTES = 4


def random_keys(name: bytes, count: int) -> Tensor:
    """The first `count` keys of the stream that `name` stands for, as int32."""
    return torch.from_numpy(np.frombuffer(hashlib.shake_128(name).digest(_KEY_BYTES * count), "<i4") | 1)


class RowKeys:
    """The keys of the rows that this rank computes for one micro-batch."""

    def __init__(self, micro_batch: PackedBatch, items: Sequence[LossItem], salt: bytes) -> None:
        self._micro_batch, self._items, self._salt = micro_batch, items, salt
        self._device = micro_batch.tokens.device
        self._of_patches: dict[int, Tensor] = {}

    def of_tokens(self, rows: int) -> Tensor:
        """For the decoder. A layer has this context-parallel rank's tokens, or its sequence-parallel share of them."""
        first = rows * parallel_state.get_tensor_model_parallel_rank() if rows < len(self._tokens) else 0
        return self._tokens[first : first + rows]

    def of_patches(self, rows: int) -> Tensor:
        """For the vision encoder. In every layer a frame's rows lie together, in proportion to its patches."""
        if not ((media := self._micro_batch.media) and media.grids):  # the blank image, whose features are not kept
            return torch.ones(rows, dtype=torch.int32, device=self._device)
        if rows not in self._of_patches:
            patches = np.array([math.prod(grid[1:]) for grid in media.grids for _ in range(grid[0])])
            counts = (patches * rows // patches.sum()).tolist()
            places = random_keys(self._salt, max(counts))
            frames = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
            within = torch.cat([places[:count] for count in counts])
            self._of_patches[rows] = self._frames[upload(frames, self._device)] * upload(within, self._device)
        return self._of_patches[rows]

    @functools.cached_property
    def _tokens(self) -> Tensor:
        """In the order of `collate`. Context goes by its depth in the tree, since sharing decides where it is cut."""
        keys, length = [], len(self._micro_batch.tokens)
        for node in nodes_of(self._items):
            name = (
                self._salt + repr([each.checksum for each in node.prompt.media]).encode() + node.prompt.prompt.tobytes()
            )
            if node.labels is None:
                keys.append(random_keys(name, node.path_tokens)[node.path_tokens - node.tokens :])
            else:
                keys.append(random_keys(name + node.labels.tobytes(), node.tokens))
        keys.append(random_keys(self._salt, length - self._micro_batch.used_tokens))
        return upload(torch.cat(keys).view(length)[context_parallel.local_tokens(length)], self._device)

    @functools.cached_property
    def _frames(self) -> Tensor:
        """A key for each image, tile or frame. It is made from the pixels' bits, whose sum is exact in any order."""
        media = self._micro_batch.media
        assert media is not None
        bits = (
            pixels.view(torch.int16).view(grid[0], -1) for pixels, grid in zip(media.pixels, media.grids, strict=True)
        )
        return 2 * torch.cat([upload(each.sum(1, dtype=torch.int32), self._device) for each in bits]) + 1


class Dropout:
    """The dropout of all of a model's adapters. It is off outside `drawn`."""

    def __init__(self, probability: float) -> None:
        self.probability = probability
        self._micro_batches: list[RowKeys] = []
        self.expert_rows = torch.zeros(0)  # the keys of the rows that this rank's experts are working on

    @property
    def is_on(self) -> bool:
        return bool(self._micro_batches)

    @property
    def keys(self) -> RowKeys:
        """The keys that the running micro-batch's dropout masks are drawn from."""
        return self._micro_batches[torch.initial_seed()]

    @contextlib.contextmanager
    def drawn(self, batch: Batch, inputs: Callable[[int], T], *, seed: int, step: int) -> Iterator[Callable[[int], T]]:
        """Turn it on for a training step. Take each micro-batch's input from the function that this yields."""

        def begin(index: int) -> T:
            # A pipeline recomputes one micro-batch after it has begun others. Every kind of recomputation restores the
            # host's generator, for the sake of dropout, so its seed can tell a layer which micro-batch it is in.
            torch.default_generator.manual_seed(index)
            return inputs(index)

        salt = f"{seed} {step} ".encode()
        self._micro_batches = [RowKeys(*each, salt) for each in zip(batch.micro_batches, batch.items, strict=True)]
        try:
            with torch.random.fork_rng(devices=[]):
                yield begin
        finally:
            self._micro_batches = []

    def kept(self, rows: Tensor, features: Tensor) -> Tensor:
        """[rows, features], false where an input is dropped."""
        return rows[:, None] * features >= int(self.probability * 2**32) - 2**31

    def before(
        self, linear: Callable[..., Tensor], inputs: Tensor, a: Tensor, rows: Tensor, features: Tensor
    ) -> Tensor:
        """`linear(inputs, a)` with dropout, given the keys of the inputs' rows and features."""

        def dropped(inputs: Tensor, a: Tensor) -> Tensor:
            return linear(inputs * self.kept(rows, features).view_as(inputs), a)

        return checkpoint(dropped, inputs, a, use_reentrant=False, preserve_rng_state=False) / (1 - self.probability)

    def attach_keys(self, tokens: Tensor) -> Tensor:
        """Append their keys to tokens that will travel to their experts, as bytes, which any float holds exactly."""
        keys = self.keys.of_tokens(len(tokens)).view(torch.uint8).view(-1, _KEY_BYTES)
        return torch.cat([tokens, keys.to(tokens.dtype)], dim=1)

    def detach_keys(self, rows: Tensor) -> Tensor:
        """The rows that have arrived at the experts, without their keys, which go to `expert_rows`."""
        rows, keys = rows.split([rows.shape[1] - _KEY_BYTES, _KEY_BYTES], dim=1)
        self.expert_rows = keys.detach().to(torch.uint8).flatten().view(torch.int32)
        return rows.contiguous()
