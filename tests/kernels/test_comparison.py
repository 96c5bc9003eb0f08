"""The fused comparison of two distributions against float64, on every backend."""

import pytest
import torch
import torch.distributed as dist

from megatron_mpo.kernels.head import compare_tokens
from megatron_mpo.kernels.head_tiles import Divergence, DivergenceKind
from tests.support.divergences import jensen_shannon
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.anywhere
DIVERGENCES = {"l1": Divergence(DivergenceKind.L1), **{share: Divergence.generalised(share) for share in (0, 0.3, 1)}}


def problem(rows, vocab, *, scale=2.0, dtype=torch.float32, device="cpu"):
    """Random inputs. The student's logits are a sum of two GEMMs, and the teacher has a different hidden size."""
    generator = torch.Generator().manual_seed(0)

    def factor(width):
        hidden, weight = torch.randn(rows, width, generator=generator), torch.randn(vocab, width, generator=generator)
        return tuple(each.to(device, dtype).requires_grad_() for each in (hidden * scale, weight / width**0.5))

    labels, weights = torch.randint(vocab, (rows,), generator=generator), torch.rand(2, rows, generator=generator)
    return [factor(24), factor(5)], [factor(16)], labels.to(device), weights.to(device)


def in_float64(student, teacher, labels, weights, kind):
    leaves = [tensor.detach().double().requires_grad_() for factor in student for tensor in factor]
    log_q = (leaves[0] @ leaves[1].T + leaves[2] @ leaves[3].T).log_softmax(1)
    nll = -log_q.gather(1, labels[:, None])[:, 0]
    distance = torch.zeros_like(nll)
    if teacher:
        log_p = (teacher[0][0].double() @ teacher[0][1].double().T).log_softmax(1).detach()
        distance = (log_q.exp() - log_p.exp()).abs().sum(1) if kind == "l1" else jensen_shannon(log_q, log_p, kind)
    total = (weights[0] * nll + weights[1] * distance).sum()
    return total, nll, distance, *torch.autograd.grad(0.7 * total, leaves)


def fused(student, teacher, labels, weights, kind, **options):
    options = {"vocab_size": len(student[0][1]), "divergence": DIVERGENCES[kind]} | options
    result = compare_tokens(student, teacher, labels, nll_weights=weights[0], divergence_weights=weights[1], **options)
    gradients = torch.autograd.grad(0.7 * result.total, [tensor for factor in student for tensor in factor])
    return result.total, result.nll, result.divergence, *gradients


def assert_near(actual, expected, tolerance=5e-6):
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        assert (got.double() - want).norm() <= tolerance * want.norm().clamp(min=1)


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize(("rows", "vocab", "keep_bytes"), [(3, 7, None), (7, 2803, 3 * 8 * 2803), (0, 9, None)])
def test_values_and_gradients_match_float64(backend, rows, vocab, keep_bytes, kind):
    inputs = problem(rows, vocab, device=backend[1])
    assert_near(fused(*inputs, kind, tiles=backend[0], keep_bytes=keep_bytes), in_float64(*inputs, kind))


def test_without_a_teacher_it_is_cross_entropy(backend):
    student, _, *rest = problem(5, 1500, device=backend[1])
    assert_near(
        fused(student, None, *rest, "l1", tiles=backend[0], keep_bytes=0), in_float64(student, None, *rest, "l1")
    )


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_distributions_that_barely_overlap_stay_exact(backend, kind):
    inputs = problem(4, 1500, scale=40, device=backend[1])
    for tensor in (tensor for factor in inputs[0] + inputs[1] for tensor in factor):
        tensor.data = (tensor.data * 4).round()  # integer logits, thousands apart
    actual, expected = fused(*inputs, kind, tiles=backend[0]), in_float64(*inputs, kind)
    assert_near(actual[:3], expected[:3])
    # Reverse KL's gradient is a difference of two float32 numbers as large as the divergence itself.
    rounding = torch.finfo(torch.float32).eps * expected[2].max().item() if kind == 1 else 5e-6
    assert_near(actual[3:], expected[3:], rounding)


@pytest.mark.parametrize("keep_bytes", [0, None])
def test_bf16_inputs_give_float32_values(backend, keep_bytes):
    inputs = problem(4, 1500, dtype=torch.bfloat16, device=backend[1])
    actual, expected = fused(*inputs, 0.3, tiles=backend[0], keep_bytes=keep_bytes), in_float64(*inputs, 0.3)
    assert [each.dtype for each in actual] == [torch.float32] * 3 + [torch.bfloat16] * 4
    assert_near(actual[:3], expected[:3])
    assert_near(actual[3:], expected[3:], torch.finfo(torch.bfloat16).eps)


def _run_on_vocabulary_shard(vocab, shard_size, device):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    student, teacher, *rest = problem(7, vocab, device=device)

    def local_shard(factors):
        padded = [
            (h, torch.cat([w.detach(), w.new_full((3 * shard_size - vocab, w.shape[1]), torch.nan)]))
            for h, w in factors
        ]
        return [(hidden, weight.chunk(3)[dist.get_rank()].requires_grad_()) for hidden, weight in padded]

    options = {"group": dist.group.WORLD, "vocab_size": vocab, "keep_bytes": 4 * 8 * shard_size}
    return [
        [each.detach().cpu() for each in fused(local_shard(student), local_shard(teacher), *rest, kind, **options)]
        for kind in DIVERGENCES
    ]


@pytest.mark.parametrize(("vocab", "shard_size"), [(1000, 334), (9, 8)], ids=["uneven", "a rank with only padding"])
def test_ranks_that_share_the_vocabulary_get_the_whole_result(vocab, shard_size, device):
    results = on_ranks(3, _run_on_vocabulary_shard, vocab, shard_size, device)
    for kind, rank_results in zip(DIVERGENCES, zip(*results, strict=True), strict=True):
        weights = [torch.cat([result[index] for result in rank_results]) for index in (4, 6)]
        assert not any(weight[vocab:].any() for weight in weights)
        for *values, first, _, second, _ in rank_results:
            whole = [*values, first, weights[0][:vocab], second, weights[1][:vocab]]
            assert_near(whole, in_float64(*problem(7, vocab), kind))
