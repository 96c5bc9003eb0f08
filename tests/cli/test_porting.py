"""The launch scripts of other trainers: each runs, or one message lists what to change and the changed one runs."""

import re

import pytest

from docs.generate import porting_page
from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.cli.arguments import Argument
from megatron_mpo.cli.command import Command, ConfigCommand
from megatron_mpo.cli.inference import DATA_OPTIONS
from megatron_mpo.cli.porting.defaults import differing_defaults
from megatron_mpo.cli.porting.rows import Alias, Harmless, Refused, Table
from megatron_mpo.cli.porting.table import ROWS
from megatron_mpo.config.schema import SECTION_OF
from tests.support import rows, runs
from tests.support.ranks import ROOT, on_ranks, outcomes
from tests.support.runs import parsed


def parse(line):
    return parsed(line)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--shuffle False --async_save true --no-tensorboard=false", "--no-shuffle --async-save --tensorboard"),
        ("--no_save_optim true --save_safetensors 0", "--no-save-optim"),
        ("--save_only_model true", "--no-save-optim"),
        ("--model a --ref_model b", "--pretrained-checkpoint a --reference-checkpoint b"),
        ("--model a --mcore_model b", "--hf-model a --pretrained-checkpoint b"),
        ("--ref_model a --mcore_ref_model b", "--reference-checkpoint b"),
        ("--dataset a.jsonl#5 org/set:part#7 HF::org/other", "--data-path a.jsonl#5 org/set/part#7 org/other"),
        ("--split_dataset_ratio 0.1 --dataloader_num_workers 3", "--valid-fraction 0.1 --num-workers 3"),
        ("--output_dir a --save_total_limit 2 --save_steps 3", "--save a --most-recent-k 2 --save-interval 3"),
        ("--eval_steps 4 --logging_steps 5", "--eval-interval 4 --log-interval 5"),
        ("--num_train_epochs 2 --learning_rate 1 --warmup_ratio .2", "--epochs 2 --lr 1 --lr-warmup-fraction .2"),
        ("--bf16", "--precision bf16"),
        ("--torch_dtype float32", "--precision fp32"),
        ("--freeze_vit true --freeze_aligner false --freeze_llm true", "--freeze-vision-model --freeze-language-model"),
        ("--freeze-ViT --freeze_aligner", "--freeze-vision-model --freeze-vision-projection"),
        ("--vit_lr 1e-5 --aligner_lr 0", "--vision-lr 1e-5 --projector-lr 0"),
        ("--rlhf_type dpo --loss_type ipo sft", "--recipe dpo --loss-types ipo sft"),
        ("--rpo_alpha 0.3 --rlhf_type dpo", "--recipe dpo --loss-types sigmoid sft --loss-weights 1 0.3"),
        ("--rpo_alpha 2 --loss_type hinge --loss_weights 3", "--loss-types hinge sft --loss-weights 3 2"),
        ("--tuner_type lora --target_modules all-linear", "--lora-rank 8 --lora-alpha 32 --lora-targets all-linear"),
        ("--rlhf_type kto", "--recipe kto"),
        ("--tuner_type lora --lora_rank 4 --target_modules a b", "--lora-rank 4 --lora-alpha 32 --lora-targets a b"),
        ("peft.dim=4 peft.target_modules=[a,b]", "--lora-rank 4 --lora-targets a b"),
        ("--decoder_first_pipeline_num_layers 3", "--num-layers-in-first-pipeline-stage 3"),
        ("--decoder-last-pipeline-num-layers 2", "--num-layers-in-last-pipeline-stage 2"),
        ("--max_length 99 --recipe sft_config", "--recipe sft --seq-length 99"),
        ("model.seq_length=99 dataset.seq_length=99 model.bf16=True", "--seq-length 99 --precision bf16"),
        ("--loss_scale last_round+ignore_empty_think", "--loss-turns last --loss-scale ignore_empty_think"),
        ("--lr_scheduler_type constant", "--lr-decay-style constant --lr-warmup-iters 0"),
        ("--max_steps -1 --eval_iters -1 --rpo_alpha 0.0 --hidden-dropout 0.0 --packing False --finetune", ""),
    ],
)
def test_their_spelling_gives_the_same_options_as_ours(theirs, ours, capsys):
    assert parse(theirs).model_dump() == parse(ours).model_dump()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--packing true", "batch sizes count examples"),
        ("--max_length 512", "Here that is --seq-length 1024"),
        ("--per_device_train_batch_size 2 --gradient_accumulation_steps 3 --context_parallel_size 2", "size 24"),
        ("--load a --finetune", "give it as --pretrained-checkpoint"),
        ("--finetune false", "as --load"),
        ("--finetune perhaps", "Give true or false"),
        ("--moe_expert_capacity_factor 2", "drops tokens"),
        ("--mtp_num_layers 1", "not trained"),
        ("--fp16", "Write --precision bf16"),
        ("model.attention_dropout=0.1", "no dropout"),
        ("--tuner_type full --lora_rank 8", "--lora-rank turns LoRA on"),
        ("--target_modules all-linear all-router", "take no adapter"),
        ("--recipe grpo --loss_type grpo", "write --loss-types grpo_per_sequence"),
        ("--rpo_alpha 1", "the loss has one"),
        ("--attention_backend flash stray", "no option stray. If it is a value"),
        ("--learning_rat 1", "Did you mean --learning-rate?"),
    ],
)
def test_a_refusal_says_what_to_write(line, message, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(UserError, match=f"^[^\n]*{message}[^\n]*$"):
        parse(line)


def lacking(line):
    """The flags that the command is told to add."""
    return " ".join(re.findall(r"(?m)^  (--.*?)  ", differing_defaults(line.split(), parse(line)) or ""))


def test_a_script_of_ms_swift_is_told_the_defaults_that_it_relies_on():
    assert lacking("--recipe sft --model a --freeze_aligner false --warmup_ratio 0.1 --global_batch_size 8") == (
        "--freeze-vision-model --calculate-per-token-loss --weight-decay 0.1 --adam-beta2 0.95"
    )
    line = "--rlhf_type dpo --tuner_type lora"
    assert "--loss-turns last" in lacking(line) and "--lora-dropout 0.05" in lacking(line)
    assert lacking(f"{line} {lacking(line)}") == lacking("--recipe sft --pretrained-checkpoint a") == ""


@pytest.mark.parametrize("recipe", ["sft", "mpo"])
def test_a_script_of_trl_has_trls_defaults_once_it_adds_what_it_is_told(recipe):
    import trl

    line = f"--recipe {recipe} --model_name_or_path a --lora_r 8"
    cfg = parse(f"{line} {lacking(line)}")
    theirs = (trl.SFTConfig if recipe == "sft" else trl.DPOConfig)(use_cpu=True, bf16=False)
    assert (cfg.optimizer.lr, cfg.optimizer.weight_decay) == (theirs.learning_rate, theirs.weight_decay)
    assert (cfg.optimizer.adam_beta2, cfg.train.epochs) == (theirs.adam_beta2, theirs.num_train_epochs)
    assert (cfg.scheduler.lr_decay_style, cfg.scheduler.lr_warmup_iters) == (
        theirs.lr_scheduler_type,
        theirs.warmup_steps,
    )
    assert cfg.peft.lora_dropout == trl.ModelConfig().lora_dropout


def test_other_commands_take_the_aliases_of_their_own_options():
    def read(line, *more):
        class Other(ConfigCommand):
            name, options = "other", {*DATA_OPTIONS, *more}

        return Other.parse(line.split())[1]

    cfg = read(f"--model a --dataset {ROOT}/README.md")
    assert (cfg.checkpoint.pretrained_checkpoint, cfg.dataset.data_path) == ("a", [f"{ROOT}/README.md"])
    assert read("-n3", "num_generations").generation.num_generations == 3
    with pytest.raises(UserError, match=r"(?s)no option --output_dir.*no option --finetune"):
        read("--output_dir a --finetune true")


def test_a_commands_own_switch_takes_true_or_false():
    class Other(Command):
        name, positional = "other", "runs"
        runs: list[str]
        dry_run: bool = False
        balance: bool = True

    def read(line):
        return tuple(Other.parse(line.split())[0].model_dump().values())

    assert read("--dry_run True --balance false") == ([], True, False)
    assert read("--dry-run=false --no-balance false") == ([], False, True)
    assert read("a --dry-run b runs.1=c --balance false d") == (["a", "b", "runs.1=c", "d"], True, False)


def test_the_table_names_only_flags_that_exist_and_leaves_no_case_open():
    ours = {f"--{form}{name.replace('_', '-')}" for name in SECTION_OF for form in ("", "no-")} | {"--recipe"}
    assert {flag for row in ROWS for flag in re.findall(r"--[\w-]+", row.text)} <= ours
    for key, found in Table(ROWS).by_flag.items():
        assert key not in ours or all(row.values for row in found), f"{key} hides our own option"
        for row in found:
            argument = Argument(key, row.values.split()[:1] or ["other"])
            covering = [each for each in found if each.covers(argument)]
            assert all(each.when for each in covering[: covering.index(row)]), f"{row} is never reached"
            assert any(not each.when for each in covering), f"{key} has a row only under a condition"


def test_the_page_is_up_to_date_and_has_every_row():
    text = (ROOT / "docs/porting.md").read_text()
    assert text == porting_page(), "run `make docs`"
    for kind, title in ((Alias, "Aliases"), (Harmless, "Harmless flags"), (Refused, "Refused flags")):
        section = text.partition(f"## {title}")[2].partition("\n## ")[0]
        assert all(f"`{flag}`" in section for row in ROWS if isinstance(row, kind) for flag in row.flags.split())


@pytest.fixture
def words(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (1, 0, 1, 0, 0, 1, 0, 0)))
    paths = {"dense": checkpoint(), "moe": checkpoint("qwen3_vl_moe"), "data": data, "run": tmp_path / "run"}
    return lambda line: line.format(**paths).split()


