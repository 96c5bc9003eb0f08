"""The head's passes on a CPU, by the C++ kernels in csrc/."""

import importlib

import torch
from torch import Tensor

from megatron_mpo.kernels.head_torch import TorchTiles


class CppTiles(TorchTiles):
    """Uses torch's thread count, and by default the widest instruction set that the processor has."""

    def __init__(self, instruction_set: str | None = None) -> None:
        self._cpu = importlib.import_module("megatron_mpo.kernels._cpu")
        self._instruction_set = instruction_set or self._cpu.instruction_sets()[0]
        self.name = f"C++ ({self._instruction_set})"

    def fold(self, logits: Tensor, labels: Tensor, stats: Tensor, first_column: int) -> None:
        arrays = (tensor.detach().numpy() for tensor in (logits, labels, stats))
        self._cpu.fold(*arrays, first_column, self._instruction_set, torch.get_num_threads())

    def gradient(
        self, logits: Tensor, labels: Tensor, stats: Tensor, upstream: Tensor, first_column: int, dtype: torch.dtype
    ) -> Tensor:
        arrays = (tensor.detach().numpy() for tensor in (logits, labels, stats, upstream))
        self._cpu.gradient(*arrays, first_column, self._instruction_set, torch.get_num_threads())
        return logits.to(dtype)
