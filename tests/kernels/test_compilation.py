"""The Triton kernels compile for real GPU architectures. Compiling needs no GPU."""

import json
import os
import re
import subprocess
import sys
import tempfile

import pytest

from tests.support.ranks import ROOT


def compile_all(capability):
    """Compile each kernel, specialised for Qwen3-VL's sizes, and return its registers and spilled bytes."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from megatron_mpo.kernels import head_triton, permutation_triton, rotary_triton

    def source(kernel, types, constants):
        signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
        plain = ("first_column", "share", *constants, *(["rows"] if types.get("rows") == "i32" else []))
        aligned = {(n,): [["tt.divisibility", 16]] for n, name in enumerate(kernel.arg_names) if name not in plain}
        return ASTSource(kernel, signature, constants, aligned)

    tile = {"labels": "*i64", "rows": "i32", "columns": "i32", "first_column": "i32"}
    rope = {"source": "*bf16", "out": "*bf16", "token_stride": "i32", "head_stride": "i32"}
    block, shape = {"BLOCK": head_triton.BLOCK}, {"DIRECTION": 1, "HEADS": 32, "HEAD_BLOCK": rotary_triton.HEAD_BLOCK}
    moved = dict.fromkeys(("tokens", "rows", "out"), "*bf16") | {"slots": "*i64"}
    experts = {"COPIES": 8, "WIDTH": 7168, "BLOCK": 8192}  # DeepSeek-V3's, the widest
    sources = {
        "spread": source(permutation_triton.spread_kernel, moved, experts),
        "collect": source(permutation_triton.collect_kernel, moved, experts),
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
        "decoder RoPE": source(rotary_triton.rope_kernel, rope, shape | {"PAIRS": 64, "PAIR_BLOCK": 64}),
        "vision encoder RoPE": source(rotary_triton.rope_kernel, rope, shape | {"PAIRS": 36, "PAIR_BLOCK": 64}),
    }
    usage = {}
    for name, each in sources.items():
        warps = (permutation_triton if name in ("spread", "collect") else head_triton).WARPS
        built = triton.compile(each, GPUTarget("cuda", capability, 32), {"num_warps": warps})
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(built.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage[name] = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", dump)}
    return usage


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Compile in a subprocess, because this process has defined the kernels for Triton's interpreter."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    result = subprocess.run(
        [sys.executable, __file__],
        env={**environment, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_every_kernel_compiles_without_spills(built, capability):
    assert len(built[capability]) == 12
    for name, usage in built[capability].items():
        assert 0 < usage["REG"] <= 128, name
        assert usage["STACK"] == usage["LOCAL"] == 0, name


if __name__ == "__main__":
    print(json.dumps({capability: compile_all(capability) for capability in (80, 90, 100)}))
