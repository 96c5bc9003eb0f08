"""Text files give the same examples, on the same lines, however they were saved."""

import codecs
import json

import pytest

from megatron_mpo import UserError
from megatron_mpo.data.formats.turns import text_of
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import COLUMNS, to_columns
from megatron_mpo.data.readers.containers import read_examples
from megatron_mpo.data.readers.sources import find_sources

EXAMPLE = {"question": "Which shape, «круг» or 方形?", "chosen": "é", "rejected": "😀"}
LINE = json.dumps(EXAMPLE, ensure_ascii=False)
FILES = {
    "a.jsonl": f"\n{LINE}\n\n{LINE}\n",
    "a.json": f"[\n{LINE},\n\n{LINE}\n]",
    "a.csv": 'question,chosen,rejected\n"{question}",{chosen},{rejected}\n\n"{question}",{chosen},{rejected}'.format(
        **EXAMPLE
    ),
}
every_encoding = pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
with_and_without_a_mark = pytest.mark.parametrize("mark", ["", codecs.BOM_UTF8.decode()], ids=["no mark", "mark"])


@every_encoding
@with_and_without_a_mark
@pytest.mark.parametrize("name", FILES)
def test_every_unicode_encoding_gives_the_same_examples_on_the_same_lines(name, mark, encoding, tmp_path):
    (tmp_path / name).write_bytes((mark + FILES[name]).encode(encoding))
    found = [(raw.line, to_columns(raw.content, {})) for raw in read_examples(tmp_path / name, COLUMNS)]
    assert found == [(2, EXAMPLE), (4, EXAMPLE)]


@every_encoding
@with_and_without_a_mark
def test_a_meta_file_is_read_in_every_unicode_encoding(mark, encoding, tmp_path):
    (tmp_path / "a.jsonl").write_text(LINE, encoding="utf-8")
    (tmp_path / "meta.json").write_bytes((mark + '{"方形": {"annotation": "a.jsonl"}}').encode(encoding))
    (source,) = find_sources(str(tmp_path / "meta.json"), media_root=None, held_out=False, download=True)
    assert (source.name, source.files) == ("方形", (tmp_path / "a.jsonl",))


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8], ids=["no mark", "mark"])
def test_a_fault_inside_one_element_of_a_json_array_leaves_the_others_as_written(mark, tmp_path):
    elements = [b'{"chosen": "caf\xe9"}', b'{"chosen": 1, "chosen": 2}', b'{"chosen": 1e3, "score": NaN}']
    (tmp_path / "a.json").write_bytes(mark + b"[\n" + b",\n".join(elements) + b",\n]")

    latin, repeated, number = read_examples(tmp_path / "a.json", COLUMNS)

    assert (latin.line, repeated.line, number.line) == (2, 3, 4)
    assert latin.content.encode(errors="surrogateescape") == elements[0]
    with pytest.raises(BadExample, match="chosen twice"):
        to_columns(repeated.content, {})
    assert text_of(to_columns(number.content, {})["chosen"], "chosen") == "1e3"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"teacher": "big"}, "has teacher, which nothing reads. Remove it"),
        ({"repeat_times": 2}, "Did you mean repeat_time"),
        ({"data_augment": True}, "no image is augmented"),
    ],
)
def test_a_meta_file_is_refused_if_it_asks_for_something_that_is_not_done(extra, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(LINE, encoding="utf-8")
    entry = {"annotation": "a.jsonl", "data_augment": False, "length": 1} | extra
    (tmp_path / "meta.json").write_text(json.dumps({"a": entry}))
    with pytest.raises(UserError, match=message):
        find_sources(str(tmp_path / "meta.json"), media_root=None, held_out=False, download=True)
