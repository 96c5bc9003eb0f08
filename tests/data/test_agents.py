"""Tool calls in each trainer's form, trajectories as the sides of a pair, and the formats that nest their parts."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_mpo.compat import CPU
from megatron_mpo.data import statistics
from megatron_mpo.data.readers.in_memory import store_examples
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import ExampleKind
from tests.support import oracle, rows
from tests.support.reading import Reading

FUNCTION = {"name": "look", "description": "Look.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
LEFT, RIGHT = {"name": "look", "arguments": {"side": "left"}}, {"name": "look", "arguments": {"depth": 2}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*functions):
    return say("assistant", "", tool_calls=[{"type": "function", "function": each} for each in functions])


def as_text(function):
    return function | {"arguments": json.dumps(function["arguments"])}


ASK, RESULTS, ANSWER = say("user", "where"), [say("tool", "ONE"), say("tool", "TWO")], say("assistant", "left")
AS_A_SERVER_HAS_IT = [ASK, calls(LEFT, RIGHT), *RESULTS, ANSWER]
SWIFT = [ASK, *(say("tool_call", json.dumps(each)) for each in (LEFT, RIGHT))]
SWIFT += [say("tool_response", "ONE"), say("tool_response", "TWO"), ANSWER]
FACTORY = [
    ("human", "where"),
    ("function_call", json.dumps([LEFT, RIGHT])),
    ("observation", "ONE"),
    ("observation", "TWO"),
]
FORMS = {
    "transformers": {"messages": AS_A_SERVER_HAS_IT, "tools": TOOLS},
    "OpenAI": {
        "messages": [ASK, calls(as_text(LEFT), as_text(RIGHT)) | {"content": None}, *RESULTS, ANSWER],
        "tools": TOOLS,
    },
    "ms-swift": {"messages": SWIFT, "tools": json.dumps(TOOLS)},
    "LLaMA-Factory": {
        "conversations": [{"from": who, "value": text} for who, text in (*FACTORY, ("gpt", "left"))],
        "tools": json.dumps([FUNCTION]),
    },
}


@pytest.fixture
def read(templated, tmp_path):
    def reading(*examples, template="qwen3_vl", example_kind=ExampleKind.PAIRS, **options):
        return Reading(
            templated(template), rows.write_jsonl(tmp_path / "a.jsonl", examples), example_kind=example_kind, **options
        )

    return reading


def served(model, turns, tools=TOOLS):
    return oracle.load_processor(model).tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen2_5"])
@pytest.mark.parametrize("form", FORMS)
def test_parallel_calls_in_any_form_are_one_turn_as_a_server_writes_it(form, template, read, templated):
    found = read(FORMS[form], template=template, example_kind=ExampleKind.CHOSEN)
    assert found.texts()[0][0] == served(templated(template), AS_A_SERVER_HAS_IT)
    first, second = found.supervised()
    assert (first.count("<tool_call>"), first.count("<|im_end|>"), second) == (2, 1, "left<|im_end|>\n")


def test_parquets_nulls_do_not_become_arguments(templated, tmp_path):
    pq.write_table(pa.Table.from_pylist([FORMS["transformers"] | {"tools": json.dumps(TOOLS)}]), tmp_path / "a.parquet")
    found = Reading(templated(), tmp_path / "a.parquet", example_kind=ExampleKind.CHOSEN)
    assert found.texts()[0][0] == served(templated(), AS_A_SERVER_HAS_IT)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    ("schema", "required", "is_given"),
    [
        ({"type": ["integer", "null"]}, ["depth"], True),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, ["depth"], True),
        ({"type": "integer", "nullable": True}, ["depth"], True),
        ({"type": "integer"}, ["depth"], False),
        ({"type": ["integer", "null"]}, [], False),
    ],
)
def test_a_tables_null_is_an_argument_if_its_tool_requires_one_and_allows_null(
    schema, required, is_given, in_memory, templated, tmp_path
):
    parameters = {"type": "object", "properties": {"depth": schema}, "required": required}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": parameters}}]
    first = {"name": "look", "arguments": {"depth": None} if is_given else {}}
    turns = [ASK, calls(first, RIGHT, LEFT | {"name": "turn"}), *RESULTS, say("tool", "THREE"), ANSWER]
    examples, path = [{"messages": turns, "tools": json.dumps(tools)}], tmp_path / "a.parquet"
    pq.write_table(table := pa.Table.from_pylist(examples), path)
    if in_memory:
        with join_world(CPU) as world:
            path = store_examples(datasets.Dataset(table), "train_dataset", cache=str(tmp_path), world=world)
    assert Reading(templated(), path, example_kind=ExampleKind.CHOSEN).texts()[0][0] == served(
        templated(), turns, tools
    )


def test_a_null_that_a_json_file_gives_as_an_argument_is_kept(read):
    example = {"messages": [ASK, calls({"name": "look", "arguments": {"side": None}})]}
    assert '"side": null' in read(example, example_kind=ExampleKind.CHOSEN).supervised()[0]


NO = say("assistant", "no")
PAIRS = {
    "TRL": {"prompt": [ASK], "chosen": AS_A_SERVER_HAS_IT[1:], "rejected": [NO]},
    "whole conversations": {"chosen": AS_A_SERVER_HAS_IT, "rejected": [ASK, NO]},
    "ms-swift": {"messages": SWIFT, "rejected_response": "no"},
    "ms-swift's whole conversations": {"messages": SWIFT, "rejected_messages": [ASK, NO]},
    "an empty column beside": {"messages": SWIFT, "rejected": "", "rejected_response": "no"},
    "JSON text": {"prompt": "where", "chosen": json.dumps(AS_A_SERVER_HAS_IT), "rejected": json.dumps([ASK, NO])},
}


@pytest.mark.parametrize("form", PAIRS)
def test_a_trajectory_is_a_side_and_only_its_assistant_turns_are_scored(form, read, templated):
    found = read(PAIRS[form] | {"tools": TOOLS})
    assert [whole for whole, _ in found.texts()] == [
        served(templated(), each) for each in (AS_A_SERVER_HAS_IT, [ASK, NO])
    ]
    call, *others = found.supervised()
    assert call.startswith("<tool_call>") and "ONE" not in call and others == ["left<|im_end|>\n", "no<|im_end|>\n"]
    shown = "\n".join(statistics.examples(found.selection, found.preprocessor, count=1))
    assert "<|im_end|>\\n]]<|im_start|>user\\n<tool_response>" in shown and "assistant\\n[[left" in shown


def test_a_users_turn_inside_a_response_is_not_scored(read):
    example = {"prompt": [ASK], "chosen": [NO, say("user", "SURE?"), ANSWER], "rejected": [NO]}
    assert read(example).supervised() == ["no<|im_end|>\n", "left<|im_end|>\n", "no<|im_end|>\n"]
    assert read(example, loss_turns="last").supervised() == ["left<|im_end|>\n", "no<|im_end|>\n"]


def test_an_unpaired_trajectory_scores_its_calls_in_either_form(read):
    forms = {"messages": SWIFT}, {"prompt": [ASK], "completion": SWIFT[1:]}
    one, other = (read(each | {"label": False}, example_kind=ExampleKind.UNPAIRED).turns() for each in forms)
    assert one == other and len(one) == 2


def test_results_that_begin_a_side_are_context(read):
    example = {"prompt": AS_A_SERVER_HAS_IT[:2], "chosen": [*RESULTS, ANSWER], "rejected": [*RESULTS, NO]}
    assert (
        read(example).turns()
        == read({"chosen": AS_A_SERVER_HAS_IT, "rejected": [*AS_A_SERVER_HAS_IT[:-1], NO]}).turns()
    )


@pytest.mark.parametrize("result", [[1, 2], [{"a": 1}, {"a": 2}], {"text": "hi", "score": 9}, {"type": "sunny"}, True])
def test_a_result_that_is_no_text_is_written_as_json(result, read):
    example = {"messages": [ASK, calls(LEFT), say("tool", result), ANSWER]}
    assert f"\n{json.dumps(result)}\n" in read(example, example_kind=ExampleKind.CHOSEN).texts()[0][0]


@pytest.mark.parametrize(
    "call",
    [{"name": "look", "params": {"side": "left"}}, {"function": {"name": "look"}, "arguments": {"side": "left"}}],
)
def test_arguments_are_found_under_their_other_names(call, read):
    example = {"messages": [ASK, say("assistant", "", tool_calls=[call])]}
    assert json.dumps(LEFT) in read(example, example_kind=ExampleKind.CHOSEN).supervised()[0]


def test_the_reasoning_of_a_call_that_joins_a_turn_is_kept(read):
    example = {"messages": [ASK, ANSWER, say("tool_call", json.dumps(LEFT), reasoning_content="WHY")]}
    assert "WHY" in read(example, template="qwen3", example_kind=ExampleKind.CHOSEN).supervised()[0]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (say("assistant", "", refusal="I cannot"), "the field refusal of turn 2"),
        (say("assistant", "a", reasoning_details=[{"text": "why"}]), "the field reasoning_details"),
        (say("assistant", "a", calculate_loss=False), "the field calculate_loss"),
        (say("assistant", [{"type": "text", "text": "a", "weight": 0}]), "only a whole message may"),
        (say("assistant", [{"type": "text", "text": "a", "image": "a.png"}]), "a text part also has image"),
        (say("assistant", "", tool_calls=[{"name": "look", "kwargs": {"a": 1}}]), "has kwargs, and no arguments"),
    ],
)
def test_a_field_that_nothing_reads_and_that_changes_the_meaning_is_refused(answer, cause, read):
    assert cause in read({"messages": [ASK, answer]}, example_kind=ExampleKind.CHOSEN).problems[0]


def test_notes_in_a_message_change_nothing(read):
    noted = ANSWER | {"language": "English", "finish_reason": "stop", "reasoning_tokens": 0, "refusal": None}
    one, other = read({"messages": [ASK, noted]}, {"messages": [ASK, ANSWER]}, example_kind=ExampleKind.CHOSEN).turns()
    assert one == other


def test_whole_conversations_keep_the_system_turn_of_the_prompt(read):
    prompt = [say("developer", "BE BRIEF"), ASK]
    found = read({"prompt": prompt, "chosen": [ASK, ANSWER], "rejected": [ASK, NO]})
    assert (
        found.turns() == read({"system": "BE BRIEF", "question": "where", "chosen": "left", "rejected": "no"}).turns()
    )
    other = {"prompt": prompt, "chosen": [say("system", "BE SLOW"), ASK, ANSWER], "rejected": [NO]}
    assert "does not contain the example's prompt" in read(other).problems[0]


def test_a_trajectory_is_never_truncated(read):
    found = read(
        PAIRS["TRL"], {"question": "a", "chosen": "b " * 300, "rejected": "c"}, seq_length=100, truncate_responses=True
    )
    assert (found.selection.too_long.tolist(), found.selection.truncated.tolist()) == ([0], [1])


QUESTION, GOOD, BAD = [say("user", "a")], [say("assistant", "b")], [say("assistant", "c")]


def v1_turns(answer):
    texts = (("user", "a", 0.0), ("assistant", answer, 1.0))
    return [say(role, [{"type": "text", "value": text}], loss_weight=weight) for role, text, weight in texts]


@pytest.mark.parametrize(
    "example",
    [
        {"input": {"messages": QUESTION}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"context": QUESTION, "completions": [{"rank": 1, "completion": BAD}, {"rank": 0, "completion": GOOD}]},
        {"chosen_messages": v1_turns("b"), "rejected_messages": v1_turns("c")},
        {"prompt": json.dumps(QUESTION), "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
    ],
    ids=["OpenAI", "NeMo-RL", "LLaMA-Factory v1", "messages as JSON text"],
)
def test_a_nested_format_gives_the_tokens_of_trls(example, read):
    assert read(example).turns() == read({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}).turns()


def test_messages_as_python_prints_them_are_refused(read):
    example = {"prompt": repr(QUESTION), "chosen": repr(GOOD), "rejected": repr(BAD)}
    assert "holds messages as text" in read(example).problems[0]


def test_an_image_in_an_img_tag_is_read(read, tmp_path):
    rows.noise_image(tmp_path / "a.png", (64, 64))
    tagged, listed = {"query": "<img>a.png</img>what"}, {"query": "<image>what", "images": ["a.png"]}
    found = read(tagged | {"response": "b"}, listed | {"response": "b"}, example_kind=ExampleKind.CHOSEN)
    assert found.turns()[0] == found.turns()[1] and "2 with images" in statistics.counts(found.selection)


def test_an_img_tag_where_none_is_read_is_refused(read):
    asked = say("user", "<img>a.png</img>what")
    assert "read only in a prompt column" in read({"chosen": [asked, *GOOD], "rejected": [asked, *BAD]}).problems[0]


def test_a_limit_beside_an_images_path_holds_and_one_on_a_placeholder_is_refused(read, tmp_path):
    rows.noise_image(tmp_path / "a.png", (128, 128))
    example = {"question": "a", "answer": "b", "images": [{"image": "a.png", "max_pixels": 64 * 64}]}
    assert read(example, example_kind=ExampleKind.CHOSEN).texts()[0][0].count("<|image_pad|>") == 4
    example = {"messages": [say("user", [{"type": "image", "max_pixels": 4096}]), *GOOD], "images": ["a.png"]}
    assert "has its own max_pixels" in read(example, example_kind=ExampleKind.CHOSEN).problems[0]


def test_a_label_of_0_is_false_in_any_format(read):
    for example in ({"prompt": QUESTION, "completion": BAD}, {"messages": QUESTION + BAD}):
        assert "use --recipe kto" in read(example | {"label": 0}, example_kind=ExampleKind.CHOSEN).problems[0].lower()


@pytest.mark.parametrize("label", [{"label": False}, {"kto_tag": False}, {"label": "false"}], ids=str)
def test_an_undesirable_answer_is_not_trained_on_as_a_good_one(label, read):
    assert (
        "Use --recipe kto" in read({"messages": QUESTION + BAD, **label}, example_kind=ExampleKind.CHOSEN).problems[0]
    )
