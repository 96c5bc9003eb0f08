"""--engine transformers: families that have no Megatron model follow TRL, and those that have one agree with it."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import megatron_mpo
from megatron_mpo.cli import main
from megatron_mpo.compat import CPU
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import read_model
from megatron_mpo.records import Media
from megatron_mpo.resolve.resolved import resolve
from megatron_mpo.training.summary import config_summary
from tests.support import models, oracle, rows, runs, trl_runs
from tests.support.ranks import on_ranks

LOGGED = ("loss", "logps/chosen", "logps/rejected", "rewards/margins", "grad_norm")
SEEING = ("gemma3", "gemma4", "llava_onevision", "glm4v")
ALL_TRAINS = {"freeze_vision_model": False, "freeze_vision_projection": False}


def train(cfg):
    megatron_mpo.train(cfg)


def weights_of(folder):
    return oracle.load_model(folder).state_dict()


def follows_trl(start, ranks, folder):
    """Four steps of DPO, whose metrics and export must be those of TRL. Returns the largest error of a metric."""
    sees = hasattr(oracle.load_processor(start), "image_processor")
    pairs = rows.pairs(folder, (1, 2, 1, 1) * 2 if sees else [0] * 8)
    trainer = trl_runs.trainer(
        start, start, pairs, folder, per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=4,
        learning_rate=1e-3, warmup_steps=0, lr_scheduler_type="constant", weight_decay=0.0, adam_epsilon=1e-6,
    )  # fmt: skip
    trainer.train()
    expected = [line for line in trainer.state.log_history if "loss" in line]
    options = {"global_batch_size": 4, "train_iters": 4, "lr": 1e-3, "lr_decay_style": "constant", "adam_eps": 1e-6}
    options |= {"lr_warmup_iters": 0, "weight_decay": 0.0, "shuffle": False, **(ALL_TRAINS if sees else {})}
    data, export = rows.write_jsonl(folder / "pairs.jsonl", pairs), folder / "export"
    on_ranks(ranks, train, runs.config(start, data, "dpo", save=folder / "run", export_hf=export, **options))

    assert abs(expected[-1]["rewards/margins"]) > 0.02, "the run must have moved"
    both = list(zip(runs.steps_of(folder / "run"), expected, strict=True))
    for ours, theirs in both:
        assert {x: ours[x] for x in LOGGED} == pytest.approx({x: theirs[x] for x in LOGGED}, rel=1e-4, abs=2e-5)
    before = weights_of(start)
    moves = [
        torch.cat([(own[name] - x).nan_to_num().flatten() for name, x in before.items()])
        for own in (weights_of(export), trainer.model.state_dict())
    ]
    assert (moves[0] - moves[1]).norm() < 1e-2 * moves[1].norm()
    return max(abs(ours[x] / theirs[x] - 1) for ours, theirs in both for x in (*LOGGED[:3], "grad_norm"))


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param(family, ranks, marks=[] if (family, ranks) in [("gemma4", 2), ("glm4v", 1)] else pytest.mark.slow)
        for family in (*SEEING, "mixtral", "granite", "phi", "olmo2", "cohere", "lfm2", "llava", "mistral3")
        for ranks in (1, 2)
    ],
)
def test_a_run_follows_trl_and_its_export_loads(family, ranks, checkpoint, tmp_path):
    print("largest relative error:", follows_trl(checkpoint(family), ranks, tmp_path))


def both_gradients(start, policy, data, ranks, **options):
    """The metrics and the gradient of one step of MPO, from each engine."""
    like = {name: x for name, x in models.read_tensors(start).items() if name != "lm_head.weight"}
    like = {name: x for name, x in like.items() if "visual" in name or not options.get("freeze_language_model")}
    for engine, world in (("megatron", 1), ("transformers", ranks)):
        cfg = runs.gradient_config(start, data, len(rows.read_jsonl(data)), engine=engine, **ALL_TRAINS | options)
        results = on_ranks(world, runs.one_step, cfg, policy, timeout=600)
        own = [(None, [chunk for chunk in chunks if chunk[0] in like]) for _, chunks in results]
        yield {name: results[0][0][name] for name in LOGGED}, runs.assemble(own, like)


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("qwen3_vl", 2, {"seq_length": 160}),  # one rank has a micro-batch without images, and one that is empty
        pytest.param("qwen3_vl", 2, {"seq_length": 160, "freeze_language_model": True}, marks=pytest.mark.slow),
        pytest.param("qwen3_vl_moe", 1, {"recompute": "full"}, marks=pytest.mark.slow),
    ],
)
def test_the_engines_have_the_same_gradient(family, ranks, options, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (1, 0, 2, 0, 0)))
    ours, theirs = both_gradients(checkpoint(family), checkpoint(family, drift=0.1), data, ranks, **options)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5, abs=1e-6)
    print(error := max(runs.relative_errors(theirs[1], ours[1]).values()))
    assert error < 1e-4


@pytest.mark.slow
def test_the_engines_agree_on_the_released_smolvlm(tmp_path):
    start = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"]))
    (own := tmp_path / "model").mkdir()
    for file in start.iterdir():
        (own / file.name).symlink_to(file)
    for name in ("preprocessor_config.json",):  # of two tiles a side, which two cores can bear
        settings = json.loads((own / name).read_text()) | {"size": {"longest_edge": 512}}
        (own / name).unlink()
        (own / name).write_text(json.dumps(settings))
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (1, 0)))
    ours, theirs = both_gradients(own, None, data, 1)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-4, abs=1e-5)
    print(error := max(runs.relative_errors(theirs[1], ours[1]).values()))
    assert error < 1e-3


def short_run(start, data, folder, **options):
    return runs.config(start, data, global_batch_size=2, train_iters=4, lr=1e-3, save=folder, **options)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (2, 1, {"lora_rank": 4}),
        pytest.param(2, 1, {"lora_rank": 4, "lora_targets": ["all-linear"]}, marks=pytest.mark.slow),
        pytest.param(1, 2, {}, marks=pytest.mark.slow),
        pytest.param(2, 2, {"precision": "bf16"}, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_is_the_same_run_on_any_number_of_ranks(first, second, options, checkpoint, tmp_path):
    start, data = checkpoint("gemma3"), rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (1, 0, 2, 1)))
    exports = {"export_hf": tmp_path / "export"} | (
        {"export_adapter": tmp_path / "adapter"} if "lora_rank" in options else {}
    )
    on_ranks(first, train, short_run(start, data, tmp_path / "whole", **options))
    on_ranks(first, train, short_run(start, data, tmp_path / "parts", exit_interval=2, **options))
    on_ranks(second, train, short_run(start, data, tmp_path / "parts", load=tmp_path / "parts", **options | exports))
    whole, parts = (
        [{x: line[x] for x in LOGGED} for line in runs.steps_of(tmp_path / each)] for each in ("whole", "parts")
    )
    assert len(parts) == 4 and whole[-1]["rewards/margins"]
    for one, other in zip(whole, parts, strict=True):
        assert other == (one if first == second else pytest.approx(one, rel=1e-4, abs=1e-5))
    merged = weights_of(tmp_path / "export")
    assert any(not torch.equal(each, merged[name]) for name, each in weights_of(start).items())
    if "lora_rank" in options:
        by_peft = peft.PeftModel.from_pretrained(oracle.load_model(start), tmp_path / "adapter").merge_and_unload()
        torch.testing.assert_close(merged, by_peft.state_dict())


@pytest.mark.slow
def test_a_run_resumes_on_the_other_engine(checkpoint, tmp_path):
    start, data = checkpoint("qwen3"), rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [0] * 4))
    parts = tmp_path / "parts"
    on_ranks(1, train, short_run(start, data, tmp_path / "whole"))
    on_ranks(1, train, short_run(start, data, parts, exit_interval=2, share_prompt=False))
    on_ranks(1, train, short_run(start, data, parts, load=parts, engine="transformers"))
    whole, parts = ([line["loss"] for line in runs.steps_of(tmp_path / each)] for each in ("whole", "parts"))
    assert parts == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("family", ["gemma4", pytest.param("glm4v", marks=pytest.mark.slow)])
def test_an_online_run_trains_on_its_own_samples_and_eval_gives_the_answers_of_generate(family, checkpoint, tmp_path):
    start, pairs = checkpoint(family), rows.pairs(tmp_path, (1, 0, 2, 1))
    data = rows.write_jsonl(tmp_path / "prompts.jsonl", [{x: row[x] for x in ("prompt", "images")} for row in pairs])
    (reward := tmp_path / "reward.py").write_text("def long(response, row):\n    return len(response) / 9\n")
    options = {"rewards": f"{reward}:long", "max_new_tokens": 5}
    cfg = runs.config(
        start, data, "grpo_online", global_batch_size=2, num_generations=3, train_iters=3, lr=1e-2,
        save=tmp_path / "run", export_hf=tmp_path / "export", **options,
    )  # fmt: skip
    on_ranks(2, train, cfg)
    steps = runs.steps_of(tmp_path / "run")
    assert all(line["grad_norm"] > 0 and line["sampling/sampling_logp_difference/mean"] < 1e-4 for line in steps)

    flags = ["--pretrained-checkpoint", tmp_path / "export", "--valid-data-path", data, "--valid-shares", "prompts"]
    flags += ["--rewards", options["rewards"], "--max-new-tokens", 5, "--on-policy", "--output", tmp_path / "eval"]
    on_ranks(1, main, ["eval", *map(str, flags)])
    model, processor = oracle.load_model(tmp_path / "export"), oracle.load_processor(tmp_path / "export")
    for row, line in zip(pairs, rows.read_jsonl(tmp_path / "eval/examples.jsonl"), strict=True):
        inputs, length = oracle.encode(processor, row, "chosen")
        prompt = {name: x[:, :length] if x.shape == inputs["input_ids"].shape else x for name, x in inputs.items()}
        tokens = model.generate(**prompt, max_new_tokens=5, do_sample=False)[0, length:]
        assert line["generated/text"] == processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
def test_distillation_compares_capped_logits(checkpoint, tmp_path):
    student, teacher, pairs = checkpoint("gemma4"), checkpoint("gemma4", drift=0.3), rows.pairs(tmp_path, (1,))
    data = rows.write_jsonl(tmp_path / "chats.jsonl", [{x: pairs[0][x] for x in ("prompt", "chosen", "images")}])
    cfg = runs.gradient_config(student, data, 1, recipe="distill", teacher_checkpoint=teacher, gkd_lambda=0.0)
    ((metrics, _),) = on_ranks(1, runs.one_step, cfg, None)
    inputs, start = oracle.encode(oracle.load_processor(student), pairs[0], "chosen")
    ours, theirs = (oracle.load_model(x)(**inputs).logits[0, start - 1 : -1].log_softmax(1) for x in (student, teacher))
    assert metrics["loss"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(1).mean().item(), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [{"tp": 2}, {"pp": 2}, {"cp": 2}, {"ep": 2}, {"share_prompt": True}, {"precision": "fp8"}, {"engine": "megatron"}],
)
def test_what_the_engine_lacks_is_refused(options, checkpoint):
    with pytest.raises(UserError, match="--engine"):
        resolve(runs.config(checkpoint("mixtral"), "pairs.jsonl", **options), CPU, world_size=2)


def test_the_summary_says_what_the_engine_lacks(checkpoint):
    config = resolve(runs.config(checkpoint("gemma3"), "pairs.jsonl"), CPU, world_size=2)
    assert "no prefix trees, TP, PP, CP, EP" in config_summary(config)["Engine"]


def _with_other_logits(cfg):
    plain = transformers.PhiForCausalLM.forward

    def forward(self, **inputs):
        output = plain(self, **inputs)
        output.logits = output.logits + 0.1 * output.logits.flip(-1).sin()
        return output

    transformers.PhiForCausalLM.forward = forward
    with pytest.raises(UserError, match="does more to its logits"):
        train(cfg)


def test_a_model_whose_logits_the_head_would_not_give_is_refused(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (0, 0)))
    on_ranks(1, _with_other_logits, short_run(checkpoint("phi"), data, tmp_path / "run"))


@pytest.mark.parametrize(("options", "side"), [({}, 1200), ({"max_pixels": 10**4}, 100)])
def test_only_the_users_own_pixel_limit_scales_an_image_and_is_recorded(options, side, checkpoint, tmp_path):
    config = resolve(runs.config(checkpoint("gemma3"), "pairs.jsonl", **options), CPU, world_size=1)
    image = Media("image", (str(rows.noise_image(tmp_path / "a.png", (1200, 1200))),))
    assert config.model.media_processor(config.cfg.dataset).image_for_server(image).size == (side, side)
    assert config.cfg.dataset.max_pixels == options.get("max_pixels")


@pytest.mark.parametrize("family", [SEEING[0], *(pytest.param(x, marks=pytest.mark.slow) for x in SEEING[1:])])
def test_an_export_passes_the_users_pixel_limit_on(family, checkpoint, tmp_path):
    start, export = checkpoint(family), tmp_path / "export"
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (1, 1)))
    on_ranks(1, train, runs.config(start, data, global_batch_size=2, train_iters=1, max_pixels=10**4, export_hf=export))
    assert "down to 10,000 pixels" in (export / "README.md").read_text()

    image = Media("image", (str(rows.noise_image(tmp_path / "a.png", (300, 300))),))
    for options, side in [({}, 100), ({"max_pixels": 4 * 10**4}, 200)]:
        config = resolve(runs.config(export, data, **options), CPU, world_size=1)
        media = config.model.media_processor(config.cfg.dataset)
        scaled = media.image_for_server(image)
        assert scaled.size == (side, side)
    assert media.pixel_format == read_model(start).media_processor(DatasetConfig()).pixel_format
    before, after = (oracle.load_processor(x).image_processor(scaled, return_tensors="pt") for x in (start, export))
    assert torch.equal(before["pixel_values"], after["pixel_values"])
