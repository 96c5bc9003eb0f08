"""What test_trace.py runs on the fake GPU. It is a program of its own, because the fake GPU patches torch for good."""

import contextlib
import io
import os
import pickle
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import triton

from benchmarks.attention import trees
from benchmarks.trace import __main__ as trace
from benchmarks.trace import cases, collectives, online, report, runtime, step
from megatron_mpo.kernels.attention import segment_attention
from megatron_mpo.segments import Segments

# One rank, one pair a micro-batch and nothing recomputed: all that runs is the model's FLOPs.
ALONE = ["--gpus", "1", "--tensor-model-parallel-size", "1", "--global-batch-size", "1"]


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def flash(offsets=lambda each: each.cuda(), dtype=torch.bfloat16, size=64, tokens=8):
    heads, starts = on_gpu(tokens, 2, size, dtype=dtype), offsets(Segments.of([3, 5], causal=True).own.cu_seqlens_q)
    torch.ops.aten._flash_attention_forward(heads, heads, heads, starts, starts, 5, 5, 0.0, True, False)


def grouped(ends, inputs=64):
    torch.nn.functional.grouped_mm(on_gpu(8, inputs), on_gpu(2, 32, inputs).mT, offs=torch.tensor(ends).int().cuda())


def rope(cos):
    from megatron_mpo.kernels.elementwise_triton import apply_rope

    apply_rope(on_gpu(8, 2, 64), cos, cos, 1)


def index_copy(dtype=torch.bfloat16, index=1):
    on_gpu(4, 4).index_copy(0, torch.tensor([index]).cuda(), on_gpu(1, 4, dtype=dtype))


def uncompilable():
    from megatron_mpo.kernels import elementwise_triton

    with mock.patch.object(elementwise_triton.triton, "next_power_of_2", lambda size: size + 1):
        rope(on_gpu(8, 32, dtype=torch.float32))


OPERATIONS = {
    "right operations": lambda: (flash(), grouped([3, 8]), rope(on_gpu(8, 32, dtype=torch.float32)), index_copy()),
    "mm of two dtypes": lambda: on_gpu(4, 4) @ on_gpu(4, 4, dtype=torch.float32),
    "addmm of two dtypes": lambda: torch.addmm(on_gpu(4, 4, dtype=torch.float32), on_gpu(4, 4), on_gpu(4, 4)),
    "index_copy of two dtypes": lambda: index_copy(torch.float32),
    "flash with host offsets": lambda: flash(lambda each: each),
    "flash with int64 offsets": lambda: flash(lambda each: each.long().cuda()),
    "flash in fp32": lambda: flash(dtype=torch.float32),
    "a strided all-reduce": lambda: dist.all_reduce(on_gpu(4, 8).T),
    "an all-gather of the wrong size": lambda: dist.all_gather_into_tensor(on_gpu(12), on_gpu(4)),
    "flash with heads of 36": lambda: flash(size=36),
    "flash with short offsets": lambda: flash(tokens=9),
    "an all-to-all with wrong splits": lambda: dist.all_to_all_single(on_gpu(4), on_gpu(4), [1, 2], [2, 2]),
    "an all-reduce on the host": lambda: dist.all_reduce(torch.zeros(4)),
    "a host operand": lambda: on_gpu(4) + torch.zeros(4),
    "a host operand of Triton": lambda: rope(torch.zeros(8, 32)),
    "a kernel that does not compile": uncompilable,
    "an index out of range": lambda: index_copy(index=4),
    "a grouped GEMM that leaves rows": lambda: grouped([3, 7]),
    "a misaligned grouped GEMM": lambda: grouped([3, 8], inputs=60),
}


def error_of(function):
    try:
        function()
    except Exception as error:
        return "".join(traceback.format_exception_only(error))
    return None


def operations():
    collectives.join(rank=0, world=2)
    with runtime.install():
        return {name: error_of(function) for name, function in OPERATIONS.items()}


class WaitsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, hidden: hidden.clone())
    backward = staticmethod(lambda ctx, grad: grad * grad.sum().item())


