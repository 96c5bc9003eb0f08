"""Large, uninitialised tensors. On a CPU, faulting in fresh memory can take a fifth as long as a head's products."""

import functools
import math
import mmap
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

HUGE_PAGE = 2 * 2**20
SLAB_BYTES = 16 * HUGE_PAGE

_idle_slabs: list[mmap.mmap] = []


def fresh(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In huge pages, where the system has them."""
    size = math.prod(shape) * dtype.itemsize
    if not _suits_huge_pages(size, device):
        return torch.empty(shape, dtype=dtype, device=device)
    return _tensor(memoryview(_map(size)), shape, dtype)


def recycled(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In a slab that serves again once the tensor and its views are gone, as a GPU's allocator would have it."""
    size = math.prod(shape) * dtype.itemsize
    if size > SLAB_BYTES or not _suits_huge_pages(size, device):
        return fresh(shape, dtype, device)
    slab = _idle_slabs.pop() if _idle_slabs else _map(SLAB_BYTES)
    loan = memoryview(slab)  # which the tensor's storage alone holds
    weakref.finalize(loan, _take_back, slab).atexit = False
    return _tensor(loan, shape, dtype)


def _take_back(slab: mmap.mmap) -> None:
    slab.madvise(mmap.MADV_FREE)  # the system may have the pages, but takes them only if it runs short
    _idle_slabs.append(slab)


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, math.ceil(size / HUGE_PAGE) * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _tensor(memory: memoryview, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape)).view(shape).detach()


def _suits_huge_pages(size: int, device: torch.device) -> bool:
    return device.type == "cpu" and size >= 2 * HUGE_PAGE and _has_huge_pages()


@functools.cache
def _has_huge_pages() -> bool:
    return Path("/sys/kernel/mm/transparent_hugepage").is_dir()
