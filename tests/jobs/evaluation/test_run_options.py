"""`eval` takes the options and the held-out examples of the run that trained the model."""

import contextlib
import json
import re

import numpy as np
import pytest

from megatron_mpo import UserError, train
from megatron_mpo.config import Config
from megatron_mpo.jobs.evaluation.evaluate import evaluate, open_evaluation
from megatron_mpo.jobs.evaluation.run_options import with_run_options
from megatron_mpo.training.run_record import RunRecord
from tests.release import scenarios, scenarios_v2
from tests.support import oracle, rows, runs
from tests.support.evaluating import assert_as_the_trainer, eval_config, printed_by, summary_of, training


@pytest.fixture(scope="module")
def split_run(alone, checkpoint, tmp_path_factory):
    """A run with options of its own, which holds out a fraction of two sources, and a file that partly overlaps."""
    folder = tmp_path_factory.mktemp("split")
    pairs = rows.pairs(folder, (1, 0, 1, 0, 0, 0, 1, 0), seed=2)
    pairs += [pairs[n] | {"prompt": [rows.user("again", 1)]} for n in (0, 2, 6)]
    pairs.append(pairs[1] | {"prompt": [rows.user("long " * 200)]})
    files = [rows.write_jsonl(folder / f"{name}.jsonl", part) for name, part in (("a", pairs[:6]), ("b", pairs[6:]))]
    options = {"valid_fraction": 0.4, "seed": 7, "seq_length": 160, "beta": 0.3, "system_prompt": "be brief"}
    options |= {"loss_types": ["hinge", "bco_pair"], "loss_weights": [0.7, 0.2], "max_pixels": 4096}
    options |= {"train_iters": 2, "lr": 3e-3, "lr_warmup_iters": 0, "global_batch_size": 2, "tensorboard": False}
    places = {"media_root": folder, "save": folder / "run", "export_hf": folder / "hf"}
    alone(train, runs.config(checkpoint(), files, **options, **places))
    return folder


def test_a_checkpoint_and_an_export_are_scored_as_their_run_did_with_no_option(alone, split_run, checkpoint, tmp_path):
    loading = "--num-workers 1 --global-batch-size 2"  # batches other than the run's would round otherwise
    alone(printed_by, tmp_path, f"--pretrained-checkpoint {split_run}/run {loading} --output run")
    flags = f"--pretrained-checkpoint {split_run}/hf --reference-checkpoint {checkpoint()} {loading}"
    alone(printed_by, split_run, f"{flags} --data-path a.jsonl b.jsonl --output {tmp_path}/hf")
    for name in ("run", "hf"):
        assert_as_the_trainer(summary_of(tmp_path / name), split_run / "run")
    note = (split_run / "hf/megatron_mpo.json").read_text()
    assert not re.search(rf"{split_run.name}|{checkpoint().parent.name}|/.*jsonl", note)
    assert not re.search("jsonl|again", json.dumps(json.loads(note) | {"card": None}))  # only the card names the data


def held_out_by(cfg):
    with open_evaluation(cfg) as (context, _, origin):
        return sorted(map(context.data.catalog.where, context.data.valid.indices)), origin


def test_another_seed_length_and_loss_find_the_same_split(split_run):
    files = [split_run / "a.jsonl", split_run / "b.jsonl"]
    held_out = np.load(split_run / "run/iter_0000002/selection.npz")["valid"].cumsum()
    expected = sorted(f"{files[index // 6]}:{index % 6 + 1}" for index in held_out)
    other = {"valid_fraction": 0.4, "seed": 1, "seq_length": 4096, "system_prompt": "be long"}
    for model in ("run", "hf"):
        assert held_out_by(runs.config(split_run / model, files, "sft", **other))[0] == expected
    with pytest.raises(UserError, match="does not show which of these examples its run held out"):
        held_out_by(runs.config(split_run / "hf", files, "sft", valid_fraction=0.5))


