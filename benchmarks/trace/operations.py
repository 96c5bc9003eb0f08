"""What each operation costs, and the misuses that a GPU refuses but fake tensors let pass."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from benchmarks.trace.events import Kernel

Read = Callable[[Tensor], Tensor]
GEMMS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm"}
FLASH = {"_flash_attention_forward": 1.0, "_flash_attention_backward": 2.5}  # the latter computes the scores again
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "record_stream"}
VIEWS_BY_NAME = {"_unsafe_view", "lift_fresh", "set_", "unsafe_split", "resize_"}
_GATHERS = {"index_select", "embedding", "index", "gather"}  # they read only as much of their source as they write
_OVERWRITES = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OF_ONE_DTYPE = {"index_copy", "index_copy_", "index_add", "index_add_", "scatter_add", "scatter_add_"}


class Fault(Exception):
    """Something that would fail on a GPU, or that the CUDA path must not do."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Fault(fault)


def size_of(values: Iterable[Any]) -> int:
    """The bytes of the device's tensors among `values`. A broadcast tensor counts once."""
    tensors = (each for each in values if isinstance(each, FakeTensor))
    return sum(min(each.numel() * each.itemsize, each.untyped_storage().nbytes()) for each in tensors)


def kernel_of(name: str, named: dict[str, Any], out: Any, read: Read) -> Kernel:
    """`named` holds the operation's arguments, in its schema's order."""
    inputs, written = tree_leaves([value for key, value in named.items() if key != "out"]), size_of(tree_leaves(out))
    if name in _GATHERS:
        return Kernel(name, 2 * written + size_of(inputs[1:]))
    moved = written + size_of(inputs[1:] if name in _OVERWRITES else inputs)
    if name.startswith(("_fused_adam", "_foreach_")) and name.endswith("_"):
        moved *= 2  # they return nothing, and write about what they read
    if name in GEMMS:
        left, right = [each for each in inputs if isinstance(each, Tensor) and each.is_floating_point()][-2:]
        return Kernel(name, moved, 2 * left.numel() * right.shape[-1], "GEMM")
    if name in FLASH:
        queries, keys = (read(named[f"cum_seq_{x}"]).long().diff() for x in "qk")
        pairs = queries * keys - (queries * (queries - 1) // 2 if named.get("is_causal") else 0)
        _, heads, size = named["query"].shape
        return Kernel(name, moved, FLASH[name] * 4 * int(pairs.sum()) * heads * size, "attention")
    return Kernel(name, moved)


def check(name: str, named: dict[str, Any], read: Read) -> None:
    tensors = [each for key, each in named.items() if isinstance(each, Tensor) and key != "out"]
    floats = [each for each in tensors if each.is_floating_point()]
    if name in GEMMS | _OF_ONE_DTYPE:
        dtypes = {each.dtype for each in (floats[-2:] if named.get("out_dtype") else floats)}
        require(len(dtypes) <= 1, f"{name} has operands of several dtypes: {sorted(map(str, dtypes))}")
    if name in GEMMS or name in FLASH:
        require(all(isinstance(each, FakeTensor) for each in tensors), f"{name} has an operand on the host")
    if name == "_grouped_mm":
        _check_grouped_mm(*floats, read(named["offs"]))
    if name in FLASH:
        _check_flash(named, read)
    if name in ("index_select", "index_copy") and named["index"].numel():
        length = named["self"].shape[named["dim"]]
        require(0 <= read(named["index"]).min() <= read(named["index"]).max() < length, f"{name} is out of range")


def _check_flash(named: dict[str, Any], read: Read) -> None:
    dtypes = {named[name].dtype for name in ("query", "key", "value")}
    require(dtypes in ({torch.bfloat16}, {torch.float16}), f"flash attention cannot take {sorted(map(str, dtypes))}")
    sizes = {named[name].shape[-1] for name in ("query", "key", "value")}
    require(len(sizes) == 1 and max(sizes) % 8 == 0 and max(sizes) <= 256, f"flash attention has heads of {sizes}")
    for x, heads in (("q", named["query"]), ("k", named["key"])):
        offsets = named[f"cum_seq_{x}"]
        require(offsets.dtype == torch.int32, f"flash attention needs int32 offsets, not {offsets.dtype}")
        require(read(offsets)[-1] == len(heads), "flash attention's offsets do not end with its tokens")
        require(read(offsets).diff().max() <= named[f"max_{x}"], "a segment is longer than flash attention is told")


def _check_grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> None:
    require(ends.dtype == torch.int32, f"a grouped GEMM needs int32 offsets, not {ends.dtype}")
    if right.ndim == 3:
        require(ends[-1] == len(left), "a grouped GEMM would leave some of its rows unwritten")
    else:  # groups of any length, the empty one too, need the rows to be the slow axis of both
        require(left.stride(0) == right.stride(1) == 1, "a grouped GEMM's gradient has groups along a contiguous axis")
