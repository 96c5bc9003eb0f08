"""Whole modules beside an adapter, and Megatron's names for its targets, against PEFT."""

import dataclasses

import peft
import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.jobs import convert
from megatron_mpo.models.families import read_model
from megatron_mpo.models.lora.adapter import Adapter, Settings
from megatron_mpo.models.lora.applying import AdapterMerger
from megatron_mpo.models.lora.targets import WholeWeights
from megatron_mpo.models.weights import Weights, WeightTable, weight_rules
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.training.test_lora import _step_from

MODULES = ["embed_tokens", "lm_head", "merger", "q_norm", "input_layernorm", "layers.1.mlp"]
TARGETS = ["q_proj", "v_proj", "o_proj", "down_proj", "qkv"]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return (pairs := rows.pairs(folder, (1, 0, 2))), rows.write_jsonl(folder / "pairs.jsonl", pairs)


def pefts_adapter(source, folder, *, modules=MODULES):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=TARGETS, modules_to_save=modules)
    model = peft.get_peft_model(oracle.load_model(source), config)
    torch.manual_seed(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def test_whole_modules_have_pefts_gradients(checkpoint, examples, tmp_path):
    policy = pefts_adapter(checkpoint(), tmp_path)
    values = oracle.mpo(policy, oracle.load_model(checkpoint()), oracle.load_processor(checkpoint()), examples[0])
    gradients = {
        name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", ""): each.grad
        for name, each in policy.named_parameters()
        if each.requires_grad
    }
    options = {"lora_rank": 3, "lora_alpha": 5, "lora_targets": TARGETS, "modules_to_save": MODULES}
    options |= {"tp": 2, "sp": True, "recompute": "full", "overlap_param_gather": True}
    results = on_ranks(4, _step_from, runs.gradient_config(checkpoint(), examples[1], 3, **options), tmp_path)

    assert abs(values["rewards/chosen"]) > 0.001, "the policy must have moved"
    values["grad_norm"] = torch.cat([each.flatten() for each in gradients.values()]).norm().item()
    assert {name: results[0][0][name] for name in values} == pytest.approx(values, rel=1e-4, abs=2e-6)
    errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
    print(f"largest relative error {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-4


def test_an_adapters_config_records_its_dropout(checkpoint, examples):
    context = runs.open_and_close(runs.config(checkpoint(), examples[1], lora_rank=2, lora_dropout=0.2))
    assert peft.get_peft_config(context.weights.adapter.config).lora_dropout == 0.2


@pytest.mark.slow
def test_tied_modules_resume_on_another_layout_and_export_as_they_were_evaluated(checkpoint, examples, tmp_path):
    source, (pairs, data) = checkpoint("qwen3_vl_moe-released-tied"), examples
    common = {"valid_data_path": data, "lr": 3e-3, "lr_warmup_iters": 0, "adam_eps": 1e-5, "bco_shift": "none"}
    options = common | {"lora_rank": 2, "lora_dropout": 0.2, "train_iters": 3, "projector_lr": 1e-3}
    options |= {"modules_to_save": ["output_layer", "merger"]}
    on_ranks(1, train, runs.config(source, data, **options, save=tmp_path / "whole"))
    options |= {"save": tmp_path / "run", "load": tmp_path / "run"}
    on_ranks(4, train, runs.config(source, data, **options, pp=2, overlap_param_gather=True, exit_interval=2))
    exports = {"export_hf": tmp_path / "hf", "export_adapter": tmp_path / "peft"}
    on_ranks(2, train, runs.config(source, data, **options, tp=2, **exports))

    resumed, whole = ([line["loss"] for line in runs.steps_of(tmp_path / name)] for name in ("run", "whole"))
    assert resumed == pytest.approx(whole, rel=1e-4)
    (last,) = runs.evaluations_of(tmp_path / "run")
    adapted = peft.PeftModel.from_pretrained(oracle.load_model(source), tmp_path / "peft", is_trainable=True).eval()
    for trained in (oracle.load_model(tmp_path / "hf"), adapted):
        found = oracle.mpo(trained, oracle.load_model(source), oracle.load_processor(source), pairs)
        assert found == pytest.approx({name: last[f"eval/{name}"] for name in found}, rel=1e-5, abs=2e-6)
    start, end = (models.read_tensors(each) for each in (source, tmp_path / "hf"))
    assert not torch.equal(*(each["model.language_model.embed_tokens.weight"] for each in (start, end)))

    convert.export_model(tmp_path / "run", tmp_path / "merged", base=str(source))
    torch.testing.assert_close(models.read_tensors(tmp_path / "merged"), end, rtol=0, atol=0)
    on_ranks(1, train, runs.config(source, data, **common, lora_adapter=tmp_path / "peft", save=tmp_path / "next"))
    (step,) = runs.steps_of(tmp_path / "next")
    assert (step["rewards/chosen"], step["logps/chosen"]) == (0, pytest.approx(last["eval/logps/chosen"], rel=1e-5))


@pytest.mark.parametrize(
    ("targets", "options", "expected"),
    [
        (["linear_qkv", "linear_proj"], {}, {"q_proj", "k_proj", "v_proj", "o_proj"}),
        (["linear_fc1"], {}, {"linear_fc1"}),
        (["linear_fc1"], {"freeze_vision_model": True, "freeze_vision_projection": True}, {"gate_proj", "up_proj"}),
        (["linear_proj", "linear_fc2"], {}, {"o_proj", "down_proj", "linear_fc2"}),
    ],
)
def test_a_megatron_layer_stands_for_the_layers_that_it_fuses(targets, options, expected, checkpoint, examples):
    context = runs.open_and_close(runs.config(checkpoint(), examples[1], lora_rank=2, lora_targets=targets, **options))
    assert {site.name.rpartition(".")[2] for site in context.weights.adapter.sites} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules_to_save": ["gate"]}, "matches no trainable module"),
        ({"modules_to_save": ["merger"], "freeze_vision_projection": True}, "matches no trainable module"),
        ({"modules_to_save": ["q_proj"]}, "leaves out .*k_proj"),
        ({"modules_to_save": ["lm_head"], "lora_rank": None}, "no --lora-rank"),
        ({"lora_dropout": 0.1, "lora_rank": None}, "no --lora-rank"),
    ],
)
def test_modules_that_cannot_train_whole_are_refused(options, message, checkpoint, examples):
    with pytest.raises(UserError, match=message):
        runs.open_and_close(runs.config(checkpoint("qwen3_vl_moe"), examples[1], **{"lora_rank": 2} | options))


