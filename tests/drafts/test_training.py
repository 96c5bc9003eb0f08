"""Training a draft: the paper's gradient under any split, anchors, resuming, and the exported layout."""

import collections
import functools
import json

import numpy as np
import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.data.batching.packing import collate, draw_blocks
from megatron_mpo.data.batching.prefix_tree import items_of
from megatron_mpo.data.media.processor import TextOnly
from megatron_mpo.models.draft.shape import default_target_layers
from megatron_mpo.models.families import read_model
from megatron_mpo.records import EncodedSample
from tests.support import drafts, models, oracle, rows, runs
from tests.support.ranks import on_ranks

SMALL = {"recipe": "dspark", "draft_num_layers": 2, "block_size": 3, "markov_rank": 6}
KINDS = {
    "vanilla": SMALL | {"target_layer_ids": [-1, 1, 4]},  # 1 is a layer that DeepStack adds to
    "gated": SMALL | {"markov_head_type": "gated", "confidence_head_with_markov": False},
    "rnn": SMALL | {"markov_head_type": "rnn"},
    "dflash": {"recipe": "dflash", "draft_num_layers": 2, "block_size": 3},
}
MOE = "qwen3_vl_moe-released"


def chats(folder, model):
    """The first has two answers, which a block must not run across."""
    pairs = rows.pairs(folder, (1, 0, 2, 0, 1) if "vl" in model else (0,) * 5)
    found = [{"messages": row["prompt"] + row["chosen"], "images": row["images"]} for row in pairs]
    found[0]["messages"] += [rows.user("and"), *pairs[0]["rejected"]]
    return found


@pytest.fixture(scope="module")
def expected(checkpoint, tmp_path_factory):
    @functools.cache
    def compute(model, kind):
        folder = tmp_path_factory.mktemp("draft")
        data = rows.write_jsonl(folder / "chats.jsonl", some := chats(folder, model))
        on_ranks(1, train, runs.gradient_config(checkpoint(model), data, 5, **KINDS[kind], export_hf=folder / "fresh"))
        draft = drafts.randomise(folder / "fresh", folder / "random")
        target, processor = oracle.load_model(checkpoint(model)), oracle.load_processor(checkpoint(model))
        alphas = (1, 0, 0) if kind == "dflash" else (0.1, 0.9, 1)
        return data, draft, *drafts.step(drafts.PaperDraft(draft), target, processor, some, alphas=alphas, gamma=4)

    return compute


@pytest.mark.parametrize(
    ("model", "kind", "ranks", "options"),
    [
        pytest.param("qwen3_vl", "vanilla", 1, {}, marks=pytest.mark.anywhere),
        ("qwen3_vl", "vanilla", 2, {"micro_batch_size": 1, "overlap_param_gather": True}),  # with an empty pack
        ("qwen3_vl", "vanilla", 4, {"tp": 2, "sp": True, "recompute": "full", "overlap_grad_reduce": True}),
        ("llama-tied", "gated", 2, {"tp": 2, "recompute": "selective"}),
        (MOE, "rnn", 4, {"tp": 2, "ep": 4, "micro_batch_size": 2}),
        ("qwen3", "dflash", 2, {"tp": 2}),
    ],
    ids=str,
)
@pytest.mark.slow_after(3)
def test_every_gradient_is_the_papers(model, kind, ranks, options, expected, checkpoint):
    data, draft, values, gradients = expected(model, kind)
    results = on_ranks(
        ranks, runs.one_step, runs.gradient_config(checkpoint(model), data, 5, **KINDS[kind], **options), draft
    )
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    for actual, _ in results:
        assert {name: actual[name] for name in [*values, "grad_norm"]} == pytest.approx(
            values | {"grad_norm": norm}, rel=1e-4
        )
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def test_a_run_is_the_same_under_any_split_and_after_a_resume(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "chats.jsonl", chats(tmp_path, "vl"))

    def run(name, ranks, **options):
        options |= {
            "num_anchors": 2,
            "global_batch_size": 3,
            "train_iters": 5,
            "adam_eps": 1e-4,
            "valid_data_path": data,
        }
        on_ranks(
            ranks,
            train,
            runs.config(checkpoint(), data, **SMALL, **options, save=tmp_path / name, load=tmp_path / name),
        )
        return [
            each[key]
            for each in rows.read_jsonl(tmp_path / name / "metrics.jsonl")
            for key in each
            if key.endswith(("loss", "tau", "norm"))
        ]

    whole = run("whole", 1, export_hf=tmp_path / "whole-hf")
    run("parts", 2, tp=2, exit_interval=2)
    assert run("parts", 2, micro_batch_size=1) == pytest.approx(whole, rel=1e-5)
    on_ranks(1, main, ["convert-checkpoint", "export", f"--megatron-path={tmp_path}/parts", f"--hf-path={tmp_path}/hf"])
    torch.testing.assert_close(models.read_tensors(tmp_path / "hf"), models.read_tensors(tmp_path / "whole-hf"))
    with pytest.raises(UserError, match="--block-size 3, and cannot resume with 4"):
        on_ranks(
            1,
            train,
            runs.config(checkpoint(), data, **SMALL | {"block_size": 4}, global_batch_size=3, load=tmp_path / "parts"),
        )


