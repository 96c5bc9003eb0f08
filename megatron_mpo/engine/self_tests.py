"""Set up the GPU kernels that a job's options choose, and compare each with its reference kernel before relying on it.

Each test takes milliseconds. It runs a function on the device in the run's dtype, and on the CPU in float32.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from megatron_mpo.compat.platform import tensor_overlap_buffers
from megatron_mpo.compat.upstream import set_weight_gradient_gemm
from megatron_mpo.errors import UserError
from megatron_mpo.kernels import elementwise
from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.kernels.delta_net import causal_convolution, check_fla, gated_delta_rule, uses_fla
from megatron_mpo.kernels.elementwise import Residual, add_and_norm, split_heads
from megatron_mpo.kernels.flash import flash_attention
from megatron_mpo.kernels.gemm import accumulating_linear, add_weight_gradient, grouped_linear
from megatron_mpo.kernels.permutation import permute, unpermute
from megatron_mpo.kernels.recurrent_layout import RecurrentLayout
from megatron_mpo.models.layers import decoder_config
from megatron_mpo.models.mixers.delta_net import DeltaNet
from megatron_mpo.models.modules import linear_options
from megatron_mpo.models.spec import ModelSpec, Tuning
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.segments import Segments

TOLERANCE = 2**-6  # a few roundings to bf16
_OTHER_RELEASES = "Use other releases of torch and Triton"
_NO_FUSION = "Pass --no-gradient-accumulation-fusion"


@contextlib.contextmanager
def gpu_kernels(config: ResolvedConfig, world: World) -> Iterator[None]:
    """Every rank must enter this. On a CPU it does nothing."""
    spec = config.spec
    with contextlib.ExitStack() as stack:
        if spec.platform.is_gpu:
            stack.enter_context(_first_that_passes(config, world))
        if tokens := spec.tuning.tp_comm_overlap_tokens:
            shape = {"tokens": tokens // spec.layout.context, "hidden": spec.arch.hidden, "ranks": spec.layout.tensor}
            stack.enter_context(tensor_overlap_buffers(**shape, fp8=spec.precision == "fp8"))
        yield


def _first_that_passes(config: ResolvedConfig, world: World) -> contextlib.ExitStack:
    """A flash attention that was chosen only because it is installed gives way to the next if it fails."""
    asked_for = config.cfg.performance.flash_attention_impl
    names = world.broadcast([asked_for] if asked_for else list(config.platform.flash_attentions))
    for name, successor in itertools.pairwise(names):
        try:
            return _tested(config, world, name)
        except UserError as error:
            world.console.say(f"Warning: this run tries {successor} in place of {name}. {error}")
    return _tested(config, world, names[-1])


def _tested(config: ResolvedConfig, world: World, name: str) -> contextlib.ExitStack:
    """Activate the flash attention `name` until the result is closed, and test each model's kernels."""
    with contextlib.ExitStack() as stack:
        with world.sync_errors("Loading flash attention"):
            stack.enter_context(flash_attention(name))
        for spec in (config.spec, *config.teachers.values()):
            with world.sync_errors("Testing the kernels"):
                run_self_tests(spec)
        return stack.pop_all()


@dataclass(frozen=True)
class SelfTest:
    name: str
    remedy: str
    function: Callable[..., Tensor]  # of random tensors
    shapes: Sequence[tuple[int, ...]]  # of those tensors
    on_cpu: Callable[..., Tensor] | None = None  # for the CPU, if `function` cannot run there
    has_gradient: bool = True
    tolerance: float = TOLERANCE

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        """The largest relative error of the result and of the inputs' gradients. It is infinite for a NaN."""
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in self.shapes]
        actual = self._outcomes(self.function, [each.to(device) for each in inputs])
        expected = self._outcomes(self.on_cpu or self.function, [each.float() for each in inputs])
        return max(map(relative_error, actual, expected))

    def _outcomes(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        inputs = [each.detach().requires_grad_(self.has_gradient) for each in inputs]
        out = function(*inputs)
        if not self.has_gradient:
            return [out]
        upstream = (torch.arange(out.numel()) % 7 - 2).view(out.shape)
        return [out.detach(), *torch.autograd.grad(out, inputs, upstream.to(out))]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual.cpu() - expected).norm() / expected.norm()).nan_to_num(math.inf))


def run_self_tests(spec: ModelSpec) -> None:
    """Raise `UserError` if a kernel that `spec` needs is wrong. Every rank must call it."""
    faults = [_fault_of(test, spec) for test in self_tests(spec)]  # all of them run, since one has a collective
    if fault := next(filter(None, faults), None):
        raise UserError(fault)


