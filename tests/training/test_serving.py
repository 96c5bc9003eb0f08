"""An export works in transformers as its owner expects, or the run says why it will not."""

import contextlib
import io
import json
import shutil

import pytest
import torch
import transformers

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

EXAMPLE = {"question": "which colour", "chosen": "red", "rejected": "blue"}


def output_of(cfg):
    """On a rank."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        train(cfg)
    return text.getvalue()


@pytest.fixture
def run(tmp_path):
    def said(model, example=EXAMPLE, **options):
        data = rows.write_jsonl(tmp_path / "a.jsonl", [example])
        return on_ranks(1, output_of, runs.config(model, data, **{"train_iters": 2, "lr": 1e-3} | options))[0]

    return said


@pytest.fixture
def base_model(checkpoint, tmp_path):
    """As in Qwen's base models, its EOS token is not the one that ends a turn."""
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "base")
    pad = models.tokenizer().pad_token_id
    for name, change in (("tokenizer_config", {"eos_token": "<|pad|>"}), ("generation_config", {"eos_token_id": pad})):
        (folder / f"{name}.json").write_text(json.dumps(json.loads((folder / f"{name}.json").read_text()) | change))
    return folder


def test_a_base_model_tuned_on_chats_stops_at_the_templates_end_token(base_model, run, tmp_path):
    said = run(base_model, recipe="sft", train_iters=30, lr=1e-2, export_hf=tmp_path / "out")
    tokenizer = oracle.load_processor(tmp_path / "out")
    inputs = tokenizer.apply_chat_template(
        [oracle.as_text(rows.user("which colour"))], add_generation_prompt=True, return_tensors="pt"
    )
    ids = oracle.load_model(tmp_path / "out").generate(**inputs, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]) == "red<|im_end|>"
    assert "the export will stop at <|im_end|>" in said


def test_a_base_model_tuned_on_plain_text_keeps_its_files(base_model, run, tmp_path):
    run(base_model, {"prompt": "a", "completion": "b"}, recipe="sft", export_hf=tmp_path / "out")
    assert (tmp_path / "out/generation_config.json").read_bytes() == (
        base_model / "generation_config.json"
    ).read_bytes()


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_every_export_carries_the_template_and_records_what_a_request_needs(lora_rank, checkpoint, run, tmp_path):
    template, request = (
        models.template_path("qwen3"),
        {"system_prompt": "be short", "chat_template_kwargs": {"enable_thinking": False}},
    )
    said = run(
        checkpoint(),
        chat_template=template,
        **request,
        lora_rank=lora_rank,
        save=tmp_path / "run",
        export_hf=tmp_path / "out",
    )
    merging = ["--merge-into", str(checkpoint())] if lora_rank else []
    main(
        [
            "convert-checkpoint",
            "export",
            "--megatron-path",
            str(tmp_path / "run"),
            "--hf-path",
            str(tmp_path / "later"),
            *merging,
        ]
    )

    assert "each request to a server needs the system_prompt and chat_template_kwargs" in said
    for folder in (tmp_path / "out", tmp_path / "later"):
        processor = oracle.load_processor(folder)
        assert processor.chat_template == processor.tokenizer.chat_template == template.read_text()
        assert json.loads((folder / "megatron_mpo.json").read_text()).items() >= request.items()


def test_an_adapter_names_its_base_and_is_not_taken_silently_for_another(checkpoint, run, tmp_path):
    run(
        checkpoint(),
        lora_rank=2,
        save=tmp_path / "run",
        export_adapter=tmp_path / "adapter",
        export_hf=tmp_path / "merged",
    )
    adapted = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "adapter")
    ids = torch.arange(9)[None]
    torch.testing.assert_close(
        adapted(ids).logits, oracle.load_model(tmp_path / "merged")(ids).logits, rtol=1e-4, atol=1e-4
    )

    of_peft = shutil.copytree(
        tmp_path / "adapter", tmp_path / "peft", ignore=shutil.ignore_patterns("megatron_mpo.json")
    )
    for adapter in (tmp_path / "adapter", tmp_path / "run", of_peft):
        runs.open_and_close(runs.config(checkpoint(), tmp_path / "a.jsonl", lora_adapter=adapter))
        with pytest.raises(UserError, match="was not trained from"):
            runs.open_and_close(runs.config(checkpoint(drift=0.1), tmp_path / "a.jsonl", lora_adapter=adapter))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"train_iters": 1}, "the learning rate was 0 at every step"),
        ({"lr": 1e-45, "weight_decay": 0}, "the updates are too small for fp32"),
        ({}, None),
    ],
    ids=str,
)
def test_a_run_that_changes_no_weight_says_so(options, reason, checkpoint, run):
    said = run(checkpoint("qwen3"), **options)
    assert f"no weight has changed, because {reason}" in said if reason else "no weight has changed" not in said
