"""Attention in parts, against its formula in float64."""

import pytest
import torch

from megatron_mpo.compat import Platform
from megatron_mpo.kernels import attention, backends, flash
from megatron_mpo.kernels.backends import run_cpp
from megatron_mpo.segments import Segments
from tests.support.trees import random_forest, visible_keys

pytestmark = pytest.mark.anywhere
DTYPES = [(torch.float32, 1e-5), (torch.bfloat16, 1.5e-2)]


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def by_dense_mask(query, key, value, visible):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.2
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), value)


def shared_prompt():
    """A sequence of 9 tokens, a prompt of 150 shared by responses of 40, 170 and 1, and one of 3 shared by 2 and 5."""
    owner = torch.arange(8).repeat_interleave(torch.tensor([9, 150, 40, 170, 1, 3, 2, 5]))
    parent = torch.tensor([0, 1, 1, 1, 1, 5, 5, 5])[owner]
    related = (owner[:, None] == owner) | (parent[:, None] == owner)
    none, first, second = range(0), range(9, 159), range(370, 373)
    return Segments.of([9, 190, 170, 1, 5, 5], [none, none, first, first, none, second], causal=True), related.tril()


def frames():
    owner = torch.tensor([0] * 200 + [1] * 4 + [2] * 36)
    return Segments.of([200, 4, 36], causal=False), owner[:, None] == owner


