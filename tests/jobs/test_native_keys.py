"""The keys of a native checkpoint, against what the peers' models ask for in their source.

The lists were written from megatron-core's Transformer Engine specs, Megatron-Bridge's mapping for Qwen3-VL, and
ms-swift's mcore-bridge.
"""

import argparse
import functools
import re

import pytest
import torch

from megatron_mpo.jobs import convert
from megatron_mpo.models.opening import open_model
from tests.support import models
from tests.support.native import read_entries, write_native

ITERATION = "iter_0000001"
GQA = {
    "self_attention.linear_qkv.layer_norm_weight": (40,),
    "self_attention.linear_qkv.weight": (128, 40),
    "self_attention.linear_proj.weight": (40, 64),
    "self_attention.q_layernorm.weight": (16,),
    "self_attention.k_layernorm.weight": (16,),
}
MLA = {
    "input_layernorm.weight": (40,),
    "self_attention.linear_q_down_proj.weight": (20, 40),
    "self_attention.linear_q_up_proj.layer_norm_weight": (20,),
    "self_attention.linear_q_up_proj.weight": (72, 20),
    "self_attention.linear_kv_down_proj.weight": (20, 40),
    "self_attention.linear_kv_up_proj.layer_norm_weight": (12,),
    "self_attention.linear_kv_up_proj.weight": (96, 12),
    "self_attention.linear_proj.weight": (40, 56),
}
DENSE = {
    "mlp.linear_fc1.layer_norm_weight": (40,),
    "mlp.linear_fc1.weight": (112, 40),
    "mlp.linear_fc2.weight": (40, 56),
}
SHARED = {
    "mlp.router.expert_bias": (8,),
    "mlp.shared_experts.linear_fc1.weight": (96, 40),
    "mlp.shared_experts.linear_fc2.weight": (40, 48),
}


def experts(count):
    return {
        "pre_mlp_layernorm.weight": (40,),
        "mlp.router.weight": (count, 40),
        "mlp.experts.experts.linear_fc1.weight": (count, 48, 40),
        "mlp.experts.experts.linear_fc2.weight": (count, 40, 24),
    }


def under(prefix, shapes, *stack):
    return {prefix + key: (*stack, *shape) for key, shape in shapes.items()}


def with_biases(shapes):
    return shapes | {key.removesuffix("weight") + "bias": shape[:1] for key, shape in shapes.items()}


def decoder(prefix, layers, *, tied=False):
    ends = {"embedding.word_embeddings.weight": (331, 40), "decoder.final_layernorm.weight": (40,)}
    return under(prefix, ends | layers | ({} if tied else {"output_layer.weight": (331, 40)}))


def merger(normed):
    return with_biases(
        {"patch_norm.weight": (normed,), "linear_fc1.weight": (128, 128), "linear_fc2.weight": (40, 128)}
    )


BLOCK = {
    "self_attention.linear_qkv.layer_norm_weight": (32,),
    "self_attention.linear_qkv.weight": (96, 32),
    "self_attention.linear_proj.weight": (32, 32),
    "mlp.linear_fc1.layer_norm_weight": (32,),
    "mlp.linear_fc1.weight": (48, 32),
    "mlp.linear_fc2.weight": (32, 48),
}
BRIDGE_VISION = {
    **under("vision_model.", with_biases({"patch_embed.proj.weight": (32, 3, 2, 16, 16)})),
    "vision_model.pos_embed.weight": (36, 32),
    **under("vision_model.decoder.layers.", with_biases(BLOCK), 4),
    **under("vision_model.decoder.deepstack_merger_list.", merger(128), 3),
    **under("vision_model.merger.", merger(32)),
}
ENGINE = {
    "qwen3": decoder("", under("decoder.layers.", GQA | DENSE, 6)),
    "qwen3_vl-tied": decoder("language_model.", under("decoder.layers.", GQA | DENSE, 6), tied=True) | BRIDGE_VISION,
    "qwen3_vl_moe-released": decoder("language_model.", under("decoder.layers.", GQA | experts(4), 6)) | BRIDGE_VISION,
    "deepseek_v3-separate": decoder(
        "",
        {
            key: shape
            for layer in range(6)
            for key, shape in under(f"decoder.layers.{layer}.", MLA | (experts(8) | SHARED if layer else DENSE)).items()
        },
    ),
}
"""What a model of Transformer Engine's layers holds."""


@pytest.fixture(scope="module")
def written(checkpoint, tmp_path_factory):
    @functools.cache
    def make(name):
        convert.import_native(str(checkpoint(name)), root := tmp_path_factory.mktemp("native"))
        return root, *read_entries(root / ITERATION)

    return make


