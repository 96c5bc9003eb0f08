"""Data means what its author meant, or the run stops and says what to pass."""

import base64
import json
import re
import shlex
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_mpo import UserError
from megatron_mpo.cli import main
from megatron_mpo.compat import CPU
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data import statistics
from megatron_mpo.data.chat.template import Chat
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.data.selecting import Sources, select_examples
from megatron_mpo.jobs.job_data import with_bad_example_policy
from megatron_mpo.models.families import read_model
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import ExampleKind
from tests.data.test_formats import chat, table, turn
from tests.support import rows
from tests.support.reading import Reading, assert_same

QA = {"question": "which colour", "answer": "red"}
PAIR = {"question": "which colour", "chosen": "it is red", "rejected": "it is blue"}
ASKED, SAID = turn("user", "which colour"), turn("assistant", "red")
AS_TRAINED = [(chat(("user", "which colour"), ("assistant", "red")), "red<|im_end|>\n")]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.fixture(scope="module")
def preprocessor(checkpoint):
    return read_model(checkpoint()).preprocessor(DatasetConfig())


@pytest.fixture
def read(preprocessor, tmp_path):
    for seed, name in enumerate(("a.png", "b.png")):
        rows.noise_image(tmp_path / name, (32, 32), seed)

    def run(examples, example_kind=ExampleKind.CHOSEN, **options):
        path = rows.write_jsonl(tmp_path / "a.jsonl", examples) if isinstance(examples, list) else examples
        return Reading(None, path, preprocessor=preprocessor, example_kind=example_kind, **options)

    return run


def check(reading):
    reading.selection.check(reading.options)
    return reading


def advised_drops(problem):
    return problem.rpartition("--rename-columns ")[2].split()


@pytest.mark.parametrize(
    "columns",
    [
        {"picture": "a.png"},
        {"file_name": "photos/a.JPG"},
        {"image_url": "https://127.0.0.1/get?id=3"},
        {"scan": base64.b64encode(PNG).decode()},
        {"clips": ["a.mp4"]},
        {"metadata": {"image_path": "a.png"}},
        {"image_1": "a.png", "image_2": None, "options": "['A circle', 'A square']"},
        {"choices": {"text": ["red", "blue"], "label": ["A", "B"]}},
        {"A": "red", "B": "blue", "C": "green", "D": "black"},
        {"context": "The shape is red."},
        {"options": [{"key": "A", "value": "crimson"}, {"key": "B", "value": "teal"}]},
        {"context": {"title": ["Shapes"], "sentences": [["The shape is red."]]}},
        {"context": [{"role": "user", "content": "The shape is red."}]},
        {"opa": "crimson", "opb": "teal"},
        {"weight": 0},
        {"sample_weight": 0.5},
        {"weights": [0, 1]},
        {"loss_scale": "last_round"},
        {"loss_mask": 0},
        {"loss_mask": [0, 0, 0, 1]},
        {"labels": [-100, -100, 7]},
        {"labels": [True, False]},
        {"train": False},
        {"is_correct": False},
        {"label": 0},
        {"label": -1},
        {"label": "bad"},
        {"prefill": "It is"},
    ],
    ids=str,
)
def test_a_column_that_looks_like_part_of_the_example_is_refused_until_it_is_dropped(columns, read):
    (problem,) = read([QA | columns]).problems
    assert read([QA | columns], rename_columns=advised_drops(problem)).texts() == AS_TRAINED


def test_such_columns_are_found_in_tables_too(read, tmp_path):
    pq.write_table(pa.Table.from_pylist([QA | {"decoded": {"bytes": PNG, "path": None}}]), tmp_path / "a.parquet")
    assert "`decoded` (media)" in read(tmp_path / "a.parquet").problems[0]
    for name, cell in (("weight", "0,5"), ("loss_mask", "[false, true]"), ("train", "FALSE"), ("pics", '["a.png"]')):
        assert f"`{name}`" in read(table(tmp_path / "a.csv", QA | {name: cell})).problems[0]
    notes = {"weight": "1", "has_image": "false", "num_frames": "12", "picture": ""}
    assert read(table(tmp_path / "a.csv", QA | notes)).texts() == AS_TRAINED


