import contextlib
import gzip
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import megatron_mpo
from examples import demo, fashion_mnist, online, reward_model, smolvlm_mpo, teachers, zoom
from megatron_mpo.config.schema import EpisodeConfig
from megatron_mpo.rollout.tools import Toolbox
from tests.support import oracle, rows, runs
from tests.support.ranks import ROOT, on_ranks, run_command


def _short_demo(folder):
    """Its own options, but for the number of steps, and on one rank."""
    demo.TRAINING_PAIRS, demo.HELD_OUT_PAIRS = 32, 16
    demo.torchrun = lambda recipe, **options: megatron_mpo.train(
        runs.config(None, None, recipe, **options | {"train_iters": 2})
    )
    return demo.main(folder)


def test_the_demo_runs_from_its_pictures_to_its_report(tmp_path):
    (results,) = on_ranks(1, _short_demo, tmp_path)
    assert len(results) == 3 and len(runs.steps_of(tmp_path / "run")) == 2


@pytest.mark.slow
def test_the_demo_learns_from_the_pictures(tmp_path):
    result = run_command([sys.executable, "-m", "examples.demo", tmp_path], timeout=550)
    assert result.returncode == 0, result.stderr
    assert "step 300/300" in result.stdout and "Warning:" not in result.stdout
    before, after, swapped = map(float, re.findall(r"^  (?:before|after).* ([\d.]+)%$", result.stdout, re.MULTILINE))
    assert after >= 90
    assert 40 < before < 60 and 40 < swapped < 60

    result = run_command([sys.executable, "-m", "examples.draft", tmp_path])
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r"(\d\.\d\d) (?:before|after)", result.stdout))
    assert before < 1.5 and after >= 2


@pytest.mark.slow
def test_the_gpu_check_rehearses_on_a_cpu(tmp_path):
    result = run_command(
        [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--output", tmp_path / "out.md"], 550
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "out.md").read_text()
    titles = re.findall(r"^(Checks|Attention|Head|Measured|MPO)", report, re.MULTILINE)
    assert titles == [*["Checks"] * 5, "Attention", "Head", "Measured", "Measured", "MPO", "MPO", "Checks", "Checks"]
    assert report.count("| passed |") == 55 and "Not finished" not in report


def _rehearse(output, *sections):
    from benchmarks.gpu_check import __main__ as gpu_check

    return gpu_check.main(["--rehearse", "--output", str(output), "--sections", *sections])


def test_the_gpu_checks_kernels_rehearse(tmp_path):
    assert on_ranks(1, _rehearse, tmp_path / "out.md", "kernels", "attention", "attention-speed") == [0]
    assert (tmp_path / "out.md").read_text().count("| passed |") == 30


def _with_failures(output):
    from benchmarks.gpu_check import __main__ as gpu_check
    from benchmarks.gpu_check.checks import table_of

    groups = {
        "raises": lambda: 1 / 0,
        "is off": lambda: [("is off", 0.5, 0.1)],
        "is right": lambda: [("is right", 0, 0)],
    }
    failing = {"first": lambda _: [table_of("Checks", groups)], "second": lambda _: [{}["key"]]}
    gpu_check.STAGES = [failing, {"last": lambda _: [f"the report had {output.read_text().count('FAILED')} marks"]}]
    return _rehearse(output, "first", "second", "last")


def test_the_gpu_check_goes_on_past_a_failure_and_writes_its_report_as_it_goes(tmp_path):
    assert on_ranks(1, _with_failures, tmp_path / "out.md") == [1]
    report = (tmp_path / "out.md").read_text()
    for text in ("Failures in: first, second", "ZeroDivisionError", "| passed |", "KeyError", "had 3 marks"):
        assert text in report


def online_grpo(folder):
    online.prepare(folder)
    return online.train(folder, "grpo_online", seed=0, eval_at_start=True)


@pytest.mark.slow
def test_online_grpo_raises_the_accuracy_of_generated_answers(tmp_path):
    ((before, after),) = on_ranks(1, online_grpo, tmp_path, timeout=550)
    assert before + 0.05 < after


def _against_a_reward_model(folder):
    reward_model.prepare(folder)
    return reward_model.right_answers(folder, folder / "sft"), *reward_model.train(folder, seed=0)


@pytest.mark.slow
@pytest.mark.timeout(960)
def test_a_policy_learns_from_a_reward_model_alone(tmp_path):
    ((before, ranked, after),) = on_ranks(1, _against_a_reward_model, tmp_path, timeout=900)
    assert ranked > 0.8 and before + 0.05 < after


def _with_two_teachers(folder):
    teachers.prepare(folder)
    models = teachers.train(folder, seed=0), *(folder / task for task in teachers.TASKS)
    return [reward_model.right_answers(folder, model) for model in models]


@pytest.mark.slow
def test_a_student_beats_two_teachers_that_each_know_one_task(tmp_path):
    ((student, *theirs),) = on_ranks(1, _with_two_teachers, tmp_path, timeout=550)
    assert student > max(theirs) + 0.05


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("T-shirt.", 0),
        (" A shirt", 6),
        ("It shows trousers.", 1),
        ("ANKLE BOOT", 9),
        ("Bag or coat", None),
        ("Shoe.", None),
    ],
)
def test_an_answer_counts_if_it_names_one_class(text, label):
    assert fashion_mnist.named_class(text) == label


