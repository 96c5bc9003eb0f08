"""Distillation's loss and gradient are the formula's, on transformers' models."""

import shutil

import pytest
import torch

from megatron_mpo import UserError, train
from tests.support import models, online, oracle, rows, runs
from tests.support.divergences import jensen_shannon
from tests.support.ranks import on_ranks


def distributions(model, processor, row):
    inputs, start = oracle.encode(processor, row, "chosen")
    return model(**inputs).logits[0, start - 1 : -1].log_softmax(1)


@pytest.mark.parametrize(
    ("student", "teacher", "share", "ranks", "options"),
    [
        pytest.param("qwen3_vl-mla", "qwen3_vl", 0.0, 1, {}, marks=pytest.mark.anywhere),
        ("qwen3_vl-tied", "qwen3_vl_moe", 0.3, 8, {"tp": 2, "pp": 2, "cp": 2, "ep": 2, "micro_batch_size": 2}),
        ("llama", "qwen3_vl-tied", 1.0, 2, {"micro_batch_size": 1, "overlap_param_gather": True}),
    ],
    ids=str,
)
def test_every_gradient_is_the_formulas(student, teacher, share, ranks, options, checkpoint, tmp_path):
    pairs = rows.pairs(tmp_path, (1, 0, 2) if "vl" in student else (0, 0, 0))
    learner, processor = oracle.load_model(checkpoint(student)), oracle.load_processor(checkpoint(student))
    frozen = oracle.load_model(checkpoint(teacher, drift=0.1)).requires_grad_(False)
    each = [
        jensen_shannon(*(distributions(model, processor, row) for model in (learner, frozen)), share) for row in pairs
    ]
    (loss := torch.cat(each).mean()).backward()
    options |= {"recipe": "distill", "teacher_checkpoint": checkpoint(teacher, drift=0.1), "gkd_lambda": share}
    cfg = runs.gradient_config(checkpoint(student), rows.write_jsonl(tmp_path / "a.jsonl", pairs), 3, **options)

    results = on_ranks(ranks, runs.one_step, cfg, checkpoint(student))

    assert results[0][0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    gradients = models.stored_form(student, oracle.gradients(learner))
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def padded(source, folder, size):
    model = oracle.load_model(source)
    torch.manual_seed(0)
    model.resize_token_embeddings(size, mean_resizing=False)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("sizes", "ranks"), [((331, 384), 2), ((700, 331), 2), ((384, 331), 1)], ids=str)
@pytest.mark.slow_after(1)
def test_vocabularies_that_differ_in_padding_are_compared_over_the_rows_that_they_share(
    sizes, ranks, checkpoint, tmp_path
):
    student = padded(checkpoint("qwen3"), tmp_path / "student", sizes[0])
    teacher = padded(checkpoint("qwen3", drift=0.1), tmp_path / "teacher", sizes[1])
    learner, frozen, pairs = oracle.load_model(student), oracle.load_model(teacher), rows.pairs(tmp_path, (0, 0))
    processor, each = oracle.load_processor(student), []
    for row in pairs:
        shared = (distributions(model, processor, row)[:, :331].log_softmax(1) for model in (learner, frozen))
        each.append(jensen_shannon(*shared, 0.3))
    (loss := torch.cat(each).mean()).backward()
    options = {"recipe": "distill", "teacher_checkpoint": teacher, "gkd_lambda": 0.3, "tp": ranks}
    cfg = runs.gradient_config(student, rows.write_jsonl(tmp_path / "a.jsonl", pairs), 2, **options)

    results = on_ranks(ranks, runs.one_step, cfg, None)

    assert results[0][0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    gradients = oracle.gradients(learner)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def test_a_student_may_sample_padding_that_its_teacher_lacks(checkpoint, tmp_path):
    student = online.terse(padded(checkpoint("qwen3"), tmp_path / "student", 700), tmp_path / "terse")
    options = {
        "teacher_checkpoint": checkpoint("qwen3"),
        "max_new_tokens": 5,
        "lr_warmup_iters": 0,
        "log_prompts": 2,
        "save": tmp_path / "run",
    }
    on_ranks(1, train, runs.config(student, online.prompts(tmp_path, [0, 0]), "distill_online", **options))
    assert (
        max(max(each["token_ids"]) for record in online.samples(tmp_path / "run") for each in record["rollouts"]) > 331
    )
    assert runs.steps_of(tmp_path / "run")[0]["sampling/sampling_logp_difference/mean"] < 1e-5


def test_a_teacher_that_lacks_rows_of_the_tokenizer_is_refused_with_both_sizes(checkpoint, tmp_path):
    teacher, data = padded(checkpoint("qwen3"), tmp_path / "teacher", 100), rows.write_jsonl(tmp_path / "a.jsonl", [{}])
    with pytest.raises(UserError, match="vocab_size of 100, and the student of 331"):
        runs.open_and_close(runs.config(checkpoint("qwen3"), data, "distill", teacher_checkpoint=teacher))


def test_a_run_resumes_only_with_its_own_teacher(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    run = {"recipe": "distill", "save": tmp_path / "run", "load": tmp_path / "run"}
    on_ranks(1, train, runs.config(checkpoint("qwen3"), data, **run, teacher_checkpoint=checkpoint("llama")))
    with pytest.raises(UserError, match="--teacher-checkpoint is not saved with a run"):
        on_ranks(1, train, runs.config(checkpoint("qwen3"), data, **run, teacher_checkpoint=checkpoint("qwen3")))


@pytest.mark.parametrize(
    ("recipe", "teacher", "message"),
    [
        ("distill", "qwen3", "does not take images"),
        ("sft", "qwen3_vl", "has no teacher"),
    ],
)
def test_a_teacher_that_is_missing_or_does_not_fit_is_refused(recipe, teacher, message, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{}])
    with pytest.raises(UserError, match=message):
        runs.open_and_close(runs.config(checkpoint(), data, recipe, teacher_checkpoint=teacher and checkpoint(teacher)))


def test_a_teacher_without_a_tokenizer_is_refused_since_its_vocabulary_cannot_be_checked(checkpoint, tmp_path):
    teacher = shutil.copytree(checkpoint("qwen3"), tmp_path / "teacher", ignore=shutil.ignore_patterns("tokenizer*"))
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{}])
    with pytest.raises(UserError, match="tokenizer"):
        runs.open_and_close(runs.config(checkpoint("qwen3"), data, "distill", teacher_checkpoint=teacher))