def test_a_step_with_no_anchor_at_all_has_no_loss_and_no_gradient(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "red", "completion": ""}] * 3)  # the end token alone
    on_ranks(4, train, runs.gradient_config(checkpoint("qwen3"), data, 3, **SMALL, tp=2, save=tmp_path / "run"))
    (line,) = runs.steps_of(tmp_path / "run")
    assert (line["loss"], line["grad_norm"]) == (0, 0)


def test_the_export_has_deepspecs_layout(expected, checkpoint):
    fresh = expected("qwen3_vl", "vanilla")[1].with_name("fresh")
    config, tensors = json.loads((fresh / "config.json").read_text()), models.read_tensors(fresh)
    layer = {
        "input_layernorm": (40,),
        "post_attention_layernorm": (40,),
        "self_attn.q_norm": (16,),
        "self_attn.k_norm": (16,),
    }
    layer |= {
        "self_attn.q_proj": (64, 40),
        "self_attn.k_proj": (32, 40),
        "self_attn.v_proj": (32, 40),
        "self_attn.o_proj": (40, 64),
    }
    layer |= {"mlp.gate_proj": (56, 40), "mlp.up_proj": (56, 40), "mlp.down_proj": (40, 56)}
    shapes = {"embed_tokens": (331, 40), "lm_head": (331, 40), "fc": (40, 120), "hidden_norm": (40,), "norm": (40,)}
    shapes |= {"markov_head.markov_w1": (331, 6), "markov_head.markov_w2": (331, 6), "confidence_head.proj": (1, 46)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    assert {name.removesuffix(".weight"): each.shape for name, each in tensors.items()} == shapes | {
        "confidence_head.proj.bias": (1,)
    }
    assert torch.equal(tensors["lm_head.weight"], models.read_tensors(checkpoint())["lm_head.weight"])
    assert tensors["fc.weight"].std().item() == pytest.approx(0.02, rel=0.1)
    assert tensors["norm.weight"].tolist() == pytest.approx([1] * 40, abs=1e-3)
    tapped = {"mask_token_id": len(models.tokenizer()), "target_layer_ids": [-1, 1, 4]}
    wanted = {
        "model_type": "qwen3",
        "architectures": ["Qwen3DSparkModel"],
        "num_target_layers": 6,
        "num_hidden_layers": 2,
    }
    wanted |= {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
        "sample_from_anchor": True,
        "num_anchors": 512,
    }
    assert config.items() >= (wanted | tapped | {"dflash_config": tapped, "markov_head_type": "vanilla"}).items()


def worked_example(copies=1):
    """The supervised tokens are 3, 4, 5 and 7, 8, 9."""
    empty = np.zeros(0, np.int32)
    sample = EncodedSample(np.arange(7), np.array([3, 4, 5]), empty, (np.arange(7, 10),), (), ())
    text = TextOnly(None, None, None)
    items = items_of([(sample,)] * copies, text, completions=1, share=False)
    return collate(items, text, completions=1), items


def test_anchors_and_labels_of_a_worked_example():
    micro_batch, items = worked_example(2)
    blocks = draw_blocks(micro_batch, items, [[0], [1]], max_blocks=5, slots=3)
    assert (blocks.anchors - blocks.starts).tolist() == [3, 4, 7, 8] * 2
    assert blocks.starts.tolist() == [0] * 4 + [9] * 4
    assert (micro_batch.labels[blocks.targets] * blocks.eval_mask).tolist() == [
        [4, 5, 0],
        [5, 0, 0],
        [8, 9, 0],
        [9, 0, 0],
    ] * 2


def test_anchors_are_drawn_evenly_without_replacement():
    draws = collections.Counter(
        tuple(draw_blocks(*worked_example(), [[seed]], max_blocks=2, slots=3).anchors.tolist()) for seed in range(900)
    )
    assert sorted(draws) == [(3, 4), (3, 7), (3, 8), (4, 7), (4, 8), (7, 8)]
    assert all(110 < count < 190 for count in draws.values())


@pytest.mark.parametrize(
    ("model", "layers", "taps"),
    [
        ("qwen3", 36, [1, 9, 17, 25, 33]),
        ("qwen3", 40, [1, 10, 19, 28, 37]),
        ("qwen3_vl", 36, [3, 10, 18, 25, 33]),
        ("qwen3_vl", 6, [3, 4]),
        ("qwen3_vl", 3, [0, 1]),
        ("qwen3", 1, [-1]),
    ],
)
def test_default_taps_fit_the_target(model, layers, taps, checkpoint):
    arch = read_model(checkpoint(model)).arch
    assert default_target_layers(type(arch)(**vars(arch) | {"layers": layers})) == taps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 2}, "cannot train with --pipeline"),
        ({"cp": 2}, "cannot train with --context"),
        ({"tp": 4}, "draft's 2 key/value heads"),
        ({"target_layer_ids": [1, 5]}, "cannot read the target's last layer"),
        ({"target_layer_ids": [2, 2]}, "must be ascending"),
        ({"mask_token_id": 5}, "examples can hold"),
        ({"mask_token_id": 331}, "outside the vocabulary"),
        ({"freeze_vision_model": True}, "wholly frozen"),
        ({"markov_rank": 0, "markov_head_type": "rnn"}, "--markov-rank is 0"),
        ({"recipe": "sft", "markov_rank": 0}, "trains no draft"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(options, message, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{}])
    with pytest.raises(UserError, match=message):
        runs.open_and_close(runs.config(checkpoint(), data, **{"recipe": "dspark"} | options))
