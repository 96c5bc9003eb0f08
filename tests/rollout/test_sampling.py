"""Sampling with transformers, and building pairs from the rollouts."""

import functools
import http.server
import json
import shutil
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.data.cache import indexer
from megatron_mpo.records import ExampleKind
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading, assert_same


@pytest.fixture
def prompts(tmp_path):
    """Examples with relative media paths, columns of the user's own, and one duplicate."""
    rows.noise_image(tmp_path / "a.png", (64, 40))
    frames = [rows.noise_image(tmp_path / f"{n}.png", (64, 64), n).name for n in range(4)]
    return [
        {"image": "a.png", "question": "what <image> is", "answer": "red", "id": 7, "notes": {"by": [None, 1.5]}},
        {"question": "where", "system": "the left", "answer": 3},
        {"question": "where", "system": "the left", "answer": 3},
        {"video": frames, "fps": 1, "question": "which", "answer": "B", "teacher_prompt": "which is round"},
    ]


@pytest.fixture
def terse(checkpoint, tmp_path):
    """A model whose responses are short, because a third of its vocabulary are stop tokens."""
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(110))}))
    return folder


def length_reward(text, example):
    return len(text)


def test_records_keep_their_columns_and_training_finds_the_log_probs_they_hold(
    command, prompts, terse, checkpoint, tmp_path
):
    data, teacher = rows.write_jsonl(tmp_path / "prompts.jsonl", prompts), checkpoint("qwen3_vl-tied")
    options = (
        "-n",
        5,
        "--temperature",
        0.7,
        "--rewards",
        f"{__name__}:length_reward=0.25",
        "format=0.5",
        "--format-pattern",
        "(?s).*[a-m].*",
        "--teacher-checkpoint",
        teacher,
        "--top-logprobs",
        331,
    )
    output = command("sample-rollouts", data, *options, model=terse)
    records = rows.read_jsonl(output)

    assert [
        {name: record[name] for name in example} for record, example in zip(records, prompts, strict=True)
    ] == prompts
    rollouts = [rollout for record in records for rollout in record["rollouts"]]
    assert len(rollouts) == 20 and records[1]["rollouts"] != records[2]["rollouts"]
    assert {each["finish_reason"] for each in rollouts} == {"stop", "length"}
    assert all((each["finish_reason"] == "stop") == (each["token_ids"][-1] < 110) for each in rollouts)
    in_format = [any("a" <= letter <= "m" for letter in each["text"]) for each in rollouts]
    assert set(in_format) == {False, True}
    assert [each["reward"] for each in rollouts] == [
        0.25 * len(each["text"]) + 0.5 * bonus for each, bonus in zip(rollouts, in_format, strict=True)
    ]

    # Any ratio that is not 1 would be clipped.
    for record in records:
        record["rollouts"][0]["reward"] = 9
    graded = rows.write_jsonl(output.with_name("graded.jsonl"), records)
    on_ranks(1, train, runs.config(terse, graded, "grpo", clip_low=1e-4, clip_high=1e-4, save=tmp_path / "grpo"))
    assert runs.steps_of(tmp_path / "grpo")[0]["clip_ratio"] == 0
    with pytest.raises(UserError, match="prompt that differs from this run"):
        on_ranks(1, train, runs.config(terse, graded, "grpo", max_pixels=1024))
    for name, live in (("live", teacher), ("stored", None)):
        on_ranks(1, train, runs.config(terse, output, "distill", teacher_checkpoint=live, save=tmp_path / name))
    live, stored = (runs.steps_of(tmp_path / name)[0] for name in ("live", "stored"))
    assert (stored["loss"], stored["grad_norm"]) == pytest.approx((live["loss"], live["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_greedy_responses_are_those_of_transformers(name, command, checkpoint, tmp_path):
    (example,), model = rows.pairs(tmp_path, [2]), checkpoint(name)
    whole, start = oracle.encode(oracle.load_processor(model), example, "chosen")
    inputs = {name: each[:, :start] if each.shape == whole["input_ids"].shape else each for name, each in whole.items()}
    expected = oracle.load_model(model).generate(**inputs, max_new_tokens=6, do_sample=False)[0, start:].tolist()
    for name, options in (("greedy", ("--temperature", 0)), ("narrow", ("--top-p", 1e-6))):
        (record,) = rows.read_jsonl(
            command(
                "sample-rollouts",
                rows.write_jsonl(tmp_path / "a.jsonl", [example]),
                *options,
                "-n",
                2,
                output=name,
                model=model,
            )
        )
        assert [each["token_ids"] for each in record["rollouts"]] == [expected] * 2


def test_a_restart_loses_and_repeats_nothing(command, prompts, tmp_path):
    data = rows.write_jsonl(tmp_path / "prompts.jsonl", prompts)
    whole = (output := command("sample-rollouts", data, "-n", 2)).read_bytes()
    lines = whole.splitlines(keepends=True)
    for left in (whole, b"".join(lines[:2]), b"".join(lines[:2]) + lines[2][:70], lines[0][:3]):
        output.write_bytes(left)
        assert command("sample-rollouts", data, "-n", 2).read_bytes() == whole
    with pytest.raises(SystemExit, match="started with num_rollouts 2, not 3"):
        command("sample-rollouts", data, "-n", 3)
    output.write_bytes(b'{"mine": 1}')
    with pytest.raises(SystemExit, match="not written by this command"):
        command("sample-rollouts", data)
    assert output.read_bytes() == b'{"mine": 1}'


def test_the_examples_file_and_its_remote_media_are_read_once(command, checkpoint, tmp_path, monkeypatch):
    class Counting(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            fetched.append(self.path)

    fetched, opened, read_examples = [], [], indexer.read_examples
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(indexer, "read_examples", lambda path, *more: opened.append(path) or read_examples(path, *more))
    rows.noise_image(tmp_path / "a.png", (64, 32))
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Counting, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        example = {"image": f"http://127.0.0.1:{server.server_port}/a.png", "question": "what", "answer": "red"}
        data = rows.write_jsonl(tmp_path / "a.jsonl", [example | {"teacher_prompt": "which"}])
        options = "--allow-remote-media", "--rewards", "answer", "--teacher-checkpoint", checkpoint(), "-n", 2
        first = command("sample-rollouts", data, *options)
        again = command("sample-rollouts", data, *options, output="out/again.jsonl")
        server.shutdown()
    assert (fetched, opened) == (["/a.png"], [data])
    assert first.read_text() == again.read_text() and rows.read_jsonl(first)[0].items() >= example.items()


def test_generation_options_also_come_from_a_config_file(command, prompts, tmp_path):
    (tmp_path / "a.yaml").write_text("generation: {num_generations: 3, temperature: 0.5}")
    output = command(
        "sample-rollouts", rows.write_jsonl(tmp_path / "a.jsonl", prompts), "--config", tmp_path / "a.yaml"
    )
    assert [each["temperature"] for each in rows.read_jsonl(output)[0]["rollouts"]] == [0.5] * 3


def test_a_truth_that_cannot_be_used_is_skipped_as_a_bad_example_unless_many_are(command, tmp_path, capsys):
    def sample(*truths):
        data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "answer": each} for each in truths])
        return command("sample-rollouts", data, "--rewards", "answer", "--on-bad-row", "skip")

    with pytest.raises(SystemExit, match=r"3 of 4 prompts would be skipped.*a\.jsonl:2.*--max-skipped-fraction"):
        sample("1", "", "", "")
    assert [each["answer"] for each in rows.read_jsonl(sample("1", "<answer>1", "2"))] == ["1", "2"]
    assert "a.jsonl:2: the ground truth" in capsys.readouterr().out


def test_an_example_with_no_ground_truth_stops_it_before_any_sampling(command, prompts, tmp_path):
    with pytest.raises(SystemExit, match=r"a\.jsonl:5: the answer reward needs the column answer"):
        command(
            "sample-rollouts",
            rows.write_jsonl(tmp_path / "a.jsonl", [*prompts, {"question": "a"}]),
            "--rewards",
            "answer",
        )
    assert not (tmp_path / "out").exists()


def prompts_of(checkpoint, path):
    reading = Reading(checkpoint, path, example_kind=ExampleKind.PROMPTS)
    return [
        [torch.tensor(each.prompt), *map(reading.preprocessor.media.pixels, each.media, each.grids)]
        for (each,) in reading.items
    ]


def test_right_responses_are_paired_with_wrong_ones_under_the_same_prompt(command, prompts, checkpoint, tmp_path):
    texts = [["red", "Answer: red", "blue", "green", "blue"], ["3", "3.0"], ["3", "4"], ["B", "C"]]
    records = [
        example | {"rollouts": [{"text": text} for text in some]} for example, some in zip(prompts, texts, strict=True)
    ]
    records[1]["rollouts"].append({"text": "5", "finish_reason": "length"})
    data = rows.write_jsonl(tmp_path / "a.jsonl", records)
    pairs = rows.read_jsonl(output := command("build-pairs", data, "--max-pairs", 3, output="out/pairs.jsonl"))

    sides = [(pair["chosen"], pair["rejected"]) for pair in pairs]
    assert len(set(sides[:3])) == 3 and all("red" in chosen and "red" not in rejected for chosen, rejected in sides[:3])
    assert sides[3:] == [("3", "4"), ("B", "C")]
    assert (pairs[0]["image"], pairs[0]["question"], pairs[3]["system_prompt"]) == (
        "../a.png",
        "what <image>\n is",
        "the left",
    )
    before = prompts_of(checkpoint(), data)
    assert_same(prompts_of(checkpoint(), output.with_suffix(".meta.json")), [before[n] for n in (0, 0, 0, 2, 3)])

    with pytest.raises(SystemExit, match="No example has the --answer-column solution"):
        command("build-pairs", data, "--answer-column", "solution")
    theirs = [{{"answer": "solution"}.get(name, name): value for name, value in each.items()} for each in records]
    renamed = command(
        "build-pairs", rows.write_jsonl(tmp_path / "b.jsonl", theirs), "--rename-columns", "solution=answer"
    )
    assert len(rows.read_jsonl(renamed)) == 4 + 2

    whole = output.read_bytes()
    output.write_bytes(b"".join(whole.splitlines(keepends=True)[:2]))  # two of the first prompt's three pairs
    assert command("build-pairs", data, "--max-pairs", 3, output="out/pairs.jsonl").read_bytes() == whole


def test_the_draw_of_pairs_does_not_depend_on_the_rounding_of_log_probs(command, tmp_path):
    def drawn(logprob):
        rollouts = [{"text": str(n), "token_ids": [n], "logprobs": [logprob]} for n in range(20)]
        data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "answer": 3, "rollouts": rollouts}])
        output = command("build-pairs", data, "--max-pairs", 3, output=str(logprob))
        return [(pair["chosen"], pair["rejected"]) for pair in rows.read_jsonl(output)]

    assert drawn(-0.5) == drawn(-0.500001)


