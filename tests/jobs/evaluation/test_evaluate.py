"""The eval command: its values are transformers' and the trainer's, it resumes, and it refuses what would mislead."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import scipy.stats
import torch
from safetensors.torch import load_file, save_file

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.data.readers.sources import DataSource
from megatron_mpo.evaluation import source_names
from megatron_mpo.files import locked
from megatron_mpo.jobs.evaluation.evaluate import evaluate, open_evaluation
from megatron_mpo.jobs.evaluation.summary import changed_options
from tests.support import oracle, rows
from tests.support.evaluating import assert_as_the_trainer, eval_config, lines_of, printed_by, summary_of, training
from tests.support.ranks import on_ranks

SIDES = ("chosen", "rejected")
GENERATING = {"rewards": ["tests.jobs.evaluation.test_evaluate:checksum"], "max_new_tokens": 4}


def checksum(text, row):
    return sum(text.encode()) % 97 / 10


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
    expected = scipy.stats.ttest_1samp(gains, 0).confidence_interval()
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
        ("--on-policy", r"a function of your own.* Give --rewards tests.jobs.evaluation.test_evaluate:checksum"),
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
