"""What release de7c3b7 stored opens whole, and gives that release's numbers. `write_v2.py` says how it was made."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.release import scenarios, scenarios_v2
from tests.release.scenarios_v2 import V2
from tests.release.test_stored_formats import run_counting_images
from tests.support import models, rows
from tests.support.ranks import on_ranks

PINNED = json.loads((V2 / "pinned.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return scenarios_v2.copy_inputs(shutil.copytree(V2, tmp_path / "v2"))


@pytest.fixture
def run(folder):
    return lambda line: on_ranks(1, scenarios.run_in, folder, line)


@pytest.mark.parametrize("name", ["full", "lora", "draft", "online", "grpo"])
def test_a_released_run_resumes_from_its_own_config_to_the_released_curve(name, run, folder):
    run(f"train --config {name}/run_config.yaml --load {name}")
    scenarios.assert_same_curve(folder / name / "metrics.jsonl", PINNED["curves"][name])


def test_a_released_kto_run_is_told_the_name_of_its_loss_and_follows_its_curve_under_that(run, folder):
    line = "train --config kto/run_config.yaml --load kto"
    with pytest.raises(Exception, match="pass --loss-types apo_zero_unpaired"):
        run(line)
    run(f"{line} --loss-types apo_zero_unpaired")
    losses = [each["loss"] for each in rows.read_jsonl(folder / "kto/metrics.jsonl")]
    assert losses == pytest.approx([each["loss"] for each in PINNED["curves"]["kto"]], rel=1e-5)


def test_a_released_grpo_run_without_logprobs_keeps_its_loss_and_says_so(folder):
    for stop in ("--exit-interval 3", ""):  # the second resumes from a checkpoint of this release
        line = f"train {scenarios_v2.RUNS['no_ratio']} --save no_ratio {stop}"
        assert "keeps its loss" in on_ranks(1, scenarios.output_of, folder, line, {})[0]
    scenarios.assert_same_curve(folder / "no_ratio/metrics.jsonl", PINNED["curves"]["no_ratio"])


def test_a_released_run_with_dropout_resumes_and_says_that_its_masks_change(folder):
    (said,) = on_ranks(1, scenarios.output_of, folder, "train --config dropout/run_config.yaml --load dropout", {})
    assert "drew one dropout mask a step" in said
    ours, released = rows.read_jsonl(folder / "dropout/metrics.jsonl"), PINNED["curves"]["dropout"]
    assert [each["tokens"] for each in ours] == [each["tokens"] for each in released]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["lora", "full", "online"])
def test_a_released_run_resumes_by_its_own_command(name, run, folder):
    run(f"train {scenarios_v2.RUNS[name]} --save {name} --load {name}")
    scenarios.assert_same_curve(folder / name / "metrics.jsonl", PINNED["curves"][name])


def test_the_released_caches_spare_the_decoding_of_images_and_the_scoring_of_the_reference(folder):
    def scores():
        return {path: path.stat().st_mtime_ns for path in folder.glob("cache/**/*.safetensors")}

    before = scores()
    assert on_ranks(1, run_counting_images, folder, f"{scenarios_v2.CACHED} --save again") == [0]
    assert before and scores() == before
    scenarios.assert_same_curve(folder / "again/metrics.jsonl", PINNED["curves"]["cached"])


def test_a_released_native_checkpoint_exports_as_its_source(run, folder):
    run("convert-checkpoint export --megatron-path native --hf-path whole")
    torch.testing.assert_close(*(models.read_tensors(folder / name) for name in ("whole", "model")), rtol=0, atol=0)


def test_a_released_export_is_scored_as_its_run_scored_it(run, folder):
    best = min((line for line in PINNED["curves"]["full"] if "eval/loss" in line), key=lambda line: line["eval/loss"])
    (held_out,) = np.load(V2 / "full/iter_0000002/selection.npz")["valid"]
    rows.write_jsonl(folder / "held_out.jsonl", [rows.read_jsonl(folder / "pairs.jsonl")[held_out]])
    run("eval --pretrained-checkpoint export --reference-checkpoint model --valid-data-path held_out.jsonl --output e")
    metrics = json.loads((folder / "e/metrics.json").read_text())["metrics"]
    assert metrics["rewards/margins"] == pytest.approx(best["eval/rewards/margins"], rel=1e-4)


@pytest.mark.parametrize(("name", "line"), [("rollouts", scenarios_v2.SAMPLE), ("built", scenarios_v2.BUILD_PAIRS)])
def test_a_released_file_that_was_cut_off_is_finished_as_the_release_would(name, line, run, folder):
    def responses(path):
        examples = rows.read_jsonl(path)
        sampled = [(each["token_ids"], each["reward"]) for one in examples for each in one.get("rollouts", ())]
        return sampled or [(one["chosen"], one["rejected"]) for one in examples]

    path = folder / f"{name}.jsonl"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    run(line)
    assert responses(path) == responses(V2 / path.name)


def test_a_released_evaluation_is_finished_with_its_numbers_and_is_reported_on(run, folder):
    for name in ("metrics.json", "examples.jsonl"):
        (folder / "evaluation" / name).unlink()
    run(scenarios_v2.EVAL)
    ours, released = (json.loads((each / "evaluation/metrics.json").read_text())["metrics"] for each in (folder, V2))
    assert {key: ours[key] for key in released} == pytest.approx(released)
    run(f"report full {V2 / 'evaluation'} --output page.html")
    assert f"{released['loss']:.4g}" in (folder / "page.html").read_text()
