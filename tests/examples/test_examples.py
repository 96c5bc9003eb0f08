import re
import sys

from tests.support.ranks import run_command


def test_the_demo_learns_from_the_pictures(tmp_path):
    result = run_command([sys.executable, "-m", "examples.demo", tmp_path], timeout=550)
    assert result.returncode == 0, result.stderr
    before, after, swapped = map(float, re.findall(r"^  (?:before|after).* ([\d.]+)%$", result.stdout, re.MULTILINE))
    assert after >= 90
    assert 40 < before < 60 and 40 < swapped < 60

    result = run_command([sys.executable, "-m", "examples.draft", tmp_path])
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r"(\d\.\d\d) (?:before|after)", result.stdout))
    assert before < 1.5 and after >= 2


def test_the_gpu_check_rehearses_on_a_cpu(tmp_path):
    result = run_command([sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--output", tmp_path / "out.md"])
    assert result.returncode == 0, result.stderr
    titles = re.findall(r"^(Checks|Head|Draft|Step)", (tmp_path / "out.md").read_text(), re.MULTILINE)
    assert titles == ["Checks", "Head", "Draft", "Step", "Step", "Step"]


def test_rounds_of_mpo_and_of_grpo_raise_the_accuracy_of_generated_answers(tmp_path):
    result = run_command([sys.executable, "-m", "examples.rounds", tmp_path], timeout=550)
    assert result.returncode == 0, result.stderr
    for recipe in ("mpo", "grpo"):
        before, after = map(float, re.findall(rf"^  {recipe} +([\d.]+)% +([\d.]+)%$", result.stdout, re.MULTILINE)[0])
        assert before + 5 < after
