"""Converting native checkpoints: the folders that the peers write, and those that must be refused."""

import argparse
import http
import json
import os
import pickle
import shutil

import pytest
import torch
import transformers
import yaml

from megatron_mpo import UserError
from megatron_mpo.checkpoint import locate
from megatron_mpo.cli.inference import ConvertCheckpoint
from megatron_mpo.jobs import convert, verify
from megatron_mpo.models.opening import open_model
from tests.jobs.test_conversion import MakesAFolder, assert_same_folder
from tests.support import models
from tests.support.native import read_entries, write_native
from tests.support.ranks import on_ranks

QKV, NORM = "decoder.layers.self_attention.linear_qkv.weight", "decoder.final_layernorm.weight"
VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("qwen3")


@pytest.fixture(scope="module")
def tensors(source, tmp_path_factory):
    convert.import_native(str(source), root := tmp_path_factory.mktemp("native"))
    return read_entries(root / "iter_0000001")[0]


def command(*words):
    ConvertCheckpoint.main([str(word) for word in words])


def config_only(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    "model", ["llama-old", "qwen3_vl-tied", "qwen3_vl_moe", "qwen3_vl_moe-released-old", "deepseek_v3-separate"]
)
def test_there_and_back_is_bit_exact_and_needs_no_other_folder(model, checkpoint, tmp_path):
    source = checkpoint(model, dtype=torch.bfloat16, shards=3)
    convert.import_native(str(source), tmp_path / "native", shard_gb=1e-4)
    convert.export_model(tmp_path / "native", tmp_path / "hf")
    assert len(list(tmp_path.glob("native/iter_0000001/*.distcp"))) > 2
    assert_same_folder(tmp_path / "hf", source)
    assert open_model(str(tmp_path / "native")).store.fingerprint == open_model(str(source)).store.fingerprint


def test_the_command_imports_exports_and_verifies(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    native = ("--megatron-path", tmp_path / "native")
    command("import", "--keys", "megatron", "--hf-model", source, *native, "--max-shard-gb", 1)
    shutil.rmtree(tmp_path / "native/iter_0000001/hf")
    with pytest.raises(UserError, match=r"names no Hugging Face model.*--hf-model"):
        command("export", *native, "--hf-path", tmp_path / "hf")
    command("export", *native, "--hf-model", source, "--hf-path", tmp_path / "hf")
    assert_same_folder(tmp_path / "hf", source)
    assert "tensors are equal" in on_ranks(1, verify.verify_model, str(source), tmp_path / "native")[0]

    for words, message in (
        (("export", *native, "--hf-path", "a", "--keys", "hf"), "--keys would have no effect"),
        (("verify", "--hf-path", source, "--hf-model", source), "--hf-model would have no effect"),
        (("import", *native, "--hf-path", source, "--hf-model", source), "Give one of them"),
        (("export", *native, "--hf-model", source), "export needs --hf-path"),
    ):
        with pytest.raises(UserError, match=message):
            command(*words)


@pytest.mark.parametrize("model", ["qwen3_vl_moe-released", "qwen3_moe-separate"])
def test_with_only_a_config_the_experts_take_the_released_form(model, checkpoint, tmp_path):
    convert.import_native(str(checkpoint(model)), tmp_path / "native")
    shutil.rmtree(tmp_path / "native/iter_0000001/hf")
    files = config_only(checkpoint(model), tmp_path / "files")
    convert.export_model(tmp_path / "native", tmp_path / "hf", hf_model=str(files))
    assert_same_folder(tmp_path / "hf", checkpoint(model))


def test_a_tied_head_that_the_source_stores_comes_back(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("qwen3-tied"), tmp_path / "source")
    stored = {name: tensor.clone() for name, tensor in models.read_tensors(source).items()}
    models.write_tensors(source, stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()})
    convert.import_native(str(source), tmp_path / "native")
    assert "output_layer.weight" not in read_entries(tmp_path / "native/iter_0000001")[0]
    convert.export_model(tmp_path / "native", tmp_path / "hf")
    assert_same_folder(tmp_path / "hf", source)


