"""Benchmark attention on real prefix trees and images. Run it with `python -m benchmarks.attention`."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks import harness
from benchmarks.harness import DEVICE
from megatron_mpo.compat import Platform
from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.kernels.flash import flash_attention, kernel_for
from megatron_mpo.segments import Segments

REPEATS = 10


@dataclass(frozen=True)
class Pattern:
    segments: Segments
    heads: int
    kv_heads: int
    size: int

    @property
    def flops(self) -> float:
        """Of the forward pass. The backward pass counts 2.5 times as many, as in the FlashAttention papers."""
        pairs = sum(
            queries * keys - part.causal * queries * (queries - 1) / 2
            for part in (self.segments.own, *self.segments.levels)
            for queries, keys in zip(part.query_lengths, part.key_lengths, strict=True)
        )
        return 4 * pairs * self.heads * self.size


def trees(count: int, *, prompt: int, answers: int, length: int) -> Segments:
    starts = itertools.islice(itertools.count(0, prompt + answers * length), count)
    prefixes = [range(start, start + prompt if number else start) for start in starts for number in range(answers)]
    return Segments.of([prompt + length, *[length] * (answers - 1)] * count, prefixes, causal=True)


def patterns(scale: int = 1) -> dict[str, Pattern]:
    """`scale` divides every length, for a rehearsal."""

    def of(count: int, prompt: int, answers: int, length: int) -> Segments:
        return trees(count, prompt=prompt // scale, answers=answers, length=length // scale)

    images = Segments.of([each // scale for each in (3136, 2304, 1764, 2700, 1296, 3024, 2000, 1600)], causal=False)
    return {
        "2B: 6 prompts of 950, each with 2 answers of 205": Pattern(of(6, 950, 2, 205), 16, 8, 128),
        "8B: 3 prompts of 950, each with 8 answers of 205": Pattern(of(3, 950, 8, 205), 32, 8, 128),
        "8B: a prompt of 8,000 with 16 answers of 512": Pattern(of(1, 8000, 16, 512), 32, 8, 128),
        "2B's encoder: 8 images, heads of 64": Pattern(images, 16, 16, 64),
        "8B's encoder: 8 images, heads of 72": Pattern(images, 16, 16, 72),
    }


def measure(pattern: Pattern, repeats: int) -> tuple[float, float, float]:
    """The seconds of the forward pass and of the backward pass, and the latter's new memory over the queries'."""
    segments, tokens = pattern.segments.to(DEVICE), sum(pattern.segments.query_lengths)
    query, key, value, upstream = (
        torch.randn(tokens, heads, pattern.size, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
        for heads in (pattern.heads, pattern.kv_heads, pattern.kv_heads, pattern.heads)
    )
    forward = functools.partial(segment_attention, query, key, value, segments, scale=pattern.size**-0.5)
    backward = functools.partial(torch.autograd.grad, forward(), (query, key, value), upstream, retain_graph=True)
    before = harness.reset_peak()
    backward()
    memory = (harness.peak() - before) * harness.MB / query.nbytes
    return harness.queued_seconds(forward, repeats), harness.queued_seconds(backward, repeats), memory


def run(cases: dict[str, Pattern], versions: Sequence[str], repeats: int = REPEATS) -> str:
    rows = []
    for (title, pattern), version in itertools.product(cases.items(), versions):
        with flash_attention(version) if DEVICE.type == "cuda" else contextlib.nullcontext():
            forward, backward, memory = measure(pattern, repeats)
            name = kernel_for(DEVICE, torch.bfloat16, pattern.size).name
        rates = (f"{pattern.flops * share / each / 1e12:.0f}" for share, each in ((1, forward), (2.5, backward)))
        rows.append([title, name, f"{forward * 1e3:.2f}", f"{backward * 1e3:.2f}", *rates, f"{memory:.1f}"])
    figures = [f"{name}, {unit}" for unit in ("ms", "TFLOP/s") for name in ("Forward", "Backward")]
    return harness.table("Attention in bf16", ["", "Kernel", *figures, "Backward's memory over the queries'"], rows)


if __name__ == "__main__":
    print(harness.machine(), end="\n\n")
    on_gpu = DEVICE.type == "cuda"
    run(patterns(1 if on_gpu else 8), Platform.detect().flash_attentions, REPEATS if on_gpu else 1)
