"""Detect the device, the distributed backend and Transformer Engine, and set CUDA and its libraries up for a run.

The machine is probed once, and the `Platform` is then passed down.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from megatron_mpo.errors import UserError
from megatron_mpo.versions import deep_ep_fault


@dataclass(frozen=True)
class Platform:
    device: torch.device
    has_transformer_engine: bool = False
    flash_attentions: tuple[str, ...] = ("FA2",)  # those that are installed and run on this GPU, fastest first
    capability: tuple[int, int] = (9, 0)  # the GPU's compute capability
    deep_ep_fault: str | None = None  # why megatron-core cannot use DeepEP here

    @classmethod
    def detect(cls) -> Self:
        """This rank's GPU, with CUDA's environment set, or the CPU where no GPU is visible."""
        set_environment()
        if not torch.cuda.is_available():
            return cls(torch.device("cpu"))
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if ranks > gpus:
            raise UserError(
                f"This node has {ranks} ranks but {gpus} GPUs. Lower --nproc-per-node, "
                "or run on the CPU with CUDA_VISIBLE_DEVICES set to an empty string."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        gpu, has_engine = torch.cuda.get_device_properties(device), importlib.util.find_spec("transformer_engine")
        return cls(
            device,
            has_transformer_engine=has_engine is not None,
            flash_attentions=installed_flash_attentions(gpu.major),
            capability=(gpu.major, gpu.minor),
            deep_ep_fault=deep_ep_fault(),
        )

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def backend(self) -> str:
        return "nccl" if self.is_gpu else "gloo"

    @property
    def default_precision(self) -> str:
        return "bf16" if self.is_gpu else "fp32"


def installed_flash_attentions(generation: int) -> tuple[str, ...]:
    """FA4 is for Hopper and Blackwell, FA3 is for Hopper, and FA2 comes with torch."""
    names = []
    if generation in (9, 10) and any(True for _ in importlib.metadata.distributions(name="flash-attn-4")):
        names.append("FA4")
    if generation == 9 and importlib.util.find_spec("flash_attn_interface"):
        names.append("FA3")
    return (*names, "FA2")


CPU = Platform(torch.device("cpu"))


def set_environment() -> None:
    """Call this before the first use of a GPU, which is when CUDA reads these."""
    # Megatron overlaps tensor-parallel traffic with GEMMs only if kernels start in order.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    # Each micro-batch has a new length, which would fragment segments of fixed size.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # NVIDIA's containers turn TF32 on, and Transformer Engine always asks for it. float32 must mean float32.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


@contextlib.contextmanager
def tensor_overlap_buffers(*, tokens: int, hidden: int, ranks: int, fp8: bool) -> Iterator[None]:
    """Make the buffers through which Transformer Engine overlaps tensor-parallel collectives with its GEMMs."""
    from transformer_engine.pytorch.module import base

    mode = base.UserBufferQuantizationMode.FP8 if fp8 else base.UserBufferQuantizationMode.NONE
    base.initialize_ub(shape=[tokens, hidden], tp_size=ranks, quantization_modes=[mode], bootstrap_backend="nccl")
    yield
    base.destroy_ub()
