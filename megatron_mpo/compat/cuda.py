"""Set up CUDA and its libraries for a run: the environment, and Transformer Engine's buffers."""

import contextlib
import os
from collections.abc import Iterator

import torch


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
