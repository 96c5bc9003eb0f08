"""KTO and BCO on single responses with a label."""

import shutil

import datasets
import pytest
import torch
import trl
from torch.nn.functional import logsigmoid

from benchmarks.stepping import open_stepper
from megatron_mpo import UserError, train
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

WEIGHTS = {"desirable_weight": 1.5, "undesirable_weight": 0.7}


def labelled(folder, image_counts):
    """Both sides of some pairs, and one response again with the other label."""
    pairs = rows.pairs(folder, image_counts)
    sides = [(pair, side, side == "chosen") for pair in pairs for side in ("chosen", "rejected")]
    return [
        {"prompt": pair["prompt"], "images": pair["images"], "completion": pair[side], "label": label}
        for pair, side, label in (*sides, (pairs[0], "chosen", False))
    ]


def assert_gradients(results, model):
    gradients = oracle.gradients(model)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def kto_in_trl(start, moved, examples, folder, **options):
    """TRL's metrics and model after one batch, and the examples in the order into which it has shuffled them."""
    processor = oracle.load_processor(start)
    if hasattr(processor, "image_processor"):
        columns = [each | {"images": [rows.Image.open(path) for path in each["images"]]} for each in examples]
    else:
        columns = [
            {name: list(map(oracle.as_text, each[name])) for name in ("prompt", "completion")}
            | {"label": each["label"]}
            for each in examples
        ]
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], **WEIGHTS}
    trainer = trl.KTOTrainer(
        oracle.load_model(moved),
        oracle.load_model(start),
        args=trl.KTOConfig(str(folder), per_device_train_batch_size=len(examples), **options),
        train_dataset=datasets.Dataset.from_list([each | {"number": n} for n, each in enumerate(columns)]),
        processing_class=processor,
    )
    loss = trainer.compute_loss(trainer.model.train(), next(iter(trainer.get_train_dataloader())))
    loss.backward()
    metrics = {name: trainer._metrics["train"][name][0] for name in ("kl", "rewards/chosen", "rewards/rejected")}
    return metrics | {"loss": loss.item()}, trainer.model, [examples[n] for n in trainer.train_dataset["number"]]


def tuned(source, examples, folder):
    """A policy that has learnt the responses a little, so that the estimate of the KL divergence is above 0."""
    model, processor = oracle.load_model(source), oracle.load_processor(source)
    sum(oracle.token_logprobs(model, processor, each, "completion").sum() for each in examples).backward()
    shutil.copytree(source, folder)
    models.write_tensors(folder, {name: p.data + 1e-3 * p.grad.sign() for name, p in model.named_parameters()})
    return folder


