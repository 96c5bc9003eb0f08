"""A model's fingerprint changes with all that changes its results, and with nothing else."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from megatron_mpo.checkpoint import identity
from megatron_mpo.checkpoint.huggingface import HuggingFaceStore
from megatron_mpo.checkpoint.peft import PeftStore
from megatron_mpo.compat import CPU
from megatron_mpo.jobs.convert import import_model, import_native
from megatron_mpo.models.opening import open_model
from megatron_mpo.parallel.world import join_world
from tests.support import models
from tests.support.ranks import on_ranks

V1 = Path(__file__).parents[1] / "release" / "v1"


def store_of(folder):
    return open_model(str(folder)).store


def edit_json(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def edit_weights(folder, change):
    tensors = {name: each.clone() for name, each in models.read_tensors(folder).items()}
    change(tensors)
    models.write_tensors(folder, tensors)


def change_the_last_value(folder):
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][-1, -1].add_(1))


def swap_two_tokens(content):
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]


@pytest.fixture
def source(checkpoint):
    return checkpoint("qwen2")


@pytest.fixture
def copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors that are read whole."""
    names, read = [], HuggingFaceStore.read
    monkeypatch.setattr(HuggingFaceStore, "read", lambda store, name: names.append(name) or read(store, name))
    return names


def test_one_value_makes_another_model(source, copy):
    change_the_last_value(copy)
    assert store_of(copy).difference_from(store_of(source).fingerprint) == "other weights"


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", lambda config: config.update(rms_norm_eps=0.01)),
        ("config.json", lambda config: config.update(rope_parameters={"rope_type": "default", "rope_theta": 77.0})),
        ("tokenizer.json", swap_two_tokens),
        ("tokenizer.json", lambda content: content["model"]["merges"].pop()),
        ("tokenizer_config.json", lambda config: config.update(eos_token="<|pad|>")),
    ],
)
def test_the_config_and_the_tokenizer_count(source, copy, file, change):
    edit_json(copy / file, change)
    assert store_of(copy).difference_from(store_of(source).fingerprint) == "another config or tokenizer"


def test_paths_shards_and_the_files_that_a_run_edits_do_not_count(source, copy):
    tensors = {name: each.clone() for name, each in models.read_tensors(copy).items()}
    for file in copy.glob("model*"):
        file.unlink()
    models.write_tensors(copy, tensors, shards=3)
    edit_json(copy / "config.json", lambda config: config.update(_name_or_path="/x", transformers_version="4.1"))
    edit_json(copy / "tokenizer_config.json", lambda config: config.update(chat_template="{{ messages }}"))
    (copy / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    assert store_of(copy).fingerprint == store_of(source).fingerprint


@pytest.mark.parametrize("name", ["qwen2", "qwen3_vl_moe"])
def test_a_model_that_transformers_saved_again_is_the_same(checkpoint, tmp_path, name):
    copy = shutil.copytree(source := checkpoint(name), tmp_path / "copy")
    edit_json(copy / "config.json", lambda config: config.get("text_config", config).pop("attention_dropout"))
    recorded = store_of(copy).fingerprint
    transformers.AutoConfig.from_pretrained(source).save_pretrained(copy)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(copy)
    assert store_of(copy).fingerprint != recorded and store_of(copy).has_fingerprint(recorded)


def test_a_new_default_in_transformers_does_not_make_another_model(source, monkeypatch):
    recorded, to_dict = store_of(source).fingerprint, transformers.PreTrainedConfig.to_dict
    monkeypatch.setattr(transformers.PreTrainedConfig, "to_dict", lambda config: to_dict(config) | {"new": 1})
    assert store_of(source).fingerprint != recorded and store_of(source).has_fingerprint(recorded)


@pytest.mark.parametrize("convert", [import_model, import_native])
def test_an_import_keeps_the_identity_of_its_source(copy, tmp_path, convert):
    edit_weights(copy, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}))
    convert(str(copy), tmp_path / "imported")
    assert store_of(tmp_path / "imported").fingerprint == store_of(copy).fingerprint


def test_the_fingerprints_of_earlier_releases_still_tell_models_apart(source):
    recorded = json.loads((V1 / "imported" / "manifest.json").read_text())["fingerprint"]
    for each in (recorded, recorded[:16]):
        assert store_of(V1 / "model").has_fingerprint(each) and store_of(V1 / "imported").has_fingerprint(each)
        assert not store_of(source).has_fingerprint(each)
    of_a_run = json.loads((V1 / "full" / "iter_0000002" / "manifest.json").read_text())["fingerprint"]
    assert store_of(V1 / "full").has_fingerprint(of_a_run) and not store_of(V1 / "model").has_fingerprint(of_a_run)
    assert not store_of(source).has_fingerprint("")


def test_an_adapters_scale_counts_and_the_path_of_its_base_does_not(tmp_path):
    copy = shutil.copytree(V1 / "adapter", tmp_path / "adapter")
    recorded = PeftStore(V1 / "adapter", experts=1).fingerprint
    edit_json(copy / "adapter_config.json", lambda config: config.update(base_model_name_or_path="/elsewhere"))
    assert PeftStore(copy, experts=1).has_fingerprint(recorded)
    edit_json(copy / "adapter_config.json", lambda config: config.update(lora_alpha=99))
    assert not PeftStore(copy, experts=1).has_fingerprint(recorded)


def test_the_weights_are_read_once_until_a_file_changes(copy, reads, monkeypatch):
    monkeypatch.setattr(identity, "_SETTLED_SECONDS", 0)
    first = store_of(copy).fingerprint
    assert sorted(reads) == sorted(models.read_tensors(copy))
    reads.clear()
    assert store_of(copy).fingerprint == first and not reads
    change_the_last_value(copy)
    assert not store_of(copy).has_fingerprint(first)


def test_a_cache_that_cannot_be_written_only_costs_time(source, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SETTLED_SECONDS", 0)
    (tmp_path / "file").touch()
    store = store_of(source)
    store.cache = str(tmp_path / "file" / "cache")
    with pytest.warns(UserWarning, match="cannot be cached"):
        assert store.fingerprint == store_of(source).fingerprint


def hashed_on_a_rank(folder):
    store, names = store_of(folder), []
    read = store.read
    store.read = lambda name: names.append(name) or read(name)
    with join_world(CPU) as world:
        store.share_fingerprint(world)
        return store.fingerprint, store.digest(world), names


def test_ranks_split_the_hashing(copy):
    tensors = models.read_tensors(copy)
    hashes = sorted((name, hashlib.sha256(each.numpy().tobytes()).hexdigest()) for name, each in tensors.items())
    one, other = on_ranks(2, hashed_on_a_rank, copy)
    assert one[:2] == other[:2] == (store_of(copy).fingerprint, hashlib.sha256(repr(hashes).encode()).hexdigest())
    assert one[2] and other[2] and sorted(one[2] + other[2]) == sorted(tensors)
