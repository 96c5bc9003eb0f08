"""Hub datasets, through the real `huggingface_hub` and `datasets`, from a stand-in Hub on the loopback interface."""

import hashlib
import json
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from benchmarks import loopback
from megatron_mpo import UserError
from megatron_mpo.data.formats.turns import text_of
from megatron_mpo.data.readers.columns import COLUMNS, to_columns
from megatron_mpo.data.readers.containers import read_examples
from megatron_mpo.data.readers.sources import find_sources
from tests.support import rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading

pytestmark = pytest.mark.filterwarnings("error::UserWarning:megatron_mpo")

COMMIT = "c" * 40
SUBSETS = """
- config_name: en
  data_files:
  - {split: train, path: "english/part-*"}
  - {split: test, path: english/held.jsonl}
- config_name: fr
  data_dir: french
"""
WITH_DEFAULT = """
- {config_name: en, data_dir: a}
- {config_name: fr, data_dir: b, default: true}
"""
SUBSET_FILES = ["english/part-1.jsonl", "english/part-0.jsonl", "english/held.jsonl"]
SUBSET_FILES += ["french/train.jsonl", "french/dev.jsonl", "french/test.jsonl"]


class Hub(loopback.Server):
    """Serves one dataset, owner/pairs."""

    def __init__(self):
        super().__init__(Handler)
        self.files, self.downloaded, self.requests = {}, [], []

    def publish(self, names, configs=None):
        """Each file holds one example, whose question is the file's name."""
        self.files = {name: json.dumps({"question": name, "chosen": "b", "rejected": "c"}).encode() for name in names}
        if configs:
            self.files["README.md"] = f"---\nconfigs:{configs}---\n".encode()


class Handler(loopback.Handler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.split("/", 6)[-1]
        self.server.requests.append((self.command, path))
        if path.startswith("/api/datasets/owner/pairs/tree/"):
            tree = [{"type": "file", "path": key, "size": len(data), "oid": oid(data)} for key, data in files.items()]
            self.reply(200, tree)
        elif path.startswith("/api/datasets/owner/pairs"):
            self.reply(200, {"id": "owner/pairs", "sha": COMMIT})
        elif path.startswith("/datasets/owner/pairs/resolve/") and name in files:
            if self.command == "GET":
                self.server.downloaded.append(name)
            self.reply(200, files[name], {"ETag": oid(files[name]), "X-Repo-Commit": COMMIT})
        else:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    endpoint = server.origin
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    with server:
        yield server


def files_of(location, *, held_out=False, download=True):
    (source,) = find_sources(str(location), media_root=None, held_out=held_out, download=download)
    return source.files


def examples(location, **options):
    raws = [raw for file in files_of(location, **options) for raw in read_examples(file, COLUMNS)]
    return [(raw.line, to_columns(raw.content, {})) for raw in raws]


def questions(location, **options):
    return [example["question"] for _, example in examples(location, **options)]


def loaded_by_datasets(hub, folder, subset, split):
    for name, content in hub.files.items():
        (folder / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "clone" / name).write_bytes(content)
    loaded = datasets.load_dataset(str(folder / "clone"), subset, split=split, cache_dir=str(folder / "arrow"))
    return list(loaded["question"])


@pytest.mark.parametrize(
    ("location", "held_out", "subset", "split"),
    [
        ("owner/pairs/en", False, "en", "train"),
        ("owner/pairs/en", True, "en", "test"),
        ("owner/pairs/fr", False, "fr", "train"),
        ("owner/pairs/fr", True, "fr", "validation"),
        ("owner/pairs/fr:test", False, "fr", "test"),
    ],
)
def test_a_subset_and_split_give_what_load_dataset_does(location, held_out, subset, split, hub, tmp_path):
    hub.publish(SUBSET_FILES, SUBSETS)
    expected = loaded_by_datasets(hub, tmp_path, subset, split)
    assert questions(location, held_out=held_out) == expected
    assert hub.downloaded == ["README.md", *expected]


def test_the_default_subset_is_read_when_none_is_named(hub):
    hub.publish(["a/train.jsonl", "b/train.jsonl"], WITH_DEFAULT)
    assert questions("owner/pairs") == ["b/train.jsonl"]


def test_a_folder_is_a_subset_where_the_card_declares_none(hub):
    hub.publish(["harmless/train.jsonl", "helpful/train.jsonl", "helpful/test.jsonl"])
    assert questions("owner/pairs/helpful") == ["helpful/train.jsonl"]
    assert questions("owner/pairs") == ["harmless/train.jsonl", "helpful/train.jsonl"]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("owner/pairs", "several subsets and no default. Write owner/pairs/SUBSET with one of: en, fr"),
        ("owner/pairs:en", "Write owner/pairs/SUBSET with one of: en, fr"),
        ("owner/pairs/de", "has no subset de. .* en, fr"),
        ("owner/pairs/en:dev", "has no dev split. Write owner/pairs/en:SPLIT with one of: train, test"),
        ("owner/absent", "owner/absent does not exist here, and could not be read .* 404"),
    ],
)
def test_an_ambiguous_or_absent_name_is_refused_with_the_choices(location, message, hub):
    hub.publish([*SUBSET_FILES, "german/train.jsonl"], SUBSETS)
    with pytest.raises(UserError, match=message):
        files_of(location)


