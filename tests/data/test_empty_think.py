"""--loss-scale ignore_empty_think makes empty reasoning context, and changes nothing else."""

import pytest

from megatron_mpo.records import ExampleKind
from tests.support import oracle, rows
from tests.support.reading import Reading

END = "<|im_end|>\n"
THOUGHT = "<think>\nred\n</think>\n\n"
EMPTY = "<think>\n\n</think>\n\n"


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture
def read(templated, tmp_path):
    def run(example, template="qwen3", example_kind=ExampleKind.CHOSEN, loss_scale="ignore_empty_think"):
        path = tmp_path / "a.jsonl"
        if not path.exists():  # so that a second reading could find the first in the cache
            rows.write_jsonl(path, [example])
        return Reading(templated(template), path, example_kind=example_kind, loss_scale=loss_scale)

    return run


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think"])
def test_the_answer_alone_is_trained_on_the_templates_own_tokens(template, read, templated):
    example = {"messages": turns("what", "blue")}
    assert "</think>" in read(example, template, loss_scale="default").supervised()[0]
    ((before, own),) = read(example, template).turns()
    tokenizer = oracle.load_processor(templated(template)).tokenizer
    assert before + own == tokenizer.encode(tokenizer.apply_chat_template(example["messages"], tokenize=False))
    assert tokenizer.decode(own) == f"blue{END}"


def test_reasoning_is_still_trained_in_any_turn(read):
    example = {"messages": turns("what", f"{EMPTY}blue", "which", f"{THOUGHT}left", "where", "right")}
    assert read(example).supervised() == [f"blue{END}", f"{THOUGHT}left{END}", f"right{END}"]


def test_the_sides_of_a_pair_are_judged_apart(read):
    example = {"messages": turns("what", f"{THOUGHT}blue"), "rejected_response": "green"}
    reading = read(example, example_kind=ExampleKind.PAIRS)
    assert reading.supervised() == [f"{THOUGHT}blue{END}", f"green{END}"]
    assert reading.texts()[1][0].endswith(f"assistant\n{EMPTY}green{END}")


def test_a_teacher_with_its_own_prompt_is_refused(read):
    example = {"messages": turns("what", "blue"), "teacher_prompt": turns("which")}
    (problem,) = read(example, example_kind=ExampleKind.RESPONSES).problems
    assert "Remove --loss-scale" in problem


def test_plain_strings_are_masked_too(read):
    ((whole, supervised),) = read({"prompt": "what", "completion": f"{EMPTY}blue"}).texts()
    assert (whole, supervised) == (f"what{EMPTY}blue<|im_end|>", "blue<|im_end|>")