def largest_error(segments, visible, *, kv_heads, size, dtype, device):
    """Over the output and the three gradients."""
    torch.manual_seed(0)
    inputs = [
        torch.randn(len(visible), heads, size).to(device, dtype).requires_grad_() for heads in (4, kv_heads, kv_heads)
    ]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    out = attention.segment_attention(*inputs, segments.to(torch.device(device)), scale=0.2)
    expected = by_dense_mask(*exact, visible.to(device))
    upstream = torch.randn_like(out)
    pairs = zip(
        torch.autograd.grad(out, inputs, upstream), torch.autograd.grad(expected, exact, upstream.double()), strict=True
    )
    return max(error(out, expected), *(error(*pair) for pair in pairs))


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    ("micro_batch", "kv_heads", "size"),
    [(shared_prompt, 2, 128), (shared_prompt, 4, 20), (shared_prompt, 1, 16), (frames, 4, 72)],
)
def test_attention_matches_a_dense_mask(micro_batch, kv_heads, size, dtype, tolerance, layer_device):
    assert largest_error(*micro_batch(), kv_heads=kv_heads, size=size, dtype=dtype, device=layer_device) < tolerance


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_each_query_meets_each_key_on_its_path_once_in_one_call_for_each_depth(depth):
    for seed in range(25):
        segments, visible = random_forest(seed, depth=depth, longest=6)
        assert torch.equal(visible_keys(segments), visible.long())
        assert len(segments.levels) == depth - 1


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(("depth", "seed"), [(2, 0), (3, 1), (4, 2), (4, 3)])
def test_random_trees_match_a_dense_mask(depth, seed, dtype, tolerance, layer_device):
    trees = random_forest(seed, depth=depth, longest=80 // depth)
    assert largest_error(*trees, kv_heads=2, size=16, dtype=dtype, device=layer_device) < tolerance


@pytest.mark.parametrize("seed", range(3))
def test_the_parts_are_exact_in_float64(seed, monkeypatch):
    monkeypatch.setattr(backends, "extension", lambda: None)
    monkeypatch.setattr(flash, "_SCORES", 500)  # so that a run is several blocks
    trees = random_forest(seed, depth=4, longest=20)
    assert largest_error(*trees, kv_heads=2, size=8, dtype=torch.float64, device="cpu") < 1e-14


class Careless(flash.FlashKernel):
    """Writes NaN wherever a run is empty, and notes which memory it has read."""

    def __init__(self):
        self.read = set()

    def forward(self, qkv, part, scale):
        self.read |= {each.untyped_storage().data_ptr() for each in qkv}
        out, lse = super().forward(qkv, part, scale)
        return self.spoil(out, part.query_rows), self.spoil(lse.T, part.query_rows).T.contiguous()

    def backward(self, grad, qkv, out, lse, part, scale):
        self.read |= {each.untyped_storage().data_ptr() for each in qkv}
        grads = super().backward(grad, qkv, out, lse, part, scale)
        return tuple(map(self.spoil, grads, (part.query_rows, part.key_rows, part.key_rows)))

    def spoil(self, tensor, rows):
        return torch.full_like(tensor, torch.nan).index_copy(0, rows, tensor[rows])


@pytest.mark.parametrize("is_triton", [False, True])
def test_nothing_is_copied_and_what_a_kernel_writes_for_empty_runs_is_not_read(is_triton, device, monkeypatch):
    kernel = Careless()
    monkeypatch.setattr(attention, "kernel_for", lambda *_: kernel)
    monkeypatch.setattr(attention.backends, "uses_triton", lambda _: is_triton)
    trees = random_forest(1, depth=3, longest=5)
    assert all(0 in part.query_lengths and 0 in part.key_lengths for part in trees[0].levels)
    assert largest_error(*trees, kv_heads=2, size=24, dtype=torch.float32, device=device) < 1e-5
    assert len(kernel.read) == 3


@pytest.mark.parametrize(
    ("prefixes", "message"),
    [
        ([range(0), range(2), range(0), range(2)], "depth-first"),
        ([range(0), range(0), range(4, 6), range(2)], "depth-first"),
        ([range(0), range(1, 3), range(0), range(0)], "beginning of an earlier segment"),
        ([range(0), range(5), range(0), range(0)], "beginning of an earlier segment"),
    ],
)
def test_segments_that_are_no_trees_in_depth_first_order_are_refused(prefixes, message):
    with pytest.raises(ValueError, match=message):
        Segments.of([4] * 4, prefixes, causal=True)


def test_the_cpu_kernel_keeps_sharp_scores_finite_and_a_nan_within_its_branch():
    segments, visible = shared_prompt()
    torch.manual_seed(0)
    query, key, value = 30 * torch.randn(3, len(visible), 2, 16)
    expected = by_dense_mask(query.double(), key.double(), value.double(), visible)
    assert error(attention.segment_attention(query, key, value, segments, scale=0.2), expected) < 1e-4
    key[159] = torch.nan  # the first token of the first response
    is_nan = attention.segment_attention(query, key, value, segments, scale=0.2).isnan().flatten(1).all(1)
    assert torch.equal(is_nan, visible[:, 159])


def test_the_cpu_kernel_gives_the_same_bits_on_any_number_of_threads(monkeypatch):
    segments, visible = shared_prompt()
    inputs, results = [torch.randn(len(visible), heads, 16, requires_grad=True) for heads in (4, 2, 2)], []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        out = attention.segment_attention(*inputs, segments, scale=0.2)
        results.append([out, *torch.autograd.grad(out, inputs, out)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("runs", [[(3, 3)], [(2, 1), (2, 3)], [(5, 5), (-1, -1)], [(4, 4), (0, 1)]])
def test_the_cpu_kernel_refuses_runs_that_would_read_out_of_bounds(runs):
    query, key, value, out = torch.zeros(4, 1, 16), *torch.zeros(2, 4, 1, 16), torch.zeros(4, 1, 16)
    with pytest.raises(ValueError, match="run"):
        run_cpp("attention", query, key, value, out, torch.zeros(1, 4), runs, 1.0, True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_every_installed_flash_attention_matches_a_dense_mask_on_random_trees(seed):
    trees = random_forest(seed, depth=4, longest=300)
    for name in Platform.detect().flash_attentions:
        with flash.flash_attention(name):
            assert flash.kernel_for(torch.device("cuda"), torch.bfloat16, 128).name == name
            assert largest_error(*trees, kv_heads=2, size=128, dtype=torch.bfloat16, device="cuda") < DTYPES[1][1]