def test_a_subset_written_as_in_ms_swift_is_pointed_to_our_spelling(hub):
    hub.publish(["a/train.jsonl", "b/train.jsonl"], WITH_DEFAULT)
    with pytest.raises(UserError, match="For the subset en, write owner/pairs/en"):
        files_of("owner/pairs:en")


@pytest.mark.parametrize(
    ("path", "message"),
    [("gone.jsonl", "lacks a data file .*owner/pairs/gone.jsonl"), ("'*.tar'", "train split .* has no data files")],
)
def test_a_split_with_no_readable_file_is_refused(path, message, hub):
    hub.publish(["a.jsonl", "a.tar"], f"\n- {{config_name: en, data_files: {path}}}\n")
    with pytest.raises(UserError, match=message):
        files_of("owner/pairs/en")


def test_lines_and_numbers_stay_as_written_beside_media_and_a_loading_script(hub):
    hub.publish(["pairs.py", "images/1.png", "images/2.png"])
    hub.files["train-1.csv"] = b"question,chosen\n\nb,2.50\n"
    hub.files["train-0.jsonl"] = b'\n{"question": "a", "chosen": 1.50}\n'
    assert [(line, text_of(each["chosen"], "")) for line, each in examples("owner/pairs")] == [(2, "1.50"), (3, "2.50")]


def test_a_split_of_parquet_shards_gives_the_tokens_of_the_same_local_file(hub, checkpoint, tmp_path):
    pq.write_table(pa.Table.from_pylist([{"question": "a", "chosen": "b", "rejected": "c"}]), tmp_path / "a.parquet")
    hub.files = {
        "data/train_prefs-00000-of-00001.parquet": (tmp_path / "a.parquet").read_bytes(),
        "data/train_sft-00000-of-00001.parquet": b"not read",
    }
    local = Reading(checkpoint(), tmp_path / "a.parquet").texts()
    assert Reading(checkpoint(), "owner/pairs:train_prefs").texts() == local
    with pytest.raises(UserError, match=r"has no train split.* train_prefs, train_sft"):
        files_of("owner/pairs")


@pytest.mark.parametrize(
    ("names", "held_out", "split"),
    [(["train.jsonl", "train_extra.jsonl"], False, "train"), (["valid.jsonl", "test.jsonl"], True, "validation")],
)
def test_files_are_chosen_as_load_dataset_chooses_them_whatever_their_names_suggest(
    names, held_out, split, hub, tmp_path
):
    hub.publish(names)
    assert questions("owner/pairs", held_out=held_out) == loaded_by_datasets(hub, tmp_path, None, split)


@pytest.mark.parametrize("entry", ["data_files: ../own.jsonl", "data_files: TMP/own.jsonl", "data_dir: TMP"])
def test_a_card_cannot_name_files_outside_its_repository(entry, hub, tmp_path):
    (tmp_path / "own.jsonl").write_text("{}")
    hub.publish(["a.jsonl"], f"\n- {{config_name: en, {entry.replace('TMP', str(tmp_path))}}}\n")
    with pytest.raises(UserError, match="outside its repository"):
        files_of("owner/pairs/en")


