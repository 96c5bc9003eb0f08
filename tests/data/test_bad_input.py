"""Whatever is given to the reader yields samples or an error that says where and why."""

import gzip
import json
import struct
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_mpo import UserError
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data import limits
from megatron_mpo.data.readers.columns import COLUMNS
from megatron_mpo.models.families import read_model
from megatron_mpo.records import ExampleKind
from tests.data.test_formats import TEXT_ONLY, WITH_IMAGE, write
from tests.support import rows
from tests.support.reading import Reading

GOOD = {"question": "a", "chosen": "b", "rejected": "c"}
LINE = json.dumps(GOOD)


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (b'{"question": "a", "chosen"', "is not JSON"),
        (b"3", "not an object"),
        (b'{"question": "caf\xe9", "chosen": "b", "rejected": "c"}', "not UTF-8"),
        (b'{"question": "a", "chosen": "b", "rejected": "c", "chosen": "d"}', "chosen twice"),
        (GOOD | {"Chosen": "d"}, "chosen twice"),
        ({"q": "a"}, "none of the columns is known: q"),
        (GOOD | {"rejected": None}, "no rejected response"),
        (GOOD | {"chosen": None, "answer": "b"}, "no chosen response"),
        (GOOD | {"input": "a passage"}, "both `question` and `input`, and they differ"),
        (GOOD | {"prompt": "One word."}, "both `prompt` and `question`, and they differ"),
        (
            {"prompt": "x", "chosen": [rows.user("y"), rows.assistant("b")], "rejected": "c"},
            "does not contain the example's prompt",
        ),
        ({"prompt": "a", "completion": "b", "label": False}, "label is false"),
        (GOOD | {"chosen": "<bbox>", "objects": {"bbox": [[1, 2, 3, 4]]}}, "boxes needs an image"),
        (GOOD | {"question": [{"type": "image", "image": "a.png", "resized_width": 9}]}, "its own resized_width"),
        (GOOD | {"question": [{"type": "video", "video": "v.mp4", "fps": 1}]}, "its own fps"),
        (
            GOOD | {"question": [{"type": "image", "image": "a.png"}], "image": "a.png"},
            "in its messages and in a column",
        ),
        (GOOD | {"audio": "a.wav"}, "has audio"),
        (GOOD | {"messages": [rows.user("a"), rows.assistant("d")]}, "an assistant message that differs from `chosen`"),
        ({"question": None, "chosen": "It is red.", "rejected": "It is blue."}, "question is null"),
        ({"image": "a.png", "chosen": "It is red.", "rejected": "It is blue."}, "images or videos but no prompt"),
        ({"chosen": "Four.", "rejected": "Five."}, "has no prompt"),
        (GOOD | {"question": ""}, "the prompt is empty"),
        (GOOD | {"chosen": True}, "must be text"),
        (GOOD | {"chosen": [{"role": "robot", "content": "b"}]}, "role is 'robot'"),
        (GOOD | {"question": "<image><image>", "image": "a.png"}, "has 2 <image> tags but the example lists 1 image"),
        (GOOD | {"question": [rows.user("a", 1)]}, "has 1 <image> tag but the example lists 0 images"),
        (GOOD | {"image": "none.png"}, "none.png does not exist"),
        (GOOD | {"image": "cut.jpg"}, "cut.jpg cannot be decoded"),
        (GOOD | {"image": "rows.jsonl"}, "is not an image"),
        (GOOD | {"video": "rows.jsonl"}, "cannot be decoded"),
        (GOOD | {"image": "http://127.0.0.1/a.png"}, "only with --allow-remote-media"),
        (GOOD | {"audios": ["a.wav"]}, "audio"),
        (GOOD | {"image": "huge.png"}, "limit of 180 megapixels"),
        (GOOD | {"image": ["a.png"] * 257}, "limit of 256"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", "limit of 64 levels"),
        (b'{"a": ' + b"[" * 10**6, "limit of 64 levels"),
        (b'{"a": "' + b"x" * limits.EXAMPLE_BYTES + b'"}', "limit of 64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_example_is_named_and_its_neighbours_are_kept(example, message, checkpoint, tmp_path):
    rows.noise_image(tmp_path / "a.png", (32, 32))
    write(tmp_path / "cut.jpg", rows.noise_image(tmp_path / "cut.jpg", (99, 99)).read_bytes()[:2000])
    write(tmp_path / "huge.png", png_header(13_500, 13_500))
    bad = example if isinstance(example, bytes) else json.dumps(example).encode()
    path = write(tmp_path / "rows.jsonl", b"\n".join([LINE.encode(), b"", bad, LINE.encode()]))

    reading = Reading(checkpoint(), path)

    (problem,) = reading.problems
    assert problem.startswith(f"{path}:3: ") and message in problem
    assert reading.lines() == [1, 4]
    with pytest.raises(UserError, match="Fix the example, or pass --on-bad-row skip"):
        reading.selection.check(reading.options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.json", f"[\n{LINE},\n{LINE[:-9]}}},\n{LINE}]", r"r.json:3: the JSON is broken"),
        ("r.json", f"[{LINE},\n{LINE}", "cut short"),
        ("r.jsonl.gz", gzip.compress(f"{LINE}\n".encode() * 99, mtime=0)[:-20], "cannot be read"),
        ("r.parquet", b"PAR1 and no more", "cannot be read"),
        ("r.csv", "a,b\n1,2\n", "no header"),
        ("r.csv", 'question,chosen,rejected\na,"b,c\nd,e,f\n', "r.csv:2: the quoting is broken"),
        ("r.csv", "question,chosen,Chosen\n", "names a column twice"),
        ("r.csv", "question,chosen,rejected\na,b, and more,c\n", "r.csv:2: the row has 4 cells"),
        ("r.jsonl", "", "No example is left"),
        ("r.json", '{"a": {"annotation": "gone.jsonl"}}', "gone.jsonl of a is not under"),
        ("r.json", '{"a": {"annotation": "r.json", "repeat_time": -1}}', "repeat_time of a"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(name, content, message, checkpoint, tmp_path):
    with pytest.raises(UserError, match=message):
        reading = Reading(checkpoint(), write(tmp_path / name, content))
        reading.selection.check(reading.options)


def test_a_folder_of_several_splits_is_not_trained_on_whole(checkpoint, tmp_path):
    for name in ("train.jsonl", "test.jsonl"):
        write(tmp_path / name, LINE)
    with pytest.raises(UserError, match=r"several splits \(test, train\)"):
        Reading(checkpoint(), tmp_path)


def test_a_meta_file_is_not_taken_for_examples_and_says_what_it_has_twice(checkpoint, tmp_path):
    write(tmp_path / "a.jsonl", LINE)
    meta = write(tmp_path / "meta.json", '{"a": {"annotation": "gone"}, "a": {"annotation": "a.jsonl"}}')
    with pytest.warns(match="has a twice"):
        assert Reading(checkpoint(), meta).lines() == [1]
        with pytest.raises(UserError, match="includes the MMPR meta file"):
            Reading(checkpoint(), tmp_path)


def test_renaming_a_column_that_no_example_has_is_refused_from_the_cache_too(checkpoint, tmp_path):
    path = write(tmp_path / "a.jsonl", LINE)
    for _ in range(2):
        with pytest.raises(UserError, match="names the column imgae, which no example has"):
            Reading(checkpoint(), path, rename_columns=["imgae=image", "chosen=chosen"])


def test_a_text_model_refuses_images(checkpoint, tmp_path):
    path = rows.write_jsonl(tmp_path / "r.jsonl", rows.pairs(tmp_path, [1]))
    assert "reads text only" in Reading(checkpoint("qwen3"), path).problems[0]


def test_a_long_json_array_is_read_across_buffers_with_its_line_numbers(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_mpo.data.readers.containers._READ_CHARS", 7)
    path = write(tmp_path / "r.json", json.dumps([GOOD | {"n": [1e-5, True, "é" * n]} for n in range(40)], indent=1))
    assert Reading(checkpoint(), path).lines() == [2 + 10 * n for n in range(40)]


@pytest.fixture(scope="module")
def read(checkpoint, tmp_path_factory):
    folder, preprocessor = tmp_path_factory.mktemp("fuzz"), read_model(checkpoint()).preprocessor(DatasetConfig())
    rows.noise_image(folder / "a.png", (32, 32))
    return lambda name, content, **options: Reading(
        None, write(folder / name, content), preprocessor=preprocessor, **options
    )


SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
WORDS = st.sampled_from("role content from value type text image video url bytes path user assistant system tool_call tool_calls a.png <image> <|im_end|> data:, {} [] \n\nHuman:".split(" "))  # fmt: skip # noqa: E501, SIM905
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@st.composite
def mangled(draw, value):
    """`value` with some of its leaves or branches replaced."""
    if draw(st.integers(0, 9)) == 0:
        return draw(VALUES)
    if isinstance(value, dict):
        return {key: draw(mangled(item)) for key, item in value.items()}
    return [draw(mangled(item)) for item in value] if isinstance(value, list) else value


EXAMPLES = st.builds(
    lambda example, extra: example | extra if isinstance(example, dict) else example,
    st.sampled_from([*WITH_IMAGE.values(), *TEXT_ONLY.values()]).flatmap(mangled),
    st.dictionaries(st.sampled_from(sorted(COLUMNS)), VALUES, max_size=2),
)


@settings(SEEDED, max_examples=150)
@given(st.lists(EXAMPLES, min_size=10, max_size=10), st.sampled_from(list(ExampleKind)))
def test_any_example_is_either_used_or_named(read, some, example_kind):
    reading = read("r.jsonl", "\n".join(map(json.dumps, [GOOD, *some])), example_kind=example_kind)
    assert len(reading.lines()) + len(reading.problems) == 11


STARTS = [
    b"",
    b"[",
    b"{",
    b"PAR1",
    b"ARROW1",
    b"\xff\xff\xff\xff",
    b"\x1f\x8b",
    b"\xff\xfe",
    b"question,chosen,rejected\n",
]


@settings(SEEDED, max_examples=400)
@given(
    st.sampled_from(["r.jsonl", "r.json", "r.csv"]),
    st.sampled_from(STARTS),
    st.lists(st.binary(max_size=6) | st.sampled_from([LINE.encode(), *map(str.encode, '\n\r",[]{}:')]), max_size=9),
)
def test_any_bytes_give_examples_or_a_named_error(read, name, start, pieces):
    try:
        reading = read(name, start + b"".join(pieces))
    except UserError as error:
        assert name in str(error)
    else:
        assert all(f"{name}:" in problem for problem in reading.problems)
