"""LoRA against PEFT on transformers' model."""

import functools
import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from megatron_mpo import UserError, train
from megatron_mpo.config.schema import PeftConfig
from megatron_mpo.jobs import convert
from megatron_mpo.jobs.opening import JobContext
from megatron_mpo.models.families import read_model
from megatron_mpo.models.lora.applying import add_adapter
from megatron_mpo.models.opening import open_model
from megatron_mpo.resolve.lora import choose_adapter
from megatron_mpo.training.exporting import adapter_advice
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

MOE = "qwen3_vl_moe-released"
OVERLAP = {"overlap_param_gather": True}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def pefts_adapter(source, folder, *, targets=None, seed=0, **options):
    """PEFT's own model with a trained-looking adapter, by default on every linear layer and the experts."""
    model = oracle.load_model(source)
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and name != "lm_head"]
    stacks = STACKS if targets is None and any(".experts." in name for name in model.state_dict()) else None
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets or linears, target_parameters=stacks, **options)
    model = peft.get_peft_model(model, config)
    torch.manual_seed(seed)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.normal_(std=0.08)
    model.save_pretrained(folder)
    return model


def _step_from(cfg, adapter):
    """On a rank: the run's adapter becomes another, so that the policy is not its reference."""
    from megatron_mpo.models.lora.adapter import Adapter

    build = JobContext.build_engine

    def with_adapter(context, *arguments):
        engine, own = build(context, *arguments), context.weights.adapter
        engine.policy.load(Adapter.open(str(adapter), own.sites, own.whole).initial_weights)
        return engine

    JobContext.build_engine = with_adapter
    return runs.one_step(cfg, None)


@pytest.fixture(scope="module")
def expected(checkpoint, tmp_path_factory):
    @functools.cache
    def compute(model, targets, starts):
        folder, source = tmp_path_factory.mktemp("lora"), checkpoint(model)
        pairs = rows.pairs(folder, (1, 0, 2) if models.sees_images(model) else (0, 0, 0))
        policy = pefts_adapter(source, folder / "policy", targets=targets and list(targets))
        reference = pefts_adapter(source, folder / "start", seed=1) if starts else oracle.load_model(source)
        values = oracle.mpo(policy, reference, oracle.load_processor(source), pairs)
        gradients = {}
        for name, parameter in ((name, each) for name, each in policy.named_parameters() if each.requires_grad):
            site, matrix = name.removeprefix("base_model.model.").removesuffix(".default.weight").rsplit(".", 1)
            gradient = parameter.grad
            if site.endswith((".experts", ".experts.base_layer")):
                site = site.replace("base_layer", "gate_up_proj") if "base_layer" in site else f"{site}.down_proj"
                is_a = matrix == "lora_A"
                gradient = gradient.unflatten(0, (-1, 3)) if is_a else gradient.unflatten(1, (3, -1)).permute(2, 0, 1)
            gradients[f"{site}.{matrix}.weight"] = gradient
        return folder, rows.write_jsonl(folder / "pairs.jsonl", pairs), values, gradients

    return compute


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        pytest.param("qwen3_vl", 1, {}, marks=pytest.mark.anywhere),
        ("qwen3_vl", 4, {"tp": 2, "recompute": "full", **OVERLAP}),
        ("qwen3_vl-tied", 8, {"tp": 2, "sp": True, "pp": 2, "vpp": 2, "cp": 2, "micro_batch_size": 2, **OVERLAP}),
        ("smolvlm", 4, {"tp": 2, "sp": True, "cp": 2, "recompute": "full", **OVERLAP}),
        ("idefics3", 2, {"lora_targets": ("proj", "down_proj")}),  # with no adapter, the backbone runs once for both
        ("qwen2", 4, {"tp": 4, "lora_targets": ("q_proj", "v_proj", "up_proj"), "recompute": "selective"}),
        (MOE, 4, {"tp": 2, "ep": 2, "lora_adapter": True, **OVERLAP}),
        ("qwen3_moe-separate", 4, {"tp": 2, "ep": 2, "etp": 2}),
        ("deepseek_v3-separate", 2, {"tp": 2}),
    ],
    ids=str,
)
@pytest.mark.slow_after(4)
def test_every_gradient_matches_peft(model, ranks, options, expected, checkpoint):
    folder, data, values, gradients = expected(model, options.get("lora_targets"), "lora_adapter" in options)
    fresh = {"lora_rank": 3, "lora_alpha": 5, "lora_targets": ["all-linear"]}
    options = options | {"lora_adapter": folder / "start"} if "lora_adapter" in options else fresh | options
    results = on_ranks(
        ranks, _step_from, runs.gradient_config(checkpoint(model), data, 3, **options), folder / "policy"
    )

    assert abs(values["rewards/chosen"]) > 0.001, "the policy must have moved"
    values = values | {"grad_norm": torch.cat([each.flatten() for each in gradients.values()]).norm().item()}
    assert {name: results[0][0][name] for name in values} == pytest.approx(values, rel=1e-4, abs=2e-6)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


