"""Which examples a run gets, in what order, and when they may come from the cache."""

import collections
import gc
import itertools
import json
import os
import shutil

import numpy as np
import pytest

from megatron_mpo import UserError
from megatron_mpo.data import statistics
from megatron_mpo.data.batch_source import BatchOrder
from megatron_mpo.data.cache import indexer
from megatron_mpo.records import ExampleKind
from tests.support import rows
from tests.support.reading import Reading, assert_same


def numbered(path, count, *, per_prompt=1):
    return rows.write_jsonl(
        path, [{"question": f"{path.stem} {n // per_prompt}", "chosen": str(n), "rejected": ""} for n in range(count)]
    )


def test_repeat_time_takes_a_seeded_sample_and_honours_fractions_above_one(checkpoint, tmp_path):
    numbered(tmp_path / "a.jsonl", 40)
    entries = {"half": 0.25, "more": 2.5, "none": 0}
    (meta := tmp_path / "meta.json").write_text(
        json.dumps({name: {"annotation": "a.jsonl", "repeat_time": times} for name, times in entries.items()})
    )
    first, again, other = (Reading(checkpoint(), meta, seed=seed).lines() for seed in (0, 0, 1))
    assert len(set(first[:10])) == 10
    assert collections.Counter(collections.Counter(first[10:]).values()) == {2: 20, 3: 20}
    assert first == again != other


def test_weights_give_each_source_its_share(checkpoint, tmp_path):
    reading = Reading(
        checkpoint(), numbered(tmp_path / "a.jsonl", 10), numbered(tmp_path / "b.jsonl", 70), data_weights=[3, 1]
    )
    assert np.bincount(reading.selection.train.indices >= 10).tolist() == [60, 20]


def test_a_split_keeps_a_prompts_pairs_together(checkpoint, tmp_path):
    reading = Reading(checkpoint(), numbered(tmp_path / "a.jsonl", 100, per_prompt=5), valid_fraction=0.2)
    train, valid = ({(line - 1) // 5 for line in reading.lines(split)} for split in ("train", "valid"))
    assert (len(train), len(valid), train & valid) == (16, 4, set())
    assert sorted(reading.lines() + reading.lines("valid")) == list(range(1, 101))
    assert "80 with an empty response" in statistics.counts(reading.selection)


def test_each_epoch_has_every_example_once_and_skipping_replays_nothing(checkpoint, tmp_path):
    dataset = Reading(checkpoint(), numbered(tmp_path / "a.jsonl", 10)).selection.train

    def steps(count, *, seed, skip=0):
        source = BatchOrder(dataset, batch_size=4, seed=seed)
        return [[example.line - 1 for example in source.examples(skip + step)] for step in range(1, count + 1)]

    assert steps(4, seed=None) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3]]
    shuffled = steps(9, seed=3)
    assert sorted(itertools.chain(*shuffled[:3])) == sorted(itertools.chain(*shuffled[3:6])) == list(range(10))
    assert shuffled[:3] != shuffled[3:6]
    assert steps(4, seed=3, skip=5) == shuffled[5:]


def test_a_long_example_is_skipped_or_has_its_responses_truncated_but_never_its_image(checkpoint, tmp_path):
    rows.noise_image(tmp_path / "a.png", (320, 320))
    long = {"question": "red", "chosen": " green" * 50, "rejected": " blue" * 3}
    path = rows.write_jsonl(tmp_path / "a.jsonl", [long, long | {"chosen": "red"}, long | {"image": "a.png"}])
    whole = Reading(checkpoint(), path)
    (sample,) = whole.items[0]
    length = len(sample.prompt) - 1 + sum(map(len, sample.responses))

    assert Reading(checkpoint(), path, seq_length=length).lines() == [1, 2]
    assert Reading(checkpoint(), path, seq_length=length - 1).lines() == [2]
    cut = Reading(checkpoint(), path, seq_length=length - 10, truncate_responses=True)
    assert (cut.lines(), cut.selection.truncated.tolist(), cut.selection.too_long.tolist()) == ([1, 2], [0], [2])
    assert [response for _, response in cut.texts()[:2]] == [" green" * 42, " blue" * 3 + "<|im_end|>\n"]


@pytest.fixture
def cached(checkpoint, tmp_path):
    """Reads 40 examples, which make two cache files, and says how many had to be checked."""
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    path = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [1] * 40))

    def read(**options):
        return Reading(model, path, data_cache_path=tmp_path / "cache", **options)

    assert read(num_workers=2).selection.catalog.examples_checked == 40
    return read


