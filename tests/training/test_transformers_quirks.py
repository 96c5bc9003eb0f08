"""--engine transformers on models with float32 buffers, dropout of their own, or layers in unusual places."""

import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.stepping import open_stepper
from megatron_mpo import UserError, train
from megatron_mpo.compat import CPU
from megatron_mpo.models.generic.structure import Structure, decoder_layers
from megatron_mpo.resolve.resolved import resolve
from tests.support import models, oracle, other_models, rows, runs
from tests.support.ranks import on_ranks

LN_2 = pytest.approx(0.6931472, abs=1e-6)
BIAS = 7 + 0.004 * torch.arange(8)  # bf16 has two values among these


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Saves a causal model with that class of config. With `in_fp32`, only the tensors so named stay in float32."""

    def save(kind, in_fp32=(), **options):
        monkeypatch.setitem(other_models.FAMILIES, "own", functools.partial(other_models.causal, kind, **options))
        file = other_models.save(tmp_path / "model", "own") / "model.safetensors"
        tensors = {name: BIAS.view(x.shape).clone() if "e_score" in name else x for name, x in load_file(file).items()}
        rounded = {name: x.bfloat16() for name, x in tensors.items() if in_fp32 and not name.endswith(in_fp32)}
        save_file(tensors | rounded, file, {"format": "pt"})
        return file.parent

    return save


def config(start, folder, images=(0, 0), **options):
    data = rows.write_jsonl(folder / "pairs.jsonl", rows.pairs(folder, images))
    return runs.config(start, data, "dpo", global_batch_size=2, train_iters=1, **options)


def first_loss(cfg):
    with open_stepper(cfg) as trainer:
        return trainer.train_step(next(trainer.batches()))["loss"]


@pytest.mark.parametrize("options", [{}, {"recompute": "full"}], ids=["kept", "recomputed"])
def test_a_layers_own_dropout_is_off(options, tiny, tmp_path):
    start = tiny(transformers.OPTConfig, ffn_dim=64, word_embed_proj_dim=48, init_std=0.1, dropout=0.5)
    assert on_ranks(1, first_loss, config(start, tmp_path, **options)) == [LN_2]


def test_policy_and_reference_agree_in_bf16_where_a_router_is_float32(fine_router, tmp_path):
    assert on_ranks(1, first_loss, config(fine_router, tmp_path, precision="bf16")) == [LN_2]


@pytest.mark.parametrize("options", [{}, pytest.param({"lora_rank": 2}, id="lora")])
def test_an_export_has_a_float32_router_unrounded_unless_it_trained(options, fine_router, tmp_path):
    on_ranks(1, train, config(fine_router, tmp_path, precision="bf16", export_hf=tmp_path / "export", **options))
    source, exported = models.read_tensors(fine_router), models.read_tensors(tmp_path / "export")
    frozen = ("correction_bias", "mlp.gate.weight") if options else ("correction_bias",)
    kept = {name: x for name, x in source.items() if name.endswith(frozen)}
    assert kept
    torch.testing.assert_close({name: exported[name] for name in kept}, kept, rtol=0, atol=0)


def _for_the_sampler(cfg):
    with open_stepper(cfg) as trainer:
        return [x.tolist() for name, x in trainer.engine.weights.on_every_rank()[0].items() if "e_score" in name]


@pytest.fixture
def fine_router(tiny):
    """A model with float32 routers, whose biases are parameters that bf16 cannot tell apart."""
    experts = {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 16, "moe_layer_start_index": 0}
    return tiny(transformers.Ernie4_5_MoeConfig, ("correction_bias", "mlp.gate.weight"), **experts)


def _routers_in_a_step(cfg):
    with open_stepper(cfg) as trainer:
        seen, gate = [], trainer.policy.stages[0].root.model.model.layers[0].mlp.gate
        gate.register_forward_pre_hook(lambda own, _: seen.append(own.weight.detach().clone()))
        sent = trainer.engine.weights.on_every_rank()[0]["model.layers.0.mlp.gate.weight"]
        trainer.train_step(next(trainer.batches()))
        return [sent, *seen]


@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (1, {"lora_rank": 2})], ids=["trained", "frozen"])
def test_a_bf16_run_computes_and_samples_with_the_float32_router_of_transformers(ranks, options, fine_router, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(fine_router, dtype=torch.bfloat16)
    expected = model.model.layers[0].mlp.gate.weight.detach()
    assert not torch.equal(expected, expected.bfloat16().float())
    for seen in on_ranks(ranks, _routers_in_a_step, config(fine_router, tmp_path, precision="bf16", **options)):
        assert len(seen) > 1
        torch.testing.assert_close(seen, [expected] * len(seen), rtol=0, atol=0)


def test_a_float32_routers_gradient_on_two_ranks_is_that_of_transformers(fine_router, tmp_path):
    pairs = rows.pairs(tmp_path, (0, 0))
    model = transformers.AutoModelForCausalLM.from_pretrained(fine_router, dtype=torch.bfloat16)
    for inputs, start in (oracle.encode(oracle.load_processor(fine_router), each, "chosen") for each in pairs):
        labels = inputs["input_ids"][0, start:]
        logits = model(input_ids=inputs["input_ids"]).logits[0, start - 1 : -1].float()
        (torch.nn.functional.cross_entropy(logits, labels) / len(pairs)).backward()
    expected = {name: x.grad for name, x in model.named_parameters() if name.endswith("mlp.gate.weight")}

    data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    results = on_ranks(
        2, runs.one_step, runs.gradient_config(fine_router, data, 2, recipe="sft", precision="bf16"), None
    )
    stored = {name: x for name, x in models.read_tensors(fine_router).items() if "e_score" not in name}
    gradients = runs.assemble([(None, [x for x in chunks if x[0] in stored]) for _, chunks in results], stored)
    print(error := max(runs.relative_errors(gradients, expected).values()))
    assert error < 0.03  # a few roundings in bf16
    assert results[0][0]["grad_norm"] == pytest.approx(
        float(torch.nn.utils.get_total_norm(gradients.values())), rel=1e-5
    )


@pytest.mark.slow
def test_a_run_with_a_float32_router_resumes_exactly(fine_router, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [0] * 4))
    options = {"global_batch_size": 2, "train_iters": 4, "lr": 1e-3, "precision": "bf16"}
    for name, own in [("whole", {}), ("parts", {"exit_interval": 2}), ("parts", {})]:
        outputs = {"save": tmp_path / name, "export_hf": tmp_path / f"{name}-export"}
        on_ranks(2, train, runs.config(fine_router, data, **options | outputs | own))
    whole, parts = (models.read_tensors(tmp_path / f"{name}-export") for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    name = "model.layers.0.mlp.gate.weight"
    assert not torch.equal(whole[name], models.read_tensors(fine_router)[name])


def test_a_sampler_gets_a_float32_buffer_unrounded(tiny, tmp_path):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    start = tiny(transformers.Glm4MoeConfig, ("correction_bias",), **experts)
    assert on_ranks(1, _for_the_sampler, config(start, tmp_path, precision="bf16")) == [[BIAS.tolist()]]


def test_an_export_has_its_sources_buffers(tiny, tmp_path):
    start = tiny(transformers.MiniMaxM2Config, ("correction_bias",), num_local_experts=8, num_experts_per_tok=2)
    on_ranks(1, train, config(start, tmp_path, precision="bf16", export_hf=tmp_path / "export"))
    biases = [x.tolist() for name, x in models.read_tensors(tmp_path / "export").items() if "e_score" in name]
    assert biases == [BIAS.tolist()] * 2


def _encoder_needs_gradients(cfg):
    with open_stepper(cfg) as trainer:
        seen, encoder = [], trainer.policy.stages[0].root.model.model.vision_tower
        encoder.register_forward_hook(lambda _, __, output: seen.append(output[0].requires_grad))
        assert trainer.train_step(next(trainer.batches()))["grad_norm"] > 0
        return set(seen)


@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (1, {"recompute": "full"})])
def test_a_frozen_vision_encoder_has_no_backward_pass(ranks, options, checkpoint, tmp_path):
    cfg = config(checkpoint("gemma3"), tmp_path, (1, 1), lora_rank=2, **options)
    assert on_ranks(ranks, _encoder_needs_gradients, cfg) == [{False}] * ranks


def test_a_stored_head_that_is_not_the_tied_embedding_is_refused(tiny, tmp_path):
    file = tiny(transformers.Olmo2Config) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(UserError, match="differs from the embedding"):
        on_ranks(1, train, config(file.parent, tmp_path))


def test_a_length_at_which_the_padding_would_choose_ropes_frequencies_is_refused(tiny, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 12, "long_factor": [8.0] * 12}
    start = tiny(transformers.Phi3Config, original_max_position_embeddings=64, rope_parameters=rope)
    resolve(config(start, tmp_path, seq_length=64), CPU, world_size=1)
    with pytest.raises(UserError, match="above the model's 64 positions"):
        resolve(config(start, tmp_path, seq_length=65), CPU, world_size=1)


def test_layers_that_lie_deep_in_the_decoder_are_found():
    text = other_models.TEXT | {"num_hidden_layers": 3, "intermediate_size_mlp": 8, "num_local_experts": 2}
    model = Structure(transformers.Llama4Config(text_config=text, vision_config=other_models.VISION)).build(
        torch.float32
    )
    assert [type(each).__name__ for each in decoder_layers(model)] == ["Llama4TextDecoderLayer"] * 3