@pytest.mark.parametrize("model", [MOE, "qwen3_moe-separate"])
@pytest.mark.slow_after(1)
def test_both_exports_score_as_the_last_evaluation_and_a_run_goes_on_from_either_form(model, checkpoint, tmp_path):
    source, pairs = checkpoint(model), rows.pairs(tmp_path, (1, 0, 2) if models.sees_images(model) else (0, 0, 0))
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    common = {"valid_data_path": data, "lr": 3e-3, "lr_warmup_iters": 0, "bco_shift": "none"}
    first = common | {"lora_rank": 2, "train_iters": 3, "save": tmp_path / "run", "load": tmp_path / "run"}
    first |= {"lora_targets": ["all-linear"]}
    on_ranks(2, train, runs.config(source, data, **first, exit_interval=2, ep=2))
    on_ranks(
        2, train, runs.config(source, data, **first, tp=2, export_hf=tmp_path / "hf", export_adapter=tmp_path / "peft")
    )

    steps, (last,) = runs.steps_of(tmp_path / "run"), runs.evaluations_of(tmp_path / "run")
    assert steps[0]["rewards/chosen"] == 0 and last["eval/rewards/margins"] > 0.1
    for trained in (
        oracle.load_model(tmp_path / "hf"),
        peft.PeftModel.from_pretrained(oracle.load_model(source), tmp_path / "peft", is_trainable=True),
    ):
        found = oracle.mpo(trained, oracle.load_model(source), oracle.load_processor(source), pairs)
        assert found == pytest.approx({name: last[f"eval/{name}"] for name in found}, rel=1e-5, abs=2e-6)

    saved = convert.DistributedStore(tmp_path / "run/iter_0000003")
    assert all(".lora_" in name for name in saved.tensors)
    on_ranks(1, convert.export_model, tmp_path / "run", tmp_path / "peft2")
    on_ranks(1, functools.partial(convert.export_model, base=str(source)), tmp_path / "run", tmp_path / "hf2")
    for name in ("peft", "hf"):
        torch.testing.assert_close(
            *(models.read_tensors(tmp_path / each) for each in (name, f"{name}2")), rtol=0, atol=0
        )

    for start in ("peft", "run"):
        on_ranks(
            1,
            train,
            runs.config(source, data, **common, lora_adapter=tmp_path / start, save=tmp_path / f"from-{start}"),
        )
        (step,) = runs.steps_of(tmp_path / f"from-{start}")
        assert (step["rewards/chosen"], step["rewards/rejected"]) == (0, 0)
        assert step["logps/chosen"] == pytest.approx(last["eval/logps/chosen"], rel=1e-5)


def test_a_fresh_adapter_depends_on_the_seed_alone_and_spares_what_is_frozen(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [1]))

    def fresh(name, ranks, **options):
        on_ranks(
            ranks,
            train,
            runs.config(
                checkpoint(),
                data,
                lora_rank=4,
                lora_targets=["all-linear"],
                lr=0,
                freeze_vision_model=True,
                export_adapter=tmp_path / name,
                **options,
            ),
        )
        return load_file(tmp_path / name / "adapter_model.safetensors")

    one, split, other = fresh("one", 1), fresh("split", 4, tp=2, pp=2), fresh("other", 1, seed=1)
    torch.testing.assert_close(one, split, rtol=0, atol=0)
    assert not any("blocks" in name for name in one) and any("merger" in name for name in one)
    for name, tensor in one.items():
        limit = 1 / math.sqrt(tensor.shape[1]) if "lora_A" in name else 0  # as PEFT draws them
        assert 0.9 * limit <= tensor.abs().max() <= limit and (not limit or not torch.equal(tensor, other[name]))


