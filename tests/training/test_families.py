"""Every kind of job works for InternVL and Qwen2.5-VL, or refuses them by name. test_gradients has their layouts."""

import json
import math
import shutil

import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.compat.huggingface import auto_class
from megatron_mpo.jobs.plan.search import configs_by_name
from megatron_mpo.models.families import internvl, qwen2_5_vl, read_model
from megatron_mpo.models.weights import weight_rules
from tests.data.test_media import as_written, video_example, write_video
from tests.support import models, oracle, rows, runs, trl_runs
from tests.support.ranks import on_ranks

INTERNVL, LARGE_INTERNVL, QWEN = "internvl", "internvl-moe-separate", "qwen2_5_vl-tied-flat"
both = pytest.mark.parametrize("name", [INTERNVL, QWEN])


@pytest.fixture
def pairs(tmp_path):
    return rows.pairs(tmp_path, (1, 2, 1, 1))


@pytest.fixture
def data(pairs, tmp_path):
    return rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)


def command(*words):
    on_ranks(1, main, [str(word) for word in words])


def forms(folder):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in models.read_tensors(folder).items()}


def assert_scores_as_last_evaluated(policy, reference, pairs, run, processor=None):
    expected = oracle.mpo(policy, oracle.load_model(reference), oracle.load_processor(processor or reference), pairs)
    assert abs(expected["rewards/chosen"]) > 0.005, "the policy must have moved"
    last = runs.evaluations_of(run)[-1]
    assert {name: last[f"eval/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(("name", "sampling"), [(INTERNVL, {}), (QWEN, {"do_sample_frames": True, "fps": 2})])
def test_a_video_that_ranks_share_has_the_gradients_of_transformers(name, sampling, pairs, checkpoint, tmp_path):
    example = video_example(write_video(tmp_path / "v.mp4", 12, 3), 3, pairs[0]["images"])
    example["processor_options"] |= sampling
    start, moved = checkpoint(name), checkpoint(name, drift=0.1)
    oracle.mpo(policy := oracle.load_model(moved), oracle.load_model(start), oracle.load_processor(start), [example])
    data = rows.write_jsonl(tmp_path / "video.jsonl", [as_written(example, video="v.mp4")])

    results = on_ranks(2, runs.one_step, runs.gradient_config(start, data, 1, cp=2), moved)

    gradients = models.stored_form(name, oracle.gradients(policy))
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


@both
@pytest.mark.slow_after(1)
def test_two_steps_follow_trl_across_a_resume_on_another_layout(name, pairs, data, checkpoint, tmp_path):
    start, run = checkpoint(name), tmp_path / "run"
    trainer = trl_runs.trainer(
        start, start, pairs, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=2,
        learning_rate=1e-3, lr_scheduler_type="constant", weight_decay=0.0, adam_epsilon=1e-6,
        loss_type=["sigmoid", "bco_pair", "sft"], loss_weights=[0.8, 0.2, 1.0],
    )  # fmt: skip
    trainer.train()
    options = {"global_batch_size": 2, "train_iters": 2, "shuffle": False, "bco_shift": "none", "save": run}
    options |= {"lr": 1e-3, "lr_warmup_iters": 0, "lr_decay_style": "constant", "weight_decay": 0.0, "adam_eps": 1e-6}

    on_ranks(2, train, runs.config(start, data, tp=2, exit_interval=1, **options))
    assert len(runs.steps_of(run)) == 1
    on_ranks(2, train, runs.config(start, data, pp=2, load=run, export_hf=tmp_path / "hf", **options))

    expected = [line for line in trainer.state.log_history if "loss" in line]
    for ours, theirs in zip(runs.steps_of(run), expected, strict=True):
        for key in ("loss", "logps/chosen", "logps/rejected", "rewards/margins", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=2e-5), (key, ours["step"])
    assert forms(tmp_path / "hf") == forms(start)
    before, exported = models.read_tensors(start), models.read_tensors(tmp_path / "hf")
    trained = models.stored_form(name, {key: each.data for key, each in trainer.model.named_parameters()})
    moves = [{key: weights[key] - before[key] for key in before} for weights in (exported, trained)]
    assert max(runs.relative_errors(*moves).values()) < 1e-2
    assert read_model(run / "iter_0000002/hf").arch == read_model(start).arch


@both
def test_the_fixtures_have_the_names_that_transformers_saves(name, checkpoint, tmp_path):
    models.random_model(name).save_pretrained(tmp_path)
    assert forms(tmp_path) == forms(checkpoint(name))


@pytest.mark.parametrize(("name", "options"), [(INTERNVL, {"max_pixels": 2 * 32**2}), (QWEN, {})], ids=str)
def test_a_run_with_cached_reference_scores_exports_what_it_evaluated(name, options, pairs, data, checkpoint, tmp_path):
    common = {"train_iters": 1, "lr": 3e-3, "lr_warmup_iters": 0, "bco_shift": "none", "valid_data_path": data}
    outputs = {"save": tmp_path / "run", "export_hf": tmp_path / "hf"}
    on_ranks(1, train, runs.config(checkpoint(name), data, reference="cache", **common, **outputs, **options))
    exported = oracle.load_model(tmp_path / "hf")
    assert_scores_as_last_evaluated(exported, checkpoint(name), pairs, tmp_path / "run", processor=tmp_path / "hf")


@pytest.mark.parametrize(
    ("name", "whole"), [(LARGE_INTERNVL, ["multi_modal_projector", "lm_head"]), (QWEN, ["embed_tokens"])], ids=str
)
def test_peft_loads_an_adapter_and_a_merge_keeps_the_sources_names(name, whole, pairs, data, checkpoint, tmp_path):
    start, run = checkpoint(name), tmp_path / "run"
    options = {"train_iters": 2, "lr": 3e-3, "lr_warmup_iters": 0, "bco_shift": "none", "valid_data_path": data}
    options |= {"lora_targets": ["all-linear"]}
    options |= {"lora_rank": 2, "modules_to_save": whole, "export_adapter": tmp_path / "adapter", "save": run}
    on_ranks(1, train, runs.config(start, data, **options))
    command("convert-checkpoint", "export", "--megatron-path", run, "--hf-path", tmp_path / "hf", "--merge-into", start)

    adapted = peft.PeftModel.from_pretrained(oracle.load_model(start), tmp_path / "adapter")
    adapted.requires_grad_()
    for policy in (adapted, oracle.load_model(tmp_path / "hf")):
        assert_scores_as_last_evaluated(policy, start, pairs, run)
    assert forms(tmp_path / "hf") == forms(start)


@both
def test_sft_and_dpo_in_bf16_have_the_losses_of_transformers_and_keep_the_types(
    name, pairs, data, checkpoint, tmp_path
):
    start = checkpoint(name, dtype=torch.bfloat16)
    model, processor = oracle.load_model(start), oracle.load_processor(start)
    with torch.no_grad():
        nll = torch.stack([-oracle.token_logprobs(model, processor, pair, "chosen").mean() for pair in pairs]).mean()
    on_ranks(1, train, runs.config(start, data, "sft", save=tmp_path / "sft"))
    assert runs.steps_of(tmp_path / "sft")[0]["loss"] == pytest.approx(float(nll), rel=1e-4)
    on_ranks(
        1, train, runs.config(start, data, "dpo", precision="bf16", save=tmp_path / "dpo", export_hf=tmp_path / "hf")
    )
    assert runs.steps_of(tmp_path / "dpo")[0]["loss"] == pytest.approx(math.log(2))
    assert forms(tmp_path / "hf") == forms(start)


@both
def test_grpo_finds_the_log_probs_that_sampling_recorded(name, pairs, checkpoint, tmp_path):
    write_video(tmp_path / "v.mp4", 12, 3)
    rows.write_jsonl(
        tmp_path / "a.jsonl", [*rows.with_relative_images(pairs[:2]), {"question": "what", "video": "v.mp4"}]
    )
    (meta := tmp_path / "meta.json").write_text(json.dumps({"a": {"annotation": "a.jsonl", "max_dynamic_patch": 2}}))
    paths = "--pretrained-checkpoint", checkpoint(name), "--data-path", meta, "--output", tmp_path / "rollouts.jsonl"
    rewards = "--rewards", "format", "--format-pattern", "(?s).*[a-m].*"
    command("sample-rollouts", *paths, *rewards, "-n", 4, "--max-new-tokens", 2, "--num-workers", 1)
    options = {"clip_low": 1e-4, "clip_high": 1e-4, "save": tmp_path / "run"}
    on_ranks(1, train, runs.config(checkpoint(name), tmp_path / "rollouts.jsonl", "grpo", **options))
    (step,) = runs.steps_of(tmp_path / "run")
    assert step["reward_std"] > 0 and step["grad_norm"] > 0 and step["clip_ratio"] == 0


@both
def test_a_draft_trains_and_decodes_the_targets_own_answers(name, data, checkpoint, tmp_path):
    shape = {"draft_num_layers": 1, "block_size": 3, "markov_rank": 4}
    on_ranks(
        1, train, runs.config(checkpoint(name), data, "dspark", train_iters=1, export_hf=tmp_path / "draft", **shape)
    )
    paths = "--pretrained-checkpoint", checkpoint(name), "--data-path", data, "--draft", tmp_path / "draft"
    command("eval-draft", *paths, "--temperature", 0, "--max-new-tokens", 4, "--output", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["equal_answers"] == 4


@both
def test_to_mla_at_full_size_keeps_the_logits_and_its_import_is_verified(name, pairs, data, checkpoint, tmp_path):
    start, converted = checkpoint(name), tmp_path / "mla"
    sizes = "--rope-pairs", 8, "--kv-lora-rank", 32, "--num-workers", 1
    command("convert-checkpoint", "to-mla", "--hf-path", start, "--data-path", data, "--output", converted, *sizes)
    processor = oracle.load_processor(start)
    torch.testing.assert_close(
        *(oracle.token_logprobs(oracle.load_model(each), processor, pairs[1], "chosen") for each in (converted, start)),
        rtol=1e-4,
        atol=1e-4,
    )
    command("convert-checkpoint", "import", "--hf-path", converted, "--megatron-path", tmp_path / "imported")
    command("convert-checkpoint", "verify", "--hf-path", converted, "--megatron-path", tmp_path / "imported")


@pytest.mark.filterwarnings("ignore::UserWarning")
@both
@pytest.mark.slow
def test_int8_replaces_the_decoders_tensors_under_their_stored_names(name, data, checkpoint, tmp_path):
    main(["quantize", *map(str, ("--pretrained-checkpoint", checkpoint(name), "--data-path", data)),
          "--output", str(tmp_path / "out"), "--format", "int8", "--num-workers", "1"])  # fmt: skip
    found = forms(tmp_path / "out")
    assert {key for key in found if not key.endswith("_scale")} == forms(checkpoint(name)).keys()
    assert ["model.layers." in key for key, (_, dtype) in found.items() if dtype == torch.int8] == [True] * 42


RELEASED = [f"OpenGVLab/{each}" for each in internvl._SIZES]
RELEASED += [f"Qwen/Qwen2.5-VL-{each}-Instruct" for each in qwen2_5_vl._SIZES]


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.slow_after(3)
def test_a_released_size_has_as_many_parameters_as_in_transformers(name):
    with configs_by_name() as find:
        model = read_model(find(name))
    shapes = {each.name: each.stored_shape for rule in weight_rules(model.arch, {}).values() for each in rule.sources}
    with torch.device("meta"):
        theirs = auto_class(model.config).from_config(model.config)
    assert sum(map(math.prod, shapes.values())) == theirs.num_parameters()


@pytest.mark.parametrize("name", [INTERNVL, LARGE_INTERNVL, QWEN])
def test_the_encoders_flops_are_those_that_torch_counts_and_its_memory_what_autograd_keeps(name, checkpoint):
    spec, theirs = read_model(checkpoint(name)).arch.vision, oracle.load_model(checkpoint(name))
    grid, pixels, grids = (3, 4, 4), torch.randn(3, 3, 32, 32), {}
    if name == QWEN:
        grid, pixels, grids = (2, 6, 10), torch.randn(120, 1176), {"image_grid_thw": torch.tensor([[2, 6, 10]])}
    theirs.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        theirs.get_image_features(pixel_values=pixels, **grids)
    ends = math.prod(grid) * (spec.per_patch_embedded + spec.per_feature / spec.merge**2)
    assert 2 * (spec.cost(grid) + ends) == pytest.approx(counter.get_total_flops(), rel=1e-4)

    encoder, kept = spec.build(dtype=torch.float32, recompute=None), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        encoder.project(encoder.encode(pixels, [grid]))
    weights = {each.untyped_storage().data_ptr() for each in encoder.parameters()}
    values = sum(each.untyped_storage().nbytes() for key, each in kept.items() if key not in weights) / 4
    assert math.prod(grid) * spec.saved_values(backbone_trains=True, recompute=None) == pytest.approx(values, rel=0.05)


@pytest.mark.parametrize("name", ["OpenGVLab/InternVL3-1B-hf", "Qwen/Qwen2.5-VL-3B-Instruct"])
def test_the_planner_knows_a_released_model_by_its_name(name, capsys):
    main(["plan", "--pretrained-checkpoint", name, "--gpus", "2", "--top", "99"])
    assert "DP1 TP2 " in capsys.readouterr().out


def test_a_tied_model_from_the_hub_is_tied_in_its_first_run(data, checkpoint, tmp_path, monkeypatch):
    def download(name, *, weights):
        left_out = None if weights else shutil.ignore_patterns("*.safetensors")
        return shutil.copytree(
            checkpoint("internvl-tied-memory"), tmp_path / "hub", ignore=left_out, dirs_exist_ok=True
        )

    monkeypatch.setattr("megatron_mpo.checkpoint.locate.download", download)
    assert runs.open_and_close(runs.config("someone/model", data)).config.spec.arch.tied


ORIGINAL = {"model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 1536, "num_attention_heads": 12}


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        (INTERNVL, {"model_type": "internvl_chat", "llm_config": ORIGINAL}, {}, "size is OpenGVLab/InternVL3-2B-hf"),
        (INTERNVL, {"model_type": "internvl_chat"}, {}, "original form .* such as OpenGVLab/InternVL3-8B-hf"),
        (INTERNVL, {"text_config": {"model_type": "gpt_oss"}}, {}, "a gpt_oss decoder is not supported in internvl"),
        (INTERNVL, {"vision_feature_layer": -2}, {}, "vision_feature_layer -2 is not supported"),
        (INTERNVL, {"vision_feature_select_strategy": "full"}, {}, "vision_feature_select_strategy full is not"),
        (INTERNVL, {"vision_config": {"use_mask_token": True}}, {}, "use_mask_token True is not supported"),
        (INTERNVL, {"downsample_ratio": 0.3}, {}, "downsample_ratio must give whole tokens"),
        (INTERNVL, {}, {"seq_length": 40_000}, "above the model's 32768 positions"),
        (INTERNVL, {}, {"video_max_pixels": 10**6}, "internvl scales every frame to one tile"),
        (INTERNVL, {}, {"export_megatron": "unused"}, "Megatron has no model for internvl"),
        (QWEN, {}, {"export_megatron": "unused"}, "Megatron has no model for qwen2_5_vl"),
        (QWEN, {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}, {}, "add up to half a head, 8"),
    ],
)
def test_what_would_be_misread_or_ignored_is_refused(name, change, options, message, data, checkpoint, tmp_path):
    path = shutil.copytree(checkpoint(name), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        runs.open_and_close(runs.config(path.parent, data, **options))
