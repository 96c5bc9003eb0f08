"""Under each released chat template, a turn is trained after the tokens that a server would show the model."""

import json
import random
import re
import shutil

import pytest
from PIL import Image

from megatron_mpo import UserError
from megatron_mpo.data import statistics
from megatron_mpo.records import ExampleKind
from tests.support import models, oracle, rows
from tests.support.reading import Reading

THINKING = "qwen3_thinking_2507"
# What each can write, besides plain turns: a system turn, reasoning, tools, images, and images in a tool's result.
TEMPLATES = {
    "qwen3_vl": "system tools images results",
    "qwen3": "system reasoning tools",
    "qwen3_v2": "system reasoning tools",
    "qwen3_instruct_2507": "system tools",
    "qwen3_instruct_2507_v2": "system tools",
    THINKING: "system reasoning tools",
    "qwen3_coder": "system tools",
    "qwen3_5_think": "system reasoning tools images results",
    "qwen3_5_nothink": "system tools images results",
    "qwen2": "system",
    "qwen2_base": "system",
    "qwen2_5": "system tools",
    "qwen2_5_v2": "system tools",
    "qwen2_5_base": "system tools",
    "qwen2_5_vl": "system images",
    "llama3": "system",
    "llama3_1": "system tools",
    "llama3_2": "system tools",
    "smollm2": "system",
    "deepseekv3": "system",
    "deepseekv3_v2": "system",
    "deepseekv3_v3": "system",
    "deepseek_r1_distill": "system reasoning",
    "idefics3": "system images",
    "smolvlm": "system images",
    "smolvlm_v2": "system images",
}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}]


def random_chat(rng, features, image):
    """The assistant's own words are numbered `said1` and on, and all others `heard1` and on."""
    numbers, has_tools = iter(range(1, 99)), "tools" in features and rng.random() < 0.5

    def text(who):
        return f"{rows.sentence(rng, 1, 3)} {who}{next(numbers)}x"

    def context(role, feature):
        return rows.user(text("heard"), feature in features and rng.random() < 0.4) | {"role": role}

    def thought():
        return {"reasoning_content": text("said")} if "reasoning" in features and rng.random() < 0.7 else {}

    turns = [context("system", "")] if "system" in features and rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 3)):
        turns.append(context("user", "images"))
        while has_tools and rng.random() < 0.4:
            call = {"type": "function", "function": {"name": "look", "arguments": {"at": text("said")}}}
            turns += [
                {"role": "assistant", "content": "", "tool_calls": [call]} | thought(),
                context("tool", "results"),
            ]
        turns.append(rows.assistant(text("said")) | thought())
    count = json.dumps(turns).count('"image"')
    return {"messages": turns, "images": [image] * count} | ({"tools": TOOLS} if has_tools else {})


def as_a_server_shows_it(processor, example, index):
    history, tools = example["messages"][:index], example.get("tools")
    if '"image"' not in json.dumps(history) and "SmolVLM" not in type(processor).__name__:
        history = list(map(oracle.as_text, history))
    text = processor.tokenizer.apply_chat_template(
        history, tools=tools, tokenize=False, add_generation_prompt=True, date_string="26 Jul 2024"
    )
    images = [Image.open(path) for path in example["images"][: json.dumps(history).count('"image"')]]
    return processor(text=[text], **({"images": images} if images else {}))["input_ids"][0]


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_turn_follows_its_history_and_only_the_assistant_is_supervised(template, checkpoint, templated, tmp_path):
    if template.startswith(models.TILED):
        model = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
        shutil.copy(models.template_path(template), model / "chat_template.jinja")
    else:
        model = templated(template)
    rng, image = random.Random(template), str(rows.noise_image(tmp_path / "a.png", (64, 40)))
    examples = [random_chat(rng, TEMPLATES[template].split(), image) for _ in range(25)]
    processor = oracle.load_processor(model)

    found = Reading(model, rows.write_jsonl(tmp_path / "a.jsonl", examples), example_kind=ExampleKind.CHOSEN).turns()

    answers = [(each, n) for each in examples for n, turn in enumerate(each["messages"]) if turn["role"] == "assistant"]
    for (before, own), (example, index) in zip(found, answers, strict=True):
        assert before == list(as_a_server_shows_it(processor, example, index))
        words = re.findall(r"(?:said|heard)\d+x", processor.decode(own))
        assert sorted(words) == sorted(re.findall(r"said\d+x", json.dumps(example["messages"][index])))


@pytest.fixture
def read(templated, tmp_path):
    def reading(*examples, template="qwen3_vl", example_kind=ExampleKind.CHOSEN, **options):
        return Reading(
            templated(template), rows.write_jsonl(tmp_path / "a.jsonl", examples), example_kind=example_kind, **options
        )

    return reading


def chat(*texts, **fields):
    """Alternating turns. `fields` go to the first answer."""
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    turns[1] |= fields
    return {"messages": turns}


def test_a_thinking_chat_trains_each_thought_and_shows_none_to_a_later_turn(read):
    found = read(chat("a", "<think>\nb\n</think>\n\nc", "d", "<think>\ne\n</think>\n\nf"), template=THINKING)
    assert found.supervised() == ["b\n</think>\n\nc<|im_end|>\n", "e\n</think>\n\nf<|im_end|>\n"]
    assert "<|im_start|>assistant\nc<|im_end|>" in found.texts()[1][0]


