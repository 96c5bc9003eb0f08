"""How long a GEMM or an attention kernel takes on an H100, by its shape. The planner and the trace both use these.

docs/time_model.md says where each figure is from. `python -m benchmarks.rates` measures them on your GPU.
"""

import math
from dataclasses import dataclass

PEAK_FLOPS, MULTIPROCESSORS = 989e12, 132

LAUNCH_SECONDS = 75e-6  # of the host, for each kernel of a step, with all the Python around it

GEMM_FLOPS = 760e12  # sustained, on a product that is large in every dimension
GEMM_TILE = 128, 256
GEMM_EXTRA_DEPTH = 100  # starting a tile and storing it cost as much as this many more terms in each of its sums

QUERY_TILE = 128
# A masked kernel computes whole tiles on the diagonal. Heads above 128 have narrower ones.
CAUSAL_SPEED, CAUSAL_EXTRA_KEYS = 0.93, 100


def gemm_seconds(rows: float, columns: float, depth: float, *, count: float = 1) -> float:
    """Of `count` products of [rows, depth] and [depth, columns] in one bf16 kernel. It leaves memory to the caller."""
    sides = sorted([rows, columns])  # a narrow side gets a narrow tile
    padded = math.prod(math.ceil(side / multiple) * multiple for side, multiple in zip(sides, (16, 64), strict=True))
    idle = MULTIPROCESSORS / 4 * math.prod(GEMM_TILE)  # in the last wave, which cuBLAS's choice of tile keeps short
    work = count * padded + min(idle, count * padded)  # few tiles are split along their depth
    return 2 * work * (depth + GEMM_EXTRA_DEPTH) / GEMM_FLOPS


@dataclass(frozen=True)
class Curve:
    """An attention kernel's rate is `tflops` x keys / (keys + `extra_keys`), for the mean keys that a query sees."""

    tflops: float
    extra_keys: float


_FA3 = {
    64: (Curve(507, 275), Curve(515, 450)),
    128: (Curve(665, 200), Curve(585, 410)),
    256: (Curve(780, 290), Curve(585, 410)),
}
ATTENTION = {
    "FA2": {
        64: (Curve(326, 80), Curve(296, 250)),
        72: (Curve(227, 100), Curve(198, 275)),
        128: (Curve(374, 100), Curve(329, 275)),
        256: (Curve(328, 90), Curve(329, 275)),
    },
    "FA3": _FA3,
    "FA4": _FA3 | {64: (Curve(460, 275), Curve(544, 450)), 72: (Curve(428, 200), Curve(428, 410))},
}
"""By version and head size, the forward and the backward pass. The latter counts 2.5 times the former's FLOPs."""


def attention_rate(version: str, *, head_size: int, keys: float, causal: bool, backward: bool) -> float:
    """FLOPs a second. A head of another size is padded to a multiple of 32, and runs at the next size's rate."""
    curves, padded = ATTENTION[version], head_size + -head_size % 32
    size = head_size if head_size in curves else min((each for each in curves if each >= padded), default=max(curves))
    curve = curves[size][backward]
    rate = curve.tflops * 1e12 * keys / (keys + curve.extra_keys + causal * CAUSAL_EXTRA_KEYS * min(1, 128 / size))
    return rate * (CAUSAL_SPEED if causal else 1) * (1 if size == head_size else head_size / padded)