def test_whole_modules_have_pefts_names_however_the_base_is_stored(checkpoint):
    prefixes = (("model.language_model", "decoder"), ("lm_head", "output"))
    arch = dataclasses.replace(read_model(checkpoint("qwen3_vl-tied")).arch, saved_prefixes=prefixes)
    rules = weight_rules(arch, {"decoder.embed_tokens.weight": None})
    whole = WholeWeights.of(arch, rules).choose(["lm_head"], lambda _: True)
    assert whole.modules == ["model.language_model.embed_tokens", "lm_head"]
    assert set(whole.tensors.values()) == {"decoder.embed_tokens.weight"}
    base = Weights(None, WeightTable(rules, {}, {}))
    merger = AdapterMerger(Adapter(Settings(1, 1), [], whole=whole), base, torch.float32)
    assert merger.needs(["decoder.embed_tokens.weight", "output.weight", "decoder.norm.weight"]) == list(whole.tensors)


def test_an_adapter_that_has_untied_the_embedding_is_refused(checkpoint, examples, tmp_path):
    pefts_adapter(source := checkpoint("qwen3_vl-tied"), tmp_path, modules=["embed_tokens", "lm_head"])
    with pytest.raises(UserError, match="which the model ties to it"):
        runs.open_and_close(runs.config(source, examples[1], lora_adapter=tmp_path))
