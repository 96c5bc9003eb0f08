"""Every kind of job works for SmolVLM, or refuses it by name. Its gradients are in test_gradients and test_lora."""

import json
import shutil

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.models.families import read_model
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks


@pytest.fixture
def pairs(tmp_path):
    return rows.pairs(tmp_path, (1, 0, 2))


@pytest.fixture
def data(pairs, tmp_path):
    return rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)


@pytest.fixture
def model(checkpoint):
    return checkpoint("smolvlm")


def command(*words):
    on_ranks(1, main, [str(word) for word in words])


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"reference": "cache"}], ids=str)
def test_an_export_with_capped_tiles_scores_in_transformers_as_it_did_in_training(
    options, model, pairs, data, tmp_path
):
    common = {"train_iters": 2, "lr": 3e-3, "lr_warmup_iters": 0, "bco_shift": "none", "valid_data_path": data}
    outputs = {"save": tmp_path / "run", "export_hf": tmp_path / "hf"}
    on_ranks(2, train, runs.config(model, data, max_pixels=64 * 64, tp=2, **common, **outputs, **options))
    merge = ("--merge-into", model) if "lora_rank" in options else ()
    command(
        "convert-checkpoint", "export", "--megatron-path", tmp_path / "run", "--hf-path", tmp_path / "later", *merge
    )

    (last,) = runs.evaluations_of(tmp_path / "run")
    for folder in (tmp_path / "hf", tmp_path / "later"):
        processor = oracle.load_processor(folder)
        assert processor.image_processor.size["longest_edge"] == 64
        expected = oracle.mpo(oracle.load_model(folder), oracle.load_model(model), processor, pairs)
        assert abs(expected["rewards/chosen"]) > 0.01, "the policy must have moved"
        assert {name: last[f"eval/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_recipe_leaves_the_tiles_and_the_processor_files_alone(model, data, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    cfg = runs.config(folder, data, export_hf=tmp_path / "hf")
    cfg.dataset.set_default("max_pixels", 32 * 32)
    on_ranks(1, train, cfg)
    assert json.loads((tmp_path / "hf/megatron_mpo.json").read_text())["max_pixels"] == 96 * 96
    for name in ("preprocessor_config.json", "processor_config.json"):
        assert (tmp_path / "hf" / name).read_bytes() == (model / name).read_bytes()


def test_sft_and_distillation_have_the_losses_of_transformers(model, pairs, data, checkpoint, tmp_path):
    teacher, processor = checkpoint("smolvlm", drift=0.3), oracle.load_processor(model)
    nll, divergences = [], []
    with torch.no_grad():
        for pair in pairs:
            inputs, start = oracle.encode(processor, pair, "chosen")
            log_q, log_p = (
                oracle.load_model(x)(**inputs).logits[0, start - 1 : -1].log_softmax(1) for x in (model, teacher)
            )
            nll.append(-log_q.gather(1, inputs["input_ids"][0, start:, None]).mean())
            divergences.append((log_p.exp() * (log_p - log_q)).sum(1))
    for recipe, options, expected in (
        ("sft", {}, torch.stack(nll).mean()),
        ("distill", {"teacher_checkpoint": teacher}, torch.cat(divergences).mean()),
    ):
        on_ranks(1, train, runs.config(model, data, recipe, save=tmp_path / recipe, **options))
        assert runs.steps_of(tmp_path / recipe)[0]["loss"] == pytest.approx(float(expected), rel=1e-4)


def test_grpo_finds_the_log_probs_that_sampling_recorded(model, pairs, tmp_path):
    data, output = rows.write_jsonl(tmp_path / "a.jsonl", rows.with_relative_images(pairs)), tmp_path / "rollouts.jsonl"
    rewards = "--rewards", "format", "--format-pattern", "(?s).*[a-m].*"
    sampling = "-n", 4, "--max-new-tokens", 2, "--num-workers", 1
    command(
        "sample-rollouts",
        "--pretrained-checkpoint",
        model,
        "--data-path",
        data,
        "--output",
        output,
        *rewards,
        *sampling,
    )
    assert json.loads(output.read_text().splitlines()[0])["sampling"]["max_pixels"] == 9 * 32**2
    on_ranks(1, train, runs.config(model, output, "grpo", clip_low=1e-4, clip_high=1e-4, save=tmp_path / "run"))
    (step,) = runs.steps_of(tmp_path / "run")
    assert step["reward_std"] > 0 and step["grad_norm"] > 0 and step["clip_ratio"] == 0


def test_a_draft_trains_and_decodes_the_targets_own_answers(model, data, tmp_path):
    shape = {"draft_num_layers": 1, "block_size": 3, "markov_rank": 4}
    on_ranks(1, train, runs.config(model, data, "dspark", train_iters=1, export_hf=tmp_path / "draft", **shape))
    paths = "--pretrained-checkpoint", model, "--data-path", data, "--draft", tmp_path / "draft"
    command("eval-draft", *paths, "--temperature", 0, "--max-new-tokens", 8, "--output", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["equal_answers"] == 3


def test_no_token_that_lays_out_tiles_is_offered_as_a_drafts_mask(model):
    chat = read_model(model).preprocessor(DatasetConfig()).chat
    offered = chat.tokenizer.convert_ids_to_tokens(list(chat.unused_tokens(0)))
    assert offered and not {"<fake_token_around_image>", *models.TILE_NAMES} & set(offered)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("scheme", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_quantization_takes_the_decoder_and_leaves_the_vision_encoder(scheme, dtype, model, data, tmp_path):
    main(["quantize", *map(str, ("--pretrained-checkpoint", model, "--data-path", data, "--output", tmp_path / "out")),
          "--format", scheme, "--num-workers", "1"])  # fmt: skip
    quantized = [name for name, tensor in models.read_tensors(tmp_path / "out").items() if tensor.dtype == dtype]
    assert len(quantized) == 42 and all(name.startswith("model.text_model.layers.") for name in quantized)


def test_to_mla_and_a_teacher_of_another_family_are_refused_by_name(model, data, checkpoint, tmp_path):
    with pytest.raises(SystemExit, match="to-mla does not support smolvlm"):
        main(["convert-checkpoint", "to-mla", f"--hf-path={model}", f"--data-path={data}", f"--output={tmp_path}/out"])
    with pytest.raises(UserError, match="another vocabulary"):
        runs.open_and_close(runs.config(model, data, "distill", teacher_checkpoint=checkpoint()))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("preprocessor_config.json", {"size": {"longest_edge": 80}}, "1 to 6 times the tile's side of 32"),
        ("preprocessor_config.json", {"size": {"longest_edge": 224}}, "1 to 6 times the tile's side of 32"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 48}}, "vision encoder's image_size, 32"),
        ("config.json", {"text_config": {"model_type": "mistral"}}, "a mistral decoder is not supported in smolvlm"),
    ],
)
def test_a_variant_that_would_be_misread_is_refused(file, change, message, model, data, tmp_path):
    path = shutil.copytree(model, tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        runs.open_and_close(runs.config(path.parent, data))


@pytest.mark.slow
def test_the_planner_offers_the_released_model_only_layouts_that_divide_its_nine_heads(capsys):
    main(["plan", "--pretrained-checkpoint", "HuggingFaceTB/SmolVLM-256M-Instruct", "--gpus", "6", "--top", "99"])
    layouts = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("DP")]
    assert {"DP6", "DP2 TP3 SP", "DP3 PP2"} <= set(layouts) and not [x for x in layouts if "TP2" in x or "CP2" in x]
