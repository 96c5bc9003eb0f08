"""Transformer Engine's side of the layers, as far as it goes without a GPU."""

import dataclasses

import pytest

from megatron_mpo import UserError
from megatron_mpo.checkpoint.locate import open_weights
from megatron_mpo.compat import CPU
from megatron_mpo.jobs.plan.search import configs_by_name
from megatron_mpo.models.families import read_model
from megatron_mpo.models.spec import split_layers
from megatron_mpo.models.weights import WeightTable
from megatron_mpo.parallel.layout import ParallelDims
from tests.support.ranks import on_ranks

# As Transformer Engine's LayerNormLinear and GroupedLinear register them, on a rank whose first expert is 2.
TE_NAMES = {
    "layers.3.self_attention.linear_qkv.layer_norm_weight": "model.layers.3.input_layernorm.weight",
    "layers.3.self_attention.linear_qkv.weight": "model.layers.3.self_attn.q_proj.weight",
    "layers.1.mlp.linear_fc1.layer_norm_weight": "model.layers.1.post_attention_layernorm.weight",
    "layers.3.pre_mlp_layernorm.weight": "model.layers.3.post_attention_layernorm.weight",
    "layers.3.mlp.experts.linear_fc1.weight0": "model.layers.3.mlp.experts.2.gate_proj.weight",
    "layers.3.mlp.experts.linear_fc2.weight1": "model.layers.3.mlp.experts.3.down_proj.weight",
}


def _sources(folders):
    from megatron_mpo.models.layers import table_name

    rules = {}
    for folder in folders:
        rules |= WeightTable.of(read_model(folder).arch, open_weights(str(folder))).rules
    return {name: rules[table_name(name, first_expert=2)].sources[0].name for name in TE_NAMES}


def test_transformer_engines_parameters_find_the_same_stored_tensors(checkpoint):
    assert on_ranks(1, _sources, [checkpoint(), checkpoint("qwen3_moe-separate")]) == [TE_NAMES]


def _fp8_configs(folder):
    from megatron.core import utils
    from megatron.core.transformer.moe import moe_utils

    from megatron_mpo.models.layers import decoder_config
    from megatron_mpo.models.spec import ModelSpec

    utils._te_version = utils.PkgVersion("2.20")  # Megatron checks it, and this rank ends with the test
    permutes = "permute", "permute_with_probs", "sort_chunks_by_index", "sort_chunks_by_index_with_probs", "unpermute"
    vars(moe_utils).update({f"fused_{name}": object() for name in permutes})  # and that these were imported
    arch = read_model(folder).arch
    options = {"precision": "fp8", "transformer_engine": True, "recompute": "full"}
    spec = ModelSpec(arch=arch, layout=ParallelDims(world=2, context=2), stages=[range(6)], platform=CPU, **options)
    decoder = decoder_config(spec)
    return (
        decoder.fp8,
        decoder.fp8_recipe,
        decoder.moe_grouped_gemm,
        spec.token_multiple,
    )


def test_megatron_accepts_fp8_for_the_decoder(checkpoint):
    assert on_ranks(1, _fp8_configs, checkpoint("qwen3_vl_moe")) == [("hybrid", "tensorwise", True, 32)]


@pytest.fixture(scope="module")
def released():
    with configs_by_name() as files:
        return {size: read_model(files(f"Qwen/Qwen3-VL-{size}-Instruct")).arch for size in ("8B", "235B-A22B")}


def sizes_of(arch, ranks, virtual=1, **options):
    split = split_layers(arch, ParallelDims(world=ranks, pipeline=ranks, virtual=virtual), **options)
    assert [layer for stage in split for layer in stage] == list(range(arch.layers))
    return [len(stage) for stage in split]


def test_the_first_and_the_last_stage_take_the_layers_that_they_are_given(released):
    assert sizes_of(released["235B-A22B"], 4, first=20, last=22) == [20, 26, 26, 22]
    with pytest.raises(UserError, match="DeepStack"):
        sizes_of(released["235B-A22B"], 4, first=2)
    with pytest.raises(UserError, match="cannot be split"):
        sizes_of(released["8B"], 2, first=3, last=3)


def test_the_first_rank_gets_fewer_layers_for_its_vision_encoder_and_at_least_deepstacks(released):
    """By hand, for each token of the 8B: a layer is 193M multiply-adds, the encoder 1,471M and the head 187M."""
    assert sizes_of(released["8B"], 4) == [4, 11, 11, 10]  # 11.6, 11, 11 and 11.0 layers' worth
    assert sizes_of(released["8B"], 4, encoder_trains=False) == [8, 10, 9, 9]
    assert sizes_of(dataclasses.replace(released["8B"], vision=None), 4) == [9, 9, 9, 9]
    assert sizes_of(released["8B"], 16)[0] == 3


def test_virtual_stages_level_the_ranks_as_whole_stages_do(released):
    whole, chunks = sizes_of(released["235B-A22B"], 8), sizes_of(released["235B-A22B"], 8, virtual=3)
    assert [sum(chunks[rank::8]) for rank in range(8)] == whole
