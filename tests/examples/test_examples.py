import re
import statistics
import sys

from tests.support.ranks import run_command
from tests.support.rows import read_jsonl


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
    # Each round's pictures are new, and its 1,600 sampled answers vary far less by chance than 200 greedy ones.
    for recipe in ("mpo", "grpo"):
        before, after = (
            statistics.mean(each["reward"] for row in read_jsonl(path) for each in row["rollouts"])
            for path in sorted(tmp_path.glob(f"{recipe}-*-rollouts.jsonl"))
        )
        assert before + 0.05 < after
    greedy = [list(map(float, re.findall(r"[\d.]+", line))) for line in result.stdout.splitlines()[-2:]]
    assert statistics.mean(each[-1] for each in greedy) > greedy[0][0]