def test_the_model_that_a_folder_names_is_found_and_none_of_its_code_runs(source, tensors, tmp_path):
    trap = MakesAFolder(tmp_path / "ran")
    state = {"rng_state/shard_0_1": trap, "optimizer.state.exp_avg.x": torch.ones(2), f"{NORM}._extra_state": trap}
    iteration = write_native(tmp_path / "root", tensors | state, "release", "release") / "release"
    for name in ("common.pt", "train_state.pt"):
        (iteration / name).write_bytes(pickle.dumps(trap))
    for path, text in (
        (iteration / "run_config.yaml", f"model:\n  _target_: os.mkdir\n  hf_model_id: {source}\n"),
        (iteration / "run_config.yaml", f"model:\n  extra_checkpoint_metadata:\n    hf_model_id: {source}\n"),
        (iteration.parent / "args.json", json.dumps({"model_dir": "/on/another/machine", "model": str(source)})),
    ):
        path.write_text(text)
        for name in (iteration, iteration.parent):
            store = open_model(str(name)).store
            assert store.model_files == source and store.fingerprint == open_model(str(source)).store.fingerprint
        path.unlink()

    (iteration / "run_config.yaml").write_text(f"model: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    with pytest.raises(UserError, match="not plain YAML"):
        open_model(str(iteration))
    (iteration / "run_config.yaml").write_text("model:\n  hf_model_id: /on/another/machine")
    with pytest.raises(UserError, match=r"/on/another/machine, which is not on this machine.*--hf-model"):
        open_model(str(iteration))
    (iteration / ".metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(UserError, match="no checkpoint needs"):
        open_model(str(iteration), str(source))
    assert not (tmp_path / "ran").exists()


def test_a_stored_chunk_cannot_run_code(source, tensors, tmp_path):
    iteration = write_native(tmp_path, tensors) / "iter_0000100"
    metadata = torch.distributed.checkpoint.FileSystemReader(iteration).read_metadata()
    (at,) = (each for index, each in metadata.storage_data.items() if index.fqn == NORM)
    with (iteration / at.relative_path).open("r+b") as file:
        file.seek(at.offset)
        file.write(pickle.dumps(MakesAFolder(tmp_path / "ran"), protocol=2))
    with pytest.raises(UserError, match=f"{NORM} cannot be read .it is no plain tensor"):
        convert.export_model(tmp_path, tmp_path / "hf", hf_model=str(source))
    assert not (tmp_path / "ran").exists() and not (tmp_path / "hf").exists()


def test_the_tracker_file_says_which_iteration_is_complete(tensors, tmp_path):
    write_native(tmp_path, tensors)
    (tmp_path / "iter_0000200").mkdir()
    assert locate.native_checkpoint(str(tmp_path)) == tmp_path / "iter_0000100"
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("300")
    with pytest.raises(UserError, match="saved step 300, but that checkpoint is gone"):
        locate.native_checkpoint(str(tmp_path))


def test_ms_swifts_usual_folder_is_read_by_its_safetensors(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "checkpoint-7")
    (folder / "iter_0000007").mkdir()
    (folder / "iter_0000007/common.pt").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    (folder / "latest_checkpointed_iteration.txt").write_text("7")
    convert.import_native(str(folder), tmp_path / "native")
    convert.export_model(tmp_path / "native", tmp_path / "hf")
    assert_same_folder(tmp_path / "hf", source)
    with pytest.raises(UserError, match="is a Hugging Face folder already"):
        convert.export_model(folder, tmp_path / "again")


def test_a_vocabulary_that_holds_every_token_is_filled_up_aloud(source, tensors, tmp_path):
    write_native(tmp_path / "native", tensors | {key: tensors[key][:328] for key in VOCABULARY})
    said = convert.export_model(tmp_path / "native", tmp_path / "hf", hf_model=str(source))
    assert "a vocabulary of 328 and the config 331" in said and "zeros" in said
    head, expected = (models.read_tensors(each)["lm_head.weight"] for each in (tmp_path / "hf", source))
    assert torch.equal(head[:328], expected[:328]) and head.shape == expected.shape and not head[328:].any()


def test_deepseeks_prediction_layers_are_left_out_aloud(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("deepseek_v3-separate"), tmp_path / "source")
    stored = {name: tensor.clone() for name, tensor in models.read_tensors(source).items()}
    models.write_tensors(source, stored | {"model.layers.6.eh_proj.weight": torch.ones(3)})
    assert "such as model.layers.6.eh_proj.weight" in convert.import_native(str(source), tmp_path / "ours")
    theirs = read_entries(tmp_path / "ours/iter_0000001")[0] | {"mtp.layers.0.eh_proj.weight": torch.ones(3)}
    said = convert.export_model(write_native(tmp_path / "theirs", theirs), tmp_path / "hf", hf_model=str(source))
    assert "prediction layers" in said and models.read_tensors(tmp_path / "hf").keys() == stored.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {key: t[key] for key in t if key != QKV}, f"{QKV} .*is missing"),
        (lambda t: t | {"decoder.layers.mlp.linear_fc1.bias": torch.ones(6, 112)}, "linear_fc1.bias has no place"),
        (lambda t: t | {QKV: t[QKV][:5]}, rf"{QKV} has the wrong shape: \[5, 128, 40\], not \[6, 128, 40\]"),
        (lambda t: t | {VOCABULARY[0]: t[VOCABULARY[0]][:, :8]}, f"{VOCABULARY[0]} has the wrong shape"),
        (
            lambda t: t | {key: t[key][:256] for key in VOCABULARY},
            f"{VOCABULARY[0]} has the wrong shape, with 256 rows",
        ),
        (lambda t: t | {VOCABULARY[1]: t[VOCABULARY[1]][:328]}, f"{VOCABULARY[1]} has 328"),
        (lambda t: t | {QKV: t[QKV].to(torch.float8_e4m3fn)}, f"{QKV} is quantized"),
        (lambda t: {"decoder.layers.mlp.linear_fc1.adapter.linear_in.weight": t[QKV]}, "holds a LoRA adapter"),
        (lambda t: {"decoder.layers.mlp.linear_fc1.lora_A.default.weight": t[QKV]}, "holds a LoRA adapter"),
        (lambda t: {f"model.module.{key}": t[key] for key in t}, "fsdp_dtensor"),
        (lambda t: t | {"decoder.layers.0.mlp.linear_fc1.weight_w": t[QKV]}, "singleton_local_shards"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(change, message, source, tensors, tmp_path):
    with pytest.raises(UserError, match=message):
        open_model(str(write_native(tmp_path, change(tensors))), str(source))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: (it / "mp_rank_00").mkdir(), r"mp_rank_\* folders.*--ckpt-convert-format torch_dist"),
        (lambda it: (it / "metadata.json").write_text('{"sharded_backend": "zarr"}'), "zarr format"),
        (lambda it: (it / ".metadata").unlink(), "has no .metadata"),
        (lambda it: os.truncate(it / ".metadata", 100), ".metadata was not loaded"),
        (lambda it: os.truncate(it / "__0_0.distcp", 300_000), r"damaged: \S+weight .*is not all there"),
    ],
)
def test_other_formats_and_broken_files_are_refused_by_name(change, message, source, tensors, tmp_path):
    change(write_native(tmp_path, tensors) / "iter_0000100")
    with pytest.raises(UserError, match=message):
        open_model(str(tmp_path), str(source))


