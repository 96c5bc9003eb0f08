"""`to-mla` and the model that it makes, against the source and against DeepSeek's own layer."""

import copy
import json
import sys
import types

import peft
import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.qwen3_vl import modeling_qwen3_vl

from megatron_mpo.cli import main
from megatron_mpo.jobs.mla_calibration import LayerStatistics
from megatron_mpo.jobs.to_mla import Sizes
from tests.support import models, oracle, rows
from tests.support.divergences import kl
from tests.support.ranks import run_command

GROUPS, SIZE = 2, 16


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With a small theta, so that every pair turns far enough to matter."""
    folder = models.save(tmp_path_factory.mktemp("source"), "qwen3_vl")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_parameters"]["rope_theta"] = 20.0
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return rows.pairs(tmp_path_factory.mktemp("rows"), (1, 0, 2, 1) * 3 + (1, 0))


@pytest.fixture
def convert(source, pairs, tmp_path):
    def run(*options, source=source, pairs=pairs):
        target = tmp_path / "-".join(map(str, ["mla", *options]))
        data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
        arguments = [
            "--hf-path",
            source,
            "--output",
            target,
            "--data-path",
            data,
            "--no-shuffle",
            "--samples",
            12,
            *options,
        ]
        main(["convert-checkpoint", "to-mla", *map(str, arguments), "--num-workers", "1"])
        return target

    return run


@pytest.fixture
def inputs(source, pairs):
    return oracle.encode(oracle.load_processor(source), pairs[2], "chosen")[0]


@torch.no_grad()
def logits(folder, inputs, **more):
    return oracle.load_model(folder, torch.float64)(**inputs, **more).logits


def test_with_every_pair_kept_it_is_the_source(convert, source, inputs):
    converted = convert("--rope-pairs", SIZE // 2, "--kv-lora-rank", GROUPS * SIZE)
    torch.testing.assert_close(logits(converted, inputs), logits(source, inputs), rtol=0, atol=1e-5)


def test_at_full_rank_it_loses_only_the_turning_of_the_other_pairs(convert, source, inputs, monkeypatch):
    converted = convert("--rope-pairs", 3, "--kv-lora-rank", GROUPS * (2 * SIZE - 6))
    kept = json.loads((converted / "config.json").read_text())["text_config"]["mla_rope_pairs"]
    assert any(layer[0] != layer[1] for layer in kept)
    nowhere = {"position_ids": torch.zeros(3, *inputs["input_ids"].shape, dtype=torch.long)}
    torch.testing.assert_close(
        logits(converted, inputs, **nowhere), logits(source, inputs, **nowhere), rtol=0, atol=1e-5
    )
    ours = logits(converted, inputs)
    assert (ours - logits(source, inputs)).abs().max() > 0.1

    turn, layers = modeling_qwen3_vl.apply_rotary_pos_emb, iter(kept)

    def turn_some(query, key, cos, sin):
        is_kept = (
            torch.zeros(GROUPS, SIZE // 2, dtype=torch.bool).scatter(1, torch.tensor(next(layers)), True).repeat(1, 2)
        )
        return (
            turned.where(is_kept.repeat_interleave(still.shape[1] // GROUPS, 0)[:, None], still)
            for turned, still in zip(turn(query, key, cos, sin), (query, key), strict=True)
        )

    monkeypatch.setattr(modeling_qwen3_vl, "apply_rotary_pos_emb", turn_some)
    torch.testing.assert_close(ours, logits(source, inputs), rtol=0, atol=1e-5)


@torch.no_grad()
def test_a_layer_is_deepseeks_with_one_wide_rotary_key(checkpoint):
    model = oracle.load_model(checkpoint("qwen3_vl-mla"), torch.float64)
    ours, kept = model.get_decoder().layers[0].self_attn, model.config.text_config.mla_rope_pairs[0]
    hidden, angles = torch.randn(1, 9, 40).double(), 3 * torch.randn(1, 9, SIZE // 2).double()
    query, key = (
        norm(part(hidden).view(9, -1, SIZE)) for norm, part in ((ours.q_norm, ours.q_proj), (ours.k_norm, ours.k_proj))
    )
    plain = [[c for c in range(SIZE) if c % 8 not in own] for own in kept]
    value = ours.v_proj(hidden).view(9, GROUPS, SIZE)
    z = torch.cat([part for g in range(GROUPS) for part in (key[:, g, plain[g]], value[:, g])], 1)
    rotary = [(g, pair + half) for half in (0, 8) for g in range(GROUPS) for pair in kept[g]]
    features = torch.cat([query.flatten(1), z, torch.stack([key[:, g, c] for g, c in rotary], 1)], 1)

    sizes = {"kv_lora_rank": 22, "qk_nope_head_dim": 10, "qk_rope_head_dim": 12, "v_head_dim": SIZE, "hidden_size": 128}
    config = transformers.DeepseekV3Config(
        **sizes, num_attention_heads=4, num_key_value_heads=4, q_lora_rank=None, rope_interleave=False
    )
    config._attn_implementation = "sdpa"
    theirs, pick = DeepseekV3Attention(config, 0), torch.eye(128).double()
    theirs.q_proj.weight.data = torch.stack(
        [
            row
            for h in range(4)
            for row in (
                *pick[[h * SIZE + c for c in plain[h // 2]]],
                *(pick[h * SIZE + c] * (g == h // 2) for g, c in rotary),
            )
        ]
    )
    theirs.kv_a_proj_with_mqa.weight.data = torch.cat([ours.kv_down_proj.weight @ pick[64:116], pick[116:]])
    theirs.kv_b_proj.weight.data = ours.kv_up_proj.weight.view(GROUPS, -1, 22).repeat_interleave(2, 0).flatten(0, 1)
    theirs.kv_a_layernorm, theirs.o_proj, theirs.scaling = torch.nn.Identity(), ours.o_proj, SIZE**-0.5

    def tables(angles):
        return angles.cos(), angles.sin()

    expected = theirs(features[None], tables(angles[..., [c % 8 for _, c in rotary]]), None)[0]
    torch.testing.assert_close(ours(hidden, tables(angles.repeat(1, 1, 2)), None)[0], expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("attention", "adapted"), [("sdpa", False), ("eager", False), ("sdpa", True)])
@torch.no_grad()
def test_cached_generation_equals_an_uncached_pass_and_its_cache_is_smaller(attention, adapted, checkpoint, pairs):
    folder = checkpoint("qwen3_vl-mla")
    model, processor = oracle.load_model(folder), oracle.load_processor(folder)
    model.set_attn_implementation(attention)
    if adapted:
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["kv_up_proj"], init_lora_weights=False), model)
    texts = [
        processor.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True) for row in pairs[:2]
    ]
    batch = processor(text=texts, images=pairs[0]["images"], padding=True, padding_side="left", return_tensors="pt")
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    cached, afresh = (model.generate(**batch, **options, use_cache=use) for use in (True, False))
    torch.testing.assert_close(cached.logits, afresh.logits, rtol=0, atol=2e-5)
    cache = next(value for value in cached.values() if isinstance(value, transformers.Cache))
    numbers = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert numbers / (2 * 6 * (cached.sequences.shape[1] - 1)) == 22 + 2 * 3 * GROUPS < 2 * GROUPS * SIZE


@pytest.mark.parametrize(
    ("pairs", "rank", "in_transformers", "in_vllm"),
    [
        (8, 896, "50.0% saved", "from 2,048: 0.0% saved, on one GPU. --kv-lora-rank 384 would save 50.0%"),
        (8, 384, "75.0% saved", "1,024 numbers for each token and layer, from 2,048: 50.0% saved"),
        (4, 150, "89.6% saved", "512 numbers for each token and layer, from 2,048: 75.0% saved"),
    ],
)
def test_the_saving_is_given_for_vllm_too(pairs, rank, in_transformers, in_vllm):
    """vLLM stores the rank + 2 x pairs x groups numbers twice, padded to a head's size."""
    lines = Sizes(pairs, rank, balance=False).savings(types.SimpleNamespace(kv_heads=8, head_size=128))
    assert in_transformers in lines["Cache in transformers"] and in_vllm in lines["Cache in vLLM"]


