"""What each operation costs, and the misuses that a GPU refuses but fake tensors let pass."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from benchmarks.trace.events import VERSIONS, Kernel
from megatron_mpo.jobs.plan.timing import QUERY_TILE, attention_rate, gemm_seconds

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
        rows, depth, columns, count = *left.shape[-2:], right.shape[-1], left.shape[:-2].numel()
        if name == "_grouped_mm":  # the groups divide the rows, or for a weight's gradient the depth
            count = len(named["offs"])
            rows, depth = (rows / count, depth) if right.ndim == 3 else (rows, depth / count)
        return gemm_kernel(name, moved, rows, columns, depth, count)
    if name in FLASH:
        runs = zip(*(read(named[f"cum_seq_{x}"]).diff().tolist() for x in "qk"), strict=True)
        shape = {"heads": named["query"].shape[1], "size": named["query"].shape[2], "causal": named["is_causal"]}
        return attention_kernel(name, moved, list(runs), backward=FLASH[name] > 1, **shape)
    return Kernel(name, moved)


def gemm_kernel(name: str, moved: float, rows: float, columns: float, depth: float, count: int) -> Kernel:
    seconds = gemm_seconds(rows, columns, depth, count=count)
    return Kernel(name, moved, 2 * count * rows * columns * depth, "GEMM", dict.fromkeys(VERSIONS, seconds))


def attention_kernel(
    name: str, moved: float, runs: Sequence[tuple[int, float]], *, heads: int, size: int, causal: bool, backward: bool
) -> Kernel:
    """`runs` has each one's numbers of queries and of keys."""
    flops, seconds = 0.0, dict.fromkeys(VERSIONS, 0.0)
    for queries, keys in filter(all, runs):
        seen = keys - causal * (queries - 1) / 2
        per_query = (2.5 if backward else 1) * 4 * seen * heads * size
        flops += queries * per_query
        for version in VERSIONS:
            rate = attention_rate(version, head_size=size, keys=seen, causal=causal, backward=backward)
            seconds[version] += math.ceil(queries / QUERY_TILE) * QUERY_TILE * per_query / rate
    return Kernel(name, moved, flops, "attention", seconds)


def triton_kernel(name: str, named: dict[str, Any]) -> Kernel:
    """`named` holds the launch's arguments. A kernel moves each of its tensors once, but for those below."""
    moved = size_of(named.values())
    if name == "merge_kernel":  # it reads two tensors and writes one, and only in the rows that it is given
        moved = 3 * len(named["rows"]) * size_of([named["total"][0]])
    if name == "grouped_gradient_kernel":
        experts, outputs, inputs = named["main_grad"].shape
        moved += size_of([named["main_grad"]])
        return gemm_kernel(name, moved, outputs, inputs, len(named["inputs"]) / experts, experts)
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