def complaints_of(words):
    with pytest.raises(SystemExit) as caught:
        main(["train", *words])
    return caught.value.code.split("\n  - ")[1:] or [caught.value.code]


@pytest.mark.parametrize("dry_run", ["false", "true"])
def test_all_wrong_flags_come_in_one_message_and_then_all_ignored_ones(dry_run, words):
    mistakes = {
        "--no_such 1": "no option --no_such",
        "train.nor_this=1": "no option train.nor_this",
        "--async_save perhaps": "--async_save is a switch",
        "--learning_rate fast": "--learning_rate (optimizer.lr) cannot be 'fast'",
        "--seed -1": "--seed (train.seed) cannot be '-1'",
        "--packing true": "--packing true: ",
        "--min_lr 1": "--min-lr 1 is above --lr",
        "--eval_steps 5": "--eval_steps (here --eval-interval) would have no effect",
        "--dataset 0.3 a 0.7 b": "Write --data-path a b --data-weights 0.3 0.7",
    }
    ignored = {  # these need the model and the loss, for which a wrong flag does not wait
        "--moe_aux_loss_coeff 1": "--moe-aux-loss-coeff would have no effect",
        "--simpo_gamma 1": "--simpo-gamma would have no effect",
    }
    for own, data in ((mistakes, ""), (ignored, f"--data-path {ROOT / 'README.md'}")):
        found = complaints_of(words(f"--model {{dense}} --dry-run {dry_run} {data} {' '.join(own)}"))
        assert [sum(message in each for each in found) for message in own.values()] == [1] * len(own)
        assert len(found) == len(own)


