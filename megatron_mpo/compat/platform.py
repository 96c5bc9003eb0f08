"""Detect the device, the distributed backend and Transformer Engine. They are probed once, and then passed down."""

import importlib.util
import os
from dataclasses import dataclass
from typing import Self

import torch

from megatron_mpo.compat import cuda
from megatron_mpo.errors import UserError


@dataclass(frozen=True)
class Platform:
    device: torch.device
    has_transformer_engine: bool = False
    has_flash_attention_3: bool = False  # it is installed, and this GPU is of the one generation that it runs on
    gpu_gib: float = 0.0  # the GPU's memory

    @classmethod
    def detect(cls) -> Self:
        """This rank's GPU, with CUDA's environment set, or the CPU where no GPU is visible."""
        cuda.set_environment()
        if not torch.cuda.is_available():
            return cls(torch.device("cpu"))
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if ranks > gpus:
            raise UserError(
                f"This node has {ranks} ranks but {gpus} GPUs. Lower --nproc-per-node, "
                "or run on the CPU with CUDA_VISIBLE_DEVICES set to an empty string."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        has_engine, has_flash_3 = (
            importlib.util.find_spec(name) is not None for name in ("transformer_engine", "flash_attn_interface")
        )
        gpu = torch.cuda.get_device_properties(device)
        return cls(device, has_engine, has_flash_3 and gpu.major == 9, gpu.total_memory / 2**30)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def backend(self) -> str:
        return "nccl" if self.is_gpu else "gloo"

    @property
    def default_precision(self) -> str:
        return "bf16" if self.is_gpu else "fp32"


CPU = Platform(torch.device("cpu"))
