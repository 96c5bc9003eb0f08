"""Benchmark a draft's fused cross-entropy and L1 loss, with a Markov head, against eager torch.

It times the forward and backward pass. Run it with `python -m benchmarks.draft_head`.
"""

import argparse

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import DEVICE
from benchmarks.head import Size
from megatron_mpo.kernels.head import compare_tokens
from megatron_mpo.kernels.head_tiles import Divergence, DivergenceKind
from megatron_mpo.kernels.tiling import Factors
from megatron_mpo.objectives import dspark_loss

MARKOV_RANK = 256


def _eager(student: Factors, teacher: Factors, labels: Tensor) -> Tensor:
    ones = torch.ones_like(labels)[:, None]
    draft, target = (sum(hidden @ weight.T for hidden, weight in each)[:, None] for each in (student, teacher))
    masks = {"eval_mask": ones, "block_keep_mask": ones[:, 0]}
    return dspark_loss(draft_logits=draft, teacher_logits=target, labels=labels[:, None], **masks).loss


def _ours(student: Factors, teacher: Factors, labels: Tensor) -> Tensor:
    share = torch.ones_like(labels) / len(labels)
    options = {"divergence": Divergence(DivergenceKind.L1), "vocab_size": len(student[0][1])}
    return compare_tokens(
        student, teacher, labels, nll_weights=0.1 * share, divergence_weights=0.9 * share, **options
    ).total


CONTENDERS = {"eager torch": _eager, "ours": _ours}


def _measure(name: str, size: Size) -> tuple[float, float, list[Tensor]]:
    torch.manual_seed(0)

    def factor(width: int) -> list[Tensor]:
        hidden, weight = (
            torch.randn(rows, width, device=DEVICE, dtype=size.dtype) for rows in (size.tokens, size.vocab)
        )
        return [hidden, weight.mul_(width**-0.5)]

    (hidden, head), markov = factor(size.hidden), factor(MARKOV_RANK)
    leaves = [tensor.requires_grad_() for tensor in (hidden, *markov)]  # the head is the target's, and frozen
    inputs = (
        [(hidden, head), markov],
        [(torch.randn_like(hidden), head)],
        torch.randint(size.vocab, (size.tokens,), device=DEVICE),
    )

    def once() -> list[Tensor]:
        loss = CONTENDERS[name](*inputs)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    before = harness.reset_peak()
    results = [each.flatten()[: 2**20].float().cpu().clone() for each in once()]
    return harness.median_seconds(once, size.repeats), harness.peak() - before, results


def run(size: Size) -> str:
    eager, ours = measured = [harness.isolated(_measure, name, size) for name in CONTENDERS]
    for actual, expected in zip(ours[2], eager[2], strict=True):
        harness.check("The fused head", actual, expected, 1e-3 if size.dtype == torch.float32 else 5e-2)
    rows = (
        [
            name,
            f"{seconds * 1e3:,.1f}",
            f"{seconds / eager[0]:.2f}",
            f"{memory:,.0f}",
            f"{memory / max(eager[1], 1):.2f}",
        ]
        for name, (seconds, memory, _) in zip(CONTENDERS, measured, strict=True)
    )
    return harness.table(f"Draft's head: {size}", ["", "ms", "Of eager's time", "Extra MB", "Of eager's memory"], rows)


def run_all() -> list[str]:
    return [
        run(Size(3584, 4096, torch.bfloat16, repeats=10) if DEVICE.type == "cuda" else Size(1024, 512, torch.float32))
    ]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(harness.machine(), end="\n\n")
    run_all()
