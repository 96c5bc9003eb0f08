"""The eval command: its values are transformers' and the trainer's, it resumes, and it refuses what would mislead."""

import json
import math
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
import scipy.stats
import torch

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.data.readers.sources import DataSource
from megatron_mpo.jobs import intervals
from megatron_mpo.jobs.evaluate import evaluate
from megatron_mpo.training.held_out_set import source_names
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks

SIDES = ("chosen", "rejected")
GENERATING = {"rewards": ["tests.jobs.test_evaluate:checksum"], "max_new_tokens": 4}


def checksum(text, row):
    return sum(text.encode()) % 97 / 10


def eval_config(model, data, recipe="mpo", **options):
    return runs.config(model, [], recipe, **{"valid_data_path": data, "global_batch_size": 2} | options)


def in_turn(*calls):
    return [function(*arguments) for function, *arguments in calls]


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


def assert_as_the_trainer(summary, run):
    ours = summary["metrics"].copy()
    for name, source in summary["sources"].items() if len(summary["sources"]) > 1 else ():
        ours |= {f"sources/{name}/{key}": value for key, value in source["metrics"].items()}
    ours = {f"eval/{key}": value for key, value in ours.items() if not re.search("reference/|difference/", key)}
    theirs = {key: value for key, value in runs.evaluations_of(run)[-1].items() if key != "eval/step"}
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
    return runs.config(start, data, recipe, valid_data_path=data, save=run, **fixed | options)


@pytest.fixture(scope="module")
def trained(checkpoint, data, tmp_path_factory):
    """A folder with a run, its exports, and the evaluation of its checkpoint on one rank."""
    folder = tmp_path_factory.mktemp("trained")
    exports = {"export_hf": folder / "hf", "export_megatron": folder / "native"}
    on_ranks(1, train, training(checkpoint(), data, folder / "run", **exports, **GENERATING))
    cfg = eval_config(folder / "run", data, reference_checkpoint=checkpoint(), **GENERATING)
    on_ranks(1, evaluate, cfg, folder / "eval")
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


def test_the_layout_changes_nothing(trained, checkpoint, data, tmp_path):
    layout = {"tp": 2, "pp": 2, "reference_checkpoint": checkpoint()}
    on_every_rank = on_ranks(4, evaluate, eval_config(trained / "run", data, **layout, **GENERATING), tmp_path)
    assert on_every_rank == [summary_of(tmp_path)] * 4
    assert_as_transformers(tmp_path, oracle.load_model(trained / "hf"), checkpoint(), generates=True)
    assert_as_the_trainer(on_every_rank[0], trained / "run")


def test_a_native_checkpoint_is_scored_on_data_ranks_against_cached_scores(trained, checkpoint, data, tmp_path):
    options = {"reference_checkpoint": checkpoint(), "reference": "cache", "hf_model": checkpoint()}
    on_ranks(2, evaluate, eval_config(trained / "native", data, "dpo", **options, **GENERATING), tmp_path)
    assert_as_transformers(tmp_path, oracle.load_model(trained / "hf"), checkpoint(), generates=True)


def test_an_adapter_is_compared_with_its_base(checkpoint, data, tmp_path):
    lora = {"lora_rank": 2, "modules_to_save": ["lm_head"], "export_adapter": tmp_path / "peft", "lr": 1e-2}
    _, of_run, _ = on_ranks(
        1,
        in_turn,
        (train, training(checkpoint(), data, tmp_path / "run", **lora)),
        (evaluate, eval_config(checkpoint(), data, lora_adapter=tmp_path / "run"), tmp_path / "a"),
        (evaluate, eval_config(checkpoint(), data, lora_adapter=tmp_path / "peft", **GENERATING), tmp_path / "b"),
    )[0]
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
        groups = ([{"text": f"the {word}", "reward": len(word) * n} for word in rows.WORDS[:3]] for n in range(3))
        return [{"prompt": each["prompt"], "rollouts": group} for each, group in zip(pairs, groups, strict=True)]
    return pairs