def opened(model, **options):
    """The adapter that a run of `model` would have."""
    arch = read_model(model).arch
    rules = open_model(str(model)).table.rules
    return choose_adapter(PeftConfig(**{"lora_rank": 3, "lora_alpha": 5} | options), arch, rules, lambda _: True)


ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("model", "layers", "obstacle"),
    [
        ("qwen3_vl", ATTENTION | MLP, None),
        (MOE, ATTENTION | {"gate_up_proj", "down_proj"}, None),
        ("qwen3_vl-mla", ATTENTION | MLP, "kv_down_proj"),
        ("internvl", ATTENTION | MLP, "vision encoder"),
        ("internvl-moe", ATTENTION, "experts"),
        ("qwen3_moe-separate", ATTENTION | MLP, "experts"),  # one of its layers is dense
        ("deepseek_v3-separate", {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"} | MLP, "kv_b_proj"),
    ],
)
def test_the_default_targets_are_those_that_vllm_applies_with_no_flag(model, layers, obstacle, checkpoint):
    """The layers are from vLLM's source. `make test-vllm` serves such adapters."""
    default, everywhere = opened(checkpoint(model)), opened(checkpoint(model), lora_targets=["all-linear"])
    assert {site.name.rpartition(".")[2] for site in default.sites} == layers
    assert bool(default.config.get("target_parameters")) == (model == MOE)
    assert adapter_advice(default) == "Serve it with vLLM's --enable-lora."
    assert (obstacle or "--enable-tower-connector-lora") in adapter_advice(everywhere)


def test_a_run_says_at_its_start_that_vllm_cannot_serve_its_targets(checkpoint, tmp_path, capsys):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [0]))
    runs.open_and_close(runs.config(checkpoint(MOE), data, lora_rank=2, lora_targets=["down_proj"]))
    assert "only if it is on both gate_up_proj and down_proj" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("model", ["qwen3-tied", "qwen3_moe-separate", "deepseek_v3-separate", "qwen3-mla", MOE])
@pytest.mark.slow_after(2)
def test_an_unmerged_adapter_generates_as_pefts_does(model, checkpoint, tmp_path):
    source = checkpoint(model)
    theirs = pefts_adapter(source, tmp_path, modules_to_save=["post_attention_layernorm"])
    adapter, ours = opened(source, lora_adapter=str(tmp_path)), oracle.load_model(source)
    add_adapter(ours, adapter, {name: adapter.initial_weights.read(name) for name in adapter.initial_weights.tensors})
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (each.generate(input_ids=torch.arange(20, 29)[None], **options).logits for each in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"use_dora": True}, {}, "use_dora is not supported"),
        ({"rank_pattern": {"q_proj": 8}}, {}, "rank_pattern is not supported"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights is not supported"),
        ({"r": 4}, {}, "does not fit the model"),
        ({}, {"lora_rank": 8}, "but --lora-adapter has 3"),
        ({}, {"lora_targets": ["q_proj"]}, "decides which layers train"),
        ({}, {"lora_adapter": None, "lora_rank": 2, "lora_targets": ["experts"]}, "matches no trainable layer"),
        ({}, {"lora_adapter": None, "lora_alpha": 2}, "no --lora-rank"),
        ({}, {"quantize": "int8"}, "cannot train with LoRA"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(settings, options, message, expected, checkpoint, tmp_path):
    folder, data, *_ = expected("qwen3_vl", None, False)
    path = shutil.copytree(folder / "policy", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(UserError, match=message):
        runs.open_and_close(runs.config(checkpoint(), data, **{"lora_adapter": path.parent} | options))


def test_an_overlapped_gather_leaves_no_rank_a_stale_adapter(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [1, 0]))
    for name, ranks, options in (("plain", 1, {}), ("overlapped", 2, OVERLAP)):
        options = options | {"lora_rank": 2, "lr": 3e-3, "adam_eps": 1e-4, "train_iters": 4, "save": tmp_path / name}
        on_ranks(ranks, train, runs.config(checkpoint(), data, **options))
    plain, overlapped = ([line["loss"] for line in runs.steps_of(tmp_path / name)] for name in ("plain", "overlapped"))
    assert overlapped == pytest.approx(plain, rel=1e-5) and plain[-1] < plain[0] - 0.1