@pytest.mark.parametrize(
    ("model", "message"),
    [("smolvlm", "no model for smolvlm"), ("qwen3_vl-mla", "qwen3_vl_mla"), ("deepseek_v3-plain", "rope_interleave")],
)
def test_a_model_without_a_native_form_is_refused_by_name(model, message, checkpoint, tensors, tmp_path):
    with pytest.raises(UserError, match=f"--keys megatron cannot be used: .*{message}"):
        convert.import_native(str(checkpoint(model)), tmp_path / "out")
    with pytest.raises(UserError, match=f"cannot be read: .*{message}"):
        open_model(str(write_native(tmp_path / "native", tensors)), str(checkpoint(model)))


@pytest.fixture
def ours(source, tmp_path):
    convert.import_native(str(source), tmp_path / "native", shard_gb=1e-4)
    return tmp_path / "native/iter_0000001"


def flip_weights(iteration):
    """Damage the middle of the largest stored chunk, where there are only values."""
    chunks = torch.distributed.checkpoint.FileSystemReader(iteration).read_metadata().storage_data.values()
    at = max(chunks, key=lambda each: each.length)
    content = bytearray((iteration / at.relative_path).read_bytes())
    content[at.offset + at.length // 2] ^= 0x40
    (iteration / at.relative_path).write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_weights,
        lambda it: (it / "hf/tokenizer.json").unlink(),
        lambda it: (it / "hf/chat_template.jinja").unlink(),
        lambda it: (it / "hf/config.json").write_text(
            (it / "hf/config.json").read_text().replace("10000.0", "20000.0")
        ),
    ],
)
def test_a_damaged_checkpoint_of_ours_is_refused(damage, ours, tmp_path):
    damage(ours)
    with pytest.raises(UserError, match="is damaged"):
        convert.export_model(ours.parent, tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


def test_damage_to_another_frameworks_checkpoint_is_found_by_torchs_own_checksums(source, tensors, tmp_path):
    flip_weights(write_native(tmp_path / "native", tensors) / "iter_0000100")
    with pytest.raises(UserError, match=r"is damaged: \S+ does not match its checksum"):
        convert.export_model(tmp_path / "native", tmp_path / "hf", hf_model=str(source))


def with_config(source, folder, **changes):
    path = config_only(source, folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def with_added_tokens(source, folder, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config_only(source, folder))
    tokenizer.add_tokens([f"<new_{number}>" for number in range(count)])
    tokenizer.save_pretrained(folder)
    return folder


def test_another_model_of_equal_shapes_is_refused_by_the_config_in_the_checkpoint(source, ours, tmp_path):
    other = with_config(source, tmp_path / "other", rms_norm_eps=0.01)
    with pytest.raises(UserError, match=r"its rms_norm_eps was 1e-06, and not 0.01, by .*hf/config.json"):
        convert.export_model(ours, tmp_path / "hf", hf_model=str(other))
    alike = with_config(source, tmp_path / "alike", eos_token_id=3, use_cache=False)
    assert open_model(str(ours), str(alike)).store.model_files == alike


def bridge(iteration, options):
    (iteration / "run_config.yaml").write_text(yaml.safe_dump({"model": {"rope_scaling": False} | options}))


def swift(iteration, options):
    (iteration.parent / "args.json").write_text(json.dumps({"rope_scaling": None} | options))


class CopiesAFolder:
    def __init__(self, source, target):
        self.paths = str(source), str(target)

    def __reduce__(self):
        return shutil.copytree, self.paths


def megatron_lm(iteration, options):
    others = {"use_rope_scaling": False, "rope_scaling_factor": 8.0, "an_enum": http.HTTPStatus.OK}
    trap = CopiesAFolder(iteration, iteration.parent / "ran")
    torch.save({"args": argparse.Namespace(**others | options, trap=trap)}, iteration / "common.pt")


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (bridge, {"rotary_base": 1_000_000}, "rotary_base was 1000000, and not 10000"),
        (bridge, {"layernorm_epsilon": "1e-05"}, "layernorm_epsilon was 1e-05"),
        (bridge, {"yarn_rotary_scaling_factor": 4.0}, "RoPE scaling factor was 4.0, and not 1"),
        (swift, {"rope_scaling": {"type": "yarn", "factor": 2}}, "RoPE scaling factor was 2"),
        (swift, {"megatron_extra_kwargs": {"rotary_base": 5}}, "rotary_base was 5"),
        (swift, {"new_special_tokens": ["<|im_end|>", "<tool>"]}, "had the added token '<tool>'"),
        (megatron_lm, {"norm_epsilon": 1e-5}, "norm_epsilon was 1e-05.*common.pt"),
        (megatron_lm, {"use_rope_scaling": True}, "RoPE scaling factor was 8.0"),
    ],
)
def test_the_options_that_a_framework_recorded_are_compared(record, options, message, source, tensors, tmp_path):
    iteration = write_native(tmp_path, tensors) / "iter_0000100"
    right = {"rotary_base": 10_000, "layernorm_epsilon": "1e-06", "norm_epsilon": 1e-6, "moe_router_topk": 2}
    record(iteration, right)
    assert not open_model(str(tmp_path), str(source)).store.remarks
    record(iteration, right | options)
    with pytest.raises(UserError, match=f"saved with another model .*{message}"):
        open_model(str(tmp_path), str(source))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model", "right", "wrong"),
    [
        ("qwen3_vl_moe", {"moe_router_topk": 2}, {"moe_router_topk": 1}),
        ("qwen3_vl_moe", {"moe_router_pre_softmax": False}, {"moe_router_pre_softmax": True}),
        ("qwen3_vl_moe", {}, {"mrope_section": [1, 1, 1]}),
        ("deepseek_v3-separate", {"rotary_scaling_factor": 4}, {"rotary_scaling_factor": 1.0}),
        ("deepseek_v3-separate", {"rotary_scaling_factor": 4}, {"moe_router_topk_scaling_factor": 9.0}),
    ],
)
def test_the_router_and_rope_of_other_families_are_compared(model, right, wrong, checkpoint, tmp_path):
    convert.import_native(str(checkpoint(model)), tmp_path)
    bridge(tmp_path / "iter_0000001", right)
    open_model(str(tmp_path))
    bridge(tmp_path / "iter_0000001", right | wrong)
    with pytest.raises(UserError, match="saved with another model"):
        open_model(str(tmp_path))


