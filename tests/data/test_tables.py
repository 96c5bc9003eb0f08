"""A Parquet table gives the text of the same examples in JSON Lines, or names the number that it cannot give back."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_mpo.data.readers.tables import TableNumber, table_rows
from megatron_mpo.records import ExampleKind
from tests.support import rows
from tests.support.reading import Reading


@pytest.fixture
def read(checkpoint, tmp_path):
    def from_table(table):
        pq.write_table(table, tmp_path / "a.parquet")
        return Reading(checkpoint(), tmp_path / "a.parquet", example_kind=ExampleKind.CHOSEN, on_bad_row="skip")

    return from_table


@pytest.mark.parametrize("kind", [pa.float64(), pa.float32(), pa.float16()], ids=str)
def test_a_fraction_is_trained_on_as_it_was_written(kind, read):
    table = pa.table({"question": ["a", "b"], "answer": pa.array([0.1, 2.5]).cast(kind)})
    assert read(table).supervised() == ["0.1<|im_end|>\n", "2.5<|im_end|>\n"]


def test_a_whole_number_is_read_from_an_integer_column_and_refused_from_one_with_fractions(read):
    assert read(pa.table({"question": ["a"], "answer": [3]})).supervised() == ["3<|im_end|>\n"]
    (problem,) = read(pa.table({"question": ["a", "b"], "answer": [3, 2.5], "score": [1.0, 2.0]})).problems
    assert "a.parquet:1" in problem and "has 3 or 3.0" in problem


def test_a_list_of_floats_is_marked_only_where_it_can_become_text():
    row = {"embedding": [0.5], "rollouts": [{"text": 0.5, "logprobs": [[-0.5]]}], **calling(box=[0.5])}
    (read,) = table_rows(pa.RecordBatch.from_pylist([row]))
    (rollout,), (call,) = read["rollouts"], read["messages"][1]["tool_calls"]
    numbers = read["embedding"][0], rollout["logprobs"][0][0], rollout["text"], call["function"]["arguments"]["box"][0]
    assert list(map(type, numbers)) == [float, float, TableNumber, TableNumber]


def calling(**arguments):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "zoom", "arguments": arguments}}]}
    return {"messages": [{"role": "user", "content": "look", "tool_calls": None}, call]}


def test_a_call_keeps_its_own_arguments_and_is_refused_where_the_table_changed_one(read, checkpoint, tmp_path):
    examples = [calling(scale=0.1), calling(page=3)]
    lines = Reading(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", examples), example_kind=ExampleKind.CHOSEN)
    assert read(pa.Table.from_pylist(examples)).texts() == lines.texts()
    (problem,) = read(pa.Table.from_pylist([*examples, calling(scale=2)])).problems
    assert "a.parquet:3" in problem and "zoom has 2 or 2.0" in problem
