"""Benchmark the output layer under a DPO loss, against other implementations and against its GEMMs alone.

It times the forward and backward pass. The *floor* is the time of the GEMMs. Run it with `python -m benchmarks.head`.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import DEVICE
from megatron_mpo.kernels.head import linear_logprobs

RESPONSE_TOKENS = 256
BETA = 0.1
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Size:
    tokens: int
    hidden: int
    dtype: torch.dtype
    vocab: int = 151_936
    repeats: int = 3

    def __str__(self) -> str:
        kind = {torch.float32: "fp32", torch.bfloat16: "bf16"}[self.dtype]
        return f"{self.tokens:,} tokens, hidden {self.hidden:,}, vocabulary {self.vocab:,}, {kind}"


def _dpo(logprobs: Tensor) -> Tensor:
    chosen, rejected = logprobs.view(2, -1, RESPONSE_TOKENS).sum(2)
    return -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()


def _eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return _dpo(-torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels, reduction="none"))


def _trl() -> Loss:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

    return lambda h, w, labels: _dpo(ChunkedLogProbFunction.apply(h, w, None, labels, 1.0, chunk, None, 1.0, ())[0])


def _liger() -> Loss:
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    loss = LigerFusedLinearDPOLoss(beta=BETA, use_ref_model=False)
    return lambda h, w, labels: loss(w, h.unflatten(0, (-1, RESPONSE_TOKENS)), labels.view(-1, RESPONSE_TOKENS))[0]


def _cut_cross_entropy(**options: None) -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return lambda h, w, labels: _dpo(-linear_cross_entropy(h, w, labels, reduction="none", **options))


def _ours(**options: int) -> Loss:
    return lambda hidden, weight, labels: _dpo(linear_logprobs(hidden, weight, labels, **options))


CUT = "Cut Cross-Entropy, exact"
FROZEN = "ours, frozen head (floor of two GEMMs)"
CONTENDERS: dict[str, tuple[str, Callable[[], Loss]]] = {  # each with the package that it needs
    "eager torch": ("torch", lambda: _eager),
    "torch.compile": ("torch", lambda: torch.compile(_eager, dynamic=False)),
    "TRL's chunked head": ("trl", _trl),
    "Liger's fused DPO loss": ("liger_kernel", _liger),
    # By default it drops the gradient of unlikely tokens, and its results are then not the same.
    CUT: ("cut_cross_entropy", functools.partial(_cut_cross_entropy, filter_eps=None)),
    "ours": ("torch", _ours),
    "ours, no logits kept": ("torch", functools.partial(_ours, keep_bytes=0)),
    FROZEN: ("torch", _ours),
}


def _inputs(size: Size) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden = torch.randn(size.tokens, size.hidden, device=DEVICE, dtype=size.dtype)
    weight = torch.randn(size.vocab, size.hidden, device=DEVICE, dtype=size.dtype).mul_(size.hidden**-0.5)
    return hidden, weight, torch.randint(size.vocab, (size.tokens,), device=DEVICE)


def _gemms(size: Size, count: int) -> Callable[[], object]:
    """A function that runs the first `count` of the head's three GEMMs, into preallocated outputs.

    A CPU multiplies in float32, whatever the inputs' type.
    """
    hidden, weight, _ = (tensor if DEVICE.type == "cuda" else tensor.float() for tensor in _inputs(size))
    logits, grad_hidden, grad_weight = hidden @ weight.T, hidden.clone(), weight.clone()
    gemms = (hidden, weight.T, logits), (logits, weight, grad_hidden), (logits.T, hidden, grad_weight)
    return lambda: [torch.mm(left, right, out=out) for left, right, out in gemms[:count]]


def _measure(name: str, size: Size) -> tuple[float, float, float, list[Tensor]]:
    """Returns seconds, the floor's seconds, megabytes and results.

    The contender and the floor are timed alternately, because a machine's speed drifts.
    """
    loss = CONTENDERS[name][1]()
    hidden, weight, labels = _inputs(size)
    leaves = [tensor.requires_grad_() for tensor in ((hidden,) if name == FROZEN else (hidden, weight))]

    def once() -> list[Tensor]:
        value = loss(hidden, weight, labels)
        return [
            each.detach().flatten()[: 2**20].float().cpu().clone()
            for each in (value, *torch.autograd.grad(value, leaves))
        ]

    def timed() -> None:
        torch.autograd.grad(loss(hidden, weight, labels), leaves)

    # Compilation takes memory of its own, so compiled contenders warm up before the peak is reset. The others do not,
    # because the memory that a CPU's allocator retains must count.
    if name in ("torch.compile", "Liger's fused DPO loss"):
        timed()
    before = harness.reset_peak()
    results = once()
    memory, floor = harness.peak() - before, _gemms(size, len(leaves) + 1)
    timings = [[harness.median_seconds(work, 1) for work in (timed, floor)] for _ in range(size.repeats)]
    seconds, floor_seconds = map(statistics.median, zip(*timings, strict=True))
    return seconds, floor_seconds, memory, results


def run(size: Size, names: tuple[str, ...] = tuple(CONTENDERS)) -> str:
    rows, expected = [], None
    for name in names:
        if not harness.installed(package := CONTENDERS[name][0]):
            rows.append([name, f"not run: {package} is not installed", "", "", ""])
            continue
        if name == CUT and DEVICE.type != "cuda":
            rows.append([name, "not run: it needs a GPU", "", "", ""])
            continue
        seconds, floor, memory, results = harness.isolated(_measure, name, size)
        expected = expected or results
        for actual, wanted in zip(results, expected, strict=False):
            harness.check(name, actual, wanted, 1e-3 if size.dtype == torch.float32 else 5e-2)
        rows.append([name, f"{seconds * 1e3:,.1f}", f"{floor * 1e3:,.1f}", f"{seconds / floor:.2f}", f"{memory:,.0f}"])
    return harness.table(f"Head: {size}", ["", "ms", "Floor, ms", "Over the floor", "Extra MB"], rows)


def run_all() -> list[str]:
    if DEVICE.type == "cuda":
        return [run(Size(8192, hidden, torch.bfloat16, repeats=10)) for hidden in (2048, 4096)]
    fewer = ("eager torch", "TRL's chunked head", "ours", "ours, no logits kept")
    return [
        run(Size(1024, 512, torch.float32, repeats=7)),
        run(Size(4096, 512, torch.float32, repeats=3), fewer[2:]),
        run(Size(1024, 2048, torch.float32, repeats=3), fewer),
        run(Size(512, 512, torch.bfloat16, repeats=3), fewer[2:]),
    ]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(harness.machine(), end="\n\n")
    run_all()