def test_a_held_out_file_is_checked_against_what_the_run_trained_on(split_run, tmp_path):
    pairs = [*rows.read_jsonl(split_run / "a.jsonl"), *rows.read_jsonl(split_run / "b.jsonl")][:-1]
    pairs = [each | {"prompt": [rows.user("a new question", 1)]} if each["images"] else each for each in pairs]
    pairs += [pairs[1] | {"prompt": [rows.user(f"new {n}")]} for n in range(6)]
    valid = rows.write_jsonl(tmp_path / "valid.jsonl", pairs)
    held_out = [*np.load(split_run / "run/iter_0000002/selection.npz")["valid"].cumsum(), *range(11, 17)]
    found, origin = held_out_by(eval_config(split_run / "run", valid, "sft", system_prompt="be long"))
    assert found == sorted(f"{valid}:{index + 1}" for index in held_out) and "left out" in origin
    assert "give --data-path to check" in held_out_by(eval_config(split_run / "hf", valid, "sft"))[1]
    checked = eval_config(split_run / "hf", valid, "sft", data_path=split_run / "a.jsonl")
    assert held_out_by(checked)[0] == sorted(f"{valid}:{line}" for line in (7, 8, *range(11, 18)))


@pytest.fixture(scope="module")
def renaming_run(alone, checkpoint, tmp_path_factory):
    """An SFT run with relative paths that trains on `solution`. Its first held-out example has a trained image."""
    folder = tmp_path_factory.mktemp("renaming")
    rows.noise_image(folder / "a.png", (32, 32), 0)
    examples = [{"question": f"which {n}", "answer": "red", "solution": "blue"} for n in range(6)]
    for name, (first, *rest) in (("train", examples[:2]), ("valid", examples[2:])):
        rows.write_jsonl(folder / f"{name}.jsonl", [first | {"image": "a.png"}, *rest])
    options = {"valid_data_path": "valid.jsonl", "rename_columns": "solution=response", "save": "run"}
    options |= {"export_hf": "hf", "train_iters": 1, "global_batch_size": 2, "tensorboard": False}
    alone(train_in, folder, runs.config(checkpoint(), "train.jsonl", "sft", **options))
    return folder


def train_in(folder, cfg):
    with contextlib.chdir(folder):
        train(cfg)


def test_another_held_out_file_is_read_with_the_runs_renames_where_they_apply(renaming_run, tmp_path):
    def scored(example, **options):
        path = rows.write_jsonl(tmp_path / "new.jsonl", [{"question": "new", "answer": "red"} | example])
        with open_evaluation(eval_config(renaming_run / "hf", path, "sft", **options)) as (context, _, _):
            return context.preprocessor.chat.decode(context.data.valid.load(0)[0].responses[0].tolist())

    assert scored({}).startswith("red")
    assert scored({"solution": "blue", "weight": 2}, rename_columns="weight=").startswith("blue")
    assert scored({"solution": "blue", "steps": "green"}, rename_columns="steps=response").startswith("green")
    with pytest.raises(UserError, match="names the column steps, which no example has"):
        scored({}, rename_columns="steps=response")


def test_what_a_run_left_out_for_an_image_comes_back_if_images_may_be_shared(renaming_run):
    for model in ("run", "hf"):
        cfg = eval_config(renaming_run / model, renaming_run / "valid.jsonl", "sft")
        found, origin = held_out_by(cfg)
        assert len(found) == 3 and "0 by their prompt and 1 by an image" in origin
        cfg.dataset.valid_shares = "images"
        assert len(held_out_by(cfg)[0]) == 4


def test_another_file_at_the_runs_relative_path_is_refused(renaming_run, tmp_path):
    cfg = runs.config(renaming_run / "run", [], "sft")
    with contextlib.chdir(renaming_run):
        assert held_out_by(cfg)[0] == [f"valid.jsonl:{line}" for line in (2, 3, 4)]
    rows.write_jsonl(tmp_path / "valid.jsonl", [{"question": each, "solution": "blue"} for each in ("which 3", "new")])
    with contextlib.chdir(tmp_path), pytest.raises(UserError, match=r"valid\.jsonl, as found from .* lacks prompts"):
        held_out_by(cfg)


