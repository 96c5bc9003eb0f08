"""Forward and backward of the head under a DPO loss, against its matrix products alone and against others' heads.

Run it with `python -m benchmarks.head`.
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
from megatron_mpo.kernels import linear_logprobs

RESPONSE_TOKENS = 256
BETA = 0.1
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Size:
    rows: int
    hidden: int
    dtype: torch.dtype
    vocab: int = 151_936
    repeats: int = 3

    def __str__(self) -> str:
        kind = {torch.float32: "fp32", torch.bfloat16: "bf16"}[self.dtype]
        return f"{self.rows:,} rows, hidden {self.hidden:,}, vocabulary {self.vocab:,}, {kind}"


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


def _ours(**options: int) -> Loss:
    return lambda hidden, weight, labels: _dpo(linear_logprobs(hidden, weight, labels, **options))


FROZEN = "ours, frozen head (floor of two products)"
CONTENDERS: dict[str, tuple[str, Callable[[], Loss]]] = {  # each with the package that it needs
    "eager torch": ("torch", lambda: _eager),
    "torch.compile": ("torch", lambda: torch.compile(_eager, dynamic=False)),
    "TRL's chunked head": ("trl", _trl),
    "Liger's fused DPO loss": ("liger_kernel", _liger),
    "ours": ("torch", _ours),
    "ours, nothing kept": ("torch", functools.partial(_ours, keep_bytes=0)),
    FROZEN: ("torch", _ours),
}


def _inputs(size: Size) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden = torch.randn(size.rows, size.hidden, device=DEVICE, dtype=size.dtype)
    weight = torch.randn(size.vocab, size.hidden, device=DEVICE, dtype=size.dtype).mul_(size.hidden**-0.5)
    return hidden, weight, torch.randint(size.vocab, (size.rows,), device=DEVICE)


def _products(size: Size, count: int) -> Callable[[], object]:
    """The first `count`, into memory that is ready. A CPU multiplies in float32 whatever it is given."""
    hidden, weight, _ = (tensor if DEVICE.type == "cuda" else tensor.float() for tensor in _inputs(size))
    logits, grad_hidden, grad_weight = hidden @ weight.T, hidden.clone(), weight.clone()
    products = (hidden, weight.T, logits), (logits, weight, grad_hidden), (logits.T, hidden, grad_weight)
    return lambda: [torch.mm(left, right, out=out) for left, right, out in products[:count]]


def _measure(name: str, size: Size) -> tuple[float, float, float, list[Tensor]]:
    """Seconds, the floor's seconds, megabytes and results. The two take turns, because a machine's speed drifts."""
    loss = CONTENDERS[name][1]()
    hidden, weight, labels = _inputs(size)
    wanted = [tensor.requires_grad_() for tensor in ((hidden,) if name == FROZEN else (hidden, weight))]

    def once() -> list[Tensor]:
        value = loss(hidden, weight, labels)
        return [
            each.detach().flatten()[: 2**20].float().cpu().clone()
            for each in (value, *torch.autograd.grad(value, wanted))
        ]

    def timed() -> None:
        torch.autograd.grad(loss(hidden, weight, labels), wanted)

    # Compilers take memory of their own, so they run first. What a CPU's allocator keeps must count, so others do not.
    if name in ("torch.compile", "Liger's fused DPO loss"):
        timed()
    before = harness.reset_peak()
    results = once()
    memory, floor = harness.peak() - before, _products(size, len(wanted) + 1)
    turns = [[harness.median_seconds(work, 1) for work in (timed, floor)] for _ in range(size.repeats)]
    seconds, least = map(statistics.median, zip(*turns, strict=True))
    return seconds, least, memory, results


def run(size: Size, names: tuple[str, ...] = tuple(CONTENDERS)) -> str:
    rows, expected = [], None
    for name in names:
        if not harness.installed(package := CONTENDERS[name][0]):
            rows.append([name, f"not run: {package} is not installed", "", "", ""])
            continue
        seconds, floor, memory, results = harness.apart(_measure, name, size)
        expected = expected or results
        for actual, wanted in zip(results, expected, strict=False):
            harness.check(name, actual, wanted, 1e-3 if size.dtype == torch.float32 else 5e-2)
        rows.append([name, f"{seconds * 1e3:,.1f}", f"{floor * 1e3:,.1f}", f"{seconds / floor:.2f}", f"{memory:,.0f}"])
    return harness.table(f"Head: {size}", ["", "ms", "Floor, ms", "Over the floor", "Extra MB"], rows)


def run_all() -> list[str]:
    if DEVICE.type == "cuda":
        return [run(Size(8192, hidden, torch.bfloat16, repeats=10)) for hidden in (2048, 4096)]
    fewer = ("eager torch", "TRL's chunked head", "ours", "ours, nothing kept")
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
