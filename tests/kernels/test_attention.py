"""Segment attention, against its formula in float64."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megatron_mpo.kernels import attention, cpp
from megatron_mpo.kernels.prefix_attention import with_gathered_keys
from megatron_mpo.records import Segments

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


def saving_whole_inputs(query, key, value, segments, scale):
    """Saves for its backward pass what the GPU's kernel does."""
    return checkpoint(
        lambda *qkv: attention._sdpa_per_segment(*qkv, segments, scale), query, key, value, use_reentrant=True
    )


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("kernel", [attention._sdpa_per_segment, saving_whole_inputs])
def test_gathered_keys_give_the_same_and_their_copies_are_not_saved(kernel, dtype, tolerance):
    segments, visible = shared_prompt()
    torch.manual_seed(0)
    inputs = [torch.randn(len(visible), heads, 16).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    exact, copies = [tensor.detach().double().requires_grad_() for tensor in inputs], []

    def attend(query, key, value, *others):
        copies.extend(weakref.ref(each.untyped_storage()) for each in (key, value))
        return kernel(query, key, value, *others)

    out, expected = with_gathered_keys(attend, *inputs, segments, 0.2), by_dense_mask(*exact, visible)
    assert [copy() is None for copy in copies] == [kernel is saving_whole_inputs] * 2
    upstream = torch.randn_like(out)
    out.backward(upstream)
    expected.backward(upstream.double())
    gradient_errors = (error(ours.grad, theirs.grad) for ours, theirs in zip(inputs, exact, strict=True))
    assert max(error(out, expected), *gradient_errors) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    ("micro_batch", "kv_heads", "size"), [(shared_prompt, 2, 128), (shared_prompt, 4, 20), (frames, 4, 72)]
)
def test_attention_matches_a_dense_mask(micro_batch, kv_heads, size, dtype, tolerance, layer_device):
    (segments, visible), device = micro_batch(), layer_device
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
    assert max(error(out, expected), *(error(*pair) for pair in pairs)) < tolerance


@pytest.mark.parametrize("supports_gqa", [True, False])
def test_flash_attention_keeps_no_copy_of_a_prefix_on_any_torch(supports_gqa, monkeypatch):
    (segments, visible), copies = shared_prompt(), []

    def varlen_attn(query, key, value, *_, scale, window_size, enable_gqa=False):
        assert enable_gqa == supports_gqa == (key.shape[1] < query.shape[1])
        copies.extend(weakref.ref(each.untyped_storage()) for each in (key, value))
        return saving_whole_inputs(query, key, value, segments, scale)

    monkeypatch.setattr(cpp, "extension", lambda: None)
    for name, value in {"uses_flash": lambda *_: True, "_VARLEN_SUPPORTS_GQA": supports_gqa}.items():
        monkeypatch.setattr(attention, name, value)
    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    inputs = [torch.randn(len(visible), heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    out = attention.segment_attention(*inputs, segments, scale=0.2)
    assert [copy() for copy in copies] == [None, None]
    assert error(out, by_dense_mask(*(each.double() for each in inputs), visible)) < 1e-5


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


@pytest.mark.parametrize("spans", [[(3, 0, 0)], [(2, 0, 0), (2, 0, 3)], [(5, 0, 0), (-1, 0, 0)]])
def test_the_cpu_kernel_refuses_segments_that_would_read_out_of_bounds(spans):
    query, key, value, out = torch.zeros(4, 1, 16), *torch.zeros(2, 1, 4, 16), torch.zeros(4, 1, 16)
    with pytest.raises(ValueError, match="segment"):
        cpp.run("attention", query, key, value, out, torch.zeros(1, 4), spans, 1.0, True)


@pytest.mark.gpu
def test_a_gpu_uses_flash_attention_in_bf16():
    assert attention.uses_flash(torch.device("cuda", 0), torch.bfloat16, 128)
