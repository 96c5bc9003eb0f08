"""Real values for the small integer tensors on the fake device, such as offsets, indices and token counts.

Shapes and FLOPs depend on them. Routers choose their experts in turn, and every rank has what this one has.
"""

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

LARGEST = 2**22  # elements of a tensor whose values are followed


class Values:
    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}

    def read(self, tensor: Tensor) -> Tensor:
        """A tensor's values on the host. Unknown ones are 1 in floating point and 0 otherwise."""
        if not isinstance(tensor, FakeTensor):
            return tensor
        if (storage := self._storages.get(tensor.untyped_storage()._cdata)) is None:
            return torch.full(tensor.shape, tensor.is_floating_point(), dtype=tensor.dtype)
        return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def write(self, tensor: Tensor, values: Tensor) -> None:
        if not is_followed(tensor):
            return
        if (key := (storage := tensor.untyped_storage())._cdata) not in self._storages:
            self._storages[key] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
            weakref.finalize(storage, self._storages.pop, key)
        self.read(tensor).copy_(values)

    def follow(self, func: Any, args: tuple, kwargs: dict[str, Any], out: Any) -> None:
        """Work out the values of an operation's integer results."""
        if func is torch.ops.aten.topk.default:
            choices = out[1]
            in_turn = torch.arange(choices.numel()).view(choices.shape) % args[0].shape[-1]
            self.write(choices, in_turn)
        elif (results := tree_leaves(out)) and all(map(is_followed, results)) and _are_small(args):
            for result, values in zip(results, tree_leaves(self.on_host(func, args, kwargs)), strict=True):
                self.write(result, values)

    def on_host(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        def moved(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if isinstance(value, FakeTensor):  # a mask that is scattered into zeros must not start as ones
                return torch.zeros(value.shape, dtype=value.dtype) if value.is_floating_point() else self.read(value)
            return value

        return func(*tree_map(moved, args), **tree_map(moved, kwargs))


def is_followed(value: object) -> bool:
    return (
        isinstance(value, FakeTensor)
        and not value.is_floating_point()
        and value.untyped_storage().nbytes() <= LARGEST * value.itemsize
    )


def _are_small(args: tuple) -> bool:
    return all(math.prod(each.shape) <= LARGEST for each in tree_leaves(args) if isinstance(each, Tensor))
