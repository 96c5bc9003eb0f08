"""Two jobs that write one output."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_mpo import UserError
from megatron_mpo.checkpoint import folders
from megatron_mpo.files import locked

WRITER = """
import pathlib, sys
from megatron_mpo.checkpoint import folders
with folders.staged(pathlib.Path(sys.argv[1])) as staging:
    (staging / "first").touch()
    print(flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def another_job_writing(target):
    command = [sys.executable, "-c", WRITER, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        yield job


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_second_writer_of_a_folder_is_refused_and_leaves_the_first_ones_files(tmp_path):
    with another_job_writing(tmp_path / "out") as job:
        refusal = f"Another job is writing .*out, as process {job.pid} on"
        with pytest.raises(UserError, match=refusal), folders.staged(tmp_path / "out"):
            pass
        with pytest.raises(UserError, match=refusal), locked(tmp_path / "out"):
            pass
    assert names(tmp_path) == ["out"] and names(tmp_path / "out") == ["first"]


def test_a_writer_that_was_killed_blocks_nothing(tmp_path):
    with another_job_writing(tmp_path / "out") as job:
        job.kill()
    with locked(tmp_path / "out"), folders.staged(tmp_path / "out") as staging:
        (staging / "second").touch()
    assert names(tmp_path) == ["out"] and names(tmp_path / "out") == ["second"]


def test_another_thread_is_refused_and_a_job_that_wrote_nothing_leaves_nothing(tmp_path):
    with locked(tmp_path / "runs/a", in_place=True), ThreadPoolExecutor(1) as pool:
        second = pool.submit(locked(tmp_path / "runs/a", in_place=True).__enter__)
        with pytest.raises(UserError, match="Another thread is writing"):
            second.result()
    assert not names(tmp_path)