def test_a_second_start_checks_nothing_and_gives_the_same(cached, checkpoint, tmp_path):
    again = cached(seed=5, seq_length=500, share_prompt=False)
    assert again.selection.catalog.examples_checked == 0
    assert_same(again.sequences(), Reading(checkpoint(), tmp_path / "a.jsonl").sequences())


def edit_keeping_size_and_time(path, old, new):
    before = path.stat()
    assert old in path.read_text() and len(old) == len(new)
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "options", "checked"),
    [
        (lambda d: edit_keeping_size_and_time(d / "a.jsonl", "red", "tan"), {}, 40),
        (lambda d: edit_keeping_size_and_time(d / "model/chat_template.jinja", "tools", "fools"), {}, 40),
        (lambda d: edit_keeping_size_and_time(d / "model/preprocessor_config.json", "1024", "4096"), {}, 40),
        (lambda d: rows.noise_image(d / "0-39-0.png", (200, 200)), {}, 8),
        (lambda d: (d / "0-0-0.png").unlink(), {}, 32),
        (lambda d: os.truncate(next(d.glob("cache/*/*/000001.arrow")), 99), {}, 8),
        (lambda d: None, {"max_pixels": 2048}, 40),
        (lambda d: None, {"example_kind": ExampleKind.CHOSEN}, 40),
    ],
    ids=["data", "template", "processor", "an image", "a missing image", "a damaged cache file", "pixel cap", "sft"],
)
def test_whatever_affects_an_example_has_it_checked_again(change, options, checked, cached, tmp_path):
    change(tmp_path)
    assert cached(**options).selection.catalog.examples_checked == checked


def test_workers_do_not_collect_the_garbage_that_they_inherit(checkpoint, tmp_path, monkeypatch):
    class Garbage:
        def __del__(self):
            (tmp_path / f"collected-by-{os.getpid()}").touch()

    monkeypatch.setattr(
        indexer, "_start_worker", lambda preprocessor, start=indexer._start_worker: (gc.collect(), start(preprocessor))
    )
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    gc.disable()
    try:
        cycle = [Garbage()]
        cycle.append(cycle)
        del cycle
        Reading(checkpoint(), data, num_workers=2)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.glob("collected-by-*")] == [f"collected-by-{os.getpid()}"]


def test_a_number_after_a_path_takes_a_seeded_sample_of_that_size(checkpoint, tmp_path):
    path = numbered(tmp_path / "a.jsonl", 40)
    ten, again, other = (Reading(checkpoint(), f"{path}#10", seed=seed).lines() for seed in (0, 0, 1))
    assert len(set(ten)) == len(ten) == 10 and ten == again != other and ten != list(range(1, 11))
    assert sorted(collections.Counter(Reading(checkpoint(), f"{path}#90").lines()).values()) == [2] * 30 + [3] * 10

    reading = Reading(checkpoint(), f"{path}#10", valid_fraction=0.2)
    assert sorted(reading.lines() + reading.lines("valid")) == ten and len(reading.lines("valid")) == 2
    assert len(Reading(checkpoint(), path, valid_data_path=f"{path}#3", valid_shares="prompts").lines("valid")) == 3
    (folder := tmp_path / "shard#2").mkdir()  # its own name
    assert len(Reading(checkpoint(), numbered(folder / "b.jsonl", 5).parent).lines()) == 5


def test_a_number_after_a_meta_file_counts_over_all_its_entries(checkpoint, tmp_path):
    entries = {name: {"annotation": numbered(tmp_path / f"{name}.jsonl", 10).name} for name in "ab"}
    (meta := tmp_path / "meta.json").write_text(json.dumps(entries))
    assert len(Reading(checkpoint(), f"{meta}#15").lines()) == 15
    with pytest.raises(UserError, match="asks for no example"):
        Reading(checkpoint(), f"{meta}#0")


@pytest.mark.parametrize(
    ("mask", "variables", "share"),
    [
        (12, {"SLURM_PROCID": "3", "SLURM_CPUS_ON_NODE": "96"}, 12),
        (96, {"SLURM_PROCID": "3", "SLURM_CPUS_ON_NODE": "96"}, 12),
        (32, {"SLURM_PROCID": "0", "SLURM_CPUS_ON_NODE": "96", "TORCHELASTIC_RUN_ID": "none"}, 4),
    ],
    ids=["bound tasks", "unbound tasks", "torchrun in one task"],
)
def test_eight_ranks_divide_only_the_cores_that_they_share(mask, variables, share, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask)))
    monkeypatch.setattr(os, "environ", variables | {"LOCAL_WORLD_SIZE": "8"})
    assert indexer.share_of_cores() == share
