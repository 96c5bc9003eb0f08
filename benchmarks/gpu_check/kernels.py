"""Check each kernel against its formula in float64, or against its reference kernel on the CPU."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.gpu_check.checks import Check, NotRun, Setting, table_of
from benchmarks.harness import DEVICE
from megatron_mpo.errors import UserError
from megatron_mpo.kernels.block_attention import BlockAttention, uses_flex
from megatron_mpo.kernels.delta_net import check_fla
from megatron_mpo.kernels.elementwise import rotate
from megatron_mpo.kernels.flash import flash_attention
from megatron_mpo.kernels.head import linear_logprobs
from megatron_mpo.kernels.tiling import tiles_for
from megatron_mpo.models.mixers.delta_net import DeltaNet

HEADS = {"2B's encoder": (64, 1), "8B's encoder": (72, 1), "2B": (128, 2), "DeepSeek-V3": (192, 1), "Qwen3.5": (256, 4)}
"""Each model's size of heads, and its query heads for each key head."""


def check(setting: Setting) -> Iterator[str]:
    sizes = {"hidden": 64, "vocab": 1001} if setting.is_rehearsal else {"hidden": 2048, "vocab": 151_936}
    groups = {
        "head": functools.partial(_head, **sizes),
        "RoPE": _rope,
        "fused passes": _fused,
        "experts": _experts,
        "delta net": _delta_net,
        "FlexAttention": _flex,
    }
    yield table_of("Checks of kernels", groups)


def attention(setting: Setting) -> Iterator[str]:
    for version in setting.flash_attentions:
        groups = {model: functools.partial(_attention, version, model) for model in HEADS}
        yield table_of(f"Checks of attention on {version}", groups)


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def _against_float64(
    name: str, ours: Callable, formula: Callable, inputs: Sequence[Tensor], limits: tuple[float, float]
) -> Iterator[Check]:
    """Compare a kernel with its formula in float64. `limits` are the tolerances of the values and the gradients."""
    outcomes = []
    for function, tensors in ((ours, inputs), (formula, [tensor.double() for tensor in inputs])):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = function(*leaves)
        upstream = torch.linspace(-1, 2, out.numel(), device=DEVICE).view_as(out).to(inputs[0].dtype).to(out.dtype)
        outcomes.append([out, *torch.autograd.grad(out, leaves, upstream)])
    values, *gradients = zip(*outcomes, strict=True)
    yield f"{name}, values", harness.relative_error(*values), limits[0]
    yield f"{name}, gradients", max(harness.relative_error(*pair) for pair in gradients), limits[1]


def _head(*, hidden: int, vocab: int) -> Iterator[Check]:
    labels = torch.randint(vocab, (999,), device=DEVICE)
    for dtype, limits in ((torch.float32, (1e-5, 1e-4)), (torch.bfloat16, (1e-5, 2**-7))):
        yield from _against_float64(
            f"head ({tiles_for(DEVICE.type).name}), {str(dtype).removeprefix('torch.')}",
            lambda h, w: linear_logprobs(h, w, labels),
            lambda h, w: (h @ w.T).log_softmax(1).gather(1, labels[:, None])[:, 0],
            [4 * _random(999, hidden, dtype=dtype), _random(vocab, hidden, dtype=dtype) * hidden**-0.5],
            limits,
        )


def _rope() -> Iterator[Check]:
    def rotated(heads: Tensor, angles: Tensor) -> Tensor:
        product = torch.complex(*heads.chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([product.real, product.imag], 2)

    for size in (72, 128):
        angles = 9 * _random(500, size // 2, dtype=torch.float32)
        ours = functools.partial(rotate, cos=angles.cos(), sin=angles.sin())
        formula = functools.partial(rotated, angles=angles)
        yield from _against_float64(f"RoPE, heads of {size}", ours, formula, [_random(500, 16, size)], (2**-8,) * 2)


def _attention(version: str, model: str) -> Iterator[Check]:
    from megatron_mpo.engine.self_tests import attention_test

    size, group = HEADS[model]
    with flash_attention(version):
        yield from _self_tests([attention_test(size, causal="encoder" not in model, group=group)])


def _self_tests(tests: Iterable[Any]) -> Iterator[Check]:
    return ((test.name, test.error(DEVICE, torch.bfloat16), test.tolerance) for test in tests)


def _fused() -> Iterator[Check]:
    from megatron_mpo.engine.self_tests import fused_tests

    for width, size, is_encoder in ((2048, 128, False), (5120, 128, False), (1024, 64, True), (1152, 72, True)):
        yield from _self_tests(fused_tests(width, size, is_encoder=is_encoder))


def _experts() -> Iterator[Check]:
    from megatron_mpo.engine.self_tests import EXPERT_TESTS, EXPERTS_ACCUMULATION_TEST

    return _self_tests([*EXPERT_TESTS, EXPERTS_ACCUMULATION_TEST])


def _delta_net() -> Iterator[Check]:
    from megatron_mpo.engine.self_tests import delta_net_tests

    if DEVICE.type == "cuda":
        try:
            check_fla(DEVICE)
        except UserError as error:
            raise NotRun(error) from None
    shape = DeltaNet(key_heads=16, value_heads=32, key_size=128, value_size=128, convolution_width=4)
    return _self_tests(delta_net_tests(shape))


def _flex() -> Iterator[Check]:
    """A draft's attention, against the same mask applied densely."""
    if not uses_flex(DEVICE, 128):
        raise NotRun("it has no backward pass on a CPU")
    anchors = torch.arange(5, 600, 7)
    starts = 300 * (anchors > 300)
    flex, masks = (
        BlockAttention(starts, anchors, slots=7, context=600, device=DEVICE, flex=each) for each in (True, False)
    )
    slots = 7 * len(anchors)
    heads = [_random(slots, 16, 128), _random(600 + slots, 8, 128), _random(600 + slots, 8, 128)]
    yield from _against_float64("FlexAttention", flex, masks, heads, (2**-6,) * 2)
