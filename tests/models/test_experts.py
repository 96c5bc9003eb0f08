"""The grouped MoE layer, against Megatron's own with the router that Transformer Engine's layers get."""

import contextlib
import datetime
import functools

import pytest
import torch

from megatron_mpo.compat import CPU
from megatron_mpo.models.families import read_model
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.parallel.world import join_world
from tests.support import rows, runs
from tests.support.ranks import on_ranks


@contextlib.contextmanager
def grouped_layer(folder):
    from megatron_mpo.models.layers import build_layer, decoder_config
    from megatron_mpo.parallel.groups import model_parallel

    spec = ModelSpec.on_one_rank(read_model(folder).arch, CPU, "fp32")
    with join_world(CPU), model_parallel(spec.layout, seed=0, timeout=datetime.timedelta(minutes=1)):
        layer = build_layer(
            spec, decoder_config(spec), layer=max(spec.arch.experts.layers), local_index=0, vp_stage=None
        )
        for parameter in layer.parameters():
            parameter.data.normal_(std=0.2)
        yield spec, layer


def _outputs_and_gradients(folder):
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer import build_module

    from megatron_mpo.compat.upstream import set_router
    from megatron_mpo.models.experts import MaskRouter
    from megatron_mpo.models.modules import Norm

    with grouped_layer(folder) as (spec, layer):
        experts, ours = spec.arch.experts, layer.mlp
        layer_spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts.count)
        layer_spec.submodules.input_layernorm = layer_spec.submodules.pre_mlp_layernorm = Norm
        layer_spec.submodules.self_attention = layer_spec.submodules.cross_attention  # which does nothing
        set_router(layer_spec, functools.partial(MaskRouter, experts=experts))
        theirs, weights = build_module(layer_spec, config=layer.config).mlp, dict(ours.named_parameters())
        for name, parameter in theirs.named_parameters():
            _, is_expert, own = name.partition("local_experts.")
            number, _, own = own.partition(".")
            parameter.data.copy_(weights[f"experts.{own}"][int(number)] if is_expert else weights[name])
        hidden, found = torch.randn(19, 1, spec.arch.hidden, requires_grad=True), []
        for mlp in (ours, theirs):
            out = mlp(hidden)[0]
            found.append([out.detach(), *torch.autograd.grad(out.square().sum(), [hidden, mlp.router.weight])])
        return found


@pytest.mark.parametrize("model", ["qwen3_vl_moe", "deepseek_v3"])
def test_the_grouped_layer_computes_what_megatrons_does(model, checkpoint):
    torch.testing.assert_close(*on_ranks(1, _outputs_and_gradients, checkpoint(model))[0], rtol=1e-4, atol=1e-4)


def test_a_policy_and_its_identical_reference_agree_to_the_bit_in_bf16(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, (1, 0, 2)))
    cfg = runs.gradient_config(checkpoint("qwen3_vl_moe"), data, 3, precision="bf16", tp=2, recompute="full")
    for values, _ in on_ranks(2, runs.one_step, cfg, None):
        assert values["rewards/chosen"] == values["rewards/rejected"] == 0
