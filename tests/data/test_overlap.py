"""Held-out examples share no prompt and no image with the training examples, whatever their files are called."""

import contextlib
import random
import shutil
from unittest import mock

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from megatron_mpo import UserError, train
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.data.selecting import COMMON, FIXED, Keys
from megatron_mpo.records import ExampleKind
from tests.support import rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading


@pytest.fixture
def write(tmp_path):
    """Writes a pair for each (question, *images). An image is a number, and each example has its own copy of it."""

    def write(name, examples):
        pairs = []
        for line, (question, *images) in enumerate(examples):
            files = [rows.noise_image(tmp_path / f"{name}-{line}-{each}.png", (32, 32), each) for each in images]
            sides = {"chosen": [rows.assistant(f"red {line}")], "rejected": [rows.assistant("blue")]}
            pairs.append({"prompt": [rows.user(question, len(images))], **sides, "images": list(map(str, files))})
        return rows.write_jsonl(tmp_path / f"{name}.jsonl", pairs)

    return write


def sides(reading, examples):
    return ([examples[line - 1] for line in reading.lines(part)] for part in ("train", "valid"))


def test_a_fraction_keeps_all_the_questions_about_an_image_on_one_side(checkpoint, write):
    examples = [(question, image) for image in range(10) for question in ("what", "where")]
    examples += [("compare", 2 * n, 2 * n + 1) for n in range(3)]
    data = write("a", examples)
    for seed in range(4):
        kept, valid = sides(Reading(checkpoint(), data, valid_fraction=0.25, seed=seed), examples)
        trained, held_out = ({image for _, *images in side for image in images} for side in (kept, valid))
        assert not trained & held_out and 6 <= len(valid) <= 10 and len(kept + valid) == len(examples)


def test_a_placeholder_stays_in_training_and_a_logo_ties_nothing(checkpoint, write):
    examples = [("what", 1000, n) for n in range(COMMON + 1)] + [(f"what is {n}", 2000) for n in range(COMMON + 1)]
    _, valid = sides(Reading(checkpoint(), write("a", examples), valid_fraction=0.1), examples)
    assert len(valid) == 10 and {each[1] for each in valid} == {1000}


def test_questions_about_one_image_are_split_only_if_that_is_meant(checkpoint, write):
    data = write("a", [(word, 0) for word in rows.WORDS[:10]])
    with pytest.raises(UserError, match=r"is 2 of 10 prompts, but .* groups of at least 10\..*--valid-shares images"):
        Reading(checkpoint(), data, valid_fraction=0.2)
    assert len(Reading(checkpoint(), data, valid_fraction=0.2, valid_shares="images").lines("valid")) == 2


@pytest.mark.parametrize(
    ("shares", "kept"), [("nothing", [1, 2, 7, 8]), ("images", [1, 2, 3, 4, 7, 8]), ("prompts", [*range(1, 9)])]
)
def test_a_held_out_file_loses_what_overlaps_and_lists_it(shares, kept, checkpoint, write):
    data = write("a", [("what", 0), ("where", 1), ("why",)])
    valid = write("b", [("what", 2), ("what",), ("which", 0), ("both", 3, 1), ("what", 0), ("why",), ("a",), ("b",)])
    reading = Reading(checkpoint(), data, valid_data_path=valid, valid_shares=shares)
    listed = [(each.line, each.cause) for each in reading.selection.left_out(reading.options)]
    assert reading.lines("valid") == kept and listed == [(n, "trained on") for n in range(1, 9) if n not in kept]
    assert len(reading.lines()) == 3


def test_an_image_inside_the_file_is_the_same_image(checkpoint, write, tmp_path):
    data, valid = write("a", [("what", 0)]), write("b", [("where", 0), ("where", 1)])
    pairs = [
        each | {"images": [data_uri((tmp_path / each["images"][0]).read_bytes())]} for each in rows.read_jsonl(valid)
    ]
    assert Reading(checkpoint(), data, valid_data_path=rows.write_jsonl(valid, pairs)).lines("valid") == [2]


def test_a_copy_of_the_training_file_is_refused(checkpoint, write, tmp_path):
    data = write("a", [("what", 0), ("why",)])
    with pytest.raises(UserError, match=r"All 2 held-out examples overlap .*copy\.jsonl:1.*--valid-shares prompts"):
        Reading(checkpoint(), data, valid_data_path=shutil.copy(data, tmp_path / "copy.jsonl"))


