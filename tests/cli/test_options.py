"""Precedence, spellings, and the message that each mistake gets."""

import dataclasses
import json
import shutil
import sys

import pytest
import torch
import yaml
from pydantic import ValidationError

from docs.generate import options_page
from megatron_mpo import Config, UserError, recipes
from megatron_mpo.cli import COMMANDS, main
from megatron_mpo.compat import CPU, Platform
from megatron_mpo.config.schema import SECTION_OF
from megatron_mpo.jobs.plan.search import configs_by_name
from megatron_mpo.objectives.choice import KIND_OF
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.option_rule import OptionRule
from megatron_mpo.resolve.resolved import resolve
from megatron_mpo.resolve.rules import RULES, judge
from tests.support import models, rows, runs
from tests.support.ranks import ROOT, run_command, torchrun_command
from tests.support.runs import parsed


def parse(line):
    return parsed(line)


def test_the_command_line_outranks_the_file_which_outranks_the_recipe(tmp_path):
    (tmp_path / "a.yaml").write_text("optimizer: {lr: 3e-6, clip-grad: 2}\ntrain: {train_iters: 7}\nmodel:\n")
    cfg = parse(f"--recipe dpo --lr 4e-6 --config {tmp_path / 'a.yaml'} --epochs 2")
    assert (cfg.optimizer.lr, cfg.optimizer.clip_grad, cfg.optimizer.weight_decay) == (4e-6, 2, 0.05)
    assert (cfg.train.train_iters, cfg.train.epochs) == (None, 2)


@pytest.mark.parametrize(
    "line",
    [
        "--data-path a b --no-shuffle --loss-weights 1 2 3 --seq-length 9",
        "--data_path a b --no_shuffle --seq_length=9 --loss_weights 1 2 3",
        "--data-path a b dataset.shuffle=false objective.loss_weights=[1,2,3] dataset.seq-length=9",
        "dataset.data_path=a,b dataset.shuffle=False objective.loss_weights=1,2,3 --dataset.seq_length=9",
    ],
)
def test_every_spelling_means_the_same(line):
    cfg = parse(line)
    assert (cfg.dataset.data_path, cfg.dataset.shuffle, cfg.dataset.seq_length) == (["a", "b"], False, 9)
    assert cfg.objective.loss_weights == [1, 2, 3]


def test_a_flag_displaces_the_recipes_alternative_to_it():
    cfg = parse("--train-iters 5 --lr-warmup-iters 0 --loss-types hinge")
    assert (cfg.train.epochs, cfg.scheduler.lr_warmup_fraction, cfg.objective.loss_weights) == (None, None, None)
    cfg = recipes.mpo_config()
    cfg.train.train_iters, cfg.dataset.data_path, cfg.checkpoint.pretrained_checkpoint = 5, ROOT, ROOT
    judge(OptionContext("train at once", cfg))
    assert (cfg.train.epochs, cfg.dataset.data_path) == (None, [str(ROOT)])


def test_a_repeated_flag_is_announced(capsys):
    assert parse("--lr 1 optimizer.lr=2").optimizer.lr == 2
    assert "--lr is given twice" in capsys.readouterr().err


def test_the_mpo_recipe_is_the_papers():
    cfg = recipes.mpo_config()
    assert dict(zip(cfg.objective.loss_types, cfg.objective.loss_weights, strict=True)) == {
        "sigmoid": 0.8,
        "bco_pair": 0.2,
        "sft": 1,
    }
    assert (cfg.objective.beta, cfg.train.global_batch_size, cfg.train.epochs) == (0.1, 256, 1)
    assert (cfg.optimizer.lr, cfg.optimizer.min_lr, cfg.optimizer.weight_decay, cfg.optimizer.adam_beta2) == (
        5e-6,
        0,
        0.05,
        0.999,
    )
    assert (cfg.scheduler.lr_warmup_fraction, cfg.scheduler.lr_decay_style) == (0.05, "cosine")


def test_python_gets_the_same_checks():
    with pytest.raises(ValidationError, match="learning_rate"):
        Config().optimizer.learning_rate = 1
    with pytest.raises(ValidationError, match="greater than 0"):
        Config().train.global_batch_size = 0


def test_a_resolved_config_is_frozen_and_its_source_is_untouched(checkpoint):
    cfg = runs.config(checkpoint(), [], "dspark", precision=None)
    before = cfg.model_dump()
    resolved = resolve(cfg, CPU, world_size=1).cfg
    assert cfg.model_dump() == before and (resolved.model.precision, resolved.dataset.min_pixels) == ("fp32", 1024)
    with pytest.raises(TypeError, match="frozen"):
        resolved.optimizer.lr = 1
    assert resolve(resolved, CPU, world_size=1).cfg.model_dump() == resolved.model_dump()