def test_notes_and_values_that_change_nothing_are_let_through(read):
    notes = [
        {
            "id": "17.jpg",
            "image_id": 17,
            "source": "page.png",
            "score": 0,
            "img_type": "['Diagrams']",
            "split": "train",
        },
        {"weight": 1.0, "loss_mask": [1, 1], "attention_mask": [1, 1], "molecular_weight": 18, "loss": 2.5},
        {"is_correct": True, "correct": 0, "label": 1, "caption": "saved as out.png", "picture": None},
        {"gt_image": "a.png", "reward_model": {"ground_truth": "a.png"}, "mask": "masks/a.png"},
    ]
    assert read([QA | each for each in notes]).texts() == AS_TRAINED * len(notes)
    shown = {"question": "which colour? (A) Red (B) blue", "answer": "A", "options": ["A. red", "B. blue"]}
    origin = QA | {"image": "a.png", "image_path": "coco/000017.jpg", "coco_url": "http://127.0.0.1/17.jpg"}
    origin |= {"flickr_300k_url": "http://127.0.0.1/17_z.jpg", "s3_path": "s3://a/17.jpg", "video_id": "17.mp4"}
    keyed = shown | {"options": [{"key": "1", "value": "red", "is_correct": True}]}
    assert read([shown, keyed, origin]).problems == []
    others = ("image_2", "image2_url", "second_image_path", "ref_image_path", "video_path")
    problems = read([origin | {name: "b.png"} for name in others]).problems
    assert all(f"`{name}` (media)" in problem for name, problem in zip(others, problems, strict=True))


def test_beside_a_prompt_or_rollouts_a_label_is_the_ground_truth(read):
    assert (
        read([QA | {"label": 0, "labels": [False], "mask": [0, 1], "weights": [2, 3]}], ExampleKind.PROMPTS).problems
        == []
    )
    assert read([QA | {"label": 0, "rollouts": [{"text": "red"}]}]).texts() == AS_TRAINED


def test_a_label_of_0_is_a_class_only_beside_other_classes(read):
    examples = [{"messages": [ASKED, SAID], "label": label} for label in (1, 0, 2)]
    assert read(examples).lines() == [1, 2, 3]
    assert read(examples[:2]).lines() == [1]
    assert read([PAIR | {"label": label} for label in (1, 0)], ExampleKind.PAIRS).lines() == [1]


@pytest.mark.parametrize(
    ("labels", "kept"),
    [(["correct", "incorrect", "partial"], [1, 3]), ([1, 0, -1, "n/a", 0.5], [1, 4, 5]), ([0, "bad", "2"], [1, 3])],
    ids=str,
)
def test_only_a_class_number_excuses_a_0_and_nothing_excuses_a_bad_word(labels, kept, read):
    assert read([QA | {"label": label} for label in labels]).lines() == kept


JOINED = {"question": "which colour\nit is red"}


@pytest.mark.parametrize(
    ("columns", "renames", "meant"),
    [
        ({"img": "a.png", "rejected_img": "b.png"}, [], {"images": ["a.png"], "rejected_images": ["b.png"]}),
        ({"image": "a.png", "image_2": "b.png"}, [], {"images": ["a.png", "b.png"]}),
        ({"images": ["a.png"], "image_2": "b.png"}, [], {"images": ["a.png", "b.png"]}),
        ({"img": "a.png", "image_2": "b.png"}, ["img=image"], {"images": ["a.png", "b.png"]}),
        ({"image": "a.png", "decoded_image": {"path": "a.png"}}, [], {"images": ["a.png"]}),
        ({"context": "it is red"}, [], JOINED),
        ({"question": None, "problem": "which colour", "passage": "it is red"}, ["problem=question"], JOINED),
    ],
    ids=str,
)
def test_the_advised_rename_gives_the_example_that_was_meant(columns, renames, meant, read):
    expected = read([PAIR | meant], ExampleKind.PAIRS).sequences()
    (problem,) = read([PAIR | columns], ExampleKind.PAIRS, rename_columns=renames).problems
    advised = re.search(r"pass --rename-columns (.*?)\. ", problem)[1].split()
    assert_same(read([PAIR | columns], ExampleKind.PAIRS, rename_columns=advised).sequences(), expected)


