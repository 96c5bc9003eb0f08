"""The GPUs that the planner and the `mfu` metric know, with the figures of NVIDIA's data sheets for the SXM parts."""

import re
from dataclasses import dataclass

GIB = 2**30
GPUS_IN_A_NODE = 8


@dataclass(frozen=True, kw_only=True)
class Gpu:
    names: str  # a pattern for what the driver calls it. The PCIe and NVL parts of Hopper are slower, and do not match
    memory_gib: float
    flops: float  # in a second: dense bf16
    memory_bandwidth: float  # bytes a second, as are the next two
    within_node: float  # that it sends over NVLink
    between_nodes: float  # with one network adapter for each GPU, as in a DGX
    fa2_speed: float  # over an H100's. FA2 uses none of the instructions that make later GPUs fast
    has_later_flash: bool  # whether FA3 or FA4 trains on it


def _gpu(
    names: str, gib: float, tflops: float, *gigabytes: float, fa2_speed: float = 1, has_later_flash: bool = True
) -> Gpu:
    memory, within, between = (each * 1e9 for each in gigabytes)
    rates = {"memory_bandwidth": memory, "within_node": within, "between_nodes": between}
    return Gpu(
        names=names, memory_gib=gib, flops=tflops * 1e12, fa2_speed=fa2_speed, has_later_flash=has_later_flash, **rates
    )


GPUS = {
    "A100": _gpu(r"\bA100\b", 80, 312, 2039, 300, 25, fa2_speed=0.6, has_later_flash=False),
    "H100": _gpu(r"\bH100\b.*(HBM3|SXM)", 80, 989, 3350, 450, 50),
    "H200": _gpu(r"\bH200$", 140, 989, 4800, 450, 50),
    "B200": _gpu(r"\bB200$", 178, 2250, 8000, 900, 50),
}


def known_gpu(device_name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if re.search(gpu.names, device_name)), None)