def test_the_table_of_ignored_options_names_only_options_that_exist():
    schema_only = set(RULES) - {"cache", "launch", "convert-checkpoint"}
    rules = [rule for command in schema_only for rule in RULES[command] if isinstance(rule, OptionRule)]
    assert {name for rule in rules for name in rule.options} <= SECTION_OF.keys()


def test_no_two_sections_share_an_options_name():
    assert len(SECTION_OF) == sum(len(type(section).model_fields) for _, section in Config().sections())


@pytest.fixture
def command(checkpoint, tmp_path, monkeypatch):
    """Runs `train` here, where loading a weight or starting Megatron would be a failure."""
    monkeypatch.setattr(
        "megatron_mpo.jobs.opening.JobContext.with_megatron", lambda _: pytest.fail("it was not refused")
    )
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [0]))

    def run(line, model="qwen3_vl", ranks=1):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        folder = checkpoint(model) if isinstance(model, str) else model
        main(["train", "--pretrained-checkpoint", str(folder), "--data-path", str(data), *line.split()])

    return run


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("--global-batch 4", {}, "no option --global-batch. Did you mean --global-batch-size?"),
        ("train.lr=1", {}, "no option train.lr. Did you mean optimizer.lr?"),
        ("--recipe ppo", {}, "no recipe ppo"),
        ("--lr fast", {}, "--lr .* cannot be 'fast'"),
        ("--lr nan", {}, "finite"),
        ("--lr", {}, "--lr: expected one argument"),
        ("--config /no/such.yaml", {}, "cannot be read"),
        ("--train-iters 2 --epochs 1", {}, "not both"),
        ("--min-lr 1", {}, "above --lr"),
        ("--loss-types sigmoid --loss-weights 1 2", {}, "2 values"),
        ("--recipe sft --beta 0.1", {}, "--beta would have no effect"),
        ("--recipe dpo --bco-shift running", {}, "--bco-shift would have no effect"),
        ("--loss-types hinge --label-smoothing 0.1", {}, "--label-smoothing would have no effect"),
        ("--eval-interval 5", {}, "no --valid-data-path"),
        ("--save-interval 5", {}, "no --save"),
        ("--shuffle perhaps", {}, "--shuffle is a switch, and cannot be 'perhaps'"),
        ("--lr 1 2", {}, "--lr: expected one argument, and got 1 2"),
        ("--lr-decay-style WSD", {}, "Add --lr-wsd-decay-iters"),
        ("--lr-wsd-decay-iters 2", {}, "--lr-decay-style is not WSD"),
        ("--lr-decay-style WSD --lr-wsd-decay-iters 2", {}, "more than the run's 1 steps"),
        ("--lr-decay-iters 3 --lr-warmup-iters 3", {}, "not below --lr-decay-iters 3"),
        ("--vision-lr 1e-5 --freeze-vision-model", {}, "the vision encoder is frozen"),
        ("--projector-lr 1e-5", {"model": "qwen3"}, "reads text only"),
        ("--exp-avg-dtype bf16", {}, "no --use-precision-aware-optimizer"),
        ("--recipe dpo --calculate-per-token-loss", {}, "--calculate-per-token-loss would have no effect"),
        ("--eval-iters 2", {}, "no --valid-data-path"),
        ("--expert-model-parallel-size 2", {"ranks": 2}, "has no experts"),
        ("--freeze-vision-model", {"model": "qwen3"}, "reads text only"),
        ("--freeze-language-model", {"model": "qwen3"}, "Every part of the model is frozen"),
        ("--min-pixels 2000", {"model": "smolvlm"}, "smolvlm has its own way to size an image"),
        ("--video-fps 1", {"model": "idefics3"}, "video is not supported for idefics3"),
        ("--max-pixels 1000", {"model": "smolvlm"}, "less than one tile of 32 x 32. Give at least 1024"),
        ("--gpus 8", {}, "--gpus would have no effect, because it is for --dry-run"),
        ("generation.top_p=0.5", {}, "--top-p would have no effect"),
        ("pairs.method=reward", {}, "has no use for pairs.method"),
        ("--precision fp8", {}, "needs a GPU and Transformer Engine"),
        ("--valid-data-path /no/such.jsonl", {}, "/no/such.jsonl does not exist"),
        ("", {"model": ROOT / "nowhere"}, "is not a folder"),
        ("", {"model": ROOT / "docs"}, "config.json cannot be read"),
        (f"--export-hf {ROOT}", {}, "is not empty"),
        (f"--save {ROOT}/setup.py/run", {}, "not a writable folder"),
        ("--tensor-model-parallel-size 2", {}, "needs a multiple of 2 ranks, but the job has 1"),
        ("--tensor-model-parallel-size 3", {"ranks": 3}, "does not divide the model's 4 attention heads"),
        ("--context-parallel-size 8", {"ranks": 8}, "does not divide the model's 4 attention heads"),
        ("--pipeline-model-parallel-size 5", {"ranks": 5}, "the first needs 3 for DeepStack"),
        ("--expert-model-parallel-size 3", {"ranks": 3, "model": "qwen3_vl_moe"}, "4 experts"),
        (
            "--tensor-model-parallel-size 2 --no-sequence-parallel",
            {"ranks": 2, "model": "qwen3_vl_moe"},
            "needs --sequence",
        ),
    ],
)
def test_a_mistake_gets_one_line_before_any_weights_load(line, options, message, command):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as caught:
        command(line, **options)
    assert "\n" not in caught.value.code


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "vit"}, {}, "architecture vit is not supported.* no language model for it either"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantized"),
        ({"attention_bias": True}, {}, "attention_bias is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, {}, "rope_type dynamic"),
        (
            {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"] * 6},
            {},
            "sliding-window",
        ),
        ({"intermediate_size": 64}, {}, "has the wrong shape"),
        ({"tie_word_embeddings": True}, {}, "lm_head.weight differs from the embedding"),
        ({}, {"model.norm.weight": None}, "model.norm.weight is missing"),
        ({}, {"score.weight": torch.zeros(2)}, "score.weight has no place"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(config, tensors, message, command, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    changed = {
        name: tensor.clone() for name, tensor in (models.read_tensors(folder) | tensors).items() if tensor is not None
    }
    models.write_tensors(folder, changed)
    with pytest.raises(SystemExit, match=message):
        command("", model=folder)


@pytest.mark.parametrize(("recipe", "model"), [("mpo", "qwen3_vl"), ("sft", "qwen3")])
def test_a_dry_run_prints_a_config_that_gives_the_same_run_and_writes_nothing(recipe, model, command, tmp_path, capsys):
    command(
        f"--recipe {recipe} --dry-run --train-iters 3 --save {tmp_path}/run --tensor-model-parallel-size 2", model, 4
    )
    (tmp_path / "a.yaml").write_text(first := capsys.readouterr().out)
    assert "DP2 TP2" in first and yaml.safe_load(first)["model"]["precision"] is None  # each machine has its own
    command(f"--config {tmp_path}/a.yaml --dry-run", model, 4)
    assert capsys.readouterr().out.partition("# Estimates")[0] == first.partition("# Estimates")[0]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["mpo", "qwen3_vl_2b_mpo_video"])
def test_a_runs_own_config_reads_the_examples_as_the_run_did(recipe, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [0]))
    line = f"--recipe {recipe} --pretrained-checkpoint {checkpoint()} --data-path {data}"
    first = runs.open_and_close(parse(f"{line} --tensor-model-parallel-size 1"))
    (tmp_path / "a.yaml").write_text(first.config.yaml)
    second = runs.open_and_close(parse(f"--config {tmp_path}/a.yaml"))
    assert (second.config.cfg.model_dump(), second.preprocessor.key) == (
        first.config.cfg.model_dump(),
        first.preprocessor.key,
    )
    assert second.config.cfg.dataset.video_max_frames == parse(line).dataset.video_max_frames


def test_a_dry_run_takes_a_gpus_options_without_one(capsys):
    line = "--recipe qwen3_vl_32b_mpo --precision fp8 --optimizer-cpu-offload --recompute-granularity none"
    main(["train", "--dry-run", *line.split()])
    assert yaml.safe_load(capsys.readouterr().out)["model"]["precision"] == "fp8"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--precision fp8 --reference cache", "depend on the rest of its micro-batch"),
        ("--precision fp8 --tensor-model-parallel-size 4", "multiples of 16"),
        ("--load nowhere", "is not a folder"),
        ("--data-weights 1 2", "has 2 values"),
        ("--rename-columns a=zzz", "no format has a column zzz"),
        ("--train-iters 5 --lr-warmup-iters 10", "not below"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(line, message, command):
    with pytest.raises(SystemExit, match=message):
        command(f"--dry-run {line}", ranks=4)


@pytest.mark.parametrize("text", ["optimizer: {lr: 1}\noptimizer: {min_lr: 1}", "optimizer: {min-lr: 0, min_lr: 1}"])
def test_a_config_that_says_something_twice_is_refused(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match="twice"):
        parse(f"--config {tmp_path}/a.yaml")


def test_a_config_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("format_version: 2")
    with pytest.raises(UserError, match="format version 2"):
        parse(f"--config {tmp_path}/a.yaml")


def test_under_torchrun_a_mistake_is_reported_once():
    result = run_command(torchrun_command("-m", "megatron_mpo", "train", "--no-such-flag"))
    assert result.returncode != 0
    assert result.stderr.count("error: There is no option --no-such-flag") == 1


def test_the_docs_list_every_option_and_loss():
    assert (ROOT / "docs/options.md").read_text() == options_page(), "run `make docs`"
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in KIND_OF if f"`{name}`" not in docs] == []


def test_a_recipe_can_be_the_users_own_file(tmp_path):
    source = "from megatron_mpo.recipes import dpo_config\n"
    for name, rate in (("mine", 3), ("other", 4)):
        source += f"def {name}_config():\n    cfg = dpo_config()\n    cfg.optimizer.lr = {rate}\n    return cfg\n"
        (tmp_path / f"{name}.py").write_text(source)
    assert [parse(f"--recipe {tmp_path}/{name}").optimizer.lr for name in ("mine.py", "other.py:other")] == [3, 4]
    with pytest.raises(UserError, match="mine, other"):
        parse(f"--recipe {tmp_path}/other.py")
    (tmp_path / "wrong.py").write_text("from mine import mine_config\ndef my_config():\n    mine_config().optim.lr = 1")
    with pytest.raises(UserError, match=r"wrong\.py:3 raised AttributeError"):
        parse(f"--recipe {tmp_path}/wrong.py")


@pytest.mark.parametrize("line", ["recipes", "--help", *(f"{name} --help" for name in COMMANDS)])
def test_help_and_the_list_of_recipes_import_nothing_slow(line):
    block = "import sys; sys.modules.update(torch=None, transformers=None, numpy=None, huggingface_hub=None)"
    result = run_command([sys.executable, "-c", f"{block}; from megatron_mpo.cli import main; main()", *line.split()])
    assert result.returncode == 0, result.stderr
    assert ("qwen3_vl_235b_a22b_dspark" if line == "recipes" else "usage: megatron-mpo") in result.stdout


def test_a_number_in_a_config_is_read_as_on_the_command_line(tmp_path):
    (tmp_path / "a.yaml").write_text("train: {seed: 010}\noptimizer: {lr: 0.5}\ndataset: {shuffle: no}")
    assert parse(f"--config {tmp_path}/a.yaml").model_dump() == parse("--seed 010 --lr 0.5 --no-shuffle").model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {train_iters: 1:30}", "cannot be '1:30'"),
        ("train: {global_batch_size: yes}", "it needs a number"),
        ("dataset: {data_weights: [1, true]}", "it needs a number"),
        ("[" * 5000, "cannot be read"),
    ],
    ids=["base 60", "yes", "in a list", "nested"],
)
def test_what_yaml_would_turn_into_another_number_is_refused(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse(f"--config {tmp_path}/a.yaml")


@pytest.mark.parametrize(
    ("line", "machine", "message"),
    [
        ("--precision fp8", {"capability": (8, 0)}, r"8\.9 or more, and this one has 8\.0"),
        ("--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap", {"capability": (8, 9)}, "multicast"),
        ("--expert-model-parallel-size 2 --moe-enable-deepep", {"deep_ep_fault": "it is not installed"}, "installed"),
    ],
)
def test_an_option_that_this_machine_cannot_run_is_refused_before_anything_loads(line, machine, message):
    cfg = parse(f"--recipe qwen3_vl_30b_a3b_mpo --seq-length 4096 {line}")
    hopper = Platform(torch.device("cuda"), has_transformer_engine=True)
    with configs_by_name() as find, pytest.raises(UserError, match=message):
        resolve(cfg, dataclasses.replace(hopper, **machine), world_size=16, find=find)


def test_a_harmless_option_is_named_with_the_runs_own_loss(checkpoint):
    cfg = parse(f"--recipe grpo --calculate-per-token-loss --pretrained-checkpoint {checkpoint()}")
    cfg = resolve(cfg, CPU, world_size=1).cfg
    assert cfg.command_line.harmless == ["--calculate-per-token-loss (the loss (1 grpo) is a mean over tokens already)"]