def test_the_example_scores_the_class_names_as_one_sequence_at_a_time_does(checkpoint, tmp_path):
    model, processor = oracle.load_model(checkpoint("idefics3")), oracle.load_processor(checkpoint("idefics3"))
    images = [rows.noise_image(tmp_path / f"{number}.png", (28, 28), number) for number in range(2)]
    question = [rows.user(fashion_mnist.QUESTION, 1)]

    @torch.no_grad()
    def logprob(image, label):
        row = {"prompt": question, "chosen": [rows.assistant(fashion_mnist.answer(label))], "images": [image]}
        return oracle.token_logprobs(model, processor, row, "chosen")[:-1].sum()  # without the last newline

    with torch.no_grad():
        examiner = smolvlm_mpo.Examiner(processor, model.model.vision_model, [(rows.Image.open(x), 0) for x in images])
        found = examiner._class_logprobs(model, torch.stack([examiner._embed(model, x) for x in examiner.states]))
    expected = torch.tensor([[logprob(image, label) for label in range(10)] for image in images])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_the_smolvlm_example_runs_on_a_tiny_model_and_says_how_to_get_its_data(checkpoint, tmp_path):
    command = [sys.executable, "-m", "examples.smolvlm_mpo", "--data", tmp_path, "--output", tmp_path / "out"]
    with pytest.raises(SystemExit, match="apt-get install dataset-fashion-mnist"):
        fashion_mnist.check_files(tmp_path)
    for name in fashion_mnist.FILES:
        images = bytes(16) + np.random.default_rng(0).bytes(10 * 28 * 28)
        (tmp_path / name).write_bytes(gzip.compress(images if "images" in name else bytes(8) + bytes(range(10))))
    result = run_command([*command, "--model", checkpoint("smolvlm")])
    assert result.returncode == 0, result.stderr
    assert "10 examples to train on" in result.stdout and "Accuracy on 10 held-out pictures" in result.stdout
    assert re.findall(r"^  (before|after) +[\d.]+% +[\d.]+%$", result.stdout, re.MULTILINE) == ["before", "after"]


def test_the_zoom_tasks_colours_show_only_at_full_resolution():
    def seen(colour, side):
        quarter = zoom.draw_quarter(colour, is_framed=False, rng=np.random.default_rng(0))
        return np.asarray(Image.fromarray(quarter).resize((side, side), Image.Resampling.BICUBIC), int)

    assert np.abs(seen("red", zoom.QUARTER) - seen("blue", zoom.QUARTER)).max() > 200
    assert np.abs(seen("red", zoom.QUARTER // 2) - seen("blue", zoom.QUARTER // 2)).max() <= 2  # under the noise


def _zoom_accuracies(folder):
    zoom.prepare(folder)
    return zoom.train(folder, "zoom", 0, tools="zoom", max_turns=2)


@pytest.mark.slow
def test_online_grpo_learns_where_to_zoom(tmp_path):
    ((before, after),) = on_ranks(1, _zoom_accuracies, tmp_path, timeout=900)
    assert before < 0.6 and after > 0.8


def test_the_openenv_wrapper_sums_an_episodes_rewards_and_closes_its_client(monkeypatch):
    client = mock.Mock(**{"reset.return_value": mock.Mock(observation={"text": "go"}, done=False)})
    client.step.side_effect = [mock.Mock(observation={}, reward=reward, done=reward > 1) for reward in (0.5, 2)]
    monkeypatch.setitem(
        sys.modules, "openenv.core", mock.Mock(**{"GenericEnvClient.return_value.sync.return_value": client})
    )
    monkeypatch.setenv("OPENENV_URL", "http://127.0.0.1:9")
    options = EpisodeConfig(environment=f"{ROOT}/examples/openenv_wrapper.py:OpenEnv")
    with contextlib.closing(Toolbox(options, None)) as toolbox, toolbox.lease(None) as leased:
        assert [each["function"]["name"] for each in toolbox.any_schemas] == ["act"]
        assert leased.instance.reset(seed=3, other="column") == '\n{"text": "go"}'
        assert [leased.instance.act(each) for each in "ab"] == ["{}"] * 2 and leased.instance.get_reward() == 2.5
        with pytest.raises(ValueError, match="The episode is over"):
            leased.instance.act("c")
    assert [name for name, *_ in client.mock_calls] == ["connect", "reset", "step", "step", "close"]
