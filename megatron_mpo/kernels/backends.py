"""Decide where a kernel runs: in Triton on a GPU, in the C++ of csrc/ on a CPU, or else in plain torch.

The C++ kernels compute in float32, whatever the tensors' dtype.
"""

import functools
import importlib
import warnings
from types import ModuleType

import torch
from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    """On a GPU. The tests replace this function, to run those kernels on a CPU in Triton's interpreter."""
    return tensor.is_cuda


@functools.cache
def extension() -> ModuleType | None:
    """The compiled module, or None with a warning."""
    try:
        return importlib.import_module("megatron_mpo.kernels._cpu")
    except ImportError as error:
        warnings.warn(
            f"The CPU runs on plain torch, which is slower, because the C++ kernels did not load ({error}). "
            "Reinstall megatron_mpo with a C++ compiler present.",
            stacklevel=2,
        )
        return None


def uses_cpp(device: torch.device) -> bool:
    return device.type == "cpu" and extension() is not None


@functools.cache
def instruction_set() -> str:
    """The widest that this CPU has."""
    module = extension()
    assert module is not None
    return module.instruction_sets()[0]


def run_cpp(kernel: str, *arguments: object) -> None:
    """Run a kernel of csrc/module.cpp on torch's number of threads. It writes its results into some of `arguments`."""
    module = extension()
    assert module is not None
    views = (each.detach().numpy() if isinstance(each, Tensor) else each for each in arguments)
    getattr(module.Runner(instruction_set(), torch.get_num_threads()), kernel)(*views)


def float32_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a contiguous float32 matrix, with its last dimension as the columns."""
    return tensor.float().contiguous().view(-1, tensor.shape[-1])