def test_no_rename_is_advised_where_none_would_work(read):
    examples = [{"options": ["teal"]}, {"context": ["it is red"]}, {"metadata": {"image_path": "a.png"}}]
    examples += [{"scan": base64.b64encode(PNG).decode()}, {"audio_path": "a.wav"}]
    assert [each.count("--rename-columns") for each in read([QA | each for each in examples]).problems] == [1] * 5


def test_several_columns_can_be_read_as_the_images(read):
    example = QA | {"question": "is <image 1> like <image 2>"}
    expected = read([example | {"images": ["a.png", "b.png"]}]).sequences()
    columns, renames = {"image_1": "a.png", "image_2": "b.png", "image_3": None}, [f"image_{n}=images" for n in "123"]
    assert "--rename-columns image_1=images image_2=images." in read([example | columns]).problems[0]
    assert_same(read([example | columns], rename_columns=renames).sequences(), expected)
    own = example | columns | {"image": "b.png"}
    assert "own image. Put image=images first" in read([own], rename_columns=renames).problems[0]
    assert_same(read([own], rename_columns=[*renames, "image="]).sequences(), expected)


@pytest.mark.parametrize(
    "field",
    [{"label": False}, {"sample_weight": 2}, {"attachment": "a.png"}, {"prefix": True}, {"response_mask": [0]}],
    ids=str,
)
def test_such_a_field_of_a_turn_is_refused_until_it_is_dropped(field, read):
    examples = [{"messages": [ASKED, SAID | field]}]
    (problem,) = read(examples).problems
    assert read(examples, rename_columns=advised_drops(problem)).texts() == AS_TRAINED


@pytest.mark.parametrize(
    "field",
    [
        {"loss_mask": [1, 0]},
        {"response_mask": [1, 1, 1]},
        {"weight": 0.5},
        {"truncated": True},
        {"images": ["a.png"]},
        {"messages": [SAID]},
        {"reasoning_content": "it looks red"},
    ],
    ids=str,
)
def test_such_a_field_of_a_rollout_is_refused_until_it_is_dropped(field, read):
    rollout = {"text": "", "token_ids": [5, 6], "reward": 1, "action_mask": [1, 1], "weight_version": 3}
    examples = [{"question": "a", "rollouts": [rollout | field]}]
    (problem,) = read(examples, ExampleKind.REWARDED).problems
    ((sample,),) = read(examples, ExampleKind.REWARDED, rename_columns=advised_drops(problem)).items
    assert sample.responses[0].tolist() == [5, 6]


@pytest.mark.parametrize("example_kind", [ExampleKind.PROMPTS, ExampleKind.CHOSEN])
def test_a_tag_without_its_media_is_bad_for_a_vision_model_unless_it_is_meant(example_kind, read, checkpoint, tmp_path):
    examples = [QA | {"question": f"{tag} which"} for tag in ("<image>", "<image 1>", "<|image_1|>", "<video>")]
    examples += [QA | {"question": "<image 2> which", "image": "a.png"}, {"prompt": "<image>", "completion": "red"}]
    assert ["--literal-media-tags" in each for each in read(examples, example_kind).problems] == [True] * 6
    meant = read(tmp_path / "a.jsonl", example_kind, literal_media_tags=True)
    assert meant.selection.catalog.examples_checked == 0
    assert "user\n<image 1> which<|im_end|>" in meant.preprocessor.chat.tokenizer.decode(meant.items[1][0].prompt)
    assert Reading(checkpoint("qwen3"), tmp_path / "a.jsonl", example_kind=example_kind).lines() == [1, 2, 3, 4, 6]


def test_a_begun_assistant_turn_is_refused(read):
    begun = [ASKED, turn("assistant", "the colour is")]
    for example, example_kind in (
        ({"prompt": begun, "answer": "red"}, ExampleKind.PROMPTS),
        ({"messages": [ASKED, SAID | {"prefix": True}]}, ExampleKind.PROMPTS),
        ({"prompt": begun, "rollouts": [{"text": " red", "reward": 1}]}, ExampleKind.REWARDED),
        ({"prompt": begun, "completion": [SAID]}, ExampleKind.CHOSEN),
        ({"prompt": begun, "chosen": " red", "rejected": " blue"}, ExampleKind.PAIRS),
    ):
        assert "begun assistant turn" in read([example], example_kind).problems[0]
    assert "lacks the `completion`" in read([{"messages": begun, "completion": " red"}]).problems[0]
    answered = read([{"prompt": begun}], ExampleKind.PROMPTS, rename_columns=["prompt=messages"])
    assert answered.items[0][0].prompt.tolist() == read([QA], ExampleKind.PROMPTS).items[0][0].prompt.tolist()