def _fault_of(test: SelfTest, spec: ModelSpec) -> str | None:
    try:
        if (error := test.error(spec.platform.device, spec.dtype)) <= test.tolerance:
            return None
        reason = f"it is off by {error:.1e}, so the run would be wrong"
    except Exception as raised:  # a kernel that cannot run raises whatever its library likes
        reason = f"{type(raised).__name__}: {raised}"
    return f"The self-test of {test.name} failed with torch {torch.__version__}: {reason}. {test.remedy}."


def self_tests(spec: ModelSpec) -> Iterator[SelfTest]:
    arch, layout = spec.arch, spec.layout
    # FA4 compiles a kernel for each size of group, so the test has that of this rank's heads.
    kv_heads = max(1, arch.kv_heads // layout.tensor)
    group = arch.heads // layout.tensor // math.lcm(kv_heads, layout.context)
    yield attention_test(arch.head_size, causal=True, group=max(1, group))
    yield from fused_tests(arch.hidden, arch.head_size, is_encoder=False)
    if arch.vision:
        yield attention_test(size := arch.vision.hidden // arch.vision.heads, causal=False)
        yield from fused_tests(arch.vision.hidden, size, is_encoder=True)
    for mixer in dict.fromkeys(arch.mixers):
        if isinstance(mixer, DeltaNet):
            if uses_fla(spec.platform.device, spec.dtype):
                check_fla(spec.platform.device)
            yield from delta_net_tests(mixer)
    if arch.experts and spec.transformer_engine:
        remedy = "Pass --transformer-impl local"
        yield SelfTest(
            "Transformer Engine's permutation of tokens", remedy, _megatrons_permutation, [(48, 64), (96, 64)]
        )
    elif arch.experts:
        yield from EXPERT_TESTS
    if spec.tuning.gradient_accumulation_fusion:
        yield SelfTest(
            "the fused accumulation of weight gradients",
            _NO_FUSION,
            functools.partial(_accumulated_twice, spec),
            [(48, 64), (48, 32)],
            on_cpu=lambda inputs, upstream: 2 * upstream.T @ inputs,
            has_gradient=False,
        )
        if arch.experts and not spec.transformer_engine:
            yield EXPERTS_ACCUMULATION_TEST


def attention_test(head_size: int, *, causal: bool, group: int = 1) -> SelfTest:
    """Two trees, the first three deep, so that a call has runs without keys and runs without queries."""
    prefixes = (range(0), range(250), range(200), range(0), range(450, 480)) if causal else ()
    segments = Segments.of([300, 2, 148, 41, 9], prefixes, causal=causal)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return segment_attention(query, key, value, segments.to(query.device), scale=head_size**-0.5)

    shapes = [(500, heads, head_size) for heads in (2 * group, 2, 2)]
    remedy = "Choose another --flash-attention-impl, or use another release of torch"
    return SelfTest(f"{'causal ' if causal else ''}attention with heads of {head_size}", remedy, attend, shapes)


def fused_tests(width: int, head_size: int, *, is_encoder: bool) -> Iterator[SelfTest]:
    """The passes between a layer's GEMMs, as Qwen3-VL's decoder or its vision encoder has them."""
    angles = torch.arange(75.0)[:, None] * torch.linspace(0.01, 1, head_size // 2)

    def norm(hidden: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.stack(add_and_norm(Residual(hidden, update), weight, 1e-6, bias=bias))

    def heads(mixed: Tensor, *gains: Tensor) -> Tensor:
        cos, sin = angles.cos().to(mixed.device), angles.sin().to(mixed.device)
        return torch.cat(split_heads(mixed, cos, sin, gains=(gains[0], gains[1]) if gains else None, eps=1e-6), dim=1)

    def swiglu(inputs: Tensor, grad: Tensor) -> Tensor:
        return torch.cat([elementwise.swiglu(inputs), elementwise.swiglu_backward(grad, inputs)], dim=1)

    def swiglu_formula(inputs: Tensor, grad: Tensor) -> Tensor:
        gate, up = inputs.chunk(2, dim=1)
        return torch.cat([F.silu(gate) * up, torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], dim=1)

    test, rows = functools.partial(SelfTest, remedy=_OTHER_RELEASES), [(75, width), (75, width)]
    if is_encoder:
        yield test(f"the residual and LayerNorm of {width}", function=norm, shapes=[*rows, (width,), (width,)])
        yield test(f"RoPE on heads of {head_size}", function=heads, shapes=[(75, 2, 3, head_size)])
        yield test("GELU", function=elementwise.gelu_tanh, shapes=rows[:1])
    else:
        yield test(f"the residual and RMSNorm of {width}", function=norm, shapes=[*rows, (width,)])
        shapes = [(75, 2, 4, head_size), (head_size,), (head_size,)]
        yield test(f"RMSNorm and RoPE on heads of {head_size}", function=heads, shapes=shapes)
        shapes = [(75, 2 * width), (75, width)]
        yield test("SwiGLU", function=swiglu, shapes=shapes, on_cpu=swiglu_formula, has_gradient=False)


def delta_net_tests(shape: DeltaNet) -> Iterator[SelfTest]:
    """A tree and a lone sample, whose lengths are no multiples of the chunk size. A slow decay makes states matter."""
    segments = Segments.of([200, 2, 67, 31], (range(0), range(70), range(70), range(0)), causal=True)

    def scan(query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor) -> Tensor:
        forks = RecurrentLayout(segments.to(query.device))
        return gated_delta_rule(query, key, value, -0.02 * a.float().sigmoid(), b.float().sigmoid(), forks)

    def convolve(rows: Tensor, taps: Tensor) -> Tensor:
        return causal_convolution(rows, taps, RecurrentLayout(segments.to(rows.device)))

    heads, keys = 2 * shape.value_heads // shape.key_heads, (300, 2, shape.key_size)
    shapes = [keys, keys, (300, heads, shape.value_size), (300, heads), (300, heads)]
    remedy = "Use other releases of flash-linear-attention and Triton"
    # Its kernels round the state and several intermediate results to bf16 in every chunk.
    yield SelfTest("the gated delta rule", remedy, scan, shapes, tolerance=4 * TOLERANCE)
    shapes = [(300, 72), (72, shape.convolution_width)]
    yield SelfTest("the delta net's convolution", "Use another release of torch", convolve, shapes)


def _grouped_gemm(rows: Tensor, weight: Tensor) -> Tensor:
    return grouped_linear(rows, weight, _ends(rows.device))


def _ends(device: torch.device) -> Tensor:
    """One expert gets no rows, and no other gets a multiple of 8."""
    return torch.tensor([13, 13, 74, 75], dtype=torch.int32).to(device)


def _experts_accumulated_twice(rows: Tensor, upstream: Tensor) -> Tensor:
    weight = rows.new_zeros(4, upstream.shape[1], rows.shape[1]).requires_grad_()
    vars(weight)["main_grad"] = main_grad = torch.zeros_like(weight, dtype=torch.float32)
    for _ in range(2):
        torch.autograd.grad(accumulating_linear(rows, weight, ends=_ends(rows.device)), weight, upstream)
    return main_grad


def _permutation(tokens: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
    slots = (torch.arange(96) * 37 % 96).view(48, 2).to(tokens.device)
    return unpermute(permute(tokens, slots) * scales, slots, weights.float())


EXPERT_TESTS = (
    SelfTest("the experts' grouped GEMM", _OTHER_RELEASES, _grouped_gemm, [(75, 64), (4, 32, 64)]),
    SelfTest("the permutation of tokens", _OTHER_RELEASES, _permutation, [(48, 72), (96, 72), (48, 2)]),
)
EXPERTS_ACCUMULATION_TEST = SelfTest(
    "the experts' fused accumulation",
    _NO_FUSION,
    _experts_accumulated_twice,
    [(75, 160), (75, 136)],
    has_gradient=False,
)


def _megatrons_permutation(tokens: Tensor, scales: Tensor) -> Tensor:
    chosen = ((torch.arange(48)[:, None] + torch.arange(4)) % 4 < 2).to(tokens.device)
    rows, _, indices, *_ = moe_utils.permute(
        tokens, chosen, probs=chosen.float(), num_out_tokens=96, fused=tokens.is_cuda
    )
    return moe_utils.unpermute(rows * scales, indices, tokens.shape, routing_map=chosen, fused=tokens.is_cuda)


def _accumulated_twice(spec: ModelSpec, inputs: Tensor, upstream: Tensor) -> Tensor:
    """The gradient buffer of one of the decoder's kind of linear layer, after two backward passes."""
    kind = tensor_parallel.ColumnParallelLinear
    if spec.transformer_engine:
        from megatron.core.extensions import transformer_engine

        kind = transformer_engine.TEColumnParallelLinear
    set_weight_gradient_gemm(add_weight_gradient)
    config = decoder_config(dataclasses.replace(spec, tuning=Tuning(gradient_accumulation_fusion=True)))
    config.sequence_parallel = False
    sizes = inputs.shape[1], upstream.shape[1] * spec.layout.tensor
    linear = kind(*sizes, gather_output=False, is_expert=False, **linear_options(config)).to(inputs.device)
    linear.weight.data.zero_()
    main_grad = torch.zeros_like(linear.weight, dtype=torch.float32)
    vars(linear.weight).update(main_grad=main_grad, grad_added_to_main_grad=False)  # as DDP would
    for _ in range(2):
        linear(inputs[:, None].detach().requires_grad_())[0].backward(upstream[:, None])
    return main_grad
