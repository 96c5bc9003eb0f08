"""Check the kernels, whole models and NCCL on one GPU, time them, and write one report to attach to a bug report.

It downloads nothing, and needs only the package's own requirements. It goes on past a failure, and exits with 1.
"""

import argparse
import importlib.metadata
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import torch

import megatron_mpo
from benchmarks import harness
from benchmarks.gpu_check import kernels, layouts, models, online, speed
from benchmarks.gpu_check.checks import FAILED, Setting
from benchmarks.gpu_check.sections import UNFINISHED, Job, Section, run_stages

STAGES: list[dict[str, Section]] = [
    {"kernels": kernels.check, "attention": kernels.attention, "models": models.check, "layouts": layouts.check},
    {"attention-speed": speed.attention_on_trees},
    {"head-speed": speed.heads},
    {"modelled": speed.measured_and_modelled},
    {"steps": speed.against_trl},
    {"online": online.check},
]
"""A stage's sections run side by side. One that measures time has the GPU to itself."""
_LIBRARIES = "torch triton transformers megatron-core transformer-engine flash-attn-3 flash-attn-4 trl liger-kernel"
_VARIABLES = ("NVIDIA_PYTORCH_VERSION", "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def _environment() -> str:
    rows = [["Machine", harness.machine()], ["Python", platform.python_version()]]
    rows.append(["megatron_mpo", megatron_mpo.__version__])
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        rows.append(
            ["GPUs", f"{torch.cuda.device_count()} of sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"]
        )
        rows.append(["CUDA, NCCL", f"{torch.version.cuda}, {'.'.join(map(str, torch.cuda.nccl.version()))}"])
    for name in _LIBRARIES.split():
        rows.append([name, next((each.version for each in importlib.metadata.distributions(name=name)), "absent")])
    rows += [[name, os.environ[name]] for name in _VARIABLES if name in os.environ]
    return harness.table("Environment", ["", ""], rows)


def _verdict(jobs: list[Job], seconds: float) -> str:
    failed, unfinished = ([job.name for job in jobs if mark in job.text] for mark in (FAILED, UNFINISHED))
    verdict = f"{'Failures in: ' + ', '.join(failed) if failed else 'No failure'}, after {seconds:.0f} s."
    return f"{verdict} {UNFINISHED}: {', '.join(unfinished)}." if unfinished else verdict


def main(arguments: list[str]) -> int:
    names = [name for stage in STAGES for name in stage]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="Test this script at tiny sizes, with no time limit.")
    parser.add_argument("--minutes", type=float, default=9.5, help="The time limit. (default: 9.5)")
    parser.add_argument("--sections", nargs="+", choices=names, default=names, help="(default: all)")
    parser.add_argument("--flash-attention-impl", choices=("FA2", "FA3", "FA4"), help="Use only this one.")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    options = parser.parse_args(arguments)
    if harness.DEVICE.type != "cuda" and not options.rehearse:
        parser.error("there is no GPU. --rehearse tries the checks on the CPU")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    began, environment = time.monotonic(), _environment()
    note = " This is a rehearsal, and its times mean nothing." if options.rehearse else ""
    with tempfile.TemporaryDirectory() as scratch:
        # So that FA4 compiles each kernel once, and not once in each process.
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", f"{scratch}/fa4")
        setting = Setting(Path(scratch), options.rehearse, options.flash_attention_impl)
        stages = [[Job(name, each[name], setting) for name in each if name in options.sections] for each in STAGES]
        jobs = [job for stage in stages for job in stage]

        def write_report() -> None:
            heading = f"# GPU check\n\n{_verdict(jobs, time.monotonic() - began)}{note}\n"
            options.output.write_text("\n".join([heading, environment, *(job.text for job in jobs)]))

        run_stages(stages, deadline=began + 60 * options.minutes, on_progress=write_report)
        print(f"{_verdict(jobs, time.monotonic() - began)}{note} Wrote {options.output}")
        return int(any(FAILED in job.text or UNFINISHED in job.text for job in jobs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
