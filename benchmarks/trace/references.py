"""Check that each GPU kernel gives the shapes of its reference kernel, whose values the CPU's tests check."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.trace.device import FakeDevice
from benchmarks.trace.operations import require


def _pairs() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """The owner and the name of each kernel, and its reference."""
    from megatron_mpo.kernels import elementwise, elementwise_triton, experts_triton, flash, head_triton, permutation

    yield elementwise_triton, "apply_rope", elementwise.torch_rope
    references: dict[type, Any] = {each: each.__base__ for each in (flash.TorchFlash, head_triton.TritonTiles)}
    for kernels, reference in (references | {experts_triton.TritonRows: permutation.TorchRows}).items():
        for name, method in list(vars(kernels).items()):
            if callable(method) and not name.startswith("_"):
                yield kernels, name, getattr(reference, name)


@contextlib.contextmanager
def comparing_with_references(device: FakeDevice) -> Iterator[None]:
    """Run the reference too, on the meta device, the first time that a kernel gets inputs of some shapes."""
    seen = set()

    def compared(kernel: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(kernel)
        def both(*args: Any) -> Any:
            out = kernel(*args)
            if (key := (kernel, _shapes(args))) not in seen:
                seen.add(key)
                with device.on_host():
                    expected = _shapes(reference(*tree_map_only(Tensor, _on_meta, args)))
                require(
                    _shapes(out) == expected, f"{kernel.__name__} gives {_shapes(out)}, and its reference {expected}"
                )
            return out

        return both

    with contextlib.ExitStack() as stack:
        for owner, name, reference in _pairs():
            stack.enter_context(mock.patch.object(owner, name, compared(getattr(owner, name), reference)))
        yield


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _shapes(values: Any) -> tuple[Any, ...]:
    return tuple((tuple(each.shape), each.dtype) for each in tree_leaves(values) if isinstance(each, Tensor))
