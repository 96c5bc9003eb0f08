"""What release 835be89 stored opens whole, and gives that release's numbers. `write_v1.py` says how it was made."""

import json
import shutil
from unittest import mock

import pytest
import torch

from megatron_mpo.data.media.grids import GridProcessor
from megatron_mpo.models.cache_key import architecture_key
from megatron_mpo.models.families import read_model
from megatron_mpo.records import ExampleKind
from tests.release import scenarios
from tests.release.scenarios import V1
from tests.support import models, rows
from tests.support.ranks import on_ranks
from tests.support.reading import Reading

PINNED = json.loads((V1 / "pinned.json").read_text())
PINNED["curves"]["long_group"] = json.loads((V1 / "long_group.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


@pytest.fixture
def run(folder):
    return lambda line, ranks=1: on_ranks(ranks, scenarios.run_in, folder, line)


def assert_follows_the_release(name, metrics):
    scenarios.assert_same_curve(metrics, PINNED["curves"][name])


@pytest.mark.parametrize(("name", "example_kind"), [("pairs", ExampleKind.PAIRS), ("chats", ExampleKind.CHOSEN)])
def test_examples_give_the_released_tokens_and_positions(name, example_kind):
    found = Reading(V1 / "model", V1 / f"{name}.jsonl", example_kind=example_kind).sequences()
    released = PINNED["tokens"][name]
    assert [{key: each[key].tolist() for key in released[0]} for each in found] == released


@pytest.mark.parametrize("name", scenarios.RUNS)
def test_a_run_has_the_released_curve_and_metric_keys(name, run, folder):
    run(f"train {scenarios.RUNS[name]} --save again")
    assert_follows_the_release(name, folder / "again/metrics.jsonl")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", scenarios.STOPPED)
def test_a_released_checkpoint_resumes_from_its_own_config_to_the_released_curve(name, ranks, run, folder):
    run(f"train --config {name}/run_config.yaml --load {name} --tensor-model-parallel-size {ranks}", ranks)
    assert_follows_the_release(name, folder / name / "metrics.jsonl")


def test_a_released_run_goes_on_without_the_group_that_it_left_out_and_a_new_run_takes_it(run, folder):
    for stop in ("--exit-interval 1", ""):  # the second resumes from a checkpoint of this release
        run(f"{scenarios.LONG_GROUP} --save long_group --load long_group {stop}")
    assert_follows_the_release("long_group", folder / "long_group/metrics.jsonl")

    run(f"{scenarios.LONG_GROUP} --save new --global-batch-size 6")
    rollouts = [each for example in rows.read_jsonl(V1 / "rollouts.jsonl") for each in example["rollouts"]]
    mean_length = sum(len(each["token_ids"]) for each in rollouts) / len(rollouts)
    assert rows.read_jsonl(folder / "new/metrics.jsonl")[0]["completions/mean_length"] == pytest.approx(mean_length)


def test_the_export_of_a_resumed_run_has_the_released_note(run, folder):
    run(f"train {scenarios.RUNS['full']} --save full --load full --export-hf export")
    ours, released = (json.loads((each / "megatron_mpo.json").read_text()) for each in (folder / "export", V1))
    assert {key: ours[key] for key in released} == released


def test_an_imported_checkpoint_and_an_adapter_export_as_they_did(run, folder):
    run("convert-checkpoint export --megatron-path imported --hf-path whole")
    run("convert-checkpoint export --megatron-path lora --hf-path lora-again")
    for ours, released in (("whole", "model"), ("lora-again", "adapter")):
        torch.testing.assert_close(*(models.read_tensors(folder / name) for name in (ours, released)), rtol=0, atol=0)


def test_a_released_adapter_starts_a_run_as_its_checkpoint_does(run, folder):
    for start in ("adapter", "lora"):
        run(f"train {scenarios.PAIRS} --lora-adapter {start} --save from-{start}")
    one, other = (rows.read_jsonl(folder / f"from-{start}/metrics.jsonl") for start in ("adapter", "lora"))
    assert [line["loss"] for line in one] == [line["loss"] for line in other]
    assert one[0]["logps/chosen"] != pytest.approx(PINNED["curves"]["lora"][0]["logps/chosen"], rel=1e-5)


def run_counting_images(folder, line):
    """On a rank: how many images are decoded to check them."""
    with mock.patch.object(GridProcessor, "layout", autospec=True, side_effect=GridProcessor.layout) as layout:
        scenarios.run_with_fixed_keys(folder, line, PINNED["versions"])
    return sum(call.args[1].kind == "image" for call in layout.call_args_list)


def test_the_released_data_cache_spares_the_decoding_of_images_and_the_reference_scores_are_hits(folder):
    def cached_files():
        return {path: path.stat().st_mtime_ns for path in folder.glob("cache/*-v1/**/*") if path.is_file()}

    before, line = cached_files(), f"train {scenarios.RUNS['cached']} --data-cache-path"
    assert on_ranks(1, run_counting_images, folder, f"{line} cache --save again") == [0]
    assert {path.suffix for path in before} >= {".arrow", ".safetensors"} and cached_files() == before
    assert_follows_the_release("cached", folder / "again/metrics.jsonl")
    assert on_ranks(1, run_counting_images, folder, f"{line} empty --train-iters 1") == [5]


@pytest.mark.parametrize("cache", ["cache", "empty"])
def test_a_released_run_whose_examples_now_read_differently_keeps_its_order_and_says_what_changed(cache, folder):
    line = f"{scenarios.REREAD} --data-cache-path {cache} --save reread --load reread"
    for stop in ("--exit-interval 6", ""):  # the second resumes from a checkpoint of this release
        (said,) = on_ranks(1, scenarios.output_of, folder, f"{line} {stop}", PINNED["versions"])
        assert "read differently: 2 (the first is reread.jsonl:4)" in said
        assert ("nothing can check" in said) == (cache == "empty")

    ours, released = rows.read_jsonl(folder / "reread/metrics.jsonl"), json.loads((V1 / "reread.json").read_text())
    steps = list(zip(ours, released, strict=True))[1:]
    trained = [(now, then) for now, then in steps if "loss" in now]
    passed_over = {round(then["logps/rejected"], 2) for now, then in steps if "loss" not in now}
    assert len(passed_over) == 1  # line 5, in each epoch
    assert [now["logps/rejected"] for now, _ in trained] == pytest.approx(
        [then["logps/rejected"] for _, then in trained]
    )
    changed = [now["step"] for now, then in trained if abs(now["logps/chosen"] - then["logps/chosen"]) > 1e-2]
    assert changed == [10]  # line 4, whose old tokens in the cache are not trusted
    listed = {each["line"]: each["cause"] for each in rows.read_jsonl(folder / "reread/skipped_rows.jsonl")}
    assert listed[5] == "lost in the template"


def test_a_released_run_still_refuses_other_data(folder):
    rows.write_jsonl(folder / "pairs.jsonl", rows.read_jsonl(folder / "pairs.jsonl")[::-1])
    with pytest.raises(Exception, match="was trained on other examples"):
        on_ranks(2, scenarios.run_in, folder, "train --config full/run_config.yaml --load full")


@pytest.mark.parametrize("name", PINNED["architectures"])
def test_each_family_enters_the_key_of_its_reference_scores_as_it_did(name):
    assert architecture_key(read_model(V1 / "configs" / name).arch) == PINNED["architectures"][name]


def _numbers_apart(value, numbers):
    """`value` with its floats moved to `numbers`, so that they can be compared within rounding."""
    if isinstance(value, dict):
        return {key: _numbers_apart(each, numbers) for key, each in value.items()}
    if isinstance(value, list):
        return [_numbers_apart(each, numbers) for each in value]
    return numbers.append(value) if isinstance(value, float) else value


@pytest.mark.parametrize(("name", "line"), [("rollouts", scenarios.SAMPLE), ("built", scenarios.BUILD_PAIRS)])
def test_a_released_file_that_was_cut_off_is_finished_as_the_release_would(name, line, run, folder):
    path = folder / f"{name}.jsonl"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    run(line)
    ours, released = [], []
    assert _numbers_apart(rows.read_jsonl(path), ours) == _numbers_apart(rows.read_jsonl(V1 / path.name), released)
    assert ours == pytest.approx(released, abs=1e-4)


def test_a_released_draft_is_measured_with_the_released_report(run, folder):
    run(f"{scenarios.EVAL_DRAFT} --output again.json")
    ours, released = (json.loads((folder / name).read_text()) for name in ("again.json", "eval-draft.json"))
    for report in (ours, released):
        assert min(report.pop("speed_up"), report["plain"].pop("seconds"), report["speculative"].pop("seconds")) > 0
    assert ours == released