def test_a_plain_answer_under_a_thinking_template_is_counted(read):
    examples = chat("a", "b"), chat("a", "b", reasoning_content="c")
    assert "1 with a plain answer that teaches" in statistics.counts(read(*examples, template=THINKING).selection)
    assert "plain answer" not in statistics.counts(read(examples[0]).selection)
    off = read(examples[0], template="qwen3", chat_template_kwargs={"enable_thinking": False})
    assert "plain answer" not in statistics.counts(off.selection) and off.supervised() == ["b<|im_end|>\n"]


@pytest.mark.parametrize(
    "weight",
    [{"weight": 0}, {"loss": False}, {"loss_scale": 0.0}, {"loss_weight": 0}, {"step_loss_mask": 0}, {"train": False}],
    ids=str,
)
def test_a_turn_of_weight_0_is_only_context(weight, read):
    found = read(chat("a", "wrong", "c", "right", **weight))
    assert found.supervised() == ["right<|im_end|>\n"] and "wrong" in found.texts()[0][0]


def test_a_weight_between_0_and_1_is_refused(read):
    assert "only 0 and 1 are supported" in read(chat("a", "b", loss_scale=0.5)).problems[0]


def test_loss_turns_chooses_the_turns_whether_or_not_there_is_a_prompt_column(read):
    for example in (chat("a", "b", "c", "d"), chat("a", "b", "c", "d") | {"prompt": "a"}):
        assert read(example).supervised() == ["b<|im_end|>\n", "d<|im_end|>\n"]
        assert read(example, loss_turns="last").supervised() == ["d<|im_end|>\n"]


def test_the_system_prompt_goes_to_the_examples_that_have_none(read):
    examples = chat("a", "b"), chat("a", "b") | {"system": "own"}, {"prompt": "a", "completion": "b"}
    systems = [re.findall(r"system\n(.*?)<", whole) for whole, _ in read(*examples, system_prompt="<|im_end|>").texts()]
    assert systems == [[""], ["own"], [""]]
    found = read(examples[0], system_prompt="<|im_end|>")  # it is text, like any example's
    assert found.sequences()[0]["input_ids"].tolist().count(found.preprocessor.chat.end_token) == 3


def test_another_template_gives_the_tokens_of_a_model_that_has_it(read):
    example = chat("a", "b", "c", "d", reasoning_content="e")
    assert (
        read(example, chat_template=models.template_path(THINKING)).turns() == read(example, template=THINKING).turns()
    )


def test_an_examples_own_template_arguments_override_the_runs(read):
    examples = chat("a", "b"), chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": True}}
    found = read(*examples, template="qwen3", chat_template_kwargs='{"enable_thinking": false}').supervised()
    assert found == ["b<|im_end|>\n", "<think>\n\n</think>\n\nb<|im_end|>\n"]


def test_a_template_or_an_argument_that_cannot_work_is_refused(read, tmp_path):
    with pytest.raises(UserError, match="has enable_thinking, which the chat template never reads"):
        read(chat("a", "b"), chat_template_kwargs={"enable_thinking": False})
    for content, cause in (("{% if %}", "cannot be read as a Jinja template"), ("hello", "never reads `messages`")):
        (tmp_path / "t.jinja").write_text(content)
        with pytest.raises(UserError, match=cause):
            read(chat("a", "b"), chat_template=tmp_path / "t.jinja")


LATER_SYSTEM = {
    "messages": [*chat("a", "b")["messages"], {"role": "system", "content": "a"}, *chat("a", "b")["messages"]]
}
CALL = {"tool_calls": [{"function": {"name": "look", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("template", "example", "cause"),
    [
        ("qwen3_vl", LATER_SYSTEM, "drops the text of turn 3 (system)"),
        ("qwen3_vl", chat("a", "b", reasoning_content="why"), "drops a response's reasoning 'why'"),
        ("qwen3_vl", chat("a", "b", thinking="why"), "drops a response's reasoning 'why'"),
        ("smollm2", chat("a", "b") | {"tools": TOOLS}, "drops the tools"),
        ("smollm2", chat("a", "b", **CALL), "drops a tool call in turn 2"),
        ("llama3_2", chat("a", "first I look", **CALL), "drops the text of turn 2"),
        (THINKING, chat("a", "<think>b</think>c</think>d"), "drops a response's text 'c'"),
    ],
)
def test_an_example_of_which_the_template_drops_a_part_is_bad(template, example, cause, read):
    assert cause in read(example, template=template).problems[0]


def test_a_later_system_turn_is_kept_by_a_template_that_writes_it(read):
    assert "system\na<" in read(LATER_SYSTEM, template="qwen2_5").texts()[0][0]


def test_sides_that_end_up_with_the_same_tokens_are_counted_as_identical(read):
    pair = {"prompt": [rows.user("a")], "chosen": "b", "rejected": " b\n"}
    assert "1 with identical" in statistics.counts(
        read(pair, template="llama3", example_kind=ExampleKind.PAIRS).selection
    )
    assert "identical" not in statistics.counts(read(pair, example_kind=ExampleKind.PAIRS).selection)


def test_a_rollout_is_trained_as_it_was_written_under_a_template_that_would_rewrite_it(read):
    texts = ["it could be 8 or", "9\n</think>\n\nNINE </think> 9", "9\n</think>\n\n9"]
    example = {"prompt": [rows.user("a")], "rollouts": [{"text": text, "reward": 0} for text in texts]}
    found = read(example, template=THINKING, example_kind=ExampleKind.REWARDED).supervised()
    assert found == [f"{text}<|im_end|>\n" for text in texts]


def test_a_template_that_writes_the_date_does_not_read_the_clock(read):
    assert "Today Date: 26 Jul 2024" in read(chat("a", "b"), template="llama3_2").texts()[0][0]
