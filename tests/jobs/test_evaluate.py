"""The eval command: its values are transformers' and the trainer's, it resumes, and it refuses what would mislead."""

import contextlib
import io
import json
import math
import multiprocessing
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import scipy.stats
import torch
from safetensors.torch import load_file, save_file

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.config import Config
from megatron_mpo.data.readers.sources import DataSource
from megatron_mpo.evaluation import source_names
from megatron_mpo.files import locked
from megatron_mpo.jobs.evaluation import intervals
from megatron_mpo.jobs.evaluation.evaluate import evaluate, open_evaluation
from megatron_mpo.jobs.evaluation.run_options import with_run_options
from megatron_mpo.jobs.evaluation.summary import changed_options
from megatron_mpo.records import Trajectory
from megatron_mpo.training.run_record import RunRecord
from tests.release import scenarios, scenarios_v2
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks

SIDES = ("chosen", "rejected")
GENERATING = {"rewards": ["tests.jobs.test_evaluate:checksum"], "max_new_tokens": 4}


def checksum(text, row):
    return sum(text.encode()) % 97 / 10


def eval_config(model, data, recipe="mpo", **options):
    return runs.config(model, [], recipe, **{"valid_data_path": data, "global_batch_size": 2} | options)


def adopt(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def alone():
    """Calls a function in one process that all the tests share, since its first job takes far longer than the rest."""
    with multiprocessing.get_context("forkserver").Pool(1, adopt, [dict(os.environ)]) as pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(timeout=120)


def lines_of(output):
    return rows.read_jsonl(output / "examples.jsonl")


def row_of(line):
    return rows.read_jsonl(Path(line["file"]))[line["line"] - 1]


@torch.no_grad()
def margin(model, reference, processor, row):
    policy, frozen = (
        [float(oracle.token_logprobs(each, processor, row, side).double().sum()) for side in SIDES]
        for each in (model, reference)
    )
    return oracle.BETA * ((policy[0] - frozen[0]) - (policy[1] - frozen[1]))


def greedy_text(model, processor, row):
    inputs, start = oracle.encode(processor, row, "chosen")
    length = inputs["input_ids"].shape[1]
    prompt = {name: each[:, :start] if each.shape == (1, length) else each for name, each in inputs.items()}
    tokens = model.generate(**prompt, max_new_tokens=GENERATING["max_new_tokens"], do_sample=False)
    return processor.decode(tokens[0, start:], skip_special_tokens=True)


def assert_as_transformers(output, model, start, *, generates=False):
    reference, processor, lines = oracle.load_model(start), oracle.load_processor(start), lines_of(output)
    margins = [margin(model, reference, processor, row_of(line)) for line in lines]
    gap = max(abs(line["rewards/margins"] - value) for line, value in zip(lines, margins, strict=True))
    print(f"margins of up to {max(map(abs, margins)):.2f} differ from transformers' by {gap:.1e}")
    assert gap < 1e-5 and min(map(abs, margins)) > 1e-3
    for line in lines if generates else ():
        assert line["generated/text"] == greedy_text(model, processor, row_of(line))
        assert line["reference/generated/text"] == greedy_text(reference, processor, row_of(line))
    assert not generates or any(line["generated/text"] != line["reference/generated/text"] for line in lines)


def assert_as_the_trainer(summary, run, but="step"):
    ours = summary["metrics"] | {name: summary[name] for name in ("examples", "prompts") if name in summary}
    for name, source in summary["sources"].items() if len(summary["sources"]) > 1 else ():
        ours |= {f"sources/{name}/{key}": value for key, value in source["metrics"].items()}
    ours = {f"eval/{key}": value for key, value in ours.items() if not re.search("reference/|difference/", key)}
    theirs = {key: value for key, value in runs.evaluations_of(run)[-1].items() if not re.search(but, key)}
    assert ours == pytest.approx(theirs, rel=1e-6, abs=2e-6)
    gap = max(abs(ours[key] - value) / max(1, abs(value)) for key, value in theirs.items())
    print(f"{len(ours)} metrics differ from the trainer's by {gap:.1e}")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two sources. The second has two pairs of one prompt."""
    folder = tmp_path_factory.mktemp("pairs")
    charts, maps = rows.pairs(folder, (1, 0, 2)), rows.pairs(folder, (0, 1), seed=1)
    maps.append(maps[1] | {"rejected": [rows.assistant("the left is blue")]})
    return [rows.write_jsonl(folder / "charts.jsonl", charts), rows.write_jsonl(folder / "maps.jsonl", maps)]


def training(start, data, run, recipe="mpo", **options):
    fixed = {"train_iters": 2, "lr": 3e-3, "lr_warmup_iters": 0, "global_batch_size": 2, "tensorboard": False}
    return runs.config(start, data, recipe, valid_data_path=data, valid_shares="prompts", save=run, **fixed | options)


@pytest.fixture(scope="module")
def trained(alone, checkpoint, data, tmp_path_factory):
    """A folder with a run, its exports, and the evaluation of its checkpoint on one rank."""
    folder = tmp_path_factory.mktemp("trained")
    exports = {"export_hf": folder / "hf", "export_megatron": folder / "native"}
    run = training(checkpoint(), data, folder / "run", **exports, **GENERATING)
    cfg = eval_config(folder / "run", data, reference_checkpoint=checkpoint(), **GENERATING)
    alone(train, run)
    alone(evaluate, cfg, folder / "eval")
    return folder


def summary_of(output):
    return json.loads((output / "metrics.json").read_text())


def test_each_pair_is_scored_as_by_transformers_and_the_totals_are_the_trainers(trained, checkpoint, data):
    summary, lines = summary_of(trained / "eval"), lines_of(trained / "eval")
    assert [(line["file"], line["line"], line["source"]) for line in lines] == [
        (str(file), line, file.stem) for file in data for line in (1, 2, 3)
    ]
    assert_as_transformers(trained / "eval", oracle.load_model(trained / "hf"), checkpoint(), generates=True)
    assert_as_the_trainer(summary, trained / "run")

    assert (summary["format_version"], summary["examples"], summary["prompts"]) == (1, 6, 5)
    for name, own, prompts in (("charts", lines[:3], 3), ("maps", lines[3:], 2)):
        source = summary["sources"][name]
        assert source["metrics"]["rewards/margins"] == pytest.approx(sum(each["rewards/margins"] for each in own) / 3)
        rewards = [checksum(each["generated/text"], {}) for each in own[:prompts]]
        assert source["metrics"]["generated/reward"] == pytest.approx(sum(rewards) / prompts)
    gains = [
        checksum(each["generated/text"], {}) - checksum(each["reference/generated/text"], {}) for each in lines[:5]
    ]
    expected = scipy.stats.norm.interval(0.95, sum(gains) / 5, scipy.stats.sem(gains))
    assert summary["intervals"]["difference/generated/reward"] == pytest.approx(expected)


def test_the_same_holds_under_tensor_and_pipeline_parallelism(trained, checkpoint, data, tmp_path):
    cfg = eval_config(trained / "run", data, tp=2, pp=2, reference_checkpoint=checkpoint())
    assert on_ranks(4, evaluate, cfg, tmp_path) == [summary_of(tmp_path)] * 4
    assert_as_transformers(tmp_path, oracle.load_model(trained / "hf"), checkpoint())
    assert_as_the_trainer(summary_of(tmp_path), trained / "run", but="step|generated/|prompts")


def test_a_native_checkpoint_is_scored_against_cached_scores(alone, trained, checkpoint, data, tmp_path):
    options = {"reference_checkpoint": checkpoint(), "reference": "cache", "hf_model": checkpoint()}
    alone(evaluate, eval_config(trained / "native", data, "dpo", **options, **GENERATING), tmp_path)
    assert_as_transformers(tmp_path, oracle.load_model(trained / "hf"), checkpoint(), generates=True)


def test_an_adapter_is_compared_with_its_base(alone, checkpoint, data, tmp_path):
    lora = {"lora_rank": 2, "modules_to_save": ["lm_head"], "export_adapter": tmp_path / "peft", "lr": 1e-2}
    alone(train, training(checkpoint(), data, tmp_path / "run", **lora))
    of_run = alone(evaluate, eval_config(checkpoint(), data, lora_adapter=tmp_path / "run"), tmp_path / "a")
    alone(evaluate, eval_config(checkpoint(), data, lora_adapter=tmp_path / "peft", **GENERATING), tmp_path / "b")
    assert_as_the_trainer(of_run, tmp_path / "run")
    adapted = peft.PeftModel.from_pretrained(oracle.load_model(checkpoint()), tmp_path / "peft")
    assert_as_transformers(tmp_path / "a", adapted, checkpoint())
    assert_as_transformers(tmp_path / "b", adapted, checkpoint(), generates=True)


def examples_for(recipe, folder):
    pairs = rows.pairs(folder, (0, 0, 0))
    if recipe == "kto":
        return [
            {"prompt": each["prompt"], "completion": each["chosen"], "label": n < 2} for n, each in enumerate(pairs)
        ]
    if recipe == "grpo":
        sampled = [{"text": "", "token_ids": [5, 6 + len(word)], "logprobs": [-5.5, -6.0]} for word in rows.WORDS[:3]]
        groups = ([each | {"reward": (each["token_ids"][1] - 6) * n} for each in sampled] for n in range(3))
        return [{"prompt": each["prompt"], "rollouts": group} for each, group in zip(pairs, groups, strict=True)]
    return pairs


@pytest.mark.parametrize(
    ("recipe", "frozen", "options"),
    [
        ("sft", None, {"calculate_per_token_loss": True}),
        ("kto", "reference_checkpoint", {"loss_types": ["apo_zero_unpaired"]}),
        ("grpo", "reference_checkpoint", {"micro_batch_size": 1}),
        ("distill", "teacher_checkpoint", {}),
    ],
)
def test_every_kind_of_loss_has_the_trainers_totals(recipe, frozen, options, alone, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "data.jsonl", examples_for(recipe, tmp_path))
    options = options | ({frozen: checkpoint("qwen3")} if frozen else {})
    run = training(checkpoint("qwen3", drift=0.1), data, tmp_path / "run", recipe, train_iters=1, **options)
    alone(train, run)
    summary = alone(evaluate, eval_config(tmp_path / "run", data, recipe, **options), tmp_path / "all")
    cfg = eval_config(tmp_path / "run", data, recipe, **options, global_batch_size=1, eval_iters=1)
    first = alone(evaluate, cfg, tmp_path / "first")
    assert_as_the_trainer(summary, tmp_path / "run")
    line = lines_of(tmp_path / "all")[0]
    assert summary["examples"] == 3 and first["examples"] == 1
    assert {key: line.get(key, 0) for key in first["metrics"]} == pytest.approx(first["metrics"], rel=1e-5, abs=2e-6)
    assert "rewards/rejected" not in line  # a desirable response has none


def stopping(cfg, output, stop):
    """The batches of each kind that a job finishes before `stop`, which is a kind and a count, interrupts it."""
    from megatron_mpo.engine.megatron import MegatronEngine
    from megatron_mpo.rollout.local import TransformersGenerator

    done = []

    def counting(kind, owner, name):
        def counted(*arguments, function=getattr(owner, name), **options):  # noqa: B008
            if (kind, done.count(kind)) == stop:
                raise KeyboardInterrupt
            done.append(kind)
            return function(*arguments, **options)

        return mock.patch.object(owner, name, counted)

    with (
        counting("score", MegatronEngine, "forward"),
        counting("generate", TransformersGenerator, "attempt"),
        contextlib.suppress(KeyboardInterrupt),
    ):
        evaluate(cfg, output)
    return done


def test_a_stopped_job_resumes_and_neither_loses_nor_repeats_work(alone, trained, checkpoint, data, tmp_path):
    """There are three batches to score, and two to generate with each model."""
    cfg = eval_config(trained / "run", data, reference_checkpoint=checkpoint(), concurrency=3, **GENERATING)
    for stop, expected in ((("score", 2), ["score"] * 2), (("generate", 3), ["score", *["generate"] * 3])):
        assert alone(stopping, cfg, tmp_path, stop) == expected and not (tmp_path / "metrics.json").exists()
        with (tmp_path / "journal.jsonl").open("a") as journal:
            journal.write('{"eval": {"format_ver')
    assert alone(stopping, cfg, tmp_path, None) == ["generate"]
    for name in ("examples.jsonl", "metrics.json"):
        assert (tmp_path / name).read_text() == (trained / "eval" / name).read_text()


def losing_an_image(cfg, output, image):
    """Evaluate, with `image` gone from the time that the examples have been checked."""
    from megatron_mpo.jobs.evaluation import evaluate as job

    run, away = job._run_passes, image.with_suffix(".away")
    with mock.patch.object(job, "_run_passes", lambda *arguments: (image.rename(away), run(*arguments))):
        summary = evaluate(cfg, output)
    away.rename(image)
    return summary


def test_an_example_whose_image_went_bad_is_listed_and_scored_once_it_is_back(alone, checkpoint, tmp_path):
    pairs, skipped = rows.pairs(tmp_path, (0, 1, 0)), tmp_path / "out/skipped_rows.jsonl"
    cfg = eval_config(checkpoint(), rows.write_jsonl(tmp_path / "pairs.jsonl", pairs), "sft", on_bad_row="skip")
    without = alone(losing_an_image, cfg, skipped.parent, Path(pairs[1]["images"][0]))
    assert (without["examples"], without["skipped"], [each["line"] for each in rows.read_jsonl(skipped)]) == (2, 1, [2])
    whole = alone(evaluate, cfg, skipped.parent)
    assert (whole["examples"], whole["skipped"]) == (3, 0) and not skipped.exists()


def test_a_folder_that_was_begun_otherwise_is_refused_and_left_as_it_is(trained, checkpoint, data, tmp_path):
    output = shutil.copytree(trained / "eval", tmp_path / "eval")
    relabelled = [rows.write_jsonl(tmp_path / "charts.jsonl", [r | {"answer": 1} for r in rows.read_jsonl(data[0])])]
    same = {"model": trained / "run", "data": data, "reference_checkpoint": checkpoint(), **GENERATING}
    for change, message in (
        ({"beta": 0.2}, "started with --beta 0.1, not 0.2"),
        ({"model": checkpoint(drift=0.1)}, "started with the weights of --pretrained-checkpoint"),
        ({"data": [*relabelled, data[1]], "valid_shares": "prompts"}, "started with the examples"),
    ):
        with pytest.raises(UserError, match=message):
            evaluate(eval_config(**same | change), output)
    assert {file.name: file.read_bytes() for file in output.iterdir()} == {
        file.name: file.read_bytes() for file in (trained / "eval").iterdir()
    }
    with pytest.raises(UserError, match="is not empty, and holds no evaluation"):
        evaluate(eval_config(**same), trained / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--valid-shares nothing", r"All 3 held-out examples overlap with the training data"),
        ("--on-policy", r"a function of your own.* Give --rewards tests.jobs.test_evaluate:checksum"),
        ("--recipe sft --lr 1e-3 --save a", "(?s)--lr would have no effect, because only training reads it.*--save"),
        ("--recipe sft --reference-checkpoint .", r"the loss \(1 sft\) has no reference"),
        ("--recipe sft --load a", "eval takes a run's checkpoint as --pretrained-checkpoint"),
        ("--recipe sft --lora-rank 2", "there is no --lora-adapter"),
        ("--recipe sft --temperature 1", "eval generates only with --rewards"),
        ("--recipe sft --rewards answer", r"charts.jsonl:1: the answer reward needs the column answer"),
        ("--recipe dflash", r"eval cannot score a draft's loss \(1 draft_ce\)"),
    ],
)
def test_what_would_mislead_is_refused_before_anything_is_written(flags, message, trained, data, tmp_path):
    line = f"eval --pretrained-checkpoint {trained / 'run'} --valid-data-path {data[0]} --output {tmp_path / 'out'}"
    with pytest.raises(SystemExit, match=message):
        shares = [] if "--valid-shares" in flags else ["--valid-shares", "prompts"]
        main([*line.split(), "--num-workers", "1", *shares, *flags.split()])
    assert not (tmp_path / "out").exists()


def test_options_that_differ_from_the_runs_hold_and_are_named(trained, checkpoint, data):
    changed = {"reference_checkpoint": checkpoint(), "beta": 0.5, "max_pixels": 4096}
    for model in ("run", "hf"):
        with open_evaluation(eval_config(trained / model, data, **changed)) as (context, record, _):
            found = list(changed_options(context, record))
        assert found == ["--beta 0.5 (the run's: 0.1)", "--max-pixels 4096 (the run's: 1310720)"]


def test_a_model_that_differs_in_one_row_or_in_its_config_does_not_get_anothers_results(alone, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (0,)))
    alone(evaluate, eval_config(checkpoint("qwen3"), data, "sft"), tmp_path / "out")
    row, rope = (shutil.copytree(checkpoint("qwen3"), tmp_path / name) for name in ("row", "rope"))
    tensors = load_file(file := next(row.glob("*.safetensors")))
    max(tensors.values(), key=torch.numel)[-1] += 1
    save_file(tensors, file, {"format": "pt"})
    (rope / "config.json").write_text(
        json.dumps(json.loads((rope / "config.json").read_text()) | {"rms_norm_eps": 0.1})
    )
    for model in (row, rope):
        with pytest.raises(UserError, match="started with the weights of --pretrained-checkpoint"):
            evaluate(eval_config(model, data, "sft"), tmp_path / "out")


def test_a_folder_that_another_job_is_writing_is_refused(alone, checkpoint, data, tmp_path):
    with locked(tmp_path, in_place=True), pytest.raises(UserError, match="Another job is writing"):
        alone(evaluate, eval_config(checkpoint(), data, "sft"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_chats_that_only_begin_alike_each_get_a_response(templated, tmp_path):
    """The template drops earlier reasoning, so each chat is a tree whose root is the first question."""
    first, answer = rows.user("which shape"), rows.assistant("<think>\nit is round\n</think>\n\nred")
    chats = [{"messages": [first, answer, rows.user(question), answer]} for question in ("where", "what", "what")]
    cfg = eval_config(templated("qwen3"), rows.write_jsonl(tmp_path / "chats.jsonl", chats), "sft")
    with open_evaluation(cfg) as (context, _, _):
        assert len(set(context.data.catalog.summaries["prompt_key"])) == 1 and context.held_out.prompts == [0, 1]


def printed_by(directory, arguments):
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["eval", *arguments.split()])
    return printed.getvalue()


def test_a_meta_files_entries_are_sources_and_the_config_works_from_elsewhere(alone, checkpoint, data, tmp_path):
    charts, maps = map(rows.read_jsonl, data)
    rows.write_jsonl(tmp_path / "1.jsonl", [{"prompt": "no responses"}, *charts])
    rows.write_jsonl(tmp_path / "2.jsonl", maps[:1])
    meta = {"charts": {"annotation": "1.jsonl"}, "maps": {"annotation": "2.jsonl", "repeat_time": 3}}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    flags = f"--pretrained-checkpoint {checkpoint()} --reference-checkpoint {checkpoint()} --num-workers 1"
    flags += " --valid-data-path meta.json --on-bad-row skip --output a"
    assert "--reference-checkpoint has the model's own weights" in alone(printed_by, tmp_path, flags)
    alone(printed_by, data[0].parent, f"--config {tmp_path}/a/run_config.yaml --output {tmp_path}/b")

    summary, lines = summary_of(tmp_path / "a"), lines_of(tmp_path / "a")
    assert lines == lines_of(tmp_path / "b")
    assert [(each["source"], each["line"], each.get("repeats")) for each in lines] == [
        *(("charts", line, None) for line in (2, 3, 4)),
        ("maps", 1, 3),
    ]
    total = sum(each["logps/chosen"] * each.get("repeats", 1) for each in lines)
    assert summary["metrics"]["logps/chosen"] == pytest.approx(total / 6)
    assert (summary["examples"], summary["skipped"], summary["metrics"]["rewards/margins"]) == (4, 1, 0)
    assert [(each["file"], each["line"]) for each in rows.read_jsonl(tmp_path / "a/skipped_rows.jsonl")] == [
        ("1.jsonl", 1)
    ]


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
    alone(printed_by, tmp_path, f"--pretrained-checkpoint {split_run}/run --num-workers 1 --output run")
    flags = f"--pretrained-checkpoint {split_run}/hf --reference-checkpoint {checkpoint()} --num-workers 1"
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


def with_these_answers(cfg, output, *texts):
    """A tiny model answers nothing rightly, so its responses are read as `texts`, one after another."""
    from megatron_mpo.rollout.local import TransformersGenerator

    rollouts = [Trajectory(text=f"Final answer: {each}", token_ids=np.array([5])) for each in texts]
    with mock.patch.object(TransformersGenerator, "_trajectory", side_effect=rollouts):
        return evaluate(cfg, output)


def test_accuracy_on_prompts_alone_has_intervals(alone, checkpoint, tmp_path):
    prompts = [{"prompt": [rows.user(f"which is {word}")], "answer": "A"} for word in rows.WORDS[:8]]
    data, frozen = rows.write_jsonl(tmp_path / "prompts.jsonl", prompts), {"reference_checkpoint": checkpoint("qwen3")}
    cfg = eval_config(checkpoint("qwen3", drift=0.1), data, "grpo_online", max_new_tokens=1, **frozen)
    summary = alone(with_these_answers, cfg, tmp_path / "out", *"AAAAAABB", *"AABBBBAB")
    keys = [f"{prefix}generated/accuracy" for prefix in ("", "reference/", "difference/")]
    assert [summary["metrics"][key] for key in keys] == [6 / 8, 3 / 8, 3 / 8] and "loss" not in summary["metrics"]
    assert [line[keys[2]] for line in lines_of(tmp_path / "out")] == [0, 0, 1, 1, 1, 1, -1, 0]
    for key, right in zip(keys, (6, 3), strict=False):
        assert summary["intervals"][key] == pytest.approx(
            scipy.stats.binomtest(right, 8).proportion_ci(method="wilson")
        )
    # Wald's interval, with half a prompt added to each cell of the table.
    gained, lost, error = 4.5 / 10, 1.5 / 10, math.sqrt((0.45 + 0.15 - (0.45 - 0.15) ** 2) / 10)
    assert summary["intervals"][keys[2]] == pytest.approx(scipy.stats.norm.interval(0.95, gained - lost, error))


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 20), (20, 20), (412, 600)])
def test_the_interval_of_an_accuracy_is_scipys(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert intervals.of_accuracy([1] * right + [0] * (count - right)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("count", "gain", "loss"), [(30, 0.1, 0.1), (50, 0.3, 0.05), (100, 0.02, 0.01)])
def test_the_interval_of_a_difference_holds_the_true_one_95_times_in_100(count, gain, loss):
    tables = [(won, lost, count - won - lost) for won in range(count + 1) for lost in range(count + 1 - won)]
    bounds = (intervals.of_accuracy_difference([1] * won + [-1] * lost + [0] * same) for won, lost, same in tables)
    chances = scipy.stats.multinomial.pmf(tables, count, [gain, loss, 1 - gain - loss])
    coverage = sum(chance for chance, (low, high) in zip(chances, bounds, strict=True) if low <= gain - loss <= high)
    print(f"coverage {coverage:.3f}")
    assert 0.94 < coverage < 0.99


def test_sources_get_short_names_that_differ():
    names = {
        "data/valid.jsonl.gz": "valid",
        "/a/math/test.parquet": "math_test",
        "/a/ocr/test.parquet": "ocr_test",
        "charts/*.jsonl": "charts",
        "geo170k_v1.2": "geo170k_v1.2",
        "org/set:test": "set_test",
        "x y.csv": "x_y",
        "x_y.csv": "x_y_2",
    }
    assert source_names([DataSource(name, ()) for name in names]) == list(names.values())
