"""Losses, gradients and whole runs are TRL's. TRL pads its batches, with a pad id that is not 0."""

import pytest
import torch

from tests.support import models, oracle, rows, runs, trl_runs
from tests.support.ranks import on_ranks, run_command, torchrun_command

LOGGED = ("loss", "logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected", "rewards/margins")
SMOOTHED = {"label_smoothing": 0.2}
MIXES = [
    *(
        {"loss_types": [name]}
        for name in [
            "sigmoid",
            "bco_pair",
            "hinge",
            "ipo",
            "sigmoid_norm",
            "nca_pair",
            "sppo_hard",
            "apo_zero",
            "apo_down",
        ]
    ),
    *({"loss_types": [name], **SMOOTHED} for name in ("robust", "exo_pair", "udpo")),
    {"loss_types": ["discopop"], "discopop_tau": 0.3},
    {"loss_types": ["sigmoid", "hinge", "ipo"], "loss_weights": [0.5, 2.0, 0.1], "beta": 0.4},
    {"loss_types": ["sigmoid", "bco_pair"], "ld_alpha": 0.3},
    {"loss_types": ["sigmoid"], "use_weighting": True},
]


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: "-".join([*mix["loss_types"], *list(mix)[1:]]))
def test_each_loss_and_its_gradient_equal_those_of_a_padded_batch_in_trl(mix, checkpoint, tmp_path):
    pairs = rows.pairs(tmp_path, (1, 2, 1))
    policy, reference = checkpoint(drift=0.1), checkpoint()
    options = {"loss_type" if name == "loss_types" else name: value for name, value in mix.items()}
    trainer = trl_runs.trainer(policy, reference, pairs, tmp_path, per_device_train_batch_size=3, **options)
    batch = next(iter(trainer.get_train_dataloader()))
    assert trainer.processing_class.tokenizer.pad_token_id in batch["input_ids"][batch["attention_mask"] == 0]
    assert trainer.processing_class.tokenizer.pad_token_id != 0
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    expected = {"loss": loss.item()} | {
        name: trainer._metrics["train"][name][0] for name in (*LOGGED[1:], "rewards/accuracies")
    }

    cfg = runs.gradient_config(reference, rows.write_jsonl(tmp_path / "pairs.jsonl", pairs), 3, **mix)
    results = on_ranks(1, runs.one_step, cfg, policy)

    assert {name: results[0][0][name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=4e-6)
    assert results[0][0]["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    gradients = oracle.gradients(trainer.model)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


@pytest.mark.parametrize(
    ("model", "recipe", "flags", "trl_options"),
    [
        # TRL pools the sft term over a micro-batch's tokens, which is the paper's mean at one pair a micro-batch.
        (
            "qwen3_vl",
            "mpo",
            ["--bco-shift", "none"],
            {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
        ),
        ("llama-tied-old", "dpo", ["--tensor_model_parallel_size", "2"], {}),
    ],
    ids=["mpo on two data ranks", "dpo on two tensor ranks"],
)
@pytest.mark.slow
def test_a_run_from_the_command_line_follows_trl(model, recipe, flags, trl_options, checkpoint, tmp_path):
    pairs = rows.pairs(tmp_path, (1, 2, 1, 1) * 3 if model == "qwen3_vl" else [0] * 12)
    data, start = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs), checkpoint(model)
    trainer = trl_runs.trainer(
        start, start, pairs, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=6,
        learning_rate=1e-3, warmup_steps=2, lr_scheduler_type="cosine", weight_decay=0.05, adam_epsilon=1e-6,
        **trl_options,
    )  # fmt: skip
    trainer.train()
    expected = [line for line in trainer.state.log_history if "loss" in line]

    arguments = [
        "--recipe", recipe, "--pretrained-checkpoint", start, "--data-path", data, "--no-shuffle", *flags,
        "--global-batch-size", 4, "--train-iters", 6, "--lr-warmup-iters", 2, "--adam-eps", 1e-6, "optimizer.lr=1e-3",
        "--save", tmp_path / "run", "--export-hf", tmp_path / "export",
    ]  # fmt: skip
    result = run_command(torchrun_command("tools/pretrain_mpo.py", *arguments))

    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if "torch/distributed/run.py" not in line] == []
    assert "head: C++" in result.stdout
    actual = runs.steps_of(tmp_path / "run")
    assert [line["step"] for line in actual] == [1, 2, 3, 4, 5, 6]
    assert abs(expected[-1]["rewards/margins"]) > 0.05, "the run must have moved"
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["lr"] == pytest.approx(theirs["learning_rate"])
        for name in (*LOGGED, "grad_norm", "rewards/accuracies"):
            if name != "rewards/accuracies" or ours["step"] > 2:  # until the weights move it compares rounding errors
                assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=2e-5), (name, ours["step"])
    print(max(abs(a[n] / e[n] - 1) for a, e in zip(actual, expected, strict=True) for n in (*LOGGED[:3], "grad_norm")))

    before, trained = models.read_tensors(start), dict(trainer.model.named_parameters())
    exported = dict(oracle.load_model(tmp_path / "export").named_parameters())
    with torch.no_grad():
        moves = [{name: weights[name] - before[name] for name in before} for weights in (exported, trained)]
    assert max(runs.relative_errors(*moves).values()) < 1e-2
