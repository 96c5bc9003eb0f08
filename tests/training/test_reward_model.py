"""Reward models, against transformers' sequence classifiers and TRL's RewardTrainer, and as a reward."""

import json
import re

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.nn.functional import logsigmoid
from transformers.modeling_layers import GenericForSequenceClassification

from megatron_mpo import UserError, export_checkpoint, train
from megatron_mpo.cli import main
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.formats.turns import turn
from megatron_mpo.models.families import read_model
from megatron_mpo.records import Sample
from megatron_mpo.rollout.rewards.inputs import Response
from tests.support import models, online, oracle, qwen3_5, rows, runs
from tests.support.ranks import on_ranks

UNTRAINED = {"train_iters": 1, "lr": 0.0, "global_batch_size": 1}
TRAINED = {"train_iters": 3, "lr": 3e-3, "lr_warmup_iters": 0, "global_batch_size": 4}


def load(folder):
    options = {"trust_remote_code": True, "output_loading_info": True}
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)
    assert not report["missing_keys"]
    return model


def score(model, processor, row, side):
    return model(**oracle.encode(processor, row, side)[0]).logits[0, 0]


def exported(source, data, folder, **options):
    on_ranks(1, train, runs.config(source, data, "reward_model", export_hf=folder, **options))
    return folder


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("qwen3_vl-tied", 1, {}),
        ("qwen3_vl", 8, {"tp": 2, "sp": True, "pp": 2, "cp": 2, "micro_batch_size": 2}),
        ("qwen3_vl", 2, {"cp": 2}),
        ("qwen3_vl", 2, {"tp": 2, "share_prompt": False}),
        ("qwen3_vl-tied", 2, {"pp": 2, "micro_batch_size": 1}),
        ("qwen3_vl", 3, {}),
        ("qwen3_vl_moe", 2, {"ep": 2}),
        ("qwen3_5:dense-tied", 1, {}),
        ("qwen3_5:moe", 1, {}),
        *((name, 1, {}) for name in ("qwen2_5_vl", "internvl", "smolvlm", "llama", "deepseek_v3")),
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_every_gradient_is_that_of_the_export_in_transformers(name, ranks, options, checkpoint, tmp_path):
    family, _, kind = name.partition(":")
    source = qwen3_5.save(tmp_path / "model", kind) if kind else checkpoint(name)
    pairs = rows.pairs(tmp_path, (1, 0, 2, 1) if kind or models.sees_images(family) else (0,) * 4)
    pairs[1] |= {"margin": 0.7}
    pairs[3] |= {"prompt": pairs[0]["prompt"], "images": pairs[0]["images"], "rejected": pairs[0]["chosen"]}
    data = rows.write_jsonl(tmp_path / "a.jsonl", pairs)
    folder = exported(source, data, tmp_path / "start", **UNTRAINED)
    model, processor, total = load(folder), oracle.load_processor(folder), 0.0
    assert isinstance(model, GenericForSequenceClassification)
    # As in TRL, the pad token that the export names takes no gradient away from the starting model's embedding.
    model.get_input_embeddings().padding_idx = oracle.load_model(source).get_input_embeddings().padding_idx
    for row in pairs:
        chosen, rejected = (score(model, processor, row, side) for side in ("chosen", "rejected"))
        loss = -logsigmoid(chosen - rejected - row.get("margin", 0)) + 0.3 * (chosen + rejected) ** 2
        (loss / 4).backward()
        total += loss.item() / 4

    cfg = runs.gradient_config(source, data, 4, recipe="reward_model", center_rewards_coefficient=0.3, **options)
    results = on_ranks(ranks, runs.one_step, cfg, None)
    assert results[0][0]["loss"] == pytest.approx(total, abs=1e-5)
    gradients = oracle.gradients(model)
    gradients = gradients if name in models.SAVED_NAMES else models.stored_form(kind or name, gradients)
    errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
    assert {key: error for key, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.slow
def test_losses_and_weights_follow_trls_reward_trainer(checkpoint, tmp_path):
    texts = [
        {side: list(map(oracle.as_text, row[side])) for side in ("prompt", "chosen", "rejected")}
        for row in rows.pairs(tmp_path, [0] * 4)
    ]
    pairs = [row | {"margin": number / 4} for number, row in enumerate(texts)]
    data = rows.write_jsonl(tmp_path / "a.jsonl", pairs)
    start = exported(checkpoint("qwen3"), data, tmp_path / "start", **UNTRAINED)
    same = {"weight_decay": 0.0, "center_rewards_coefficient": 0.1, "adam_beta2": 0.999}
    options = TRAINED | same | {"lr_decay_style": "constant", "save": tmp_path / "run"}
    ours = load(exported(start, data, tmp_path / "end", **options))

    arguments = trl.RewardConfig(
        output_dir=str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[],
        per_device_train_batch_size=4, max_steps=3, learning_rate=3e-3, lr_scheduler_type="constant", logging_steps=1,
        save_strategy="no", **same,
    )  # fmt: skip
    trainer = trl.RewardTrainer(str(start), args=arguments, train_dataset=datasets.Dataset.from_list(pairs))
    trainer.train()
    for step, theirs in zip(runs.steps_of(tmp_path / "run"), trainer.state.log_history[:3], strict=True):
        values = step["loss"], step["rewards/margins"], step["rewards/accuracies"]
        assert values == pytest.approx((theirs["loss"], theirs["margin"], theirs["accuracy"]), abs=2e-4)
    before = load(start).state_dict()
    for name, theirs in trainer.model.state_dict().items():
        assert (ours.state_dict()[name] - theirs).norm() <= 0.01 * (theirs - before[name]).norm(), name


@pytest.fixture(scope="module")
def lora_run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward_model")
    pairs = rows.pairs(folder, (1, 0, 2, 1))
    data = rows.write_jsonl(folder / "a.jsonl", pairs)
    options = TRAINED | {"lora_rank": 2, "save": folder / "run", "export_adapter": folder / "adapter"}
    on_ranks(1, train, runs.config(checkpoint("qwen3_vl-tied"), data, "reward_model", exit_interval=2, **options))
    export = exported(checkpoint("qwen3_vl-tied"), data, folder / "export", **options)
    model, processor = load(export), oracle.load_processor(export)
    with torch.no_grad():
        return (
            folder,
            pairs,
            [[score(model, processor, row, x).item() for x in ("chosen", "rejected")] for row in pairs],
        )


def test_an_adapter_scores_alike_in_peft_in_eval_and_merged_later(lora_run, checkpoint, tmp_path):
    (folder, pairs, scores), base = lora_run, checkpoint("qwen3_vl-tied")
    assert all(chosen > rejected for chosen, rejected in scores)
    merged = export_checkpoint(folder / "run", tmp_path / "merged", merge_into=base)
    assert json.loads((merged / "config.json").read_text()) == json.loads((folder / "export/config.json").read_text())
    fresh = type(load(merged)).from_pretrained(base, num_labels=1)
    for model in (load(merged), peft.PeftModel.from_pretrained(fresh, folder / "adapter")):
        assert score(model, oracle.load_processor(base), pairs[0], "chosen").item() == pytest.approx(
            scores[0][0], abs=1e-5
        )

    for name, model in {"a": f"{base} --lora-adapter {folder / 'adapter'}", "b": merged}.items():
        line = f"eval --pretrained-checkpoint {model} --valid-data-path {folder}/a.jsonl --output {tmp_path / name}"
        on_ranks(1, main, [*line.split(), "--num-workers", "1"])
        lines = rows.read_jsonl(tmp_path / name / "examples.jsonl")
        assert [each["rewards/chosen"] for each in lines] == pytest.approx([each[0] for each in scores], abs=1e-5)
    main(["report", str(folder / "run"), str(tmp_path / "b"), "--html", "--output", str(tmp_path / "page.html")])
    assert "rewards/accuracies" in (tmp_path / "page.html").read_text()


def test_as_a_reward_it_gives_each_response_the_score_of_transformers(lora_run, checkpoint, tmp_path):
    folder, pairs, scores = lora_run
    texts = ([oracle.as_text(row[side][0])["content"] for side in ("chosen", "rejected")] for row in pairs)
    stored = [
        {"prompt": row["prompt"], "images": row["images"], "rollouts": [{"text": text} for text in own]}
        for row, own in zip(pairs, texts, strict=True)
    ]
    data, output = rows.write_jsonl(tmp_path / "rollouts.jsonl", stored), tmp_path / "scored.jsonl"
    line = f"score-rollouts --pretrained-checkpoint {checkpoint()} --data-path {data} --output {output}"
    main([*line.split(), "--rewards", "model", "--reward-model", str(folder / "export"), "--num-workers", "1"])
    found = [each["reward"] for record in rows.read_jsonl(output) for each in record["rollouts"]]
    assert found == pytest.approx([value for both in scores for value in both], abs=1e-5)

    options = online.SAMPLING | {"rewards": ["model"], "reward_model": folder / "export", "save": tmp_path / "run"}
    on_ranks(
        1, train, runs.config(checkpoint(), online.prompts(tmp_path), "grpo_online", global_batch_size=4, **options)
    )
    (step,) = runs.steps_of(tmp_path / "run")
    assert step["reward_std"] > 0 and step["grad_norm"] > 0


def test_a_reward_model_and_a_language_model_are_not_taken_for_each_other(lora_run, checkpoint, tmp_path):
    export, data = lora_run[0] / "export", lora_run[0] / "a.jsonl"
    with pytest.raises(UserError, match="is a reward model, and this needs a language model"):
        train(runs.config(export, data, "dpo"))
    with pytest.raises(UserError, match="Megatron has no keys for a reward model"):
        train(runs.config(checkpoint(), data, "reward_model", export_megatron=tmp_path / "native"))
    for line, message in {
        f"sample-rollouts --pretrained-checkpoint {export} --data-path": "is a reward model",
        f"eval --recipe reward_model --pretrained-checkpoint {checkpoint()} --valid-data-path": "is no reward model",
        f"sample-rollouts --rewards model --reward-model {checkpoint()} --data-path": "is a language model",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main([*line.split(), str(data), "--output", str(tmp_path / "out")])


def with_margin(pairs):
    return -logsigmoid(pairs.margin - pairs.columns["gap"])


def test_a_pair_loss_reads_a_column_that_is_checked_before_the_first_step(checkpoint, tmp_path):
    pairs = [row | {"gap": gap} for row, gap in zip(rows.pairs(tmp_path, (0, 0)), (0.5, "2"), strict=True)]
    own = {"recipe": "dpo", "loss_types": [f"{__name__}:with_margin"], "pair_columns": ["gap"], "micro_batch_size": 1}
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", pairs), 2, **own)
    ((values, _),) = on_ranks(1, runs.one_step, cfg, None)
    assert values["loss"] == pytest.approx(-logsigmoid(-torch.tensor([0.5, 2])).mean().item())

    cfg.checkpoint.save = tmp_path / "run"
    on_ranks(1, train, cfg)
    rows.write_jsonl(tmp_path / "a.jsonl", [pairs[0], pairs[1] | {"gap": 3}])
    with pytest.raises(UserError, match="The data that the loss reads from columns has changed"):
        runs.open_and_close(cfg)
    rows.write_jsonl(tmp_path / "a.jsonl", [pairs[0], pairs[1] | {"gap": None}])
    with pytest.raises(UserError, match=r"a\.jsonl:2: the loss needs a number in the column gap"):
        runs.open_and_close(cfg)


@pytest.mark.parametrize("text", ["a</think>b</think>c", "Hi <think>x</think>y", "<think>cut", "<think>x</think>y"])
def test_a_thinking_template_takes_any_response_to_be_scored(text, checkpoint, tmp_path):
    folder = models.with_template(checkpoint("qwen3"), tmp_path / "model", "qwen3")
    preprocessor, prompt = (
        read_model(folder).preprocessor(DatasetConfig()),
        Sample((turn("user", "a"),), (), (), {}, False),
    )
    shown = preprocessor.chat.tokenizer.decode(preprocessor(Response(text, {}, prompt=prompt).whole()).responses[0])
    assert all(word.strip() in shown for word in re.split("</?think>", text))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_vl", "smolvlm"])
def test_the_exports_template_renders_a_bare_chat_as_the_run_did(name, checkpoint, tmp_path):
    """That is all a server gets."""
    base = models.with_template(checkpoint(name), tmp_path / "base", name) if name == "qwen3" else checkpoint(name)
    system, arguments = (
        "Be brief: {{ 7 * 7 }} %} 'a' \"b\" \\n é\U0001f600\n",
        {"enable_thinking": False} if name == "qwen3" else {},
    )
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "chosen": "red", "rejected": "blue"}])
    options = UNTRAINED | {"system_prompt": system, "chat_template_kwargs": arguments, "export_hf": tmp_path / "rm"}
    on_ranks(1, train, runs.config(base, data, "reward_model", **options))

    def render(folder, *turns, **given):
        chat = [oracle.as_text(turn(*each)) if name == "qwen3" else turn(*each) for each in turns]
        return oracle.load_processor(folder).apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **given
        )

    question, own = ("user", "what"), ("system", "Mine.")
    assert render(tmp_path / "rm", question) == render(base, ("system", system), question, **arguments)
    assert render(tmp_path / "rm", own, question, enable_thinking=True) == render(base, own, question)