@pytest.mark.parametrize(
    ("recipe", "frozen", "options"),
    [
        ("sft", None, {"calculate_per_token_loss": True}),
        ("kto", "reference_checkpoint", {}),
        ("grpo", "reference_checkpoint", {"micro_batch_size": 1}),
        ("distill", "teacher_checkpoint", {}),
    ],
)
def test_every_kind_of_loss_has_the_trainers_totals(recipe, frozen, options, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "data.jsonl", examples_for(recipe, tmp_path))
    options = options | ({frozen: checkpoint("qwen3")} if frozen else {})
    run = training(checkpoint("qwen3", drift=0.1), data, tmp_path / "run", recipe, train_iters=1, **options)
    cfg = eval_config(tmp_path / "run", data, recipe, **options)
    alone = eval_config(tmp_path / "run", data, recipe, **options, global_batch_size=1, eval_iters=1)
    calls = (train, run), (evaluate, cfg, tmp_path / "all"), (evaluate, alone, tmp_path / "first")
    _, summary, first = on_ranks(1, in_turn, *calls)[0]
    assert_as_the_trainer(summary, tmp_path / "run")
    line = lines_of(tmp_path / "all")[0]
    assert summary["examples"] == 3 and first["examples"] == 1
    assert {key: line.get(key, 0) for key in first["metrics"]} == pytest.approx(first["metrics"], rel=1e-5, abs=2e-6)
    assert "rewards/rejected" not in line  # a desirable response has none


def stopped_twice(cfg, output):
    """On a rank: stop in the third batch, then in the reference's second, then finish. Returns the work of each go."""
    from megatron_mpo.generation.local import TransformersGenerator
    from megatron_mpo.training.tasks.task import Task

    goes = []

    def counting(kind, function):
        def counted(*arguments, **options):
            if (kind, goes[-1].count(kind)) == stop:
                raise KeyboardInterrupt
            goes[-1].append(kind)
            return function(*arguments, **options)

        return counted

    Task.forward_backward = counting("score", Task.forward_backward)
    TransformersGenerator.attempt = counting("generate", TransformersGenerator.attempt)
    for stop in (("score", 2), ("generate", 3)):  # noqa: B007
        goes.append([])
        with pytest.raises(KeyboardInterrupt):
            evaluate(cfg, output)
        assert not (output / "metrics.json").exists()
        with (output / "journal.jsonl").open("a") as journal:
            journal.write('{"eval": {"format_ver')
    stop = None
    goes.append([])
    evaluate(cfg, output)
    return goes


def test_a_stopped_job_resumes_and_neither_loses_nor_repeats_work(trained, checkpoint, data, tmp_path):
    cfg = eval_config(trained / "run", data, reference_checkpoint=checkpoint(), concurrency=3, **GENERATING)
    assert on_ranks(1, stopped_twice, cfg, tmp_path) == [[["score"] * 2, ["score", *["generate"] * 3], ["generate"]]]
    for name in ("examples.jsonl", "metrics.json"):
        assert (tmp_path / name).read_text() == (trained / "eval" / name).read_text()