def test_without_a_ground_truth_the_rejected_response_is_completed_without_the_image(
    command, terse, checkpoint, tmp_path
):
    content = rows.noise_image(tmp_path / "a.png", (64, 64)).read_bytes()
    text = "the shape is round and red"
    table = pa.Table.from_pylist([{"image": {"bytes": content}, "question": "what", "rollouts": [{"text": text}]}])
    pq.write_table(table, tmp_path / "a.parquet")
    options = "--temperature", 0, "--max-new-tokens", 60
    (pair,) = rows.read_jsonl(
        command("build-pairs", tmp_path / "a.parquet", *options, model=terse, output="pairs.jsonl")
    )

    tokenizer = oracle.load_processor(checkpoint()).tokenizer
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template([rows.user("what")], tokenize=False, add_generation_prompt=True)
    )
    prefill = tokenizer.encode(text)[: len(tokenizer.encode(text)) // 2]
    out = oracle.load_model(terse).generate(
        torch.tensor([prompt + prefill]), max_new_tokens=60, do_sample=False, pad_token_id=0
    )
    assert (pair["chosen"], pair["rejected"]) == (
        text,
        tokenizer.decode(out[0, len(prompt) : -1], skip_special_tokens=True),
    )
    assert (tmp_path / pair["image"]).read_bytes() == content


def test_a_sampled_box_marker_is_in_the_text_and_a_sampled_image_token_is_scored_by_the_teacher(
    command, templated, tmp_path
):
    model, image = templated(), str(rows.noise_image(tmp_path / "a.png", (64, 64)))
    data, processor = (
        rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "a", "image": image}]),
        oracle.load_processor(model),
    )
    options = "-n", 32, "--max-new-tokens", 60, "--teacher-checkpoint", model, "--top-logprobs", 331
    rollouts = rows.read_jsonl(command("sample-rollouts", data, *options, model=model))[0]["rollouts"]

    box = processor.tokenizer.convert_tokens_to_ids("<|box_start|>")
    counts = [each["token_ids"].count(box) for each in rollouts]
    assert any(counts) and [each["text"].count("<|box_start|>") for each in rollouts] == counts
    with_image_token = [each for each in rollouts if processor.image_token_id in each["token_ids"][:-1]]
    assert with_image_token
    for each in with_image_token:
        tables = (
            dict(zip(*pair, strict=True)) for pair in zip(each["top_token_ids"], each["top_logprobs"], strict=True)
        )
        scores = [table[token] for table, token in zip(tables, each["token_ids"], strict=True)]
        assert scores == pytest.approx(each["logprobs"], abs=1e-4)
