"""--preprocess, and the public benchmarks in the columns that they are published with."""

import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from megatron_mpo import train
from megatron_mpo.cli import main
from megatron_mpo.data.readers.mapping import of_benchmark
from megatron_mpo.jobs.evaluation.evaluate import open_evaluation
from megatron_mpo.rollout.rewards.answers import answer_reward
from tests.support import rows, runs
from tests.support.ranks import on_ranks

MAPPER = 'def flat(row):\n    return {"question": row["q"], "chosen": row["a"]["good"] + "%s", "rejected": "no"}\n'


def checked(checkpoint, data, *flags):
    main(["check-data", "--pretrained-checkpoint", *map(str, (checkpoint(), "--data-path", data, *flags))])


@pytest.mark.parametrize("workers", [1, 2])
def test_rows_are_mapped_and_an_edit_of_the_function_is_a_miss(workers, checkpoint, tmp_path, capsys):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"q": "what", "a": {"good": "red"}}])
    for ending in ("!", "?"):
        (tmp_path / "mine.py").write_text(MAPPER % ending)
        checked(checkpoint, data, "--preprocess", f"{tmp_path}/mine.py:flat", "--num-workers", workers)
        assert f"[[red{ending}<|im_end|>" in capsys.readouterr().out


@pytest.mark.parametrize("table", ["frage;gut;;\nwhat;red, or blue;;\n", 'gut\n"red, or blue"\n'])
def test_a_table_needs_no_known_header(table, checkpoint, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(table)
    (tmp_path / "mine.py").write_text('f = lambda row: {"question": "what", "chosen": row["gut"], "rejected": "a"}')
    checked(checkpoint, tmp_path / "a.csv", "--preprocess", f"{tmp_path}/mine.py:f")
    assert "[[red, or blue<|im_end|>" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (MAPPER % "", r"a.jsonl:1: --preprocess failed: KeyError: 'a' \(.*mine.py:2\)"),
        ("def flat(row): pass", "must return a dict, and returned None"),
        ("", "mine.py:flat cannot be imported"),
    ],
)
def test_a_fault_names_the_row_and_the_line_of_code(code, message, checkpoint, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(code)
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"q": "what"}])
    with pytest.raises(SystemExit) as error:
        checked(checkpoint, data, "--preprocess", f"{tmp_path}/mine.py:flat")
    assert re.search(message, f"{capsys.readouterr().out} {error.value}")


def test_rewards_and_rollouts_get_the_mapped_row(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"q": {"text": "what"}, "n": 3}])
    code = 'f = lambda row: {"question": row["q"]["text"], "worth": row["n"]}\npay = lambda text, row: row["worth"]'
    (mine := tmp_path / "mine.py").write_text(code)
    flags = ["--pretrained-checkpoint", checkpoint(), "--data-path", data, "--preprocess", f"{mine}:f", "-n", 1]
    flags += ["--rewards", f"{mine}:pay", "--max-new-tokens", 2, "--output", tmp_path / "out.jsonl"]
    on_ranks(1, main, ["sample-rollouts", *map(str, flags)])
    (line,) = rows.read_jsonl(tmp_path / "out.jsonl")
    assert (line["question"], line["rollouts"][0]["reward"]) == ("what", 3)


def picture(side):
    Image.new("RGB", (side, side)).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "1.png"}


MMMU = {"id": "validation_Art_1", "question": "Is <image 2> like <image 2>?", "options": "['<image 1>', \"it's not\"]"}
MMMU |= {"explanation": "", **{f"image_{n}": picture(32 * n) if n < 4 else None for n in range(1, 8)}, "answer": "B"}
MMMU |= {"img_type": "['Paintings']", "topic_difficulty": "Easy", "question_type": "multiple-choice", "subfield": "Art"}
MATH_VISTA = {
    "pid": "1",
    "question": "How far?",
    "image": "images/1.jpg",
    "decoded_image": picture(32),
    "choices": None,
}
MATH_VISTA |= {"unit": "m", "precision": 1.0, "answer": "1.2", "question_type": "free_form", "answer_type": "float"}
MATH_VISTA |= {"metadata": {"split": "testmini"}, "query": "Hint: Give one decimal place.\nQuestion: How far?"}
CHART_QA = {"image": picture(32), "query": "How many?", "label": ["1,200"], "human_or_machine": 0}
PUBLISHED = {
    "mmmu": MMMU,
    "mathvista": MATH_VISTA,
    "choices": MATH_VISTA | {"choices": ["3", "5"], "answer": "5", "precision": None, "query": "Which?\n(A) 3\n(B) 5"},
    "chartqa": CHART_QA,
    "lmms": {"type": "human_test", "question": "How many?", "answer": "14", "image": picture(32)},
}


