"""Decide where the layers' Triton kernels run. The tests also run them on a CPU, in Triton's interpreter."""

from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda
