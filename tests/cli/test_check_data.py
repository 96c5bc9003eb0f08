import random
import re

import pytest

from megatron_mpo.cli import main
from tests.support import oracle, rows

PAIR = {"question": "<image>\nred", "image": "a.png", "chosen": "green", "rejected": "blue"}


def check(checkpoint, folder, examples, *flags):
    rows.noise_image(folder / "a.png", (96, 64))
    data = rows.write_jsonl(folder / "a.jsonl", examples)
    main(["check-data", "--pretrained-checkpoint", str(checkpoint()), "--data-path", str(data), *flags])


def test_the_report_counts_tokens_as_transformers_does(checkpoint, tmp_path, capsys):
    check(checkpoint, tmp_path, [PAIR, PAIR, PAIR | {"chosen": "a " * 200}], "--seq-length", "100")
    output = capsys.readouterr().out
    example = {"prompt": [rows.user("red", 1)], "chosen": [rows.assistant("green")], "images": [tmp_path / "a.png"]}
    _, prompt = oracle.encode(oracle.load_processor(checkpoint()), example, "chosen")
    assert re.search(r"a.jsonl +3 +2 +0 +0 +1\n", output)
    assert f"prompt: mean {prompt}, median {prompt}, longest {prompt}" in output
    assert "1 of 3 examples exceed --seq-length 100" in output
    assert f"Sharing the prompt saves {3 * (prompt - 1)} of" in output
    assert "(6 x <|image_pad|>)" in output and "rejected  [[blue<|im_end|>\\n]]" in output


