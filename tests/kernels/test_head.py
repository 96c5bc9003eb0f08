"""The fused head against float64, on every backend."""

import operator
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from megatron_mpo.kernels import backends, head, tiling
from megatron_mpo.kernels.head import linear_logprobs
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.anywhere


def problem(rows, vocab, *, width=24, scale=1.0, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    hidden = scale * torch.randn(rows, width, generator=generator)
    weight = torch.randn(vocab, width, generator=generator) / width**0.5
    labels = torch.randint(vocab, (rows,), generator=generator)
    labels[:2] = torch.tensor([0, vocab - 1])[:rows]
    upstream = torch.randn(rows, generator=generator)
    return (
        hidden.to(device, dtype).requires_grad_(),
        weight.to(device, dtype).requires_grad_(),
        labels.to(device),
        upstream.to(device),
    )


def in_float64(hidden, weight, labels, upstream):
    """Log-probs, log of the sum of p^2, and both gradients."""
    hidden, weight = (tensor.detach().double().requires_grad_() for tensor in (hidden, weight))
    all_logprobs = (hidden @ weight.T).log_softmax(1)
    logprobs = all_logprobs.gather(1, labels[:, None])[:, 0]
    return (
        logprobs,
        (2 * all_logprobs).logsumexp(1),
        *torch.autograd.grad(logprobs, (hidden, weight), upstream.double()),
    )


def fused(tiles, hidden, weight, labels, upstream, **options):
    logprobs, collision = head.score_tokens(
        hidden, weight, labels, tiles=tiles, **{"vocab_size": len(weight)} | options
    )
    return logprobs, collision, *torch.autograd.grad(logprobs, (hidden, weight), upstream)


def assert_near(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        assert (got.double() - want).norm() <= tolerance * want.norm().clamp(min=1)


@pytest.mark.parametrize("keep_bytes", [0, 2**17, None], ids=["nothing kept", "some kept", "all kept"])
@pytest.mark.parametrize(("rows", "vocab"), [(1, 1), (3, 7), (9, 4099), (33, 1283)])
def test_values_and_gradients_match_float64(backend, rows, vocab, keep_bytes):
    tiles, device = backend
    inputs = problem(rows, vocab, device=device)
    assert_near(fused(tiles, *inputs, keep_bytes=keep_bytes), in_float64(*inputs), 2e-6)


def test_a_row_longer_than_a_block_is_summed_accurately(backend, monkeypatch):
    monkeypatch.setattr(tiling, "KEPT_TILE_BYTES", {"cpu": 2**30, "cuda": 2**30})
    inputs = problem(2, 151_936, width=8, device=backend[1])
    # Skip the gradient of the hidden states, whose long sum is computed by the BLAS library.
    sums = operator.itemgetter(0, 1, 3)
    assert_near(sums(fused(backend[0], *inputs)), sums(in_float64(*inputs)), 2e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_inputs_give_float32_logprobs(backend, dtype):
    inputs = problem(9, 1500, scale=4, dtype=dtype, device=backend[1])
    actual, expected = fused(backend[0], *inputs), in_float64(*inputs)
    assert [tensor.dtype for tensor in actual] == [torch.float32, torch.float32, dtype, dtype]
    assert_near(actual[:2], expected[:2], 2e-6)  # logits are never rounded to the inputs' dtype
    assert_near(actual[2:], expected[2:], torch.finfo(dtype).eps)


@pytest.mark.parametrize("shift", [0, -3e4, 3e4])
def test_huge_logits_stay_exact(backend, shift):
    hidden, weight, labels, upstream = problem(8, 1500, device=backend[1])
    hidden.data, weight.data = (hidden.data * 40).round(), (weight.data * 200).round()  # integer logits, up to 10,000
    hidden.data[:, 0], weight.data[:, 0] = shift, 1
    inputs = hidden, weight, labels, upstream
    actual, expected = fused(backend[0], *inputs), in_float64(*inputs)
    assert expected[0].min() < -1000
    assert_near(actual, expected, 2e-6)


def test_padded_columns_stay_out_of_the_softmax(backend):
    hidden, weight, labels, upstream = problem(6, 1300, device=backend[1])
    padded = torch.cat([weight.detach(), weight.new_full((900, weight.shape[1]), torch.nan)]).requires_grad_()
    *actual, grad_weight = fused(backend[0], hidden, padded, labels, upstream, vocab_size=1300)
    assert_near([*actual, grad_weight[:1300]], in_float64(hidden, weight, labels, upstream), 2e-6)
    assert not grad_weight[1300:].any()


def test_zero_rows_give_zero_gradients(backend):
    logprobs, _, grad_hidden, grad_weight = fused(backend[0], *problem(0, 50, device=backend[1]))
    assert (logprobs.shape, grad_hidden.shape, grad_weight.shape) == ((0,), (0, 24), (50, 24))
    assert not grad_weight.any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_logit_is_not_hidden(backend, poison):
    hidden, weight, labels, upstream = problem(4, 1500, device=backend[1])
    hidden.data[:, 3], weight.data[700, 3] = 1, poison
    assert fused(backend[0], hidden, weight, labels, upstream)[0].isnan().all()


def test_a_second_backward_pass_gives_the_same_gradient(device):
    hidden, weight, labels, upstream = problem(5, 300, device=device)
    logprobs = linear_logprobs(hidden, weight, labels)
    for _ in range(2):
        actual = torch.autograd.grad(logprobs, (hidden, weight), upstream, retain_graph=True)
        assert_near(actual, in_float64(hidden, weight, labels, upstream)[2:], 2e-6)


def test_strided_inputs_a_frozen_weight_and_autocast_change_nothing(device):
    hidden, weight, labels, upstream = problem(6, 300, device=device)
    expected = in_float64(hidden[::2], weight, labels[::2], upstream[::2])
    with torch.autocast(device, torch.bfloat16):
        logprobs = linear_logprobs(hidden[::2], weight.detach().T.contiguous().T, labels.int()[::2])
        logprobs.backward(upstream[::2])
    assert_near([logprobs, hidden.grad[::2]], [expected[0], expected[2]], 2e-6)


def _run_on_vocabulary_shard(vocab, shard_size, device):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    hidden, weight, labels, upstream = problem(7, vocab, scale=5, device=device)
    padded = torch.cat([weight.detach(), weight.new_full((3 * shard_size - vocab, 24), 9.0)])
    local_shard = padded.chunk(3)[dist.get_rank()].requires_grad_()
    logprobs = linear_logprobs(hidden, local_shard, labels, group=dist.group.WORLD, vocab_size=vocab)
    return [
        tensor.detach().cpu() for tensor in (logprobs, *torch.autograd.grad(logprobs, (hidden, local_shard), upstream))
    ]


@pytest.mark.parametrize(("vocab", "shard_size"), [(1000, 334), (9, 8)], ids=["uneven", "a rank with only padding"])
def test_ranks_that_share_the_vocabulary_get_the_whole_result(vocab, shard_size, device):
    results = on_ranks(3, _run_on_vocabulary_shard, vocab, shard_size, device)
    logprobs, _, grad_hidden, grad_weight = in_float64(*problem(7, vocab, scale=5))
    for result in results:
        assert_near(result[:2], [logprobs, grad_hidden], 2e-6)
    assert_near([torch.cat([result[2] for result in results])[:vocab]], [grad_weight], 2e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda h, w, y: (h, w, y - 1), ValueError, "from 0 to 49, but one is -1"),
        (lambda h, w, y: (h, w, y + 1), ValueError, "but one is 50"),
        (lambda h, w, y: (h[None], w, y), ValueError, r"\[N, H\]"),
        (lambda h, w, y: (h, w, y[1:]), ValueError, r"\[N, H\]"),
        (lambda h, w, y: (h.bfloat16(), w, y), TypeError, "must both be"),
        (lambda h, w, y: (h, w, y.float()), TypeError, "labels must be int"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        linear_logprobs(*change(*problem(4, 50)[:3]))


def test_without_the_compiled_kernel_the_fallback_is_announced(monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert tiling.tiles_for.__wrapped__("cpu").name.startswith("C++")
    monkeypatch.setitem(sys.modules, "megatron_mpo.kernels._cpu", None)
    monkeypatch.setattr(backends, "extension", backends.extension.__wrapped__)
    with pytest.warns(UserWarning, match="plain torch.*C\\+\\+ compiler"):
        assert tiling.tiles_for.__wrapped__("cpu").name == "plain torch"


@pytest.mark.gpu
def test_a_tile_of_more_than_two_billion_logits(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_BYTES", {"cuda": 2**35})
    hidden, weight, labels, upstream = problem(15_000, 151_936, width=64, dtype=torch.bfloat16, device="cuda")
    logprobs, _, grad_hidden, _ = fused(None, hidden, weight, labels, upstream, keep_bytes=0)
    expected = in_float64(hidden[-99:], weight, labels[-99:], upstream[-99:])
    assert_near([logprobs[-99:]], expected[:1], 2e-6)
    assert_near([grad_hidden[-99:]], expected[2:3], torch.finfo(torch.bfloat16).eps)


def test_log_probs_among_a_set_of_tokens_are_those_of_a_masked_softmax(device, monkeypatch):
    monkeypatch.setattr(tiling, "KEPT_TILE_BYTES", dict.fromkeys(("cpu", "cuda"), 1))  # several tiles
    hidden, weight, labels, upstream = problem(9, 700, scale=60, device=device)  # some sets' whole mass underflows
    is_kept = torch.rand(9, 700, device=device) < torch.linspace(0, 0.5, 9, device=device)[:, None]
    is_kept[range(9), labels] = True
    ours, _ = head.score_tokens(hidden, weight, labels, vocab_size=700, among=(is_kept.nonzero()[:, 1], is_kept.sum(1)))
    expected = (hidden.double() @ weight.double().T).masked_fill(~is_kept, -torch.inf).log_softmax(1)[range(9), labels]
    both = (
        (each.float(), *torch.autograd.grad(each @ upstream.to(each), (hidden, weight))) for each in (ours, expected)
    )
    torch.testing.assert_close(*both, atol=60e-5, rtol=1e-4)
