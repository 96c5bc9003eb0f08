"""Several teachers, local and served, against the formula on transformers' models."""

import contextlib
import itertools
import json

import datasets
import pytest
import torch
import trl
from PIL import Image

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from tests.support import models, online, oracle, rows, runs
from tests.support.divergences import jensen_shannon
from tests.support.ranks import on_ranks
from tests.support.vllm_double import Double
from tests.training.test_distillation import distributions, padded
from tests.training.test_rollouts import assert_same_step

ROUTES = ["a", "b", "a", "a", "a"]


def named(**teachers):
    return [f"{name}={location}" for name, location in teachers.items()]


@pytest.mark.parametrize(
    ("student", "other", "is_served", "ranks", "options"),
    [
        ("qwen3_vl", "qwen3_vl-tied", False, 1, {}),
        ("qwen3_vl", "qwen3_vl-tied", True, 2, {"micro_batch_size": 1}),
        ("qwen3_vl", "qwen3_vl_moe", False, 2, {"ep": 2, "micro_batch_size": 1}),
        ("qwen3_vl", "qwen3_vl-tied", False, 4, {"pp": 2, "micro_batch_size": 1}),
        ("qwen3_vl", "qwen3_vl-tied", True, 8, {"tp": 2, "sp": True, "pp": 2, "cp": 2}),
        ("qwen3", "llama", False, 2, {"pp": 2, "vpp": 2, "micro_batch_size": 1}),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_a_mixed_step_weights_each_teacher_by_its_tokens(
    student, other, is_served, ranks, options, checkpoint, tmp_path
):
    """The served teacher gives its whole vocabulary, so it must equal a local one."""
    pairs = rows.pairs(tmp_path, (1, 2, 0, 1, 0) if "vl" in student else [0] * 5)
    for path in itertools.chain(*(row["images"] for row in pairs)):
        # None then needs resizing, which Pillow does for a server, and not quite as torchvision does.
        (image := Image.open(path)).crop((0, 0, *(side // 32 * 32 for side in image.size))).save(path)
    pairs = [row | {"domain": route} for row, route in zip(pairs, ROUTES, strict=True)]
    folders = {"a": checkpoint(student, drift=0.1), "b": checkpoint(other, drift=0.1)}
    learner, processor = oracle.load_model(checkpoint(student)), oracle.load_processor(checkpoint(student))
    teachers, found = {name: oracle.load_model(each).requires_grad_(False) for name, each in folders.items()}, {}
    for row in pairs:
        both = (distributions(model, processor, row) for model in (learner, teachers[row["domain"]]))
        found.setdefault(row["domain"], []).append(jensen_shannon(*both, 0.3))
    (loss := torch.cat([*found["a"], *found["b"]]).mean()).backward()
    values = {f"teachers/{name}/divergence": torch.cat(each).mean().item() for name, each in found.items()}

    with Double(folders["b"]) if is_served else contextlib.nullcontext() as server:
        if server:
            folders["b"], options = server.url, options | {"teacher_top_k": learner.config.get_text_config().vocab_size}
        options = options | {"teacher_checkpoint": named(**folders), "teacher_column": "domain", "gkd_lambda": 0.3}
        data = rows.write_jsonl(tmp_path / "a.jsonl", pairs)
        cfg = runs.gradient_config(checkpoint(student), data, 5, recipe="distill", **options)
        assert_same_step(on_ranks(ranks, runs.one_step, cfg, None), learner, values | {"loss": loss.item()})


def test_two_teachers_give_the_gradient_of_trls_distillation_trainer(checkpoint, tmp_path):
    student, folders = checkpoint("qwen3"), {"a": checkpoint("qwen3", drift=0.1), "b": checkpoint("llama")}
    data, run = online.prompts(tmp_path, [0] * 5, teacher_id=ROUTES), tmp_path / "run"
    options = {"teacher_checkpoint": named(**folders), "teacher_column": "teacher_id", "gkd_lambda": 0.3, "save": run}
    options |= {"num_generations": 2, "max_new_tokens": 5, "log_prompts": 5}
    results = on_ranks(
        1, runs.one_step, runs.gradient_config(student, data, 5, recipe="distill_online", **options), None
    )

    records = [row | {"prompt": list(map(oracle.as_text, row["prompt"]))} for row in online.samples(run)]
    arguments = trl.DistillationConfig(
        output_dir=str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], beta=0.3
    )
    examples = datasets.Dataset.from_list([{name: row[name] for name in ("prompt", "teacher_id")} for row in records])
    trainer = trl.DistillationTrainer(str(student), {k: str(v) for k, v in folders.items()}, arguments, examples)
    sampled, total = [(row, each["token_ids"]) for row in records for each in row["rollouts"]], 0.0
    for row, tokens in sampled:
        prompt = trainer.processing_class.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_dict=False
        )
        inputs = {"prompt_ids": torch.tensor([prompt]), "completion_ids": torch.tensor([tokens])}
        inputs |= {name.replace("ids", "mask"): torch.ones_like(ids) for name, ids in inputs.items()}
        count = sum(len(each) for _, each in sampled)
        loss, *_ = trainer._compute_loss(trainer.model, inputs | {"teacher_id": [row["teacher_id"]]}, count)
        loss.backward()
        total += loss.item()
    assert_same_step(results, trainer.model, {"loss": total})


def gradient(cfg, like, ranks=1):
    results = on_ranks(ranks, runs.one_step, cfg, None)
    return results[0][0], runs.assemble(results, like)


@pytest.mark.parametrize(("recipe", "options"), [("distill_online", {}), ("grpo_online", {"teacher_advantage": 1})])
@pytest.mark.slow_after(1)
def test_online_a_teacher_equals_its_copies_by_source_one_of_them_served(recipe, options, checkpoint, tmp_path):
    """The models have no rows of padding, which a random one would sample and a server is not sent."""
    size = len(models.tokenizer("qwen3"))
    student, teacher = (padded(checkpoint("qwen3", drift=x), tmp_path / str(x), size) for x in (0.0, 0.1))
    theirs = [{"teacher_prompt": [rows.user(f"the shape is {word}", 0)]} for word in ("red", "blue", "round", "small")]
    lines = [row | own for row, own in zip(rows.read_jsonl(online.prompts(tmp_path, [0] * 4)), theirs, strict=True)]
    data = [rows.write_jsonl(tmp_path / f"{name}.jsonl", lines[n::2]) for n, name in enumerate(("math", "code"))]
    like, options = models.read_tensors(student), online.SAMPLING | options | {"recipe": recipe}
    _, expected = gradient(runs.gradient_config(student, data, 4, teacher_checkpoint=teacher, **options), like)
    with Double(teacher) as server:
        options |= {"teacher_top_k": len(like["lm_head.weight"])} if recipe == "distill_online" else {}
        cfg = runs.gradient_config(student, data, 4, teacher_checkpoint=named(math=teacher, code=server.url), **options)
        values, actual = gradient(cfg, like)
    assert max(runs.relative_errors(actual, expected).values()) < 1e-4
    assert values["teachers/math/divergence"] and values["teachers/code/divergence"]


@pytest.mark.slow
def test_teachers_may_differ_in_padding_and_are_those_of_a_resume_and_of_eval(checkpoint, tmp_path):
    student = padded(checkpoint("qwen3"), tmp_path / "student", 384)
    folders = {
        "a": padded(checkpoint("qwen3"), tmp_path / "a", 331),
        "b": padded(checkpoint("llama"), tmp_path / "b", 700),
    }
    pairs = [row | {"domain": route} for row, route in zip(rows.pairs(tmp_path, [0] * 5), ROUTES, strict=True)]
    data, run = rows.write_jsonl(tmp_path / "a.jsonl", pairs), tmp_path / "run"
    options = {"teacher_column": "domain", "global_batch_size": 5, "train_iters": 2, "lr": 0.0, "save": run}
    cfg = runs.config(student, data, "distill", teacher_checkpoint=named(**folders), valid_data_path=data, **options)
    on_ranks(1, train, cfg)
    (step, _), output = runs.steps_of(run), tmp_path / "eval"
    assert step["teachers/a/divergence"] < 1e-6 < step["teachers/b/divergence"]

    on_ranks(1, main, f"eval --pretrained-checkpoint {run} --output {output} --num-workers 1".split())
    metrics = json.loads((output / "metrics.json").read_text())["metrics"]
    assert metrics["teachers/b/divergence"] == pytest.approx(step["teachers/b/divergence"], rel=1e-4)
    cfg.checkpoint.teacher_checkpoint = {"a": folders["b"], "b": folders["a"]}
    with pytest.raises(UserError, match="--teacher-checkpoint a is not saved with a run"):
        on_ranks(1, train, cfg)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("ab", {"teacher_column": "domain"}, r"pairs\.jsonl:2: its domain is 'c'\. The teachers are a, b"),
        ("abc", {"teacher_column": "Domain"}, "No example goes to the teacher b"),
        ("ab", {}, r"pairs\.jsonl has no teachers\. The teachers are a, b\. Name one pairs"),
    ],
)
def test_an_example_without_a_teacher_is_refused_before_the_first_step(names, options, message, checkpoint, tmp_path):
    pairs = [row | {"domain": route} for row, route in zip(rows.pairs(tmp_path, [0, 0]), "ac", strict=True)]
    options |= {"teacher_checkpoint": named(**dict.fromkeys(names, checkpoint("qwen3"))), "global_batch_size": 1}
    cfg = runs.config(checkpoint("qwen3"), rows.write_jsonl(tmp_path / "pairs.jsonl", pairs), "distill", **options)
    with pytest.raises(UserError, match=message):
        runs.open_and_close(cfg)


def test_two_teachers_of_one_name_and_a_served_one_of_another_vocabulary_are_refused(checkpoint, tmp_path):
    with pytest.raises(UserError, match="a name of its own"):
        runs.parsed("--recipe distill --teacher-checkpoint a=one a=other")
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    with Double(checkpoint("smolvlm")) as server, pytest.raises(UserError, match="has another vocabulary"):
        runs.open_and_close(runs.config(checkpoint(), data, "distill", teacher_checkpoint=server.url))
