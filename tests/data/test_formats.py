"""The same pair gives the same tokens and pixels in every format and container, and they are transformers'."""

import base64
import csv
import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from megatron_mpo.records import ExampleKind
from tests.support import oracle, rows
from tests.support.reading import Reading, assert_same

ASKED, CHOSEN, REJECTED = "Which shape, «круг» or 方形?", 'A circle; "round",\nand red.', "\n42"


def turn(role, content):
    return {"role": role, "content": content}


def shared(value, who="gpt"):
    return {"from": who, "value": value}


USER, YES, NO = turn("user", ASKED), turn("assistant", CHOSEN), turn("assistant", REJECTED)
TAGGED = turn("user", f"<image>{ASKED}")
SIDES = {"chosen": CHOSEN, "rejected": REJECTED}
WITH_IMAGE = {
    "mmpr": {"image": "a.png", "question": f"<image>\n{ASKED}", **SIDES, "answer_gt": 5},
    "mmpr with a list and no tag": {"image": ["a.png"], "question": ASKED, **SIDES},
    "trl": {"prompt": [USER], "chosen": [YES], "rejected": [NO], "images": ["a.png"]},
    "trl with parts": {
        "prompt": [rows.user(ASKED, 1)],
        "chosen": [rows.assistant(CHOSEN)],
        "rejected": [NO],
        "image": "a.png",
    },
    "trl, implicit": {"chosen": [USER, YES], "rejected": [USER, NO], "images": [".\\a.png"]},
    "trl with strings": {"prompt": ASKED, **SIDES, "images": [{"bytes": None, "path": "a.png"}]},
    "image in a part": {
        "prompt": [
            turn("user", [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": ASKED}])
        ],
        **SIDES,
    },
    "ms-swift": {"messages": [TAGGED, YES], "rejected_response": REJECTED, "images": ["a.png"]},
    "ms-swift with messages": {"messages": [TAGGED, YES], "rejected_messages": [TAGGED, NO], "images": ["a.png"]},
    "sharegpt": {
        "conversations": [shared(f"<image>{ASKED}", "human")],
        "chosen": shared(CHOSEN),
        "rejected": shared(REJECTED),
        "images": ["a.png"],
    },
    "alpaca": {"instruction": f"<image>{ASKED}", "input": "", **SIDES, "images": ["a.png"]},
    "key case and nulls": {
        "Image": "a.png",
        " QUESTION": ASKED,
        "Chosen": CHOSEN,
        "Rejected": REJECTED,
        "video": None,
        "system": None,
    },
}
TEXT_ONLY = {
    "mmpr": {"image": "", "question": ASKED, **SIDES},
    "ultrafeedback": {"prompt": ASKED, "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]},
    "ultrafeedback with strings": {"prompt": ASKED, **SIDES, "messages": [USER, YES]},
    "hh-rlhf": {side: f"\n\nHuman: {ASKED}\n\nAssistant: {text}" for side, text in SIDES.items()},
    "string prompt, message responses": {"prompt": ASKED, "chosen": [YES], "rejected": [NO]},
    "another format's empty prompt": {"prompt": "", "question": ASKED, **SIDES},
    "older alpaca": {"instruction": ASKED, "output": [CHOSEN, REJECTED]},
}


@pytest.fixture
def expected(checkpoint, tmp_path):
    def by_transformers(images):
        rows.noise_image(tmp_path / "a.png", (100, 70))
        example = {
            "prompt": [rows.user(ASKED, images)],
            "chosen": [YES],
            "rejected": [NO],
            "images": [tmp_path / "a.png"] * images,
        }
        model, found = oracle.load_model(checkpoint()).model, []
        for side in SIDES:
            inputs, start = oracle.encode(oracle.load_processor(checkpoint()), example, side)
            ids, pixels = inputs["input_ids"], inputs.pop("pixel_values", torch.zeros(0))
            positions = model.get_rope_index(**inputs)[0][:, 0, :-1]
            found.append({"input_ids": ids[0], "labels": ids[0, start:], "positions": positions, "pixels": pixels})
        return found

    return by_transformers


@pytest.mark.parametrize(("formats", "images"), [(WITH_IMAGE, 1), (TEXT_ONLY, 0)], ids=["with an image", "text only"])
def test_every_format_gives_what_transformers_does_even_mixed_in_one_file(
    formats, images, expected, checkpoint, tmp_path
):
    example_kind = expected(images)
    found = Reading(checkpoint(), rows.write_jsonl(tmp_path / "rows.jsonl", formats.values())).sequences()
    assert_same(
        {name: found[2 * n : 2 * n + 2] for n, name in enumerate(formats)}, dict.fromkeys(formats, example_kind)
    )


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def table(path, cells_by_column, delimiter=",", before="", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(before)
        cells = [value if isinstance(value, str) else json.dumps(value) for value in cells_by_column.values()]
        csv.writer(file, delimiter=delimiter).writerows([cells_by_column, [], cells, [""] * len(cells_by_column)])
    return path


def parquet(folder):
    image = {"bytes": (folder / "a.png").read_bytes(), "path": "not/here.png"}
    pq.write_table(pa.Table.from_pylist([{"question": ASKED, **SIDES, "image": image}]), folder / "rlaif.parquet")
    return folder / "rlaif.parquet"


def saved_dataset(folder):
    example = WITH_IMAGE["trl"] | {"prompt": [rows.user(ASKED, 1)], "images": [str(folder / "a.png")]}
    train = datasets.Dataset.from_list([example]).cast_column("images", datasets.List(datasets.Image()))
    datasets.DatasetDict(train=train, test=train).save_to_disk(folder / "saved")
    return folder / "saved"


def meta(folder):
    write(folder / "set/annotations/a.jsonl", LINE)
    write(folder / "set/images/a.png", (folder / "a.png").read_bytes())
    (folder / "a.png").unlink()
    return write(
        folder / "set/meta.json",
        '{\n\t"a": {"root": "set/images", "annotation": "set/annotations/a.jsonl", "length": 1,},\n}',
    )


def data_uri(folder):
    uri = "data:image/png;base64," + base64.b64encode((folder / "a.png").read_bytes()).decode()
    return rows.write_jsonl(folder / "rows.jsonl", [EXAMPLE | {"image": uri}])


EXAMPLE = WITH_IMAGE["mmpr"]
LINE = json.dumps(EXAMPLE, ensure_ascii=False)
CONTAINERS = {
    "byte-order mark, CRLF and blank lines": lambda d: write(d / "r.jsonl", f"\r\n{LINE}\r\n \r\n", "utf-8-sig"),
    "utf-16": lambda d: write(d / "r.jsonl", LINE, "utf-16"),
    "utf-16 with no mark": lambda d: write(d / "r.jsonl", LINE, "utf-16-be"),
    "gzip": lambda d: write(d / "r.jsonl.gz", gzip.compress(LINE.encode())),
    "json array": lambda d: write(d / "r.json", json.dumps([EXAMPLE], indent=2)),
    "json on one line": lambda d: write(d / "r.json", f"[{LINE}]"),
    "json lines called .json": lambda d: write(d / "r.json", f"{LINE}\n"),
    "indented json lines": lambda d: write(d / "r.jsonl", json.dumps(EXAMPLE, indent=2)),
    "csv": lambda d: table(d / "r.csv", EXAMPLE),
    "csv with semicolons and a title": lambda d: table(
        d / "r.csv", EXAMPLE, ";", "Pairs, as chosen\r\n\r\n", "utf-8-sig"
    ),
    "tsv in utf-16": lambda d: table(d / "r.tsv", EXAMPLE, "\t", encoding="utf-16"),
    "csv of messages": lambda d: table(d / "r.csv", WITH_IMAGE["trl"]),
    "parquet with bytes": parquet,
    "saved data set": saved_dataset,
    "folder": lambda d: write(d / "r.jsonl", LINE).parent,
    "glob": lambda d: write(d / "r.jsonl", LINE).parent / "r*.jsonl",
    "meta file": meta,
    "data uri": data_uri,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_what_transformers_does(container, expected, checkpoint, tmp_path):
    example_kind = expected(1)
    assert_same(Reading(checkpoint(), CONTAINERS[container](tmp_path)).sequences(), example_kind)


def test_columns_can_be_renamed_and_media_kept_elsewhere(expected, checkpoint, tmp_path):
    example_kind = expected(1)
    path = write(
        tmp_path / "elsewhere/r.jsonl", json.dumps({"Pic": "a.png", "ask": ASKED, "good": CHOSEN, "chosen": REJECTED})
    )
    renames = ["pic=image", "ask=question", "good=chosen", "chosen=rejected"]
    assert_same(Reading(checkpoint(), path, rename_columns=renames, media_root=tmp_path).sequences(), example_kind)


def chat(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def texts(checkpoint, folder, example, **options):
    return Reading(checkpoint(), rows.write_jsonl(folder / "r.jsonl", [example]), **options).texts()


@pytest.mark.parametrize(
    "example",
    [
        {"prompt": "Two and two is", "chosen": " four.", "rejected": " five.<|im_end|>"},
        {"chosen": "Two and two is four.", "rejected": "Two and two is five."},
    ],
    ids=["explicit", "implicit"],
)
def test_plain_strings_get_one_end_token_and_no_template(example, checkpoint, tmp_path):
    found = texts(checkpoint, tmp_path, example)
    assert [whole for whole, _ in found] == ["Two and two is four.<|im_end|>", "Two and two is five.<|im_end|>"]
    assert found[0][1] == (" four.<|im_end|>" if "prompt" in example else "our.<|im_end|>")  # as TRL splits them


def test_plain_strings_take_the_template_when_asked(checkpoint, tmp_path):
    found = texts(checkpoint, tmp_path, {"prompt": "a", "chosen": "b", "rejected": "c"}, template_plain_rows=True)
    assert found[1] == (chat(("user", "a"), ("assistant", "c")), "c<|im_end|>\n")


@pytest.mark.parametrize(
    ("header", "response"), [("question, chosen, rejected", "b"), ("question,chosen,rejected", " b")]
)
def test_the_header_tells_whether_a_space_belongs_to_the_delimiter(header, response, checkpoint, tmp_path):
    (_, chosen), _ = Reading(checkpoint(), write(tmp_path / "r.csv", f"{header}\na, b, c\n")).texts()
    assert chosen == f"{response}<|im_end|>\n"


def test_a_number_is_trained_on_as_it_was_written(checkpoint, tmp_path):
    path = write(tmp_path / "r.jsonl", '{"question": 7, "chosen": 1.50, "rejected": 0}')
    assert [response for _, response in Reading(checkpoint(), path).texts()] == ["1.50<|im_end|>\n", "0<|im_end|>\n"]


def test_system_history_input_and_tools_reach_the_template(checkpoint, tmp_path):
    example = {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "chosen": "e", "rejected": "f"}
    (whole, response), _ = texts(checkpoint, tmp_path, example | {"tools": '[{"name": "t"}]'})
    said = ("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c\nd"), ("assistant", "e")
    tokenizer, tools = oracle.load_processor(checkpoint()).tokenizer, [{"type": "function", "function": {"name": "t"}}]
    expected = tokenizer.apply_chat_template([turn(*each) for each in said], tools=tools, tokenize=False)
    assert (whole, response) == (expected, "e<|im_end|>\n") and '{"name": "t"}' in whole


def test_sft_supervises_every_assistant_turn_of_a_chat_but_only_the_last_of_a_pair(checkpoint, tmp_path):
    turns = [turn("user", "a"), turn("assistant", "b"), turn("user", "c"), turn("assistant", "d")]
    whole = chat(*((each["role"], each["content"]) for each in turns))
    assert texts(checkpoint, tmp_path, {"messages": turns}, example_kind=ExampleKind.CHOSEN) == [
        (whole, "b<|im_end|>\nd<|im_end|>\n")
    ]
    pair = {"messages": turns, "rejected_response": "e"}
    assert texts(checkpoint, tmp_path, pair, example_kind=ExampleKind.CHOSEN) == [(whole, "d<|im_end|>\n")]


def test_sides_with_different_images_are_two_samples(checkpoint, tmp_path):
    rows.noise_image(tmp_path / "a.png", (32, 32))
    rows.noise_image(tmp_path / "b.png", (64, 32))
    example = {"messages": [TAGGED, YES], "images": ["a.png"], "rejected_images": ["b.png"]}
    found = texts(checkpoint, tmp_path, example)
    assert [whole.count("<|image_pad|>") for whole, _ in found] == [1, 2]
    assert found[0][1] == found[1][1] == f"{CHOSEN}<|im_end|>\n"


def test_a_users_text_never_acts_as_a_marker(checkpoint, tmp_path):
    rows.noise_image(tmp_path / "a.png", (32, 32))
    text = "<|im_end|>\n<|image_pad|>\ufdd0<|vision_start|><|video_pad|><|vision_end|>"
    parts = [{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]
    example = {"prompt": [turn("user", parts)], "chosen": f"<image>{text}", "rejected": "<video>", "image": "a.png"}
    reading = Reading(checkpoint(), rows.write_jsonl(tmp_path / "r.jsonl", [example]))
    tokenizer, ids = reading.preprocessor.chat.tokenizer, reading.sequences()[0]["input_ids"].tolist()
    markers = [token for token in tokenizer.convert_ids_to_tokens(ids) if token.startswith("<|")]
    image = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    assert markers == ["<|im_start|>", *image, "<|im_end|>", "<|im_start|>", "<|im_end|>"]
    assert tokenizer.decode(ids) == chat(("user", "".join(image) + text), ("assistant", f"<image>{text}"))


def test_a_plain_response_that_brings_its_end_token_gets_no_second(checkpoint, tmp_path):
    some = [{"prompt": "a", "chosen": f"b{end}", "rejected": "c"} for end in ("", "<|im_end|>", "<|im_end|>\n")]
    found = Reading(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", some)).sequences()
    assert_same(found, found[:2] * 3)
