"""Measure the rates that the time model is built on. Run it on a GPU with `python -m benchmarks.rates`."""

import functools
import itertools
from collections.abc import Sequence

import torch

from benchmarks import attention, harness
from benchmarks.harness import DEVICE
from megatron_mpo.compat import Platform
from megatron_mpo.kernels.flash import flash_attention
from megatron_mpo.kernels.gemm import add_weight_gradient
from megatron_mpo.segments import Segments

TOKENS, WIDTH, LENGTHS = 16_384, 2048, (256, 512, 1024, 4096, 16_384)  # as in arXiv:2407.08608, which starts at 512
KINDS = ((64, False), (72, False), (128, False), (128, True), (256, True))  # a head's size, and whether it is causal
WEIGHTS = ((1024, 1024), (4096, 1024), (1024, 4096), (2048, 2048), (12_288, 2048), (2048, 6144), (24_576, 4096))


def attention_rates(versions: Sequence[str]) -> str:
    rows = []
    for version, (size, causal) in itertools.product(versions, KINDS):
        cells = []
        for length in LENGTHS:
            segments, heads = Segments.of([length] * (TOKENS // length), causal=causal), WIDTH // size
            with flash_attention(version):
                forward, backward, _ = attention.measure(pattern := attention.Pattern(segments, heads, heads, size), 5)
            cells.append(f"{pattern.flops / forward / 1e12:.0f}, {2.5 * pattern.flops / backward / 1e12:.0f}")
        rows.append([version, str(size), "causal" if causal else "none", *cells])
    header = ["", "Head size", "Mask", *(f"{length:,} tokens" for length in LENGTHS)]
    return harness.table("Attention's TFLOP/s: forward, backward", header, rows)


def gemm_rates() -> str:
    rows, counts = [], (512, 2048, 8172, 19_488)
    for outputs, inputs in WEIGHTS:
        cells = []
        for tokens in counts:
            shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
            hidden, weight, grad = (torch.randn(each, device=DEVICE, dtype=torch.bfloat16) for each in shapes)
            gemms = (
                (torch.mm, hidden, weight.T),
                (torch.mm, grad, weight),
                (add_weight_gradient, hidden, grad, weight.float()),
            )
            seconds = (harness.queued_seconds(functools.partial(*each), 20) for each in gemms)
            cells.append(", ".join(f"{2 * tokens * weight.numel() / each / 1e12:.0f}" for each in seconds))
        rows.append([f"{outputs:,} x {inputs:,}", *cells])
    header = ["Weight", *(f"{tokens:,} tokens" for tokens in counts)]
    return harness.table(
        "A linear layer's TFLOP/s: forward, the input's gradient, the weight's in float32", header, rows
    )


if __name__ == "__main__":
    print(harness.machine(), end="\n\n")
    gemm_rates()
    attention_rates(Platform.detect().flash_attentions)
