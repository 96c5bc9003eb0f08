"""Trace recipes on the CUDA path, with no GPU. Every time is modelled. It exits with 1 if it finds a fault."""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.trace import cases, published, report, runtime, step
from benchmarks.trace.operations import Fault
from benchmarks.trace.report import Result
from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import families


def in_a_fork(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run `function` in a process of its own, which shares this one's patches and imports."""
    runtime.install()
    prepare_megatron(Platform.detect())
    families()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def trace_case(name: str, flags: Sequence[str] = (), rank: int = 0) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        cfg, gpus = cases.configure(name, flags, Path(folder))
        return Result.of(step.trace(cfg, gpus=gpus, rank=rank), rank=rank)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        usage="python -m benchmarks.trace [NAME ...] [options] [--gpus N] [flags of train]",
        description=__doc__,
        epilog=f"NAME is a recipe, or one of {', '.join([*cases.SMALL, *published.RUNS])}. "
        f"The default is {' '.join(cases.FULL_SIZE)}, in their fastest layouts.",
        allow_abbrev=False,
    )
    parser.add_argument("--rank", type=int, default=0, help="The global rank to trace. (default: 0)")
    parser.add_argument("--kernels", action="store_true", help="Also list the costliest kernels.")
    first_flag = next((n for n, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    names, (options, flags) = arguments[:first_flag], parser.parse_known_args(arguments[first_flag:])
    results, faults = {}, {}
    for name in names or cases.FULL_SIZE:
        layout = [] if names else cases.FULL_SIZE[name].split()
        print(f"Tracing {name}", file=sys.stderr, flush=True)
        try:
            results[name] = in_a_fork(trace_case, name, [*layout, *flags], options.rank)
            faults[name] = results[name].fault
        except (Fault, UserError) as error:
            faults[name] = str(error)
    harness.table(f"Rank {options.rank} on a modelled H100", ["", *results], report.rows(results))
    for name in filter(published.RUNS.__contains__, results):
        print(published.comparison(name, results[name]))
    for name, result in results.items() if options.kernels else ():
        print(f"{name}\n{report.costliest(result)}\n")
    for name, fault in faults.items():
        if fault:
            print(f"Fault in {name}: {fault}", file=sys.stderr)
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
