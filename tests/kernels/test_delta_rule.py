"""The delta net's convolution and recurrence through a prefix tree, against their formulas on each path in float64."""

import sys

import pytest
import torch
import torch.nn.functional as F

from megatron_mpo import UserError
from megatron_mpo.kernels import delta_net
from megatron_mpo.kernels.delta_net import causal_convolution
from megatron_mpo.kernels.elementwise import rms_norm
from megatron_mpo.kernels.recurrent_layout import RecurrentLayout
from megatron_mpo.segments import Segments
from tests.support.trees import random_forest

pytestmark = pytest.mark.anywhere
TREES = [(70, [5, 66, 1]), (2, [1, 3]), (0, [3, 2]), (1, [2]), (64, [1, 2])]  # a trunk's tokens, and each branch's


def packed(device):
    """The layout, and the rows of each path from the start of a sample to a leaf. Some trees are four deep."""
    deep, mask = random_forest(0, depth=4, longest=9)
    lengths, prefixes, end = list(deep.query_lengths), list(deep.prefixes), len(mask)
    paths = [row.nonzero()[:, 0].tolist() for row in mask[mask.sum(0) == 1]]
    for trunk, branches in TREES:
        prefix, end = range(end, end + trunk), end + trunk
        for number, branch in enumerate(branches):
            lengths.append(branch + (0 if number else trunk))
            prefixes.append(prefix if number else range(0))
            paths.append([*prefix, *range(end, end := end + branch)])
    return RecurrentLayout(Segments.of(lengths, prefixes, causal=True).to(device)), paths, end


def assert_same_with_gradients(ours, formula, inputs, paths, device):
    actual_inputs = [each.to(device).requires_grad_() for each in inputs]
    exact_inputs = [each.detach().double().requires_grad_() for each in inputs]
    actual = ours(*actual_inputs)[[row for path in paths for row in path]].cpu()
    exact = torch.cat([formula(path, *exact_inputs) for path in paths])
    upstream = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, actual_inputs, upstream), torch.autograd.grad(exact, exact_inputs, upstream)
    for found, wanted in zip((actual, *gradients[0]), (exact, *gradients[1]), strict=True):
        assert (found.cpu() - wanted).norm() < 1e-5 * wanted.norm()


def test_the_convolution_follows_each_path(layer_device):
    def formula(path, rows, taps):
        return F.silu(F.conv1d(F.pad(rows[path].T, (3, 0)), taps[:, None], groups=len(taps))).T

    torch.manual_seed(0)
    layout, paths, tokens = packed(layer_device)
    inputs = torch.randn(tokens, 531), torch.randn(531, 4)
    assert_same_with_gradients(lambda *each: causal_convolution(*each, layout), formula, inputs, paths, layer_device)


@pytest.mark.parametrize("rate", [0.02, 4.0], ids=["slow decay", "fast decay"])
def test_the_recurrence_follows_each_path(rate, layer_device):
    def formula(path, query, key, value, g, beta):
        query, key = (x / (x.square().sum(2, True) + 1e-6).sqrt() for x in (query, key))
        rows = (x[path].unbind() for x in (query.repeat_interleave(2, 1), key.repeat_interleave(2, 1), value, g, beta))
        state, outputs = value.new_zeros(4, 81, 70), []
        for q, k, v, log_decay, b in zip(*rows, strict=True):
            state = state * log_decay.exp()[:, None, None]
            state = state + k[:, :, None] * (b[:, None] * (v - (k[:, :, None] * state).sum(1)))[:, None]
            outputs.append((q[:, :, None] * state).sum(1) / 9)
        return torch.stack(outputs)

    torch.manual_seed(0)
    layout, paths, tokens = packed(layer_device)
    inputs = (
        *torch.randn(2, tokens, 2, 81),
        torch.randn(tokens, 4, 70),
        -rate * torch.rand(tokens, 4),
        torch.rand(tokens, 4),
    )
    assert_same_with_gradients(lambda *x: delta_net.gated_delta_rule(*x, layout), formula, inputs, paths, layer_device)


def test_a_zero_centered_gain_keeps_a_weight_that_a_sum_in_bf16_would_lose(layer_device):
    torch.manual_seed(0)
    hidden, weight = torch.randn(512, 64).bfloat16(), torch.full((64,), 0.0035).bfloat16()
    assert (1 + weight == 1).all()
    out = rms_norm(hidden.to(layer_device), weight.to(layer_device), 1e-6, zero_centered=True)
    assert out.float().square().mean().sqrt().item() == pytest.approx(1.0035, abs=1e-3)


def test_a_gpu_without_the_library_or_with_a_faulty_triton_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    with pytest.raises(UserError, match=r"needs flash-linear-attention.*fla extra"):
        delta_net.check_fla(torch.device("cuda"))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", sys)
    monkeypatch.setitem(sys.modules, "tilelang", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("triton.__version__", "3.7.1")
    delta_net.check_fla(torch.device("cuda"))
    monkeypatch.setattr("triton.__version__", "3.6.0")
    with pytest.raises(UserError, match=r"Triton 3\.6\.0 computes wrong gradients"):
        delta_net.check_fla(torch.device("cuda"))