def test_a_folder_that_was_begun_otherwise_is_refused_and_left_as_it_is(trained, checkpoint, data, tmp_path):
    output = shutil.copytree(trained / "eval", tmp_path / "eval")
    relabelled = [rows.write_jsonl(tmp_path / "charts.jsonl", [r | {"answer": 1} for r in rows.read_jsonl(data[0])])]
    same = {"model": trained / "run", "data": data, "reference_checkpoint": checkpoint(), **GENERATING}
    for change, message in (
        ({"beta": 0.2}, "begun with --beta 0.1, not 0.2"),
        ({"model": checkpoint(drift=0.1)}, "begun with the weights of --pretrained-checkpoint"),
        ({"data": [*relabelled, data[1]]}, "begun with the examples"),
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
        ("", r"Give --reference-checkpoint. The run that saved \S+iter_0000002 used \S+qwen3_vl"),
        ("--recipe sft --lr 1e-3 --save a", "(?s)--lr would have no effect, because only training reads it.*--save"),
        ("--recipe sft --reference-checkpoint .", r"the loss \(1 sft\) has no reference"),
        ("--recipe sft --lora-rank 2", "there is no --lora-adapter"),
        ("--recipe sft --temperature 1", "eval generates only with --rewards"),
        ("--recipe sft --rewards answer", r"charts.jsonl:1: the answer reward needs the column answer"),
        ("--recipe dflash", r"eval cannot score a draft's loss \(1 draft_ce\)"),
    ],
)
def test_what_would_mislead_is_refused_before_anything_is_written(flags, message, trained, data, tmp_path):
    line = f"eval --pretrained-checkpoint {trained / 'run'} --valid-data-path {data[0]} --output {tmp_path / 'out'}"
    with pytest.raises(SystemExit, match=message):
        main([*line.split(), "--num-workers", "1", *flags.split()])
    assert not (tmp_path / "out").exists()


def from_two_directories(first, arguments, second):
    os.chdir(first)
    main(["eval", *arguments, "--output", "a"])
    os.chdir(second)
    main(["eval", "--config", str(first / "a/run_config.yaml"), "--output", str(first / "b")])


def test_a_meta_files_entries_are_sources_and_the_config_works_from_elsewhere(checkpoint, data, tmp_path, capsys):
    charts, maps = map(rows.read_jsonl, data)
    rows.write_jsonl(tmp_path / "1.jsonl", [{"prompt": "no responses"}, *charts])
    rows.write_jsonl(tmp_path / "2.jsonl", maps[:1])
    meta = {"charts": {"annotation": "1.jsonl"}, "maps": {"annotation": "2.jsonl", "repeat_time": 3}}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    flags = f"--pretrained-checkpoint {checkpoint()} --reference-checkpoint {checkpoint()} --num-workers 1"
    flags += " --valid-data-path meta.json --on-bad-row skip"
    on_ranks(1, from_two_directories, tmp_path, flags.split(), data[0].parent)
    assert "--reference-checkpoint has the model's own weights" in capsys.readouterr().out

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


def test_a_runs_held_out_fraction_has_the_training_sources(checkpoint, data, tmp_path):
    held = {"valid_fraction": 0.8, "global_batch_size": 2}
    run = runs.config(checkpoint(), data, "sft", train_iters=1, save=tmp_path / "run", tensorboard=False, **held)
    cfg = runs.config(tmp_path / "run", data, "sft", **held)
    _, summary = on_ranks(1, in_turn, (train, run), (evaluate, cfg, tmp_path / "eval"))[0]
    assert list(summary["sources"]) == ["charts", "maps"] and summary["examples"] < 6
    assert_as_the_trainer(summary, tmp_path / "run")


def with_these_answers(cfg, output, *texts):
    """On a rank: a tiny model answers nothing rightly, so its tokens are read as `texts`, one after another."""
    from megatron_mpo.generation.local import TransformersGenerator

    remaining = iter(texts)
    TransformersGenerator.decode = lambda *_: f"Final answer: {next(remaining)}"
    return evaluate(cfg, output)


def test_accuracy_on_prompts_alone_has_intervals(checkpoint, tmp_path):
    prompts = [{"prompt": [rows.user(f"which is {word}")], "answer": "A"} for word in rows.WORDS[:8]]
    data, frozen = rows.write_jsonl(tmp_path / "prompts.jsonl", prompts), {"reference_checkpoint": checkpoint("qwen3")}
    cfg = eval_config(checkpoint("qwen3", drift=0.1), data, "grpo_online", max_new_tokens=1, **frozen)
    (summary,) = on_ranks(1, with_these_answers, cfg, tmp_path / "out", *"AAAAAABB", *"AABBBBAB")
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