def test_eval_reads_each_benchmark_as_it_is_published(checkpoint, tmp_path):
    for name, row in PUBLISHED.items():
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"{name}.parquet")
    flags = ["--pretrained-checkpoint", checkpoint(), "--valid-data-path", *tmp_path.glob("*.parquet"), "--on-policy"]
    flags += ["--rewards", "answer", "--max-new-tokens", 2, "--output", tmp_path / "eval"]
    on_ranks(1, main, ["eval", *map(str, flags)])
    summary = json.loads((tmp_path / "eval/metrics.json").read_text())
    assert {name: each["prompts"] for name, each in summary["sources"].items()} == dict.fromkeys(PUBLISHED, 1)


def test_a_runs_renames_do_not_turn_a_benchmarks_reader_off(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"query": "what", "solution": "red"}])
    options = {"rename_columns": ["query=question", "solution=answer"], "train_iters": 1, "global_batch_size": 1}
    on_ranks(1, train, runs.config(checkpoint(), data, "sft", export_hf=tmp_path / "hf", **options))
    pq.write_table(pa.Table.from_pylist([CHART_QA]), benchmark := tmp_path / "chartqa.parquet")
    cfg = runs.config(tmp_path / "hf", [], "grpo_online", valid_data_path=benchmark, rewards="answer", max_new_tokens=2)
    (row,) = on_ranks(1, _first_row, cfg)
    assert (row["answer"], row["answer_rel_tol"]) == ("1,200", 0.05)


def _first_row(cfg):
    with open_evaluation(cfg) as (context, _, _):
        return json.loads(context.data.catalog.original(0).content)


def test_columns_that_were_added_to_a_benchmark_are_read():
    assert of_benchmark(PUBLISHED["lmms"] | {"chosen": "good", "rejected": "bad"}) is None
    assert of_benchmark(CHART_QA | {"system": "Be brief."}) == of_benchmark(CHART_QA) | {"system": "Be brief."}


@pytest.mark.parametrize("again", ["other.py:flat", None])
def test_an_output_is_not_continued_under_another_mapping(again, checkpoint, tmp_path):
    def sample(function):
        words = ["--pretrained-checkpoint", checkpoint(), "--data-path", data, "--output", tmp_path / "out.jsonl"]
        words += ["-n", 1, "--max-new-tokens", 1, *(["--preprocess", tmp_path / function] if function else [])]
        main(["sample-rollouts", *map(str, words)])

    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "why", "q": "what", "a": {"good": "red"}}])
    for name, ending in (("mine.py", "!"), ("other.py", "?")):
        (tmp_path / name).write_text(MAPPER % ending)
    sample("mine.py:flat")
    sample("mine.py:flat")
    with pytest.raises(SystemExit, match="preprocess"):
        sample(again)
    assert len(rows.read_jsonl(tmp_path / "out.jsonl")) == 1


def test_mmmus_images_stand_where_they_are_named():
    row = of_benchmark(MMMU)
    assert row["question"].startswith(
        "<image>Is <image> like image 2?\nA. <image>\nB. it's not\nAnswer with the option"
    )
    assert row["images"] == [MMMU[f"image_{n}"] for n in (3, 2, 1)]


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (CHART_QA, ["1200", "1,259", "1141."], ["1261", "1139", "-1200"]),
        (MATH_VISTA, ["1.2", "\\boxed{1.24}", "1.16"], ["1.26", "1.1"]),
        (PUBLISHED["lmms"] | {"answer": "Yes"}, ["yes"], ["no"]),
    ],
)
def test_a_number_has_its_benchmarks_tolerance(row, right, wrong):
    row = of_benchmark(row)
    assert [answer_reward(each, row["answer"], row) for each in right + wrong] == [1] * len(right) + [0] * len(wrong)
