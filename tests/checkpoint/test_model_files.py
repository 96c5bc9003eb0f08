"""Checkpoints and exports take the files that the model needs from its folder, and no others."""

import json
import os
import shutil

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

from megatron_mpo import UserError, train
from megatron_mpo.checkpoint import huggingface, locate, store
from megatron_mpo.checkpoint.model_files import known_files
from megatron_mpo.jobs import convert
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks

SECRET = "the-users-own-key"
PRIVATE = ("args.json", "notes.txt", "secrets.jinja", "training_args.bin")


@pytest.fixture
def source(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "source")
    for name in PRIVATE:
        (folder / name).write_text(json.dumps({"hub_token": SECRET}))
    (folder / "LICENSE").write_text("Apache 2.0")
    return folder


def assert_clean(folder, said):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert "LICENSE" in [path.name for path in files] and ", ".join(PRIVATE) in " ".join(said.split())


def test_a_run_leaves_a_trainers_files_behind_and_names_them(source, tmp_path, capsys):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    outputs = {"save": tmp_path / "out/run", "export_hf": tmp_path / "out/hf", "tensorboard": False}
    on_ranks(1, train, runs.config(source, data, recipe="sft", **outputs))
    assert_clean(tmp_path / "out", capsys.readouterr().out)


def train_while_the_start_is_moved(cfg, source):
    train(cfg, callbacks=[lambda event: source.exists() and source.rename(source.with_name("moved"))])


def test_a_run_keeps_the_models_files_when_their_folder_goes(source, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    cfg = runs.config(source, data, recipe="sft", train_iters=2, export_hf=tmp_path / "hf")
    on_ranks(1, train_while_the_start_is_moved, cfg, source)
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / "hf" / name).read_bytes() == (tmp_path / "moved" / name).read_bytes()


def test_a_checkpoint_opens_after_a_trainers_file_in_it_is_deleted(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # as earlier releases copied
        patch.setattr(store, "known_files", lambda folder: [*known_files(folder), folder / "args.json"])
        convert.import_model(str(source), tmp_path / "old")
    (copied,) = tmp_path.glob("old/**/args.json")
    copied.unlink()
    assert locate.open_weights(str(tmp_path / "old")).has_fingerprint(locate.open_weights(str(source)).fingerprint)


@pytest.mark.parametrize("convert_to", [convert.import_model, convert.import_native])
def test_a_conversion_leaves_them_behind_too(convert_to, source, tmp_path):
    assert_clean(tmp_path / "out", convert_to(str(source), tmp_path / "out"))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "internvl", "smolvlm", "idefics3"])
def test_every_file_that_transformers_saves_for_a_processor_is_known(family, checkpoint, tmp_path):
    processor = oracle.load_processor(checkpoint(family))
    processor.chat_template = {"default": "{{ messages }}", "tools": "{{ messages }}{{ tools }}"}
    config = transformers.AutoConfig.from_pretrained(checkpoint(family))
    for each in (
        config,
        transformers.GenerationConfig(),
        processor,
        *map(processor.__getattribute__, processor.get_attributes()),
    ):
        each.save_pretrained(tmp_path)
    saved = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert known_files(tmp_path) == saved and tmp_path / "additional_chat_templates/tools.jinja" in saved


@pytest.mark.parametrize("convert_to", [convert.import_model, convert.import_native])
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", 500),
        ("tokenizer_config.json", None),
        ("tokenizer_config.json", 0),
        ("chat_template.jinja", 100),
        ("preprocessor_config.json", None),
        ("video_preprocessor_config.json", 20),
    ],
)
def test_a_missing_or_cut_off_file_is_refused(convert_to, name, size, source, tmp_path):
    (source / name).unlink() if size is None else os.truncate(source / name, size)
    with pytest.raises(UserError, match=f"{name}|has no tokenizer"):
        convert_to(str(source), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_refuses_a_config_without_its_tokenizer(source, tmp_path):
    convert.import_native(str(source), tmp_path / "native")
    shutil.rmtree(tmp_path / "native/iter_0000001/hf")
    (source / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="has no tokenizer"):
        convert.export_model(tmp_path / "native", tmp_path / "out", hf_model=str(source))


def test_a_model_that_transformers_has_cached_opens_offline(checkpoint, tmp_path, monkeypatch):
    from huggingface_hub import _tree_cache

    commit, repository = "a" * 40, tmp_path / "models--owner--model"
    snapshot = shutil.copytree(checkpoint(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    names = ["LICENSE", "README.md", "training_args.json", *(path.name for path in snapshot.iterdir())]
    listing = {name: _tree_cache.TreeCacheEntry(size=1, blob_id="b") for name in names}
    _tree_cache.write_tree_cache(str(repository), commit, listing)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(huggingface_hub.errors.LocalEntryNotFoundError, match="LICENSE"):
        huggingface_hub.snapshot_download("owner/model")

    with pytest.warns(UserWarning, match="lacks its licence"):
        assert huggingface.download("owner/model") == snapshot
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(UserError, match=r"incomplete.*generation_config\.json"):
        huggingface.download("owner/model")