def test_the_report_says_what_pairs_per_prompt_saves(checkpoint, tmp_path, capsys):
    examples = [PAIR | {"question": f"<image>\n{word}"} for _ in range(8) for word in ("red", "blue")]
    check(checkpoint, tmp_path, examples, "--global-batch-size", "8", "--pairs-per-prompt", "2")
    table = re.findall(r"^ +(\d+) +([\d,]+) +([\d,]+) \((\d+)%\) +([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    processor, trees, unshared = oracle.load_processor(checkpoint()), 0, 0
    for word in ("red", "blue"):
        row = {"prompt": [rows.user(word, 1)], "images": [tmp_path / "a.png"]}
        row |= {completion: [rows.assistant(PAIR[completion])] for completion in ("chosen", "rejected")}
        (chosen, start), (rejected, _) = (
            oracle.encode(processor, row, completion) for completion in ("chosen", "rejected")
        )
        both = chosen["input_ids"].numel() + rejected["input_ids"].numel() - 2
        trees, unshared = trees + both - (start - 1), unshared + 8 * both
    assert [line[0] for line in table] == ["1", "2", "4", "8"]
    for line, steps_with_a_prompt in ((table[0], 2), (table[3], 1)):
        tokens = steps_with_a_prompt * trees
        assert line[1:3] == (f"{tokens:,}", f"{unshared - tokens:,}") and float(line[4]) == steps_with_a_prompt


def test_bad_examples_are_listed_by_cause_and_fail_the_command(checkpoint, tmp_path, capsys):
    examples = [PAIR, PAIR | {"image": "b.png"}, {"question": "a"}, PAIR | {"image": "c.png"}]
    with pytest.raises(SystemExit, match="3 bad examples"):
        check(checkpoint, tmp_path, examples)
    assert re.search(
        r"missing media: 2\n.*a.jsonl:2: .*b.png.*\n.*a.jsonl:4: .*\n +missing field: 1\n.*a.jsonl:3",
        capsys.readouterr().out,
    )


def test_signs_of_misread_data_are_counted(checkpoint, tmp_path, capsys):
    examples = [PAIR, PAIR | {"source": "web"}, PAIR | {"image": None}, PAIR | {"chosen": "a<|im_end|>"}]
    check(checkpoint, tmp_path, examples, "--literal-media-tags")
    output = capsys.readouterr().out
    assert "3 with images; 1 with a tag such as <image> that is only text; 1 with a special token" in output
    assert "Columns that are not read: source." in output


def section(capsys, title):
    return re.search(rf"^{title}.*\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE)[1]


def test_length_bias_is_counted_by_source_and_warned_of_only_beyond_chance(checkpoint, tmp_path, capsys):
    tokenizer, long = oracle.load_processor(checkpoint()).tokenizer, "red green blue round"
    wordy, terse = {"question": "a", "chosen": long, "rejected": "red"}, {"question": "b", "chosen": "a"}
    files = {"wordy": [wordy] * 12, "terse": [terse | {"rejected": long}] * 9 + [terse | {"rejected": "b"}]}
    paths = [str(rows.write_jsonl(tmp_path / f"{name}.jsonl", examples)) for name, examples in files.items()]
    main(["check-data", "--pretrained-checkpoint", str(checkpoint()), "--data-path", *paths])
    text = section(capsys, "Length bias")
    chosen, rejected = (len(tokenizer.encode(f"{each}<|im_end|>\n")) for each in (long, "red"))
    assert re.search(r"all +22 +12 \(55%\) +9 \(41%\)", text)
    assert re.search(
        rf"wordy.jsonl +12 +12 \(100%\) +0 \(0%\) +{chosen}.0 +{rejected}.0 +\+{chosen - rejected}\n", text
    )
    assert re.findall(r"WARNING: in (\S+), always choosing the (\w+) response is (\d+)%", text) == [
        (paths[0], "longer", "100")
    ]
    assert f"{paths[0]}:3\n    and 9 more" in text


@pytest.mark.parametrize("recipe", ["dpo", "kto"])
def test_contradictions_are_those_that_comparing_every_two_examples_finds(recipe, checkpoint, tmp_path, capsys):
    rng, answers = random.Random(0), ["a", "b", "c", "red green", "green red"]
    for name, seed in (("b.png", 1), ("copy.png", 0)):
        rows.noise_image(tmp_path / name, (96, 64), seed)
    examples, meanings = [], []
    for _ in range(70):  # in three cache files
        prompt = {"question": rng.choice(rows.WORDS[:4]), "image": rng.choice(["a.png", "b.png", "copy.png"])}
        first, second = rng.choices(answers, k=2)
        if recipe == "dpo":
            examples.append(prompt | {"chosen": first, "rejected": second})
        else:
            examples.append(prompt | {"response": first, "label": (label := rng.random() < 0.5)})
            first, second = (first, None) if label else (None, first)
        meanings.append((prompt["question"], prompt["image"] == "b.png", first, second))
    partners = {
        line: meanings.index((*prompt, second, first)) + 1
        for line, (*prompt, first, second) in enumerate(meanings, start=1)
        if first != second and (*prompt, second, first) in meanings
    }
    check(checkpoint, tmp_path, examples, "--recipe", recipe, "--max-listed", "70", "--num-workers", "1")
    text = section(capsys, "Contradictions")
    assert 10 < len(partners) < 60 and f"WARNING: {len(partners)} of 70 examples" in text
    listed = {int(line): int(other) for line, other in re.findall(r":(\d+) contradicts .*:(\d+)", text)}
    assert listed == {line: other for line, other in partners.items() if other < line}


def test_a_held_out_prompt_is_found_in_the_training_data_by_its_text_and_pixels(checkpoint, tmp_path, capsys):
    for name, seed in (("b.png", 1), ("copy.png", 0)):
        rows.noise_image(tmp_path / name, (96, 64), seed)
    held_out = [PAIR | {"image": "b.png"}, PAIR | {"image": "copy.png", "chosen": "a"}, PAIR | {"question": "<image>b"}]
    valid = rows.write_jsonl(tmp_path / "valid.jsonl", held_out)
    check(checkpoint, tmp_path, [PAIR | {"question": "<image>a"}, PAIR], "--valid-data-path", str(valid))
    output = capsys.readouterr().out
    assert "2 held-out examples left out for overlapping with training (1 by their prompt and 1 by an image" in output
    assert f"{valid}:2 has the prompt of {tmp_path / 'a.jsonl'}:2\n" in output
    assert f"{valid}:3 has an image of {tmp_path / 'a.jsonl'}:1\n" in output


@pytest.mark.parametrize(("recipe", "completions"), [("grpo_online", 1), ("mpo_online", 2), ("distill_online", 1)])
def test_an_online_recipes_prompts_must_leave_room_for_its_responses(recipe, completions, checkpoint, tmp_path, capsys):
    examples = [{"question": "red", "answer": "1"}, {"question": "red " * 60, "answer": "1"}]
    flags = "--recipe", recipe, "--seq-length", "300", "--max-new-tokens", str(250 // completions), "--num-workers", "1"
    check(checkpoint, tmp_path, examples, *flags)
    output = capsys.readouterr().out
    assert re.search(r"a.jsonl +2 +1 +0 +0 +1\n", output) and "[[1" not in output
    assert "1 of 2 examples exceed --seq-length 300, with the 250 tokens" in output


def test_an_online_prompt_without_its_ground_truth_is_refused(checkpoint, tmp_path):
    examples = [{"question": "red", "truth": "1"}, {"question": "blue"}]
    with pytest.raises(SystemExit, match=r"a\.jsonl:2: the answer reward needs the column truth"):
        check(checkpoint, tmp_path, examples, "--recipe", "grpo_online", "--answer-column", "truth")


@pytest.mark.parametrize(("recipe", "responses"), [("grpo_online", 8), ("mpo_online", 8), ("distill_online", 4)])
def test_the_plan_of_an_online_run_assumes_the_longest_responses(recipe, responses, checkpoint, tmp_path, capsys):
    example = {"prompt": [rows.user("red")], "chosen": [rows.assistant("a")]}
    _, prompt = oracle.encode(oracle.load_processor(checkpoint()), example | {"images": []}, "chosen")
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "red", "answer": "1"}])
    options = ["--recipe", recipe, "--data-path", data, "--max-new-tokens", 100, "--gpus", 1, "--num-workers", 1]
    options += ["--teacher-checkpoint", checkpoint()] if recipe == "distill_online" else []
    main(["plan", "--pretrained-checkpoint", str(checkpoint()), *map(str, options)])
    output = capsys.readouterr().out
    assert f"compute {prompt - 1 + 100 * responses} tokens each if every response has --max-new-tokens 100" in output
    assert "Those times are of training alone" in output
