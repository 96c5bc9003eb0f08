"""The Triton kernels compile for real GPU architectures. Compiling needs no GPU."""

import json
import os
import re
import subprocess
import sys
import tempfile

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from megatron_mpo.kernels import attention_triton, elementwise_triton, experts_triton, head_triton
from tests.support.ranks import ROOT


def source(kernel, types, constants):
    """The kernel, and its options: those of `constants` that are no arguments of it."""
    options = {"num_warps": head_triton.WARPS} | {key: constants[key] for key in constants if "num_" in key}
    constants = {name: value for name, value in constants.items() if name not in options}
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    plain = (
        "first_column",
        "share",
        "eps",
        "lse_stride",
        "part_lse_stride",
        *constants,
        *(["rows"] if types.get("rows") == "i32" else []),
    )
    aligned = {(n,): [["tt.divisibility", 16]] for n, name in enumerate(kernel.arg_names) if name not in plain}
    return ASTSource(kernel, signature, constants, aligned), options


def specialised_kernels():
    """Each kernel for Qwen3-VL's sizes."""
    tile = {"labels": "*i64", "rows": "i32", "columns": "i32", "first_column": "i32"}
    block = {"BLOCK": head_triton.BLOCK}
    tensors = "source out weight bias inputs hidden update total grad grad_total part"
    layer = dict.fromkeys(tensors.split(), "*bf16") | {"rows": "i32", "eps": "fp32", "ends": "*i32"}

    def rope(groups, heads, size, **absent):
        strides = (groups * (heads + 2) * size, (heads + 2) * size, size)
        names = [f"{side}_{axis}" for side in ("SOURCE", "OUT") for axis in ("TOKEN", "GROUP", "HEAD")]
        shape = {"GROUPS": groups, "HEADS": heads, "PAIRS": size // 2, "DIRECTION": 1, "BLOCK": 64}
        tile = {"ROWS": elementwise_triton.ROPE_TILE // 64, "num_warps": elementwise_triton.ROPE_WARPS}
        return source(
            elementwise_triton.rope_kernel, layer, dict(zip(names, strides * 2, strict=True)) | shape | tile | absent
        )

    def norm_backward(width, center):
        options = elementwise_triton._norm_options(width, False) | {
            "CENTER": center,
            "STEPS": elementwise_triton.NORM_STEPS,
        }
        return source(elementwise_triton.norm_backward_kernel, layer, options)

    moved = dict.fromkeys(("tokens", "rows", "out"), "*bf16") | {"slots": "*i64"}
    experts = {
        "COPIES": 8,
        "WIDTH": 7168,
        "BLOCK": 8192,
        "num_warps": experts_triton.PERMUTATION_WARPS,
    }  # DeepSeek-V3's, the widest
    return {
        "spread": source(experts_triton.spread_kernel, moved, experts),
        "collect": source(experts_triton.collect_kernel, moved, experts),
        "fold": source(head_triton.fold_kernel, tile, block),
        "gradient fp32": source(head_triton.gradient_kernel, tile, block),
        "gradient bf16": source(head_triton.gradient_kernel, tile | {"out": "*bf16"}, block),
        "blend": source(head_triton.blend_kernel, tile | {"out": "*bf16"}, block),
        **{
            f"compare {kind}": source(
                head_triton.compare_kernel, tile | {"share": "fp32"}, {"KIND": kind, "BLOCK": head_triton.COMPARE_BLOCK}
            )
            for kind in range(4)
        },
        "decoder's RoPE": rope(8, 4, 128, inputs=None, sums=None),
        "decoder's RoPE, backward": rope(8, 4, 128),
        "vision encoder's RoPE": rope(16, 1, 72, weight=None, inputs=None, sums=None),
        "norm": source(elementwise_triton.norm_kernel, layer, elementwise_triton._norm_options(4096, False)),
        "RMSNorm, backward": norm_backward(7168, False),
        "LayerNorm, backward": norm_backward(1152, True),
        **{
            f"activation {gated}": source(
                elementwise_triton.activation_kernel,
                layer,
                {"GATED": gated, "WIDTH": 4304, "BLOCK": elementwise_triton.ACTIVATION_BLOCK},
            )
            for gated in (False, True)
        },
        "merge": source(
            attention_triton.merge_kernel,
            layer | {"rows": "*i64", "lse_stride": "i32", "part_lse_stride": "i32"},
            {"HEADS": 32, "SIZE": 128, "HEAD_BLOCK": attention_triton.TILE // 128, "SIZE_BLOCK": 128},
        ),
        "grouped GEMM": source(
            experts_triton.grouped_gradient_kernel, layer, {"OUTPUTS": 1536, "INPUTS": 2048} | experts_triton.GEMM_TILE
        ),
    }


def compile_all(capability):
    """Each kernel's registers and spilled bytes."""
    usage = {}
    for name, (each, options) in specialised_kernels().items():
        built = triton.compile(each, GPUTarget("cuda", capability, 32), options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(built.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage[name] = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", dump)}
    return usage


@pytest.mark.parametrize("capability", ["90", "80", "100"])
@pytest.mark.slow_after(1)
def test_every_kernel_compiles_without_spills(capability, tmp_path):
    """In a subprocess, because this process has defined the kernels for Triton's interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, __file__, capability]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    built = json.loads(result.stdout)
    assert len(built) == 20
    assert {name: usage for name, usage in built.items() if usage["STACK"] or usage["LOCAL"]} == {}
    # More registers would leave too few threads to hide the latency of memory, on which a GEMM does not wait.
    assert {name: usage for name, usage in built.items() if not 0 < usage["REG"] <= 128 and "GEMM" not in name} == {}


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