@pytest.mark.parametrize("model", ["qwen3_vl_moe-released-old", "qwen3_moe-separate", "qwen2-old", "llama-tied"])
def test_the_report_is_that_of_the_folder_as_transformers_loads_it(model, convert, checkpoint, pairs, tmp_path, capsys):
    pairs = pairs if "vl" in model else rows.pairs(tmp_path, [0] * 13)
    converted, report = convert(source=checkpoint(model), pairs=pairs), capsys.readouterr().out
    assert "32 numbers for each token and layer, from 64: 50.0% saved" in report
    for row in pairs[12:]:
        inputs, start = oracle.encode(oracle.load_processor(converted), row, "chosen")
        with torch.no_grad():
            both = (
                oracle.load_model(each)(**inputs).logits[0, start - 1 : -1].log_softmax(1)
                for each in (checkpoint(model), converted)
            )
            line = next(
                line for line in report.splitlines() if line.startswith(f"KL, {'image' if row['images'] else 'text'}")
            )
            assert float(line.split()[3]) == pytest.approx(kl(*both).mean().item(), abs=1e-4)


@pytest.mark.slow
def test_it_loads_without_this_package_and_after_saving(convert, inputs, tmp_path):
    converted = convert()
    oracle.load_model(converted).save_pretrained(tmp_path / "saved")
    expected = logits(converted, inputs)
    torch.testing.assert_close(logits(tmp_path / "saved", inputs), expected, rtol=0, atol=0)
    torch.save(dict(inputs), tmp_path / "inputs.pt")
    script = f"""
import os, sys
os.environ["HF_MODULES_CACHE"], sys.modules["megatron_mpo"] = "{tmp_path}/modules", None
import torch, transformers
transformers.AutoProcessor.from_pretrained("{converted}", trust_remote_code=True)
auto = transformers.AutoModelForImageTextToText
model = auto.from_pretrained("{converted}", trust_remote_code=True, dtype=torch.float64)
torch.save(model(**torch.load("{tmp_path}/inputs.pt")).logits, "{tmp_path}/logits.pt")"""
    result = run_command([sys.executable, "-c", script])
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, rtol=0, atol=1e-12)


