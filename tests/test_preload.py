"""`make gpu-test` forks its ranks, and CUDA does not work in a child of a process that has initialised it."""

import sys

from tests.support.ranks import run_command

ON_A_GPU = """
import sys, torch

def refuse():
    raise SystemExit("CUDA was initialised")

torch.cuda.is_available, torch.cuda._lazy_init = lambda: True, refuse
import tests.support.preload
assert "megatron.core" not in sys.modules
"""


def test_the_process_that_ranks_are_forked_from_leaves_a_gpu_alone():
    result = run_command([sys.executable, "-c", ON_A_GPU])
    assert result.returncode == 0, result.stderr