def test_earlier_training_data_is_checked_against_whatever_its_loss_and_length(checkpoint, tmp_path):
    questions = ("what", "where", "why")
    pairs = [{"question": each, "chosen": "red", "rejected": "blue"} for each in questions]
    chat = [rows.user("where"), rows.assistant("red"), rows.user("more " * 200), rows.assistant("red")]
    earlier = [{"question": "what", "answer": "red"}, {"messages": chat}, {"answer": "red"}]
    valid, data = rows.write_jsonl(tmp_path / "valid.jsonl", pairs), rows.write_jsonl(tmp_path / "sft.jsonl", earlier)
    cfg = eval_config(checkpoint(), valid, "dpo", data_path=data, reference_checkpoint=checkpoint(), seq_length=64)
    with pytest.raises(UserError, match=r"^\S*sft\.jsonl:3: the example has no prompt"):
        held_out_by(cfg)
    cfg.dataset.on_bad_row = "skip"
    found, origin = held_out_by(cfg)
    assert found == [f"{valid}:3"] and "--data-path, except for 1 bad examples" in origin


@pytest.mark.parametrize("options", [{"loss_types": ["mine.loss"]}, {"on_policy": True, "rewards": ["mine.reward=2"]}])
def test_an_export_cannot_name_a_function_to_import(options, tmp_path):
    record = RunRecord(tmp_path, {"loss": "1 grpo", "run": {"options": options}}, None)
    with pytest.raises(UserError, match="a function of your own"):
        with_run_options(Config(), record, has_recipe=False)


@pytest.mark.parametrize("release", [scenarios.V1, scenarios_v2.V2], ids=["835be89", "de7c3b7"])
def test_a_released_checkpoint_has_its_split_and_a_released_export_is_refused(release, tmp_path):
    with contextlib.chdir(scenarios_v2.copy_inputs(tmp_path)):
        found, origin = held_out_by(runs.config(release / "full", []))
        index = np.load(scenarios_v2.V2 / "full/iter_0000002/selection.npz")["valid"].item()  # the same in both
        assert found == [f"pairs.jsonl:{index + 1}"] and "the run's own split" in origin
        with pytest.raises(UserError, match="does not show which"):
            held_out_by(runs.config(scenarios_v2.V2 / "export", "pairs.jsonl", "sft", valid_fraction=0.2))


def test_an_adapter_is_scored_under_its_own_template_and_only_on_its_base(alone, checkpoint, data, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("red " + oracle.load_processor(checkpoint()).chat_template)
    lora = {"lora_rank": 2, "chat_template": template, "export_adapter": tmp_path / "peft", "train_iters": 1}
    alone(train, training(checkpoint(), data, tmp_path / "run", "sft", **lora))
    template.unlink()
    for name in ("run", "peft"):
        summary = alone(
            evaluate, eval_config(checkpoint(), data, "sft", lora_adapter=tmp_path / name), tmp_path / name[0]
        )
        assert_as_the_trainer(summary, tmp_path / "run")
        with pytest.raises(UserError, match=r"was not trained from .*, which has other weights"):
            held_out_by(eval_config(checkpoint(drift=0.1), data, "sft", lora_adapter=tmp_path / name))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_a_model_that_trained_quantized_is_scored_so(scheme, alone, checkpoint, tmp_path):
    """At a rate of 0, and with one batch of data, the run and `eval` calibrate fp8 alike."""
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (0, 0)))
    alone(train, training(checkpoint("qwen3"), data, tmp_path / "run", "sft", quantize=scheme, lr=0))
    summary = alone(evaluate, eval_config(tmp_path / "run", data, "sft"), tmp_path / "a")
    assert_as_the_trainer(summary, tmp_path / "run")
    flags = "--pretrained-checkpoint run --num-workers 1 model.quantize=null --output b"
    alone(printed_by, tmp_path, flags)
    assert abs(summary_of(tmp_path / "b")["metrics"]["loss"] - summary["metrics"]["loss"]) > 1e-4