def test_python_gets_all_the_ignored_options_at_once(checkpoint):
    cfg = runs.config(checkpoint(), ROOT / "README.md", "sft", beta=0.2, save_interval=3)
    with pytest.raises(UserError, match=r"(?s)2 things to change.*--save-interval would.*--beta would"):
        train(cfg)


def test_a_variable_of_ms_swift_gets_a_warning(words, monkeypatch, capsys):
    monkeypatch.setenv("IMAGE_MAX_TOKEN_NUM", "1024")
    main(["train", *words("--model {dense} --dry-run --finetune true")])
    printed = capsys.readouterr()
    assert "IMAGE_MAX_TOKEN_NUM is not read. Write --max-pixels" in printed.err
    assert "# No effect: --finetune true" in printed.out


# Each case has a script's flags, what its message asks for, and the same run in our own flags.
CASES = {
    "Megatron-SWIFT: DPO with LoRA on a model with experts": (
        """--rlhf_type dpo --loss_type sigmoid --beta 0.2 --rpo_alpha 0.5 --model {moe} --finetune true
        --tuner_type lora --target_modules all-linear --lora_rank 2 --lora_alpha 8 --merge_lora false
        --dataset {data} --split_dataset_ratio 0.25 --load_from_cache_file true --dataset_num_proc 2
        --dataloader_num_workers 1 --global_batch_size 4 --micro_batch_size 2 --num_train_epochs 1
        --lr 1e-2 --min_lr 1e-3 --lr_warmup_fraction 0 --expert_model_parallel_size 2 --sequence_parallel true
        --moe_grouped_gemm true --moe_permute_fusion true --moe_shared_expert_overlap true --moe_aux_loss_coeff 0.01
        --recompute_granularity full --recompute_method uniform --recompute_num_layers 1
        --attention_backend flash --cross_entropy_loss_fusion true --output_dir {run} --save_steps 50 --eval_steps 50
        --save_safetensors true --no_save_optim true --no_save_rng true""",
        {"--max_length 256": "--seq-length 512"},
        """--recipe dpo --loss-types sigmoid sft --loss-weights 1 0.5 --beta 0.2 --pretrained-checkpoint {moe}
        --lora-rank 2 --lora-alpha 8 --lora-targets all-linear --data-path {data} --valid-fraction 0.25
        --global-batch-size 4 --lr 1e-2 --min-lr 1e-3 --lr-warmup-iters 0""",
        ["--finetune true", "--no_save_rng true", "--sequence-parallel", "--moe-aux-loss-coeff"],
    ),
    "ms-swift: MPO under DeepSpeed": (
        """--rlhf_type dpo --loss_type sigmoid bco_pair sft --loss_weights 0.8 0.2 1 --rpo_alpha 0 --model {dense}
        --tuner_type full --freeze_vit true --freeze_aligner true --torch_dtype bfloat16 --dataset {data}#6
        --split_dataset_ratio 0.3 --load_from_cache_file true --dataset_num_proc 2 --dataloader_num_workers 1
        --num_train_epochs 3 --learning_rate 1e-3 --warmup_ratio 0.1 --per_device_eval_batch_size 1 --eval_steps 50
        --output_dir {run} --save_steps 50 --save_total_limit 1 --save_only_model true --logging_steps 2""",
        {
            "--per_device_train_batch_size 1, --gradient_accumulation_steps 2": "--global-batch-size 4",
            "--deepspeed zero3": "",
            "--max_length 256": "--seq-length 512",
        },
        """--recipe mpo --pretrained-checkpoint {dense} --freeze-vision-model --freeze-vision-projection
        --precision bf16 --data-path {data}#6 --valid-fraction 0.3 --epochs 3 --lr 1e-3 --lr-warmup-fraction 0.1
        --global-batch-size 4""",
        ["--tuner_type full", "--rpo_alpha 0"],
    ),
    "Megatron-Bridge: SFT of Qwen3-VL": (
        """--recipe qwen3_vl_8b_sft_config --step_func qwen3_vl_step checkpoint.pretrained_checkpoint={dense}
        checkpoint.save={run} model.tensor_model_parallel_size=2 model.pipeline_model_parallel_size=1
        model.seq_length=256 dataset.seq_length=256 train.train_iters=3 train.global_batch_size=4
        train.micro_batch_size=2 optimizer.lr=0.001 optimizer.min_lr=0.0001 scheduler.lr_warmup_iters=1
        logger.log_interval=1""",
        {
            "dataset.source.dataset_name=receipts": "--data-path {data}",
            "validation.eval_interval=2": "validation.eval_interval=2 --valid-fraction 0.25",
            "validation.eval_iters=1": "validation.eval_iters=1",
        },
        """--recipe sft --pretrained-checkpoint {dense} --data-path {data} --valid-fraction 0.25 --train-iters 3
        --global-batch-size 4 --lr 1e-3 --min-lr 1e-4 --lr-warmup-iters 1""",
        ["--step_func qwen3_vl_step"],
    ),
}


