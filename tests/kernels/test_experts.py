"""The grouped GEMM and the permutation of tokens, against a loop over experts in float64."""

import pytest
import torch

from megatron_mpo.kernels import backends, gemm, permutation
from megatron_mpo.kernels.experts_triton import TritonRows

pytestmark = pytest.mark.anywhere


def with_gradients(function, inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    upstream = (torch.arange(out.numel(), device=out.device) % 5 - 2).view(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, inputs, upstream)]


def assert_close(ours, formula, inputs, tolerance):
    expected = with_gradients(formula, [each.double() for each in inputs])
    for actual, wanted in zip(with_gradients(ours, inputs), expected, strict=True):
        assert (actual - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 16), (7, 3)], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("counts", [[5, 0, 1, 11], [0, 0, 0, 0]], ids=["uneven", "empty"])
def test_the_grouped_gemm_is_each_experts_own(counts, inputs, outputs, dtype, tolerance, device):
    ends = torch.tensor(counts, device=device).cumsum(0).int()
    tensors = [torch.randn(shape, device=device).to(dtype) for shape in ((sum(counts), inputs), (4, outputs, inputs))]

    def one_by_one(rows, weight):
        return torch.cat([own @ matrix.T for own, matrix in zip(rows.split(counts), weight, strict=True)])

    assert_close(lambda *both: gemm.grouped_linear(*both, ends), one_by_one, tensors, tolerance)


@pytest.mark.parametrize("kernels", [permutation.TorchRows, TritonRows])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_tokens_go_to_their_rows_and_come_back_weighted(kernels, dtype, tolerance, device, monkeypatch):
    monkeypatch.setattr(permutation, "_kernels", lambda _: kernels())
    slots = torch.randperm(27, device=device).view(9, 3)
    tokens, scales = (torch.randn(rows, 40, device=device).to(dtype) for rows in (9, 27))

    def ours(tokens, scales, weights):
        rows = permutation.permute(tokens, slots) * scales
        return permutation.unpermute(rows, slots, weights) + permutation.unpermute(rows, slots.int())

    def formula(tokens, scales, weights):
        return (tokens[:, None] * scales[slots] * (1 + weights[..., None])).sum(1)

    assert_close(ours, formula, [tokens, scales, torch.rand(9, 3, device=device)], tolerance)


def test_a_weights_gradient_is_added_without_rounding_to_bf16(device):
    inputs, upstream = (torch.randn(64, width, device=device).bfloat16() for width in (24, 8))
    main_grad = torch.ones(8, 24, device=device)
    gemm.add_weight_gradient(inputs, upstream, main_grad)
    torch.testing.assert_close(main_grad.double(), 1 + upstream.double().T @ inputs.double(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", ["dense", "experts", "experts in Triton"])
def test_a_linear_layer_adds_its_weights_gradient_to_the_float32_buffer(kind, device, monkeypatch):
    monkeypatch.setattr(backends, "uses_triton", lambda _: "Triton" in kind)
    dtype = (
        torch.float16 if "Triton" in kind and device == "cpu" else torch.bfloat16
    )  # the interpreter's dot has no bf16
    counts = [150] if kind == "dense" else [70, 0, 1, 79]
    ends = None if kind == "dense" else torch.tensor(counts, device=device).cumsum(0).int()
    rows, upstream = (torch.randn(150, width, device=device).to(dtype) for width in (136, 24))
    weight = torch.randn(len(counts), 24, 136, device=device).to(dtype).squeeze(0).requires_grad_()
    weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    rows.requires_grad_()
    sum(gemm.accumulating_linear(rows, weight, ends=ends) for _ in range(2)).backward(upstream)
    parts = list(zip(upstream.double().split(counts), rows.detach().double().split(counts), strict=True))
    expected = 1 + 2 * torch.stack([grad.T @ inputs for grad, inputs in parts]).squeeze(0)
    torch.testing.assert_close(weight.main_grad.double(), expected, rtol=1e-5, atol=1e-4)
    assert weight.grad_added_to_main_grad and weight.grad is not None, "DDP's hook needs a gradient to ignore"
    matrices = weight.detach().double().view(-1, 24, 136)
    expected = 2 * torch.cat([grad @ matrix for (grad, _), matrix in zip(parts, matrices, strict=True)])
    assert (rows.grad - expected).norm() < 2**-7 * expected.norm()


def test_a_routers_logits_are_not_rounded_to_bf16(device):
    tensors = [torch.randn(rows, 24, device=device).bfloat16() for rows in (9, 8)]
    torch.testing.assert_close(gemm.float32_linear(*tensors), tensors[0].float() @ tensors[1].float().T)
    assert_close(gemm.float32_linear, lambda inputs, weight: inputs @ weight.T, tensors, 2**-7)