def assert_reads_as(root, source, hf_model):
    store = open_model(str(root), str(hf_model)).store
    torch.testing.assert_close({name: store.read(name) for name in store.tensors}, source, rtol=0, atol=0)


@pytest.mark.parametrize("name", ENGINE)
def test_transformer_engines_keys_are_written_and_are_enough_to_read(name, written, checkpoint, tmp_path):
    _, tensors, others = written(name)
    assert {key: tuple(tensors[key].shape) for key in ENGINE[name]} == ENGINE[name]
    for key, shape in ENGINE[name].items():
        # Every linear layer but the output layer has an extra state, and so has every norm that stands alone.
        if module := re.fullmatch(r"(.*\.(?:linear_\w+|\w*norm))\.weight", key):
            stack = shape[: -2 if "linear_" in key else -1] or (1,)
            for index in torch.ones(stack).nonzero().tolist():
                index, count = (".".join(map(str, each)) for each in (index, stack))
                assert f"{module[1]}._extra_state/shard_{index}_{count}" in others
    theirs = write_native(tmp_path, {key: tensors[key] for key in ENGINE[name]})
    assert_reads_as(theirs, models.read_tensors(checkpoint(name)), checkpoint(name))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_extra_state_is_none_and_the_common_state_has_what_the_loaders_read(written):
    root, _, others = written("qwen3")
    states = dict.fromkeys(others)
    torch.distributed.checkpoint.load(states, checkpoint_id=root / ITERATION, no_dist=True)
    assert list(states.values()) == [[None]] * 37  # six modules in each of six layers, and the last norm
    with torch.serialization.safe_globals([argparse.Namespace]):
        common = torch.load(root / ITERATION / "common.pt")
    assert (common["checkpoint_version"], common["iteration"]) == (3.0, 1)
    assert (common["args"].tensor_model_parallel_size, common["args"].pipeline_model_parallel_size) == (1, 1)
    assert common["args"].no_save_optim and common["args"].no_save_rng
    assert int((root / "latest_checkpointed_iteration.txt").read_text()) == 1
    assert not list(root.rglob("run_config.yaml"))  # Megatron-Bridge would take it for its own


def test_bridges_vision_encoder_has_each_heads_query_key_and_value_together(written, checkpoint):
    tensors, source = written("qwen3_vl-tied")[1], models.read_tensors(checkpoint("qwen3_vl-tied"))
    names = {
        "self_attention.linear_qkv.layer_norm_": "norm1.",
        "self_attention.linear_qkv.": "attn.qkv.",
        "self_attention.linear_proj.": "attn.proj.",
        "mlp.linear_fc1.layer_norm_": "norm2.",
    }
    for (theirs, ours), kind in ((pair, kind) for pair in names.items() for kind in ("weight", "bias")):
        expected = torch.stack([source[f"model.visual.blocks.{block}.{ours}{kind}"] for block in range(4)])
        if ours == "attn.qkv.":
            expected = expected.unflatten(1, (3, 4, 8)).transpose(1, 2).flatten(1, 3)
        assert torch.equal(tensors[f"vision_model.decoder.layers.{theirs}{kind}"], expected)


@pytest.mark.parametrize("prefix", ["visual.visual.", "vision_model."], ids=["ms-swift", "Bridge before 0.4"])
def test_transformers_vision_encoder_is_read_under_either_prefix(prefix, written, checkpoint, tmp_path):
    tensors, source = written("qwen3_vl-tied")[1], models.read_tensors(checkpoint("qwen3_vl-tied"))
    vision = {name.removeprefix("model.visual."): each for name, each in source.items() if ".visual." in name}
    assert all(torch.equal(tensors[f"visual.visual.{name}"], each) for name, each in vision.items())
    theirs = {key: each for key, each in tensors.items() if key.startswith("language_model.")}
    theirs |= {prefix + name: each for name, each in vision.items()}
    assert_reads_as(write_native(tmp_path, theirs), source, checkpoint("qwen3_vl-tied"))


def test_layers_that_are_alike_are_also_read_when_numbered(written, checkpoint, tmp_path):
    theirs = {}
    for key, tensor in written("qwen3")[1].items():
        theirs |= (
            {key.replace("layers.", f"layers.{n}."): tensor[n] for n in range(6)} if "layers." in key else {key: tensor}
        )
    assert_reads_as(write_native(tmp_path, theirs), models.read_tensors(checkpoint("qwen3")), checkpoint("qwen3"))