def planted(name):
    """The error of a step, with a fault planted in the trainer."""
    from megatron_mpo.kernels import flash
    from megatron_mpo.models import experts
    from megatron_mpo.models.mixers import layers

    def after(owner, attribute, change):
        function = getattr(owner, attribute)
        return mock.patch.object(owner, attribute, lambda *args, **options: change(function(*args, **options)))

    case, patch = {
        "a wait in a dense layer": (
            "dense",
            after(layers, "segment_attention", lambda out: out * out.max().item()),
        ),
        "a wait in a backward pass": ("dense", after(layers, "segment_attention", WaitsInBackward.apply)),
        "a blocking upload": (
            "dense",
            after(layers, "segment_attention", lambda out: out * torch.ones(1).to(out)),
        ),
        "a second wait in an MoE layer": ("moe", after(experts, "grouped_linear", lambda out: (out.cpu(), out)[1])),
        "a kernel unlike its reference": ("dense", after(flash.TorchFlash, "forward", lambda out: (out[0], out[1].T))),
    }[name]
    with patch:
        return error_of(lambda: trace.trace_case(case, ALONE if case == "dense" else ["--global-batch-size", "8"]))


PLANTED = (
    "a wait in a dense layer",
    "a wait in a backward pass",
    "a blocking upload",
    "a second wait in an MoE layer",
    "a kernel unlike its reference",
)


def attention_memory():
    """The most new bytes over those of the queries, in each pass, for a prompt of 8,000 with 16 answers of 512."""
    with runtime.install() as device:
        segments, found = trees(1, prompt=8000, answers=16, length=512).to(torch.device("cuda")), []
        query, key, value, upstream = (on_gpu(16_192, heads, 128).requires_grad_() for heads in (32, 8, 8, 32))

        def measured(function):
            before = device.peak_bytes = device.live_bytes
            result = function()
            found.append((device.peak_bytes - before) / query.nbytes)
            return result

        out = measured(lambda: segment_attention(query, key, value, segments, scale=1.0))
        measured(lambda: torch.autograd.grad(out, (query, key, value), upstream))
        return found


def compiled_at_each_length():
    """How many Triton kernels exist after a step of the small MoE, and after each further one of other lengths."""
    compiled, counts, whole_step = [], [], step._whole_step
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["key"])

    def several_steps(trainer, device):

        examples = trainer.context.order.examples(1)
        for batch in trainer.engine.load([examples[:count] for count in (1, 3, 8)]):
            trainer.train_step(batch)
            counts.append(len(compiled))
        return whole_step(trainer, device)

    with mock.patch.object(step, "_whole_step", several_steps):
        trace.trace_case("moe", [*ALONE[:4], "--expert-model-parallel-size", "1", "--global-batch-size", "8"])
    return counts


def exit_code_with(result):
    with mock.patch.object(trace, "in_a_fork", lambda *_: result), contextlib.redirect_stdout(io.StringIO()):
        return trace.main(["dense"])


def environment():
    """What a GPU run sets, and whether it shows a warning of Megatron's."""
    with warnings.catch_warnings(record=True) as shown:
        warnings.warn_explicit("a warning", UserWarning, "a.py", 1, "megatron.core.optimizer")
    names = "NVIDIA_TF32_OVERRIDE", "PYTORCH_CUDA_ALLOC_CONF"
    return {name: os.environ[name] for name in names} | {
        "warnings": len(shown),
        "tf32": torch.backends.cudnn.allow_tf32,
    }


def faults():
    alone = trace.in_a_fork(trace.trace_case, "dense", ALONE)
    underestimated = report.Result(**vars(alone) | {"planned_bytes": 0.89 * alone.peak_bytes})
    return {
        "errors": trace.in_a_fork(operations) | {name: trace.in_a_fork(planted, name) for name in PLANTED},
        "alone": alone,
        "attention's memory": trace.in_a_fork(attention_memory),
        "compiled": trace.in_a_fork(compiled_at_each_length),
        "exit codes": [exit_code_with(alone), exit_code_with(underestimated)],
        "environment": environment(),
    }


def small_cases():
    return {name: trace.in_a_fork(trace.trace_case, name) for name in cases.SMALL}


def online_step():
    return trace.in_a_fork(online.trace, "moe", ["--global-batch-size", "8"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(globals()[sys.argv[1]]()))
