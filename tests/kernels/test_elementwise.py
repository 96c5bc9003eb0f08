"""The passes between the GEMMs, fused and unfused, against their formulas in float64."""

import pytest
import torch
import torch.nn.functional as F

from megatron_mpo.kernels import backends, elementwise
from megatron_mpo.kernels.elementwise import Residual, add_and_norm, rms_norm

pytestmark = pytest.mark.anywhere
each_dtype = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
# Two roundings to bf16, where Triton's interpreter truncates.
each_fused_dtype = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-7)])
each_shape = pytest.mark.parametrize("shape", [(300, 3, 64), (5, 1, 74), (1, 6)], ids=str)


@pytest.fixture(params=["unfused", "Triton"])
def fused_device(request, device, monkeypatch):
    """Without a GPU the Triton kernels run in its interpreter, and test_compilation.py compiles them."""
    monkeypatch.setattr(backends, "uses_triton", lambda _: request.param == "Triton")
    return device


def largest_error(ours, formula, *inputs):
    """Over the values, and the gradient of each input."""
    inputs = [each.requires_grad_() for each in inputs]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    out, expected = ours(*inputs), formula(*exact)
    assert out.dtype == inputs[0].dtype
    upstream = torch.randn_like(out)
    actual = out, *torch.autograd.grad(out, inputs, upstream)
    expected = expected, *torch.autograd.grad(expected, exact, upstream.double())
    return max(((a.double() - b).norm() / b.norm()).item() for a, b in zip(actual, expected, strict=True))