@torch.no_grad()
def test_pairs_follow_their_score_and_the_error_falls_with_the_rank(source):
    attention = copy.deepcopy(oracle.load_model(source, torch.float64).get_decoder().layers[0].self_attn)
    hidden, angles = torch.randn(90, 40).double(), torch.randn(90, 8).double() * torch.rand(8)
    statistics = LayerStatistics()
    statistics.observe(
        attention, hidden, 2 * angles.cos().repeat(1, 2), 2 * angles.sin().repeat(1, 2), torch.arange(90) < 30
    )

    query, key = (
        norm(part(hidden).view(90, GROUPS, -1, SIZE))
        for norm, part in ((attention.q_norm, attention.q_proj), (attention.k_norm, attention.k_proj))
    )
    q, k = ((heads[..., :8] ** 2 + heads[..., 8:] ** 2).mean((0, 2)) for heads in (query, key))
    turning = torch.stack([(1 - (angles[t] - angles[: t + 1]).cos()).mean(0) for t in range(90)]).mean(0)
    kept = statistics.best_pairs(3)
    assert kept == (q * k * turning).topk(3).indices.sort().values.tolist()

    value = attention.v_proj(hidden).view(90, GROUPS, SIZE)
    z = torch.cat(
        [
            part
            for g in range(GROUPS)
            for part in (key[:, g, 0, [c for c in range(SIZE) if c % 8 not in kept[g]]], value[:, g])
        ],
        1,
    )
    weights, is_key = torch.tensor([1 / 60] * 30 + [1 / 120] * 60).double(), torch.arange(52) % 26 < 10
    energy = weights @ z.square()
    scales = torch.where(is_key, (energy[~is_key].mean() / energy[is_key].mean()).sqrt(), 1)
    singular = torch.linalg.svdvals(weights.sqrt()[:, None] * z * scales)
    for rank in range(1, 53):
        down, up = statistics.fit(kept, rank, balance=True)
        error = weights @ ((z - z @ down.T @ up.T) * scales).square().sum(1)
        assert error.item() == pytest.approx(singular[rank:].square().sum().item(), abs=1e-6)  # the least there is


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("qwen3_vl-mla", [], "has latent attention already"),
        ("qwen3_vl", ["--rope-pairs", 9], "more than a head's 8"),
        ("qwen3_vl", ["--kv-lora-rank", 57], "from 1 to 56"),
        ("qwen3_vl", ["--samples", 0], "--samples cannot be '0'. Input should be greater than 0"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(model, options, message, convert, checkpoint):
    with pytest.raises(SystemExit, match=message):
        convert(*options, source=checkpoint(model))