@pytest.mark.parametrize("options", [{}, {"system_prompt": "be short"}], ids=["plain", "templated"])
def test_a_row_without_its_question_is_bad(options, read):
    sides = {"chosen": "it is red", "rejected": "it is blue"}
    lacking = [sides, sides | {"question": " ", "system": "be short"}, sides | {"prompt": [turn("system", "be short")]}]
    assert read([PAIR, *lacking, sides | {"prompt": " "}], ExampleKind.PAIRS, **options).lines() == [1]
    assert "has no question" in read([sides | {"system": "be short"}], ExampleKind.PAIRS, **options).problems[0]
    assert "`problem`" in read([sides | {"problem": "which colour"}], ExampleKind.PAIRS, **options).problems[0]


def test_plain_strings_are_counted_and_a_mixture_with_chats_is_refused(read):
    plain = {"prompt": "which colour", "completion": "red"}
    assert "1 of plain strings, which get no chat template" in statistics.counts(check(read([plain])).selection)
    mixture = [plain | {"image": "a.png"}, plain]
    with pytest.raises(UserError, match=r"a\.jsonl:2: .* plain strings.*a\.jsonl:1 is a chat.* --template-plain-rows"):
        check(read(mixture))
    assert check(read(mixture, template_plain_rows=True)).texts()[1:] == AS_TRAINED
    assert check(read(mixture, keep_plain_rows=True)).texts()[1][0] == "which colourred<|im_end|>"


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3"])
def test_plain_answers_do_not_teach_a_model_to_skip_its_reasoning(template, templated, tmp_path):
    def supervised(example, example_kind=ExampleKind.CHOSEN, **options):
        path = rows.write_jsonl(tmp_path / "a.jsonl", [example])
        return check(Reading(templated(template), path, example_kind=example_kind, **options)).supervised()[0]

    with pytest.raises(UserError, match=r"a\.jsonl:1: .* skip its reasoning"):
        supervised(QA)
    for remedy in ({"loss_scale": "ignore_empty_think"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert supervised(QA, **remedy) == "red<|im_end|>\n"
    assert supervised(QA, train_empty_think=True) == supervised(QA | {"answer": "<think>\n\n</think>\n\nred"})
    assert "so" in supervised(PAIR | {"chosen": "<think>\nso\n</think>\n\nred"}, ExampleKind.PAIRS)


@pytest.mark.parametrize(
    ("location", "lost"),
    [("data_path", {"answer": "red " * 80}), ("valid_data_path", {"answer": None})],
    ids=["too long", "bad"],
)
def test_skipping_more_than_a_small_share_stops_unless_the_share_is_stated(location, lost, read, tmp_path):
    def reading(count, **options):
        some = [QA | {"question": f"{n}"} | (lost if n < count else {}) for n in range(60)]
        paths = [rows.write_jsonl(tmp_path / "some.jsonl", some), rows.write_jsonl(tmp_path / "b.jsonl", [QA] * 30)]
        train, valid = paths if location == "data_path" else paths[::-1]
        return read(train, valid_data_path=valid, seq_length=64, on_bad_row="skip", **options)

    check(reading(3))
    with pytest.raises(UserError, match=r"6\.7% of the 60 examples of .*some\.jsonl .* --max-skipped-fraction 0\.07\."):
        check(reading(4))
    check(reading(4, max_skipped_fraction=0.07))
    with pytest.raises(UserError, match="would be skipped"):
        check(reading(1, max_skipped_fraction=0))


def test_an_entry_of_a_meta_file_may_not_lose_most_of_its_examples(read, tmp_path):
    rows.write_jsonl(tmp_path / "short.jsonl", [QA] * 100)
    rows.write_jsonl(tmp_path / "long.jsonl", [QA | {"answer": "red " * 80}] * 3 + [QA])
    (meta := tmp_path / "meta.json").write_text(
        json.dumps({n: {"annotation": f"{n}.jsonl"} for n in ("short", "long")})
    )
    with pytest.raises(UserError, match=r"75\.0% of the 4 examples of the source long .* --max-skipped-fraction 0\.75"):
        check(read(meta, seq_length=64))
    check(read(meta, seq_length=64, max_skipped_fraction=0.75))


def test_a_sampling_job_stops_once_it_has_skipped_too_many_prompts(read):
    def work(prompt):
        raise BadExample("refused", "the server refused it")

    reading, said = read([QA] * 20, ExampleKind.PROMPTS, on_bad_row="skip"), []
    data = mock.Mock(
        selection=reading.selection, cfg=mock.Mock(dataset=reading.options), console=mock.Mock(say=said.append)
    )
    guarded, prompt = with_bad_example_policy(data, work), mock.Mock(origin="a.jsonl:1")
    assert [guarded(prompt), guarded(prompt)] == [[], []] and len(said) == 2
    with pytest.raises(UserError, match=r"refused it\. That makes 3 of 20 examples skipped"):
        guarded(prompt)


def test_the_rollouts_of_a_row_share_one_copy_of_its_image_and_columns(preprocessor, tmp_path):
    images = [rows.noise_image(tmp_path / f"{seed}.png", (96, 96), seed).read_bytes() for seed in (0, 1)]
    examples = [QA | {"image": data_uri(each), "rollouts": [{"text": f"{n}"} for n in range(8)]} for each in images]
    path = rows.write_jsonl(tmp_path / "a.jsonl", examples)
    options = DatasetConfig(data_path=path, num_workers=1, data_cache_path=tmp_path / "cache")
    with join_world(CPU) as world:
        catalog = select_examples(
            Sources.find(options),
            preprocessor,
            options,
            world,
            example_kind=ExampleKind.CHOSEN,
            seed=0,
            keep_originals=True,
        ).catalog
    assert [catalog.load(n)[0].media[0].files for n in range(16)] == [(images[n // 8],) for n in range(16)]
    assert [json.loads(catalog.original(n).text) for n in range(16)] == [examples[n // 8] for n in range(16)]
    assert sum(each.stat().st_size for each in (tmp_path / "cache").rglob("*.arrow")) < 3 * path.stat().st_size


def test_a_huge_text_is_left_out_without_being_tokenized_until_it_might_fit(read, tmp_path, monkeypatch):
    sizes, encode = [], Chat._ids
    monkeypatch.setattr(Chat, "_ids", lambda chat, text, *rest: sizes.append(len(text)) or encode(chat, text, *rest))
    reading = check(read([QA | {"question": " red" * 2_000_000}, QA]))
    (problem,) = reading.selection.left_out(reading.options)
    assert max(sizes) < 100_000 and reading.lines() == [2] and problem.cause == "too long"
    tokens = 2_000_000 * len(reading.preprocessor.chat.tokenizer.encode(" red"))
    assert int(re.search(r"about (\d+) tokens", problem.detail)[1]) == pytest.approx(tokens, rel=0.01)
    assert "1 of 2 examples exceed" in "".join(statistics.lengths(reading.selection, reading.options))
    assert [read(tmp_path / "a.jsonl", seq_length=n).selection.catalog.examples_checked for n in (99, 9999)] == [0, 2]


@pytest.mark.parametrize(
    "command",
    [
        "check-data --recipe grpo_online --data-path DATA",
        "sample-rollouts --data-path DATA --output out.jsonl",
        "build-pairs --data-path DATA --output out.jsonl",
        "eval --on-policy --rewards answer --valid-data-path DATA --output out",
        "eval-draft --data-path DATA --draft draft",
        "quantize --data-path DATA --output out --format fp8",
        "convert-checkpoint to-mla --data-path DATA --output out",
    ],
    ids=lambda line: line.split()[0],
)
@pytest.mark.slow_after(2)
def test_every_command_refuses_an_unread_image(command, checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = "--hf-path" if "to-mla" in command else "--pretrained-checkpoint"
    (tmp_path / "a.jsonl").write_text(json.dumps(PAIR | QA | {"picture": "a.png"}))
    with pytest.raises(SystemExit) as stop:
        main([*shlex.split(command.replace("DATA", "a.jsonl")), model, str(checkpoint())])
    assert "a.jsonl:1: nothing reads the column `picture`" in f"{stop.value}{capsys.readouterr().out}"