def rope_error(heads, size, dtype, device):
    torch.manual_seed(0)
    wider = torch.randn(5, heads, 3 * size).to(device, dtype)  # strided, as in a fused QKV output
    angles = 9 * torch.randn(5, size // 2, device=device)

    def formula(wider):
        rotated = torch.complex(*wider[..., :size].chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([rotated.real, rotated.imag], 2)

    return largest_error(
        lambda wider: elementwise.rotate(wider[..., :size], angles.cos(), angles.sin()), formula, wider
    )


@each_dtype
@pytest.mark.parametrize(("heads", "size"), [(3, 72), (20, 128)])
def test_rope_is_a_complex_multiplication(heads, size, dtype, tolerance, layer_device):
    assert rope_error(heads, size, dtype, layer_device) < tolerance


@each_dtype
@pytest.mark.parametrize(("heads", "size"), [(3, 72), (20, 128)])
def test_rope_in_triton_is_too(heads, size, dtype, tolerance, device, monkeypatch):
    monkeypatch.setattr(backends, "uses_triton", lambda _: True)
    assert rope_error(heads, size, dtype, device) < tolerance


@each_dtype
@each_shape
def test_rms_norm(shape, dtype, tolerance, layer_device):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(each).to(layer_device, dtype) for each in (shape, shape[-1:]))

    def formula(hidden, weight):
        return hidden * (hidden.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight

    assert largest_error(lambda *inputs: rms_norm(*inputs, 0.1), formula, hidden, weight) < tolerance


def rms(hidden, gain):
    return hidden * (hidden.square().mean(-1, keepdim=True) + 0.1).rsqrt() * gain


@each_fused_dtype
@pytest.mark.parametrize("shape", [(300, 3, 64), (37, 1152), (1, 6)], ids=str)
@pytest.mark.parametrize("kind", ["RMSNorm", "zero-centered", "LayerNorm", "no update", "the norm alone"])
def test_the_residual_connection_and_its_norm(kind, shape, dtype, tolerance, fused_device):
    torch.manual_seed(0)
    inputs = [torch.randn(each).to(fused_device, dtype) for each in (shape, shape, shape[-1:], shape[-1:])]
    has_update = kind in ("RMSNorm", "zero-centered", "LayerNorm")

    def ours(hidden, update, weight, bias=None):
        stream = Residual(hidden, update) if has_update else Residual(hidden - update)
        total, normed = add_and_norm(stream, weight, 0.1, bias=bias, zero_centered=kind == "zero-centered")
        return normed if kind == "the norm alone" else torch.stack([total, normed])

    def formula(hidden, update, weight, bias=None):
        total, gain = hidden + update if has_update else hidden - update, weight + (kind == "zero-centered")
        normed = rms(total, gain) if bias is None else rms(total - total.mean(-1, keepdim=True), gain) + bias
        return normed if kind == "the norm alone" else torch.stack([total, normed])

    assert largest_error(ours, formula, *inputs[: 3 + (kind == "LayerNorm")]) < tolerance


def test_a_norm_gives_the_same_bits_whether_or_not_the_residual_is_fused_into_it(device, monkeypatch):
    monkeypatch.setattr(backends, "uses_triton", lambda _: True)
    dtype = torch.bfloat16 if device == "cuda" else torch.float16  # the interpreter truncates to bf16
    hidden, update, weight = (torch.randn(each).to(device, dtype) for each in ((9, 2048), (9, 2048), 2048))
    fused, apart = (add_and_norm(each, weight, 0.1) for each in (Residual(hidden, update), Residual(hidden + update)))
    assert all(map(torch.equal, fused, apart))


@each_fused_dtype
@pytest.mark.parametrize(
    ("group", "size", "has_norms"), [(4, 128, True), (7, 20, True), (3, 16, False), (1, 72, False)]
)
def test_the_split_of_the_heads_with_their_norms_and_rope(group, size, has_norms, dtype, tolerance, fused_device):
    torch.manual_seed(0)
    angles = 9 * torch.randn(11, size // 2, device=fused_device)
    mixed, *gains = (torch.randn(each).to(fused_device, dtype) for each in ((11, 3, group + 2, size), size, size))
    if group == 1:  # a vision encoder's projection has all queries, then all keys, then all values
        mixed = mixed.transpose(1, 2)

    def ours(mixed, *gains):
        return torch.cat(elementwise.split_heads(mixed, angles.cos(), angles.sin(), gains=gains or None, eps=0.1), 1)

    def formula(mixed, *gains):
        query, key, value = mixed[:, :, :group].flatten(1, 2), mixed[:, :, -2], mixed[:, :, -1]
        heads = torch.cat(list(map(rms, (query, key), gains)) if gains else (query, key), 1)
        rotated = torch.complex(*heads.chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([torch.cat([rotated.real, rotated.imag], 2), value], 1)

    assert largest_error(ours, formula, mixed, *(gains if has_norms else ())) < tolerance


@each_fused_dtype
@pytest.mark.parametrize("shape", [(3, 2, 2200), (1, 6)], ids=str)
@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's sigmoid, whose result is right
def test_the_activations_in_triton(scale, shape, dtype, tolerance, device, monkeypatch):
    monkeypatch.setattr(backends, "uses_triton", lambda _: True)
    torch.manual_seed(0)
    hidden = (scale * torch.randn(shape)).to(device, dtype)
    assert largest_error(elementwise.gelu_tanh, lambda x: F.gelu(x, approximate="tanh"), hidden) < tolerance
    assert largest_error(SwiGlu.apply, lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], hidden) < tolerance


@each_dtype
@each_shape
@pytest.mark.parametrize("scale", [1, 200])
def test_gelu(scale, shape, dtype, tolerance, layer_device):
    torch.manual_seed(0)
    hidden = (scale * torch.randn(shape)).to(layer_device, dtype)
    assert largest_error(elementwise.gelu_tanh, lambda x: F.gelu(x, approximate="tanh"), hidden) < tolerance


class SwiGlu(torch.autograd.Function):
    """Calls the two kernels as Megatron does."""

    @staticmethod
    def forward(ctx, inputs):
        ctx.save_for_backward(inputs)
        return elementwise.swiglu(inputs)

    @staticmethod
    def backward(ctx, grad):
        return elementwise.swiglu_backward(grad, *ctx.saved_tensors)


@each_dtype
@each_shape
@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize("instruction_set", backends.extension().instruction_sets())
def test_swiglu(instruction_set, scale, shape, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(backends, "instruction_set", lambda: instruction_set)
    torch.manual_seed(0)

    def formula(inputs):
        gate, up = inputs.chunk(2, -1)
        return F.silu(gate) * up

    assert largest_error(SwiGlu.apply, formula, (scale * torch.randn(shape)).to(dtype)) < tolerance


def test_an_expert_without_tokens_gets_empty_results():
    assert elementwise.swiglu(torch.zeros(0, 8)).shape == (0, 4)
    assert elementwise.swiglu_backward(torch.zeros(0, 4), torch.zeros(0, 8)).shape == (0, 8)
