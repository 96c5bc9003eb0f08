"""Copy tensors from the host to the device without waiting for it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`non_blocking` is not enough: a large copy from memory that is not pinned waits for the work that is queued."""
    if torch.device(device).type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
