"""The CUDA path on fake tensors: small cases trace cleanly, planted faults are caught, and the FLOPs are right."""

import os
import pickle
import re
import subprocess
import sys

import pytest

from benchmarks.trace import published
from benchmarks.trace.events import (
    Collective,
    HostSync,
    Kernel,
    MicroBatchStart,
    View,
    Wait,
    add_up,
    with_micro_batches,
)
from tests.support.ranks import ROOT, run_command


def run(scenario, folder):
    """NVIDIA's container has TF32 on, so that is how the program starts."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "NVIDIA_TF32_OVERRIDE": "1"}
    command = [sys.executable, "-m", "tests.trace.scenarios", scenario, folder / "out"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=550)
    assert result.returncode == 0, result.stderr
    return pickle.loads((folder / "out").read_bytes())


@pytest.mark.slow
def test_the_small_cases_have_no_fault_and_wait_once_in_each_pass_through_an_moe_layer(tmp_path):
    results = run("small_cases", tmp_path)
    assert {name: result.fault for name, result in results.items()} == dict.fromkeys(results)
    # Three layers, each with two passes and, but for LoRA's recipe, a recomputation.
    waits = {name: round(result.micro_batch["host waits"]) for name, result in results.items()}
    assert waits == {"dense": 0, "moe": 9, "lora": 6, "draft": 0, "mla": 0, "delta_net": 0}
    # Two matrices for each half of the tokens, in three forward passes and for the inputs' gradient. LoRA adds A and B.
    grouped = {name: round(results[name].micro_batch["launches/_grouped_mm"]) for name in ("moe", "lora")}
    assert grouped == {"moe": 3 * 2 * 2 * 4, "lora": 3 * 2 * 2 * (3 + 2 * 3)}
    assert round(results["moe"].micro_batch["launches/grouped_gradient_kernel"]) == 3 * 2 * 2


@pytest.mark.slow
def test_an_online_step_sends_every_weight_from_the_device_within_two_buckets(tmp_path):
    figures, experts, embedding = run("online_step", tmp_path), 3 * 128 * 3 * 2048 * 768 * 2, 151_936 * 2048 * 2
    assert 0 < figures["GB sent to the server"] - (experts + 2 * embedding) / 1e9 < 0.4  # attention, and the encoder
    assert figures["Copies to the host in the transfer"] == 0 and figures["GB in the largest tensor"] <= 1
    assert figures["GiB that the transfer adds to a rank"] < 2e9 / 2**30
    assert figures["Host waits in training"] == 6 * figures["Micro-batches"] + 5  # for each layer and pass; the step's


MESSAGES = {
    "right operations": "no error",
    "mm of two dtypes": "several dtypes",
    "addmm of two dtypes": "several dtypes",
    "index_copy of two dtypes": "several dtypes",
    "flash with host offsets": "on the host",
    "flash with int64 offsets": "int32 offsets",
    "flash in fp32": "cannot take",
    "a strided all-reduce": "strided",
    "an all-gather of the wrong size": "not 2 times",
    "flash with heads of 36": "heads of",
    "flash with short offsets": "do not end",
    "an all-to-all with wrong splits": "splits",
    "an all-reduce on the host": "on the host",
    "a host operand": "device",
    "a host operand of Triton": "on the host",
    "a kernel that does not compile": "power of 2",
    "an index out of range": "out of range",
    "a grouped GEMM that leaves rows": "unwritten",
    "a misaligned grouped GEMM": "16 bytes",
    "a wait in a dense layer": "a dense layer's forward pass: item",
    "a wait in a backward pass": "a dense layer's backward pass: item",
    "a blocking upload": "a dense layer's forward pass: a blocking copy",
    "a second wait in an MoE layer": "synchronisation 2 in an MoE layer's forward pass",
    "a kernel unlike its reference": "its reference",
}


def flops_by_hand():
    """One pair through three layers of Qwen3-VL-8B and three blocks of its encoder. A gradient costs a forward pass."""
    prompt, response, patches = 952, 205, 56 * 58
    tokens, passes = prompt + 2 * response, 4  # the reference, the policy, and the gradients of inputs and weights
    layer = 4096 * (4096 + 2 * 1024 + 4096 + 3 * 12288)
    decoder = 3 * tokens * layer + 2 * response * 4096 * 151_936
    mergers = 2 * patches // 4 * 4608 * (4608 + 4096)
    encoder = 3 * patches * 1152 * (4 * 1152 + 2 * 4304) + mergers
    gemm = passes * (decoder + encoder) + (passes - 1) * patches * 1536 * 1152  # pixels need no gradient
    seen = (prompt + response) * (prompt + response + 1) // 2 + response * prompt + response * (response + 1) // 2
    return 2 * gemm, 2 * passes * 3 * 2 * (seen * 4096 + patches**2 * 1152)


def test_each_planted_fault_is_caught_and_the_flops_are_those_counted_by_hand(tmp_path):
    found = run("faults", tmp_path)
    errors, alone, (gemm, attention) = found["errors"], found["alone"], flops_by_hand()
    assert errors.keys() == MESSAGES.keys()
    assert {name: error for name, error in errors.items() if MESSAGES[name] not in (error or "no error")} == {}
    assert found["exit codes"] == [0, 1], "a planner that is 11% off is a fault"
    # Of that memory, the output is 1 times the queries', and the three gradients are 1.5 times.
    forward, backward = found["attention's memory"]
    assert 1 < forward < 1.5 and 1.5 < backward < 2.3
    assert found["compiled"][0] > 10 and len(set(found["compiled"])) == 1, "a new length compiles nothing"

    assert alone.model_flops == pytest.approx({"GEMM": gemm, "attention": attention}, rel=1e-9)
    # Flash attention's backward pass computes the scores again, which is half a forward pass.
    assert [alone.step["flops/GEMM"], alone.step["flops/attention"]] == pytest.approx(
        [gemm, attention * 4.5 / 4], rel=1e-9
    )
    assert found["environment"] == {
        "NVIDIA_TF32_OVERRIDE": "0",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "warnings": 1,
        "tf32": False,
    }


def test_the_time_model_is_the_documented_one():
    gemm, copy = Kernel("mm", 0, 700e9, "GEMM", {"FA2": 1e-3}), Kernel("copy", 6e9)  # 1 ms and 2 ms
    within, between = Collective("all-reduce", (0, 7), 350e6, False), Collective("all-reduce", (0, 8), 150e6, True)

    def milliseconds(*events, time="time/FA2, fast host"):
        return pytest.approx(add_up(list(events))[time] * 1e3)

    assert milliseconds(gemm, copy, within) == 4.01
    assert milliseconds(between, gemm, Wait(between)) == 3.01, "the GEMM is hidden"
    assert milliseconds(gemm, HostSync("item"), *[Kernel("tiny", 1)] * 10) == 1.01 + 0.1 + 0.002
    assert milliseconds(*[View()] * 500, gemm) == 5 + 1.01
    assert milliseconds(*[View(), Kernel("tiny", 1)] * 100, time="time/FA2") == 7.5 + 0.002


@pytest.mark.parametrize("name", published.RUNS)
@pytest.mark.slow
def test_a_published_run_is_modelled_within_a_fifth(name):
    result = run_command(["env", "TRITON_INTERPRET=0", sys.executable, "-m", "benchmarks.trace", name])
    assert result.returncode == 0, result.stderr
    (on_fa2,) = re.findall(r"^\| Tokens a second.*?\| ([\d,]+), ", result.stdout, re.MULTILINE)
    assert int(on_fa2.replace(",", "")) == pytest.approx(published.RUNS[name].tokens_a_second, rel=0.2)


def test_a_longer_step_repeats_the_middle_micro_batch_of_each_model():
    start = MicroBatchStart()
    events = [event for name in "abcxyz" for event in (start, Kernel(name, 0))]
    assert "".join(each.name for each in with_micro_batches(events, 5) if each is not start) == "abbbcxyyyz"