def test_a_held_out_file_may_not_lose_most_of_its_examples(checkpoint, write):
    data, valid = write("a", [("what", 0)]), write("b", [("what", 0), ("where", 0), ("why", 0), ("what", 1)])
    with pytest.raises(UserError, match=r"3 of 4 held-out examples overlap .*--valid-shares images"):
        Reading(checkpoint(), data, valid_data_path=valid)
    assert Reading(checkpoint(), data, valid_data_path=valid, valid_shares="images").lines("valid") == [2, 3, 4]


def chats(path, *examples):
    """Each is a system message or None, and then the questions."""
    written = []
    for system, *questions in examples:
        turns = [each for question in questions for each in (rows.user(question), rows.assistant("red"))]
        written.append({"messages": turns, "system": system})
    return rows.write_jsonl(path, written)


def test_a_question_is_found_in_a_longer_chat_and_under_another_system_message(checkpoint, tmp_path):
    trained = [("be brief", "first", "more"), ("be brief", "second"), (None, "third"), (None, "hello")]
    trained += [(f"text {n}", "sum it up") for n in range(FIXED)]
    shared = [(None, "first"), (None, "second"), ("be long", "third"), ("text 0", "sum it up")]
    new = [(None, "more"), (None, "hello", "what"), ("another text", "sum it up"), (None, "new")]
    data, valid = chats(tmp_path / "a.jsonl", *trained), chats(tmp_path / "b.jsonl", *shared, *new)
    assert Reading(checkpoint(), data, valid_data_path=valid, example_kind=ExampleKind.CHOSEN).lines("valid") == [
        5,
        6,
        7,
        8,
    ]


def test_a_fraction_keeps_a_question_with_its_longer_chat_and_parts_chats_that_only_begin_alike(checkpoint, tmp_path):
    examples = [each for word in "abcd" for each in ((None, word), (None, word, "more"))]
    examples += [(None, "hello", word) for word in "abcdefgh"]
    data = chats(tmp_path / "a.jsonl", *examples)
    reading = Reading(checkpoint(), data, valid_fraction=0.5, example_kind=ExampleKind.CHOSEN)
    kept, valid = ({each[1] for each in side} for side in sides(reading, examples))
    assert kept & valid == {"hello"} and len(valid) > 1 and not len(reading.selection.overlap.left_out)


@pytest.mark.parametrize("count", [1, 40, 2000])
def test_the_groups_are_scipys_connected_components(count):
    rng = random.Random(count)
    examples = np.repeat(np.arange(count), 2)
    values = np.array([rng.randrange(2 * count) for _ in examples])
    graph = coo_array((np.ones(len(values)), (examples, count + values)), shape=(3 * count,) * 2)
    labels = connected_components(graph, directed=False)[1][:count].tolist()
    found = Keys(examples, values.astype(np.uint64), np.zeros(len(values), np.uint8)).groups(np.arange(count), count)
    assert found.tolist() == [labels.index(each) for each in labels]


def test_a_resumed_run_of_an_earlier_release_keeps_its_split_by_prompt(checkpoint, write, tmp_path):
    """That release split as --valid-shares images does, and its selection.npz had no content keys."""
    data, run = (
        write("a", [(question, image) for image in range(5) for question in ("what", "where")]),
        tmp_path / "run",
    )
    options = {"valid_fraction": 0.3, "train_iters": 2, "global_batch_size": 2, "save": run, "tensorboard": False}
    on_ranks(1, train, runs.config(checkpoint(), data, "sft", valid_shares="images", exit_interval=1, **options))
    stored = dict(np.load(run / "iter_0000001/selection.npz"))
    released = {name: stored[name] for name in ("train", "valid", "checksum", "prompt_key", "bad", "note")}
    with mock.patch.object(np, "load", return_value=contextlib.nullcontext(released | {"format_version": 1})):
        context = runs.open_and_close(runs.config(checkpoint(), data, "sft", **options))
    held_out = stored["valid"].cumsum().tolist()
    alone = sum(index ^ 1 not in held_out for index in held_out)  # the other question about its image is trained on
    assert context.data.valid.indices.tolist() == held_out and context.description.snapshot.is_by_prompt
    assert alone and f"{alone} held-out examples overlap with training" in context.data.overlap.note