def test_the_model_that_a_run_names_counts_where_it_recorded_no_options(source, tensors, tmp_path):
    iteration = write_native(tmp_path / "native", tensors) / "iter_0000100"
    assert "only shapes are compared" in open_model(str(iteration), str(source)).store.remarks[0]
    swift(iteration, {"model": str(source)})
    with pytest.raises(UserError, match="its rms_norm_eps was 1e-06"):
        open_model(str(iteration), str(with_config(source, tmp_path / "other", rms_norm_eps=0.01)))


@pytest.mark.parametrize(("used", "zeros"), [(5, 0), (5, 48)])
def test_rows_that_do_not_look_like_padding_are_not_dropped(used, zeros, source, tensors, tmp_path):
    more = torch.cat([torch.ones(used, 40), torch.zeros(zeros, 40)])
    write_native(tmp_path / "native", tensors | {key: torch.cat([tensors[key], more]) for key in VOCABULARY})
    with pytest.raises(UserError, match=f"look like added tokens.* vocab_size {331 + used + zeros}"):
        convert.export_model(tmp_path / "native", tmp_path / "hf", hf_model=str(source))
    wider = with_config(source, tmp_path / "wider", vocab_size=331 + used + zeros)
    convert.export_model(tmp_path / "native", tmp_path / "hf", hf_model=str(wider))
    assert torch.equal(models.read_tensors(tmp_path / "hf")["lm_head.weight"][331:], more)


def test_tokens_that_a_tokenizer_adds_in_the_padding_are_not_dropped(source, tensors, tmp_path):
    padded = {key: torch.cat([tensors[key], torch.ones(53, 40)]) for key in VOCABULARY}
    iteration = write_native(tmp_path / "native", tensors | padded) / "iter_0000100"
    assert "dropped as padding" in open_model(str(iteration), str(source)).store.remarks[-1]
    with pytest.raises(UserError, match="look like added tokens"):
        open_model(str(iteration), str(with_added_tokens(source, tmp_path / "more", 20)))
    with_added_tokens(source, iteration / "tokenizer", 1)  # as Megatron-Bridge saves it
    with pytest.raises(UserError, match=r"its token \d+ was '<new_0>'"):
        open_model(str(iteration), str(source))