@pytest.mark.parametrize(("kept", "changes", "ours", "harmless"), CASES.values(), ids=CASES)
@pytest.mark.slow_after(1)
def test_a_script_runs_after_the_changes_that_it_is_told(kept, changes, ours, harmless, words, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        found = complaints_of(words(f"{kept} {' '.join(changes).replace(',', '')}"))
        if left := list(changes)[len(found) :]:  # options that the run would ignore wait for the wrong flags
            found += complaints_of(words(" ".join([kept, *list(changes.values())[: len(found)], *left])))
    assert len(found) == len(changes)
    for (wrong, right), message in zip(changes.items(), found, strict=True):
        advice = re.findall(r"--[\w-]+(?: \d+$)?", right)
        assert wrong.partition("=")[0] in message and all(each in message for each in advice)

    first, second = outcomes(2, main, ["train", *words(f"{kept} {' '.join(changes.values())}")])
    assert (first.crash, second.crash) == (None, None)
    (line,) = re.findall("(?m)^No effect .*", first.output)
    assert [each for each in harmless if each not in line] == []

    on_ranks(1, main, ["train", *words(f"{ours} --num-workers 1 --save {tmp_path}/ours")])
    ported, expected = ([step["loss"] for step in runs.steps_of(tmp_path / name)] for name in ("run", "ours"))
    assert len(ported) > 1 and ported == pytest.approx(expected, rel=5e-3 if "bf16" in ours else 1e-4)