@pytest.mark.parametrize(
    ("model", "loss", "ranks", "options"),
    [
        ("qwen3_vl", "kto", 2, {"micro_batch_size": 1}),
        ("qwen3", "kto", 1, {"reference": "cache"}),
        ("qwen3", "apo_zero_unpaired", 1, {}),
        ("qwen3_vl", "kto", 4, {"pp": 2, "micro_batch_size": 1, "overlap_param_gather": True}),
        ("qwen3_vl", "kto", 4, {"tp": 2, "sp": True, "cp": 2, "reference": "cache", "share_prompt": False}),
    ],
    ids=str,
)
@pytest.mark.slow_after(3)
def test_the_loss_and_gradients_are_those_of_one_batch_in_trl(model, loss, ranks, options, checkpoint, tmp_path):
    start, examples = checkpoint(model), labelled(tmp_path, (1, 2, 1) if models.sees_images(model) else (0, 0, 0))
    moved = tuned(start, examples, tmp_path / "moved")
    expected, theirs, examples = kto_in_trl(start, moved, examples, tmp_path, loss_type=loss)
    assert expected["kl"] > 1 if loss == "kto" else expected.pop("kl") == 0
    data = rows.write_jsonl(tmp_path / "a.jsonl", examples)
    cfg = runs.gradient_config(start, data, len(examples), recipe="kto", loss_types=[loss], **WEIGHTS | options)

    results = on_ranks(ranks, runs.one_step, cfg, moved)

    assert {name: results[0][0][name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert_gradients(results, theirs)


def test_a_mismatched_response_is_cut_where_trl_cuts_it(checkpoint, tmp_path):
    start, words = checkpoint("qwen3"), "the shape is red and round"
    examples = [
        {"prompt": [rows.user(prompt)], "completion": [rows.assistant(response)], "label": prompt == words}
        for prompt, response in ((words, "red"), ("what", words))
    ]
    length = max(
        oracle.encode(oracle.load_processor(start), each, "completion")[0]["input_ids"].numel() for each in examples
    )
    moved = tuned(start, examples, tmp_path / "moved")
    whole, cut = (kto_in_trl(start, moved, examples, tmp_path, max_length=each)[0] for each in (None, length))
    data = rows.write_jsonl(tmp_path / "a.jsonl", examples)
    cfg = runs.gradient_config(start, data, 2, recipe="kto", seq_length=length - 1)  # the last token is only a label
    ((values, _),) = on_ranks(1, runs.one_step, cfg, moved)
    assert values["kl"] == pytest.approx(cut["kl"], rel=1e-5) and whole["kl"] - cut["kl"] > 0.1


def test_kl_is_0_where_the_estimate_is_negative(checkpoint, tmp_path):
    examples = labelled(tmp_path, (0, 0))
    start, moved = tuned(checkpoint("qwen3"), examples, tmp_path / "start"), checkpoint("qwen3")
    cfg = runs.gradient_config(start, rows.write_jsonl(tmp_path / "a.jsonl", examples), 5, recipe="kto")
    ((values, _),) = on_ranks(1, runs.one_step, cfg, moved)
    assert values["rewards/mean"] < -0.1 and values["kl"] == 0 and values["loss"] == values["loss/apo_zero_unpaired"]


@pytest.mark.slow
def test_a_cached_reference_has_the_mismatched_examples_of_every_epoch_and_evaluation(checkpoint, tmp_path):
    examples = [each | {"label": True} for each in labelled(tmp_path, (1, 0, 1))]
    examples[0]["completion"] = [rows.assistant("red"), rows.user("which"), rows.assistant("the left")]
    data = rows.write_jsonl(tmp_path / "a.jsonl", examples)
    held_out = [
        {"prompt": each["prompt"], "completion": each["chosen"], "label": True}
        for each in rows.pairs(tmp_path, (0,) * 4, seed=1)
    ]
    options = {"recipe": "kto", "global_batch_size": 3, "epochs": 2, "lr": 1e-2, "lr_warmup_iters": 0, "lora_rank": 2}
    options |= {"valid_data_path": rows.write_jsonl(tmp_path / "b.jsonl", held_out), "adam_eps": 1e-4}
    curves = {}
    for reference, ranks in (("model", 1), ("cache", 2)):
        options |= {"reference": reference, "save": tmp_path / reference, "overlap_param_gather": ranks > 1}
        on_ranks(ranks, train, runs.config(checkpoint(), data, **options))
        curves[reference] = [step["kl"] for step in runs.steps_of(tmp_path / reference)]
        curves[reference] += [each["eval/kl"] for each in runs.evaluations_of(tmp_path / reference)]
    assert min(curves["model"][-4:]) > 0.01 and curves["cache"] == pytest.approx(curves["model"], rel=1e-4, abs=2e-5)


def _step_without_its_second_example(cfg):

    with open_stepper(cfg) as trainer:
        first, _, *others = trainer.context.order.examples(1)
        return trainer.train_step(*trainer.engine.load([[first, *others]]))


def test_a_skipped_example_leaves_out_the_mismatched_one_that_the_cache_lacks(checkpoint, tmp_path):
    examples = labelled(tmp_path, (0, 0))[1:4]
    start, moved = checkpoint("qwen3"), tuned(checkpoint("qwen3"), examples, tmp_path / "moved")
    options = {"recipe": "kto", "reference": "cache", "reference_checkpoint": start}
    cfg = runs.gradient_config(moved, rows.write_jsonl(tmp_path / "a.jsonl", examples), 3, **options)
    (values,) = on_ranks(1, _step_without_its_second_example, cfg)
    left = examples[0] | {"completion": examples[2]["completion"]}
    reward = rewards_of(oracle.load_model(moved), oracle.load_model(start), oracle.load_processor(start), [left])
    assert values["kl"] == pytest.approx(reward.item() / 0.1, rel=1e-4)


def test_kto_refuses_a_step_of_one_example(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", labelled(tmp_path, (0,)))
    with pytest.raises(UserError, match="--global-batch-size must be at least 2"):
        runs.open_and_close(runs.config(checkpoint(), data, recipe="kto", global_batch_size=1))


def test_kto_refuses_to_put_the_examples_of_a_prompt_side_by_side(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", labelled(tmp_path, (0,)))
    with pytest.raises(UserError, match="--pairs-per-prompt 2 makes a response to the same prompt"):
        runs.open_and_close(runs.config(checkpoint(), data, recipe="kto", global_batch_size=2, pairs_per_prompt=2))


def rewards_of(policy, reference, processor, examples):
    logps = [
        [oracle.token_logprobs(model, processor, each, "completion").sum() for each in examples]
        for model in (policy, reference)
    ]
    return 0.1 * (torch.stack(logps[0]) - torch.stack(logps[1]).detach())


def test_bco_with_images_follows_its_formula(checkpoint, tmp_path):
    examples, policy = labelled(tmp_path, (1, 0)), oracle.load_model(checkpoint(drift=0.1))
    rewards = rewards_of(policy, oracle.load_model(checkpoint()), oracle.load_processor(checkpoint()), examples)
    labels = torch.tensor([each["label"] for each in examples])
    loss = -torch.where(labels, logsigmoid(rewards), logsigmoid(-rewards)).mean()
    loss.backward()
    data = rows.write_jsonl(tmp_path / "a.jsonl", examples)

    results = on_ranks(
        1,
        runs.one_step,
        runs.gradient_config(checkpoint(), data, 5, recipe="bco", reference="cache"),
        checkpoint(drift=0.1),
    )

    expected = {"loss": loss, "rewards/chosen": rewards[labels].mean(), "rewards/rejected": rewards[~labels].mean()}
    assert {name: results[0][0][name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-4
    )
    assert_gradients(results, policy)


def test_bco_shifts_each_reward_by_the_mean_of_the_earlier_steps(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", labelled(tmp_path, (0,))[:1])
    options = {"recipe": "bco", "train_iters": 4, "lr": 1e-3, "lr_warmup_iters": 0, "save": tmp_path / "run"}
    on_ranks(1, train, runs.config(checkpoint("qwen3"), data, **options))
    *earlier, last = runs.steps_of(tmp_path / "run")
    shift = sum(step["rewards/chosen"] for step in earlier) / 3
    assert shift > 0.01 and last["loss"] == pytest.approx(
        -logsigmoid(torch.tensor(last["rewards/chosen"] - shift)).item(), rel=1e-4
    )


def test_pairs_are_refused_with_the_recipe_that_takes_them(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, (0,)))
    with pytest.raises(UserError, match="For pairs, use --recipe dpo"):
        runs.open_and_close(runs.config(checkpoint(), data, recipe="kto"))