@pytest.mark.parametrize("is_unpacked", [False, True], ids=["in the cache", "in a local folder"])
def test_media_stay_inside_the_datasets_folder_or_the_media_root(is_unpacked, hub, checkpoint, tmp_path):
    (tmp_path / "private").mkdir()
    private = rows.noise_image(tmp_path / "private/a.png", (32, 32), 0)
    ways = [{"image": str(private)}, {"image": f"file://{private}"}, {"image": "../" * 20 + str(private)}]
    ways += [{"image": "a.png", "media_root": str(private.parent)}, {"image": "a.png"}]
    lines = [json.dumps({"question": "a", "chosen": "b", "rejected": "c"} | each) for each in ways]
    hub.files = {"train.jsonl": "\n".join(lines).encode(), "a.png": private.read_bytes()}
    huggingface_hub.snapshot_download("owner/pairs", repo_type="dataset", local_dir="copy" if is_unpacked else None)
    location = "copy/train.jsonl" if is_unpacked else "owner/pairs"

    reading = Reading(checkpoint(), location, on_bad_row="skip")
    assert reading.lines() == [5]
    assert [f"{private}, outside its folder" in problem for problem in reading.problems] == [True] * 4
    assert Reading(checkpoint(), location, media_root=private.parent).lines() == [1, 2, 3, 4, 5]


def test_a_dry_run_names_the_files_and_downloads_only_the_card(hub):
    hub.publish(SUBSET_FILES, SUBSETS)
    assert [path.as_posix() for path in files_of("owner/pairs/fr", download=False)] == ["french/train.jsonl"]
    assert hub.downloaded == ["README.md"]


@pytest.mark.parametrize("offline_mode", [True, False], ids=["HF_HUB_OFFLINE", "unreachable"])
@pytest.mark.parametrize(
    ("location", "configs"), [("owner/pairs/en", SUBSETS), ("owner/pairs", None)], ids=["card", ""]
)
def test_a_cached_dataset_gives_the_same_files_offline(location, configs, offline_mode, hub, monkeypatch):
    hub.publish(SUBSET_FILES, configs)
    online = files_of(location)
    hub.__exit__()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_mode)
    assert files_of(location) == online


def test_a_partly_cached_split_is_refused_offline(hub, monkeypatch):
    hub.publish(SUBSET_FILES, SUBSETS)
    files_of("owner/pairs/en", download=False)
    huggingface_hub.hf_hub_download("owner/pairs", "english/part-0.jsonl", repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="an offline run needs an earlier download"):
        files_of("owner/pairs/en")


def test_files_cached_one_by_one_are_refused_offline_because_some_may_be_missing(hub, monkeypatch):
    hub.publish(SUBSET_FILES, SUBSETS)
    for name in ("README.md", "english/held.jsonl"):
        huggingface_hub.hf_hub_download("owner/pairs", name, repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="may be missing"):
        files_of("owner/pairs/en:test")


@pytest.mark.parametrize("location", ["data/typo", "data/typo/more", "absent/a.jsonl", "absent/folder/a.jsonl"])
def test_a_mistyped_path_is_not_taken_for_a_hub_dataset(location, hub, tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match=rf"The data {location} does not exist\."):
        files_of(location)


def test_a_saved_dataset_dict_gives_its_default_splits(tmp_path):
    def save(*splits):
        parts = {split: datasets.Dataset.from_list([{"question": split}]) for split in splits}
        datasets.DatasetDict(parts).save_to_disk(folder := tmp_path / "_".join(splits))
        return folder

    assert questions(save("train", "test", "validation")) == ["train"]
    assert questions(save("test", "validation"), held_out=True) == ["validation"]
    assert questions(save("pairs")) == ["pairs"]
    with pytest.raises(UserError, match=r"has no train split.*: test, train_sft"):
        files_of(save("train_sft", "test"))


def _open_a_run(settings, cfg):
    vars(constants).update(settings)
    return len(runs.open_and_close(cfg).data.train)


def test_the_hub_gets_as_many_requests_from_three_ranks_as_from_one(hub, checkpoint, tmp_path):
    hub.publish([f"train-{number}.jsonl" for number in range(3)])
    names = "ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"
    settings, counts = {name: getattr(constants, name) for name in (*names, "HF_HUB_DISABLE_TELEMETRY")}, []
    for ranks in (1, 3):
        hub.requests.clear()
        cfg = runs.config(checkpoint("qwen3"), "owner/pairs", global_batch_size=3)
        assert on_ranks(ranks, _open_a_run, settings | {"HF_HUB_CACHE": str(tmp_path / str(ranks))}, cfg) == [3] * ranks
        counts.append(sorted(hub.requests))
    assert counts[0] == counts[1]
